"""The one door to what may change with an upgrade of PyTorch or Triton.

No other folder imports Triton, uses a private name of PyTorch, or names an attribute to patch.
"""
