"""Histograms, tests of membership, and lists of positions whose length is known."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from kl_trace._capture.tensor_math import failing_where, widened
from kl_trace._ir.operators import Arguments, decomposes, rejects

aten = torch.ops.aten

_COMPARED_BINS = 8  # More are counted by atomic sums.


@decomposes(aten.histc.default)
def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """A histogram, with PyTorch's own arithmetic, so that a value at an edge falls into the same bin.

    If `min` equals `max`, the range is that of `x`.
    """
    if bins < 1 or not -math.inf < min <= max < math.inf:
        raise RuntimeError("histc takes at least one bin, and a finite range that ascends")
    values = widened(x.flatten()) if x.is_floating_point() else x.flatten().long()
    low, high = values.new_full((), min), values.new_full((), max)
    if min == max and x.numel():
        low, high = values.aminmax()
        low, high = torch.where(low == high, low - 1, low), torch.where(low == high, high + 1, high)
        values = values + failing_where(~(high - low).isfinite())
    places = ((values - low) * bins).div(high - low, rounding_mode=None if x.is_floating_point() else "trunc")
    places = torch.where((values >= low) & (values <= high), places.long().clamp(0, bins - 1), bins)
    if bins <= _COMPARED_BINS:
        return (places == torch.arange(bins, device=x.device)[:, None]).sum(1).to(x.dtype)
    return places.new_zeros(bins + 1).index_add(0, places, torch.ones_like(places))[:bins].to(x.dtype)


@decomposes(aten.isin.Tensor_Tensor)
def _isin(x: Tensor, members: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    found = (x[..., None] == members.flatten()).any(-1)
    return ~found if invert else found


@decomposes(aten.nonzero_static.default)
def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    if not x.ndim or not x.numel():
        return x.new_full((size, x.ndim), fill_value, dtype=torch.int64)
    places = torch.searchsorted((x != 0).flatten().cumsum(0), torch.arange(size, device=x.device), right=True)
    indices = [places // math.prod(x.shape[axis + 1 :]) % x.shape[axis] for axis in range(x.ndim)]
    return torch.where((places < x.numel())[:, None], torch.stack(indices, 1), fill_value)


@decomposes(aten.repeat_interleave.Tensor)
def _repeat_interleave(repeats: Tensor, *, output_size: int) -> Tensor:
    """Repeats that are negative or miss `output_size` show as an index out of range."""
    excess = (repeats.sum() - output_size).abs() + (repeats < 0).sum()
    steps = torch.arange(output_size, device=repeats.device) + failing_where(excess)
    return torch.searchsorted(repeats.cumsum(0), steps, right=True).to(repeats.dtype)


@rejects(aten.repeat_interleave.Tensor)
def _bad_repeats(named: Arguments) -> str | None:
    repeats = named["repeats"]
    if (repeats < 0).any() or named["output_size"] not in (None, int(repeats.sum())):
        return "repeats that are negative, or do not add up to output_size"
    return None
