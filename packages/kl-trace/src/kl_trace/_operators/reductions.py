"""Sums, products, extremes, means and variances over some axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kl_trace._generate.casts import convert
from kl_trace._generate.index import ZERO, Index, flatten
from kl_trace._generate.ops import Fold, Op
from kl_trace._generate.program import Element, IndexedView, Indices, LoopProgram, element_at, share_of
from kl_trace._generate.values import Value, all_of, computed_in, greatest, index_value, inside, scalar, where
from kl_trace._ir.operators import Call, WhenEmpty, decomposes, generated_in_parts, onnx_fault, rule, when_empty
from kl_trace._ir.tape import Operation, Ref
from kl_trace._operators.arguments import outputs_of
from kl_trace._sizes.arithmetic import volume
from kl_trace._sizes.symbols import Size

aten = torch.ops.aten


@dataclass(frozen=True)
class Reducing:
    """The axes of `x` that an operator folds, and those that it keeps."""

    p: LoopProgram
    x: IndexedView
    folded: tuple[int, ...]

    @property
    def kept(self) -> list[int]:
        return [axis for axis in range(self.x.rank) if axis not in self.folded]

    @property
    def count(self) -> Any:
        return volume(self.x.sizes[axis] for axis in self.folded)

    @property
    def strided(self) -> bool:
        """Whether the terms of a fold are far apart in memory."""
        x = self.x
        if x.ref is not None and all(x.ref.strides[axis] != 1 for axis in self.folded):
            return True
        # The pixels of one channel are far apart too, if the image is likely to lie channels-last.
        others = [axis for axis in self.kept if axis > 1]
        return x.buffer.follows and x.rank > 2 and 1 not in self.folded and not others

    def sizes(self, axes: Sequence[int]) -> list[Size]:
        return [self.x.sizes[axis] for axis in axes]

    def placed(self, outer: Indices, inner: Indices) -> Indices:
        """The indices into `x`, given those of the kept and of the folded axes."""
        by_axis = dict(zip((*self.kept, *self.folded), (*outer, *inner), strict=True))
        return [by_axis[axis] for axis in range(self.x.rank)]

    def reading(self, result: IndexedView) -> Element:
        """A tensor with the kept axes, as a function of indices into `x`."""
        return lambda at: result.at([at[axis] for axis in self.kept])

    def fold(self, kind: Fold, term: Element, *, nans: bool = True) -> Element:
        """Fold `term` over the folded axes. Both `term` and the function that is returned take indices into `x`."""

        def element(outer: Indices, inner: Indices) -> Value:
            return term(self.placed(outer, inner))

        outer, inner = self.sizes(self.kept), self.sizes(self.folded)
        return self.reading(self.p.fold(kind, outer, inner, element, strided=self.strided, nans=nans))

    def assign(self, out: Ref | None, element: Callable[[Indices], Value]) -> None:
        """Assign a result that has the kept axes, with or without the folded ones. `element` takes indices into `x`."""

        def restored(at: Indices) -> Value:
            placed = dict(zip(self.kept if len(at) < self.x.rank else range(self.x.rank), at, strict=False))
            return element([placed.get(axis, ZERO) for axis in range(self.x.rank)])

        self.p.assign(out, restored)

    def wide(self, at: Indices) -> Value:
        return self.x.at(at).widened()

    def mean(self, term: Callable[[Indices], Value], count: Any = None) -> Callable[[Indices], Value]:
        total = self.fold(Fold.SUM, term)
        divisor = self.count if count is None else count

        def element(at: Indices) -> Value:
            value = total(at)
            return value / scalar(divisor, value.dtype)

        return element


def reducing(p: LoopProgram, x: IndexedView, dims: Any) -> Reducing:
    """A fold of `x` over `dims`, or over all axes if none is given. They go in the order that they have in memory."""
    if isinstance(dims, int):
        dims = [dims]
    axes = sorted({dim % x.rank for dim in dims or range(x.rank)} if x.rank else ())
    if x.ref is not None and p.operator not in ("argmax", "argmin"):
        strides = x.ref.strides
        axes.sort(key=lambda axis: -p.target.largest(strides[axis]))
    return Reducing(p, x, tuple(axes))


def _dims(p: LoopProgram) -> Any:
    assert isinstance(p.event, Operation)
    return p.event.arguments.get("dim")


def _plain(kind: Fold, p: LoopProgram, out: Ref, x: IndexedView, *_: Any) -> None:
    over = reducing(p, x, _dims(p))
    over.assign(out, over.fold(kind, lambda at: convert(x.at(at), out.dtype).widened()))


rule(aten.sum.default, aten.sum.dim_IntList)(functools.partial(_plain, Fold.SUM))
rule(aten.prod.default, aten.prod.dim_int)(functools.partial(_plain, Fold.PROD))
rule(aten.amax.default, aten.max.default)(functools.partial(_plain, Fold.MAX))
rule(aten.amin.default, aten.min.default)(functools.partial(_plain, Fold.MIN))


@rule(aten.any.default, aten.any.dim, aten.any.dims)
def _any(p: LoopProgram, out: Ref, x: IndexedView, *_: Any) -> None:
    over = Reducing(p, x, ()) if _dims(p) in ([], ()) else reducing(p, x, _dims(p))
    found = over.fold(Fold.MAX, lambda at: x.at(at).to(torch.bool).to(torch.int32))
    over.assign(out, lambda at: found(at) > 0)


decomposes(aten._is_all_true)(torch.all)
decomposes(aten._is_any_true)(torch.any)


@rule(aten.mean.default, aten.mean.dim)
def _mean(p: LoopProgram, out: Ref, x: IndexedView, *_: Any) -> None:
    over = reducing(p, x, _dims(p))
    over.assign(out, over.mean(lambda at: convert(x.at(at), computed_in(out.dtype))))


def variance_about(over: Reducing, mean: Element, freedom: Any = None) -> Element:
    """The variance about a known mean. A second pass over the elements cancels no digits."""

    def squared_distance(at: Indices) -> Value:
        centred = over.wide(at) - mean(at)
        return centred * centred

    return over.mean(squared_distance, freedom)


def moments(over: Reducing) -> tuple[Element, Element]:
    """The mean, and the sum of the squared distances from it.

    That takes two passes, so a row that is too long for one program is read twice. A row of a 16-bit type is read only
    once: each chunk sums the distances from its own first element, and their squares. This loses some digits of the
    float32 sums to cancellation, but fewer than the 16-bit type lacks anyway.
    """
    p = over.p
    outer, inner = over.sizes(over.kept), over.sizes(over.folded)
    chunks = p.chunks(volume(outer), over.count, over.strided)
    if chunks <= 1 or over.x.dtype.itemsize > 2:
        mean = over.mean(over.wide)
        return mean, variance_about(over, mean, 1)
    share = share_of(over.count, chunks)

    def element(at: Indices, step: Index) -> tuple[Value, Value]:
        return element_at(lambda within: over.wide(over.placed(at[:-1], within)), inner, at[-1] * share + step)

    def pivot(at: Indices) -> Value:
        first, _ = element(at, ZERO)
        return where(first.apply(Op.ABS) < math.inf, first, 0)

    def distance(at: Indices, within: Indices) -> Value:
        value, exists = element(at, within[0])
        return where(exists, value - pivot(at), 0)

    def members(at: Indices) -> Value:
        left = scalar(over.count, torch.int64) - index_value(at[-1] * share)
        return left.apply(Op.MINIMUM, scalar(share, torch.int64)).apply(Op.MAXIMUM, 0).to(torch.float32)

    sizes = [*outer, chunks]
    firsts = p.fold_whole(Fold.SUM, sizes, [share], distance)
    seconds = p.fold_whole(Fold.SUM, sizes, [share], lambda at, within: distance(at, within) * distance(at, within))

    def offset(at: Indices) -> Value:
        return firsts.at(at) / members(at).apply(Op.MAXIMUM, 1)

    # This needs both sums, so one kernel computes them.
    own = p.define(sizes, lambda at: seconds.at(at) - firsts.at(at) * offset(at), now=True)
    centres = p.define(sizes, lambda at: pivot(at) + offset(at))

    def weighted(at: Indices, chunk: Indices) -> Value:
        return centres.at([*at, *chunk]) * (members(chunk) / scalar(over.count, torch.float32))

    def squares(at: Indices, chunk: Indices) -> Value:
        gap = centres.at([*at, *chunk]) - centre.at(at)
        return own.at([*at, *chunk]).apply(Op.MAXIMUM, 0) + members(chunk) * gap * gap

    centre = p.fold_whole(Fold.SUM, outer, [chunks], weighted)
    return over.reading(centre), over.reading(p.fold_whole(Fold.SUM, outer, [chunks], squares))


def nan_if_infinite(value: Value) -> Value:
    """Turn an infinite mean into NaN, as PyTorch does, since it updates a mean by each element's distance from it."""
    return value.apply(Op.FMA, 0, value)


