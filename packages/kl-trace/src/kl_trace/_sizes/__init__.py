"""Sizes that vary: declaring them, tracking them through PyTorch, and sampling their range."""
