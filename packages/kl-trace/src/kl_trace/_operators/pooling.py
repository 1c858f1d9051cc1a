"""Pooling over fixed and adaptive windows."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kl_trace._generate.index import Index, flatten
from kl_trace._generate.ops import Fold, Op
from kl_trace._generate.program import IndexedView, Indices, LoopProgram
from kl_trace._generate.values import (
    Value,
    all_of,
    computed_in,
    greatest,
    index_value,
    inside,
    neutral,
    scalar,
    where,
)
from kl_trace._ir.operators import Arguments, IndexUse, WhenEmpty, indices, onnx_fault, rule, when_empty
from kl_trace._ir.tape import Operation, Ref, Scalar, map_leaves
from kl_trace._operators.arguments import per_axis, replaced
from kl_trace._sizes.arithmetic import ceil_div, quotient, volume
from kl_trace._sizes.symbols import Size, product

aten = torch.ops.aten


_UNROLLED = 32  # A window of so few taps is spelled out, with no loop.


@dataclass(frozen=True)
class _Windows:
    """The windows that a pooling operator folds.

    `tap` takes one of the last axes, counted from the end, a position of the result on it, and a tap. It gives that
    tap's place in `x`, and whether it counts.
    """

    p: LoopProgram
    x: IndexedView
    sizes: Sequence[Size]
    taps: Sequence[Size]
    tap: Callable[[int, Index, Index], tuple[Index, Value]]

    def total(self, kind: Fold) -> IndexedView:
        """The sum or the maximum of each window. Large windows that overlap are folded one axis at a time."""
        rank = len(self.taps)
        taps, pixels, windows = (
            self.p.target.example(volume(part[-rank:])) for part in (self.taps, self.x.sizes, self.sizes)
        )
        if rank == 1 or taps <= _UNROLLED or taps * windows < 8 * pixels:
            return self.fold(kind, lambda at, value, counts, place: where(counts, value, neutral(kind, value.dtype)))
        found = self.x
        for axis in range(-1, -rank - 1, -1):
            found = self._along(found, axis, kind)
        return found

    def _along(self, x: IndexedView, axis: int, kind: Fold) -> IndexedView:
        def element(at: Indices, within: Indices) -> Value:
            place, counts = self.tap(axis, at[axis], within[0])
            value = x.at(replaced(at, x.rank + axis, place), counts).widened()
            return where(counts, value, neutral(kind, value.dtype))

        sizes = replaced(x.sizes, x.rank + axis, self.sizes[axis])
        total = self.p.fold(kind, sizes, [self.taps[axis]], element, unroll=_UNROLLED)
        is_last = axis == -len(self.taps)
        return total if is_last else self.p.define(sizes, total.at, now=True)

    def fold(self, kind: Fold, term: Callable[[Indices, Value, Value, Value], Value]) -> IndexedView:
        """Fold `term` over each window.

        `term` takes the position in the result, an element, whether that counts, and its flat place in the image.
        """
        rank = len(self.taps)

        def element(at: Indices, taps: Indices) -> Value:
            places, tests = zip(*(self.tap(axis, at[axis], taps[axis]) for axis in range(-rank, 0)), strict=True)
            counts = all_of(tests)
            value = self.x.at([*at[:-rank], *places], counts).widened()
            return term(at, value, counts, index_value(flatten(places, self.x.sizes[-rank:])))

        return self.p.fold(kind, self.sizes, self.taps, element, unroll=_UNROLLED)

    def assign_greatest(self) -> None:
        """Assign each window's maximum and its index. The first of equal elements has the index, but the last NaN."""
        assert isinstance(self.p.event, Operation)
        best = self.total(Fold.MAX)

        def rank(at: Indices, value: Value, counts: Value, place: Value) -> Value:
            leads = counts & (value.eq(best.at(at)) | value.is_nan())
            return where(leads, where(value.is_nan(), -place, place), greatest(torch.int64))

        places = self.fold(Fold.MIN, rank)
        self.p.assign(self.p.event.outputs[0], best.at)
        self.p.assign(self.p.event.outputs[1], lambda at: places.at(at).apply(Op.ABS))


def _fixed(p: LoopProgram, out: Ref, x: IndexedView, rank: int, *settings: Any) -> _Windows:
    """The windows of a pool with a fixed size. `settings` are the kernel size, stride, padding and dilation."""
    size, stride, padding, dilation = settings
    taps = per_axis(size or 1, rank)
    strides = per_axis(stride or size, rank)
    pads = per_axis(padding or 0, rank)
    dilations = per_axis(dilation or 1, rank)

    def tap(axis: int, index: Index, number: Index) -> tuple[Index, Value]:
        place = index * strides[axis] + number * dilations[axis] - pads[axis]
        return place, inside(place, x.sizes[axis])

    return _Windows(p, x, out.sizes, taps, tap)


