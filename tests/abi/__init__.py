"""Checks the plugins' own declarations against the runtimes' real headers."""
