"""Small steps on tensors that several operators' forms share."""

from __future__ import annotations

import torch
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    """`x` in at least float32, if it holds floats."""
    return x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x


def failing_where(excess: Tensor) -> Tensor:
    """A vector of one 0. Unless `excess` is 0 too, a run reports an index out of range."""
    index = excess.long()[None]
    return torch.zeros_like(index).index_select(0, index)
