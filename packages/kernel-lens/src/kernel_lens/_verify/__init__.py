"""Compares a bundle with its module."""
