"""The user's side: the module with its example, nested arguments, tensors in memory, and lines of code."""
