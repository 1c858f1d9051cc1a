"""The arrays that callers pass and get back."""
