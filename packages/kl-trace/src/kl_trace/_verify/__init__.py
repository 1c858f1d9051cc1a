"""Runs the module itself, to compare a bundle with it and to time it."""
