"""Histograms, tests of membership, and lists of positions whose length is known."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from kl_trace._capture.tensor_math import failing_where, widened
from kl_trace._generate.index import Lookup, Var, of
from kl_trace._generate.ops import Fold
from kl_trace._generate.program import IndexedView, Indices, LoopProgram
from kl_trace._generate.templates.histogram import Histogram
from kl_trace._generate.values import TemplateResult, Value, constant, inside, scalar, where
from kl_trace._ir.operators import Arguments, WhenEmpty, decomposes, own_operator, rejects, rule, when_empty
from kl_trace._ir.tape import Ref
from kl_trace._sizes.arithmetic import plain
from kl_trace._sizes.symbols import Size

aten = torch.ops.aten

_COMPARED_BINS = 8  # With at most so many, each value is compared with each bin.
# With up to `_MOST_OWN_BINS` bins, each program counts all of them by itself. With more, or with a dynamic number, it
# counts only the first `_FIRST_BINS`, and each value for a later bin is an atomic addition in global memory.
_MOST_OWN_BINS = 1024
_FIRST_BINS = 256


_TALLY = own_operator(
    "tally(Tensor places, SymInt bins) -> Tensor",
    lambda places, bins: places.bincount(minlength=bins)[:bins].clone(),
    lambda places, bins: places.new_empty(bins),
)
"""How many of the int64 `places` equal each number below `bins`. They lie from 0 to `bins`, which stands for none."""
when_empty(WhenEmpty.RIGHT, _TALLY)


@rule(_TALLY)
def _tally(p: LoopProgram, out: Ref, places: IndexedView, bins: Size) -> None:
    (length,) = places.sizes
    bins = plain(bins)
    if 0 in (length, bins):
        p.assign(out, lambda at: constant(0, torch.int64))
        return
    is_few = isinstance(bins, int) and bins <= _MOST_OWN_BINS
    own_bins = int(bins) if is_few else _FIRST_BINS
    place = Var(length)
    value = places.at([of(place)])
    kernel = Histogram(place, where(value < own_bins, value, -1).to(torch.int32), own_bins)
    shares = kernel.axes[0].size
    counts = p.define([shares, own_bins], lambda at: TemplateResult(torch.int32, kernel, tuple(at)), now=True)
    totals = p.fold(
        Fold.SUM, [own_bins], [shares], lambda at, share: counts.at([*share, *at]).to(torch.int64), strided=True
    )
    p.assign(out, lambda at: totals.at(at, inside(at[0], own_bins)))

    def one_more(at: Indices) -> tuple[Indices, Value, Value]:
        value = places.at(at)
        is_later = (value >= own_bins) & (value < scalar(bins, torch.int64))
        return [of(Lookup(where(is_later, value, 0), bins))], constant(1, torch.int64), is_later

    if not is_few:
        p.update(p.view(out), [length], one_more, atomic=Fold.SUM)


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
    counts: Tensor = _TALLY(places, bins)
    return counts.to(x.dtype)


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
    """The index of the element that each result repeats: `[2, 1]` gives `[0, 0, 1]`.

    Repeats that are negative, or do not add up to `output_size`, are reported as an index out of range.
    """
    excess = (repeats.sum() - output_size).abs() + (repeats < 0).sum()
    steps = torch.arange(output_size, device=repeats.device) + failing_where(excess)
    return torch.searchsorted(repeats.cumsum(0), steps, right=True).to(repeats.dtype)


@rejects(aten.repeat_interleave.Tensor)
def _bad_repeats(named: Arguments) -> str | None:
    repeats = named["repeats"]
    if (repeats < 0).any() or named["output_size"] not in (None, int(repeats.sum())):
        return "repeats that are negative, or do not add up to output_size"
    return None
