"""Watches the Python state that `forward` can reach, and puts it back."""
