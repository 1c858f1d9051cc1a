"""Builds, stores and finds engines."""
