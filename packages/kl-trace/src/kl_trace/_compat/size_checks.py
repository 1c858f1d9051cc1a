"""The private names by which PyTorch states what it demands of sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kl_trace._compat.patches import PatchTarget
from kl_trace._compat.versions import TORCH

with TORCH.required():
    require: Callable[[Any, Callable[[], str]], None] = torch._check
    """`require(condition, message)` raises a `RuntimeError` with `message()` unless a condition on sizes holds.

    The condition is demanded at a size of 1 too.
    """

    VERIFY_BATCH_SIZE = PatchTarget(torch.nn.functional, "_verify_batch_size")
    VERIFY_SPATIAL_SIZE = PatchTarget(torch.nn.functional, "_verify_spatial_size")
    _ = getattr(*VERIFY_BATCH_SIZE), getattr(*VERIFY_SPATIAL_SIZE)
