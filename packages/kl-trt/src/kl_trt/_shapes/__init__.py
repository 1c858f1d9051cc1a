"""Sizes and their ranges, as TensorRT takes them."""
