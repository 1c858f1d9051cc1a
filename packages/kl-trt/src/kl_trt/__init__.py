"""Runs kernel-lens bundles on TensorRT."""
