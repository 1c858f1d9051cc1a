"""Compiles PyTorch modules with Triton kernels."""
