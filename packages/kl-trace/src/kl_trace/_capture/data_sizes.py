"""Operators whose result's size depends on the data: a count that the host reads, and then operators of known sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kl_trace._capture.host_reads import HostReads
from kl_trace._capture.selections import Selections, over_rows

aten = torch.ops.aten

_MASKS = (torch.bool, torch.uint8)
Indices = Sequence[Tensor | None]


class DataSizes:
    """The operators whose result's size depends on the data, written as a read on the host and other operators.

    `forms` has a function for each such operator. It gives `NotImplemented` where the size is known anyway.
    """

    def __init__(self, reads: HostReads) -> None:
        self._reads = reads
        self.selections = Selections(reads)
        self.forms: dict[Any, Callable[..., Any]] = {
            aten.nonzero.default: lambda x: torch.stack(self._places(x)).t() if x.ndim else self._nonzero_scalar(x),
            aten.index.Tensor: self._index,
            aten.index_put.default: self._index_put,
            aten.masked_select.default: self._masked_select,
            aten.repeat_interleave.Tensor: self._repeat_interleave,
            aten.bincount.default: self._bincount,
            aten._unique2.default: self._unique,
            aten.unique_consecutive.default: self._unique_consecutive,
            aten.sum.default: lambda x, **options: self.selections.total(aten.sum.default, x, **options),
            aten.mean.default: lambda x, **options: self.selections.total(aten.mean.default, x, **options),
        }

    def _places(self, x: Tensor) -> list[Tensor]:
        """For each axis, the positions of the elements that are not 0."""
        chosen = (x if x.dtype == torch.bool else x != 0).flatten()
        so_far = chosen.cumsum(0)  # Before the read, since the stage that ends there must not depend on its value.
        count = self._reads.count(chosen.sum(), "how many elements are selected", x.numel())
        if isinstance(x.numel(), int) and not x.numel():
            return [x.new_zeros(0, dtype=torch.int64)] * x.ndim
        flat = torch.searchsorted(so_far, torch.arange(count, device=x.device), right=True)
        return [flat // math.prod(x.shape[at + 1 :]) % x.shape[at] for at in range(x.ndim)] if x.ndim > 1 else [flat]

    def _nonzero_scalar(self, x: Tensor) -> Tensor:
        return x.new_zeros(self._places(x[None])[0].shape[0], 0, dtype=torch.int64)

    def _without_masks(self, x: Tensor, indices: Indices) -> list[Tensor | None]:
        plain: list[Tensor | None] = []
        for index in indices:
            if index is not None and index.dtype in _MASKS:
                _require_fit(index, x, len(plain))
                plain += self._places(index)
            else:
                plain.append(index)
        return plain

    def _index(self, x: Tensor, indices: Indices) -> Any:
        given = [index for index in indices if index is not None]
        if not any(index.dtype in _MASKS for index in given):
            return NotImplemented
        indices = _beside(x, indices)
        are_ours = all(index.dtype in _MASKS for index in given)
        result = (aten._unsafe_index if are_ours else aten.index)(x, self._without_masks(x, indices))
        if (mask := _leading_mask(indices)) is not None:
            self.selections.selected(result, x, mask)
        return result

    def _index_put(self, x: Tensor, indices: Indices, source: Tensor, accumulate: bool = False) -> Any:
        if not any(index is not None and index.dtype in _MASKS for index in indices):
            return NotImplemented
        indices = _beside(x, indices)
        given = [index for index in indices if index is not None]
        if len(given) == 1 and indices[-1] is not None:
            mask = given[0].bool()
            before = len(indices) - 1
            _require_fit(mask, x, before)
            row_rank = x.ndim - before - mask.ndim
            rows = source if source.ndim <= row_rank else None
            if not before and source.ndim == row_rank + 1:
                rows = self.selections.rows_behind(source, given[0])
            if rows is not None and rows.dtype == x.dtype:
                rows = rows.to(x.device).expand_as(x)
                return torch.where(over_rows(mask, x.ndim - before), x + rows if accumulate else rows, x)
        return aten.index_put(x, self._without_masks(x, indices), source, accumulate)

    def _masked_select(self, x: Tensor, mask: Tensor) -> Any:
        x, mask = torch.atleast_1d(*torch.broadcast_tensors(x, mask))
        return self._index(x, [mask])

    def _repeat_interleave(self, repeats: Tensor, *, output_size: Any = None) -> Any:
        if output_size is not None:
            return NotImplemented
        total = torch.where((repeats < 0).any(), -1, repeats.sum())
        size = self._reads.count(total, "the sum of the repeats, of which none may be negative")
        places = torch.searchsorted(repeats.cumsum(0), torch.arange(size, device=repeats.device), right=True)
        return places.to(repeats.dtype)

    def _bincount(self, x: Tensor, weights: Tensor | None = None, minlength: Any = 0) -> Tensor:
        if x.ndim != 1 or x.is_floating_point():
            raise RuntimeError("bincount takes a vector of integers")
        top = torch.cat([x.long(), x.new_full((1,), minlength - 1, dtype=torch.int64)]).amax()
        size = self._reads.count(torch.where((x < 0).any(), -1, top + 1), "the number of bins, from 0 on")
        if weights is None:
            counts: Tensor = torch.ops.kernel_lens.tally(x.long(), size)  # The family `counting` defines it.
            return counts
        if weights.dtype != torch.float32:
            weights = weights.double()
        return weights.new_zeros(size).index_add(0, x.long(), weights)

    def _unique(self, x: Tensor, ordered: bool = True, inverse: bool = False, counts: bool = False) -> Any:
        values, order = x.flatten().sort(stable=True)
        distinct, runs, lengths = self._runs(values)
        places = torch.zeros_like(runs).index_copy(0, order, runs).view(x.shape)
        return distinct, places if inverse else runs.new_zeros(0), lengths if counts else runs.new_zeros(0)

    def _unique_consecutive(self, x: Tensor, inverse: bool = False, counts: bool = False, dim: Any = None) -> Any:
        if dim is not None and x.ndim > 1:
            return NotImplemented
        distinct, runs, lengths = self._runs(x.flatten())
        return distinct, runs.view(x.shape) if inverse else runs.new_zeros(0), lengths if counts else runs.new_zeros(0)

    def _runs(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The first of each run of equal values, the run of each value, and the length of each run."""
        starts = (torch.arange(values.shape[0], device=values.device) == 0) | (values != values.roll(1))
        (firsts,) = self._places(starts)
        runs = starts.cumsum(0) - 1
        ends = torch.searchsorted(runs, torch.arange(firsts.shape[0], device=values.device), right=True)
        return aten._unsafe_index(values, [firsts]), runs, ends - firsts


def _beside(x: Tensor, indices: Indices) -> Indices:
    """The indices, moved to the device of `x`. PyTorch accepts indices on the CPU for a tensor on the GPU."""
    return [index.to(x.device) if index is not None and index.is_cpu and x.is_cuda else index for index in indices]


def _leading_mask(indices: Indices) -> Tensor | None:
    mask = indices[0] if len(indices) == 1 else None
    return mask if mask is not None and mask.dtype == torch.bool else None


def _require_fit(mask: Tensor, x: Tensor, axis: int) -> None:
    if mask.shape != x.shape[axis : axis + mask.ndim]:
        raise IndexError(f"a mask of the shape {list(mask.shape)} does not fit {list(x.shape)} at axis {axis}")
