"""Rewrites a bundle's graph into one that TensorRT parses."""