def _max_pool(rank: int, p: LoopProgram, out: Ref, x: IndexedView, *settings: Any) -> None:
    _fixed(p, out, x, rank, *settings[:4]).assign_greatest()


def _avg_pool(
    rank: int,
    p: LoopProgram,
    out: Ref,
    x: IndexedView,
    taps: Any,
    strides: Any,
    pads: Any,
    ceil: bool,
    with_pads: bool,
    divisor: Any,
) -> None:
    windows = _fixed(p, out, x, rank, taps, strides, pads, 1)
    wide = computed_in(x.dtype)
    total = windows.total(Fold.SUM)

    def count(at: Indices) -> Value:
        """What the sum of a window is divided by."""
        all_taps_count = not ceil and (with_pads or not any(per_axis(pads, rank)))
        if divisor or all_taps_count:
            return scalar(divisor or volume(windows.taps), wide)
        lengths: list[Value] = []
        geometry = zip(at[-rank:], windows.taps, per_axis(strides or taps, rank), per_axis(pads, rank), strict=True)
        for (index, length, stride, pad), size in zip(geometry, x.sizes[-rank:], strict=True):
            start = index_value(index * stride - pad)
            margin = pad if with_pads else 0
            stop = (start + length).apply(Op.MINIMUM, scalar(size + margin, torch.int64))
            lengths.append(stop - start.apply(Op.MAXIMUM, -margin))
        return functools.reduce(Value.__mul__, lengths).to(wide)

    p.assign(out, lambda at: total.at(at) / count(at))


def _span(index: Index, size: Size, count: Size) -> tuple[Index, Index]:
    """The start and the length of one of `count` adaptive windows."""
    start = index * size // count
    return start, ((index + 1) * size + (count - 1)) // count - start


def _adaptive(p: LoopProgram, out: Ref, x: IndexedView, rank: int) -> _Windows:
    """The windows of an adaptive pool. Each has as many taps as the longest may need, and masks the rest."""
    sizes = x.sizes[-rank:]
    counts = out.sizes[-rank:]

    def tap(axis: int, index: Index, number: Index) -> tuple[Index, Value]:
        start, length = _span(index, sizes[axis], counts[axis])
        return start + number, all_of([inside(length - number - 1, sizes[axis]), inside(start + number, sizes[axis])])

    taps = [quotient(size, count) or ceil_div(size, count) + 1 for size, count in zip(sizes, counts, strict=True)]
    return _Windows(p, x, out.sizes, taps, tap)


def _adaptive_max_pool(rank: int, p: LoopProgram, out: Ref, x: IndexedView, sizes: Any) -> None:
    _adaptive(p, out, x, rank).assign_greatest()


def _adaptive_avg_pool(rank: int, p: LoopProgram, out: Ref, x: IndexedView, sizes: Any) -> None:
    total = _adaptive(p, out, x, rank).total(Fold.SUM)

    def element(at: Indices) -> Value:
        spans = map(_span, at[-rank:], x.sizes[-rank:], out.sizes[-rank:])
        return total.at(at) / functools.reduce(Value.__mul__, (index_value(n, total.dtype) for _, n in spans))

    p.assign(out, element)


for _rank in (2, 3):
    rule(getattr(aten, f"max_pool{_rank}d_with_indices").default)(functools.partial(_max_pool, _rank))
    rule(getattr(aten, f"avg_pool{_rank}d").default)(functools.partial(_avg_pool, _rank))
    rule(getattr(aten, f"adaptive_max_pool{_rank}d").default)(functools.partial(_adaptive_max_pool, _rank))
    rule(getattr(aten, f"_adaptive_avg_pool{_rank}d").default)(functools.partial(_adaptive_avg_pool, _rank))


@indices(aten.max_unpool2d, aten.max_unpool3d)
def _places_in_the_output(named: Arguments) -> list[IndexUse]:
    sizes = map_leaves(named["output_size"], Scalar, lambda size: size.value)
    return [IndexUse("indices", named["indices"], product(sizes))]


when_empty(WhenEmpty.GIVES_EMPTY, aten.avg_pool2d)
onnx_fault("loses NaNs and infinities", aten.max_pool2d_with_indices, aten.max_pool3d_with_indices)
onnx_fault("ignores the divisor", aten.avg_pool2d, aten.avg_pool3d, when=lambda call: call.named["divisor_override"])
