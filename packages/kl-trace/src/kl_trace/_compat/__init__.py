"""What depends on the versions of torch and Triton."""
