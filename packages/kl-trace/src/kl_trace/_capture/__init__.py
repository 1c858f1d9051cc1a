"""Runs `forward` on fake tensors, and records its operators and launches on a tape."""
