"""The CUDA driver, and CUDA graphs."""
