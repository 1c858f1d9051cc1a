"""Records `grouped_mm`. PyTorch's own form for fake tensors takes only bfloat16, and its kernels take more."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kl_trace._example.origin import refusal

MAX_GROUPS = 4095
_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_ALIGNMENT = 16


def grouped_product(
    record: Callable[[tuple[Tensor, ...], list[Any]], Tensor],
    left: Tensor,
    right: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Check the arguments of `grouped_mm`, and record it.

    `record(operands, shape)` puts the operator on the tape, and gives a contiguous result of that shape.
    """
    if left.dtype != right.dtype or left.dtype not in _TYPES or out_dtype not in (None, left.dtype) or bias is not None:
        raise RuntimeError("grouped_mm takes and gives one of float16, bfloat16 and float32, and has no bias")
    if right.ndim != 3 or left.ndim not in (2, 3):
        raise refusal("has grouped_mm divide the columns or the depth", "Give it one matrix for each group of rows.")
    if left.shape[-1] != right.shape[1] or (offs is None) != (left.ndim == 3):
        raise RuntimeError(f"grouped_mm cannot multiply {left.shape} by {right.shape} with these offsets")
    if offs is None:
        result = torch.bmm(left, right)
    elif offs.dtype != torch.int32 or offs.shape != right.shape[:1]:
        raise RuntimeError("grouped_mm takes one offset for each matrix, as int32")
    elif not 0 < int(right.shape[0]) <= MAX_GROUPS:
        raise refusal(f"has grouped_mm take no group, or more than {MAX_GROUPS}", "Divide the groups among calls.")
    else:
        result = record((left, right, offs), [left.shape[0], right.shape[2]])
    # PyTorch aligns the result's rows, and a user's kernel may see the strides.
    spare = -result.shape[-1] % (_ALIGNMENT // result.itemsize)
    if spare:
        return torch.nn.functional.pad(result, (0, spare))[..., : result.shape[-1]]
    return result
