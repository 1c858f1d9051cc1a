"""Runs the user's module in PyTorch, as its bundle would be run: to compare the two, or to time the module."""