def _running_mean(over: Reducing) -> Element:
    """The mean as PyTorch's `var_mean` has it: an infinity makes it NaN, unless that is the last element."""

    def term(at: Indices) -> Value:
        element = over.wide(at)
        has_successor = (inside(at[axis] + 1, over.x.sizes[axis]) for axis in over.folded)
        is_last = all_of(~test for test in has_successor)
        return where(is_last, element, nan_if_infinite(element))

    return over.mean(term)


@rule(aten.var.correction, aten.var_mean.correction)
def _variance(p: LoopProgram, out: Ref, x: IndexedView, dims: Any, correction: Any, keepdim: bool) -> None:
    over = reducing(p, x, dims)
    wide = computed_in(x.dtype)
    mean = _running_mean(over) if p.operator == "var_mean" else over.mean(over.wide)
    squares = variance_about(over, mean, 1)
    freedom = (scalar(over.count, wide) - scalar(1 if correction is None else correction, wide)).apply(Op.MAXIMUM, 0)
    over.assign(out, lambda at: squares(at) / freedom)
    if p.operator == "var_mean":
        over.assign(outputs_of(p)[1], mean)


def _arg_extreme(kind: Fold, p: LoopProgram, out: Ref, x: IndexedView, dim: int | None, keepdim: bool) -> None:
    """The first place of the extreme. A NaN beats every number."""
    over = reducing(p, x, dim)
    best = over.fold(kind, over.wide)
    sizes = [x.sizes[axis] for axis in over.folded]
    dtype = torch.int32 if isinstance(over.count, int) and over.count < 2**31 else torch.int64

    def candidate(at: Indices) -> Value:
        place = index_value(flatten([at[axis] for axis in over.folded], sizes), dtype)
        return where(over.wide(at).eq(best(at)) | over.wide(at).is_nan(), place, greatest(dtype))

    *values, places = outputs_of(p)
    over.assign(places, over.fold(Fold.MIN, candidate))
    if values:  # `max` and `min` give the extreme too, and `argmax` and `argmin` do not.
        over.assign(values[0], best)


