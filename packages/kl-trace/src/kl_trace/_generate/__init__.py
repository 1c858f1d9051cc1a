"""Turns the operators of a tape into Triton kernels."""
