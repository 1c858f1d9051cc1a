"""Keeps `out[mask] = f(x[mask])` and `x[mask].sum()` on the GPU, where no size of a result depends on the data.

Beside each tensor that a mask selects, the tape gets a twin that has all rows. What is not used goes as dead code.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kl_trace._capture.host_reads import HostReads
from kl_trace._capture.tensor_math import widened
from kl_trace._compat.torch_api import OpOverload
from kl_trace._ir.tape import leaves, map_leaves

aten = torch.ops.aten


@dataclass(frozen=True)
class _Twin:
    """What a tensor that a mask has selected would be without the mask.

    The selected tensor is `rows[mask]`, for the mask whose contents have that `key`.
    """

    rows: Tensor
    mask: Tensor
    key: Hashable


def over_rows(mask: Tensor, ndim: int) -> Tensor:
    """A mask of the first axes, to broadcast against a tensor with `ndim` axes."""
    return mask[(..., *[None] * (ndim - mask.ndim))]


class Selections:
    """Follows the tensors that a mask has selected, and computes each for all rows too."""

    def __init__(self, reads: HostReads) -> None:
        self._reads = reads
        self._twins: dict[Hashable, _Twin] = {}

    def selected(self, result: Tensor, source: Tensor, mask: Tensor) -> None:
        self._twins[self._reads.key(result)] = _Twin(source.clone(), mask.clone(), self._reads.key(mask))

    def rows_behind(self, tensor: Tensor, mask: Tensor) -> Tensor | None:
        """A tensor of which `mask` selects this one."""
        twin = self._twin(tensor)
        return twin.rows if twin is not None and twin.key == self._reads.key(mask) else None

    def follow(self, func: OpOverload, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Repeat an elementwise operator on the twins."""
        if not self._twins or not isinstance(result, Tensor):
            return
        if torch.Tag.pointwise not in func.tags and func is not aten._to_copy.default:
            return
        twins = {id(one): self._twin(one) for one in leaves((args, kwargs), Tensor) if one.ndim == result.ndim}
        first = next(iter(twins.values()), None)
        if first is not None and all(twin is not None and twin.key == first.key for twin in twins.values()):
            rows = {key: twin.rows for key, twin in twins.items() if twin is not None}
            args, kwargs = map_leaves((args, kwargs), Tensor, lambda one: rows.get(id(one), one))
            self._twins[self._reads.key(result)] = _Twin(func(*args, **kwargs), first.mask, first.key)

    def copied(self, target: Tensor, source: Tensor) -> None:
        twin = self._twin(source)
        if twin is not None and target.dtype == source.dtype and target.ndim == source.ndim:
            self._twins[self._reads.key(target)] = twin

    def total(self, func: OpOverload, tensor: Tensor, *, dtype: torch.dtype | None = None) -> Any:
        """The sum or the mean of all elements, or `NotImplemented`."""
        if dtype is not None or (twin := self._twin(tensor)) is None:
            return NotImplemented
        mask = over_rows(twin.mask.to(twin.rows.device), twin.rows.ndim).expand_as(twin.rows)
        rows = twin.rows.masked_fill(~mask, 0)
        return rows.sum() if func is aten.sum.default else (widened(rows).sum() / mask.sum()).to(tensor.dtype)

    def _twin(self, tensor: Tensor) -> _Twin | None:
        return self._twins.get(self._reads.key(tensor)) if self._twins else None
