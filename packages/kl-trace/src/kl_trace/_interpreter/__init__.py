"""Runs kernels and tapes without a plugin."""
