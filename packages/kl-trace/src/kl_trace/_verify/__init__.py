"""Checks a compiled model against eager PyTorch.

- `verify` is what the user calls, and `validate` is the shorter check at the end of `compile`.
- `points` chooses the sizes for both, and `compare` makes the comparison at one set of sizes.
- `expected` and `ceiling` decide whether rounding explains a difference.
- `speed` times a model that has passed, and says why it is slower than eager if it is.
- `example_memory` and `replay_check` test a trace, before any backend builds it.
"""
