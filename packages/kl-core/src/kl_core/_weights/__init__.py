"""Computes the new contents of `weights.bin` from a `state_dict`, with numpy alone."""
