"""Calls that are rewritten in terms of other ATen operators while they are traced.

A rewrite gives `NotImplemented` for the arguments with which the operator's own translation is right.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kl_trace._sizes.symbols import SYMBOLIC

aten = torch.ops.aten

Rewrite = Callable[..., Any]
REWRITES: dict[Any, Rewrite] = {}


def _rewrites(*overloads: Any) -> Callable[[Rewrite], Rewrite]:
    """The rewrite gets the operator, and then its arguments."""

    def register(rewrite: Rewrite) -> Rewrite:
        REWRITES.update({op: functools.partial(rewrite, op) for op in overloads})
        return rewrite

    return register


@_rewrites(aten.scatter.src, aten.scatter_add.default, aten.scatter_reduce.two)
def _scatter(op: Any, value: Tensor, dim: int, index: Tensor, source: Tensor, *how: str, **options: Any) -> Any:
    """ONNX has no mean, and takes no source that is larger than the index."""
    if source.ndim == index.ndim and source.shape != index.shape:
        return op(value, dim, index, source[tuple(slice(size) for size in index.shape)], *how, **options)
    if how != ("mean",):
        return NotImplemented
    own = int(options.get("include_self", True))
    total = (value if own else torch.zeros_like(value)).scatter_add(dim, index, source)
    count = torch.full_like(value, own).scatter_add(dim, index, torch.ones_like(source))
    divide = torch.div if value.is_floating_point() else torch.floor_divide
    return torch.where(count != 0, divide(total, count + (count == 0)), value)


@_rewrites(aten.index_put.default)
def _fill_behind_slices(op: Any, value: Tensor, indices: Any, source: Tensor, accumulate: bool = False) -> Any:
    """`value[:, mask] = number`."""
    *before, mask = indices
    if accumulate or source.ndim or not before or any(index is not None for index in before):
        return NotImplemented
    if mask is None or mask.dtype != torch.bool:
        return NotImplemented
    return value.masked_fill(mask[(..., *[None] * (value.ndim - len(before) - mask.ndim))], source)


@_rewrites(aten.pow.Tensor_Scalar)
def _power_of_a_size(op: Any, base: Tensor, exponent: Any) -> Any:
    """PyTorch would ask whether the exponent is one of those that it has a shortcut for."""
    if not isinstance(exponent, SYMBOLIC):
        return NotImplemented
    whole = isinstance(exponent, torch.SymInt) and not base.is_floating_point()
    number: Any = exponent
    dtype = base.dtype if whole else torch.promote_types(base.dtype, torch.float32)
    return base.pow(base.new_full((), number, dtype=dtype))
