"""Runners, and the executors that backends supply to them."""