rule(aten.argmax.default, aten.max.dim)(functools.partial(_arg_extreme, Fold.MAX))
rule(aten.argmin.default, aten.min.dim)(functools.partial(_arg_extreme, Fold.MIN))


def _may_miss_the_extreme(call: Call) -> bool:
    is_narrow = call.first.dtype in (torch.bool, torch.int8, torch.uint8, torch.int16)
    return call.on_floats or call.named["dim"] is None or is_narrow


generated_in_parts(
    aten.linalg_vector_norm, aten.logsumexp, aten.std, aten.std_mean, aten.all, aten.aminmax, aten.nansum
)
generated_in_parts(aten.count_nonzero, aten.trace)
when_empty(WhenEmpty.RIGHT, aten.sum)
when_empty(WhenEmpty.GIVES_EMPTY, aten.mean, aten.amax, aten.amin, aten.var)
onnx_fault("may pass over a NaN", aten.argmax, aten.argmin, when=_may_miss_the_extreme)
onnx_fault(
    "rounds integers, and makes an infinity finite",
    aten.amax,
    aten.amin,
    aten.max,
    aten.min,
    when=lambda call: "other" not in call.named,
)
onnx_fault("makes an infinity finite", aten.linalg_vector_norm, when=lambda call: abs(call.named["ord"]) == math.inf)
onnx_fault("makes an infinity a NaN", aten.logsumexp)
onnx_fault("is 0 for no elements", aten.mean, aten.var, aten.var_mean, when=lambda call: 0 in call.first.sizes)
onnx_fault(
    "rounds integers", aten.sum, aten.prod, when=lambda call: not call.gives_floats and call.first.dtype != torch.bool
)
