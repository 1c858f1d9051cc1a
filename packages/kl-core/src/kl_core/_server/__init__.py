"""Model repositories for NVIDIA Triton Inference Server, and what serving them needs that is not the server's own."""
