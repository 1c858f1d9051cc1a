"""Reductions, norms, softmax and scans."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kl_trace._generate.casts import convert
from kl_trace._generate.index import ZERO, flatten, loops, of, unflatten
from kl_trace._generate.ops import Fold, Op
from kl_trace._generate.program import Element, IndexedView, Indices, LoopProgram
from kl_trace._generate.rules.elementwise import exp
from kl_trace._generate.rules.registry import rule
from kl_trace._generate.sizes import floor_div, plain, volume
from kl_trace._generate.templates.rowwise import Scan
from kl_trace._generate.values import (
    TemplateResult,
    Value,
    all_of,
    computed_in,
    greatest,
    index_value,
    inside,
    scalar,
    where,
)
from kl_trace._ir.tape import Operation, Ref

aten = torch.ops.aten


@dataclass(frozen=True)
class _Over:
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

    def fold(self, kind: Fold, term: Callable[[Indices], Value], *, nans: bool = True) -> Callable[[Indices], Value]:
        """Fold `term` over the folded axes. Both `term` and the function that is returned take indices into `x`."""
        x, kept, folded = self.x, self.kept, self.folded

        def element(outer: Indices, inner: Indices) -> Value:
            placed = dict(zip((*kept, *folded), (*outer, *inner), strict=True))
            return term([placed[axis] for axis in range(x.rank)])

        strided = x.ref is not None and all(x.ref.strides[axis] != 1 for axis in folded)
        # The pixels of an image are far apart too if it is likely to lie channels-last.
        strided |= x.buffer.follows and x.rank > 2 and min(folded, default=0) > 1 and len(folded) == x.rank - 2
        outer, inner = ([x.sizes[axis] for axis in axes] for axes in (kept, folded))
        result = self.p.fold(kind, outer, inner, element, strided=strided, nans=nans)
        return lambda at: result.at([at[axis] for axis in kept])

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


def _over(p: LoopProgram, x: IndexedView, dims: Any) -> _Over:
    """A fold of `x` over `dims`, or over all axes if none is given. They go in the order that they have in memory."""
    if isinstance(dims, int):
        dims = [dims]
    axes = sorted({dim % x.rank for dim in dims or range(x.rank)} if x.rank else ())
    if x.ref is not None and p.operator not in ("argmax", "argmin"):
        strides = x.ref.strides
        axes.sort(key=lambda axis: -p.target.largest(strides[axis]))
    return _Over(p, x, tuple(axes))


def _dims(p: LoopProgram) -> Any:
    assert isinstance(p.event, Operation)
    return p.event.arguments.get("dim")


def _outputs(p: LoopProgram) -> tuple[Ref | None, ...]:
    assert isinstance(p.event, Operation)
    return p.event.outputs


def _plain(kind: Fold, p: LoopProgram, out: Ref, x: IndexedView, *_: Any) -> None:
    over = _over(p, x, _dims(p))
    over.assign(out, over.fold(kind, lambda at: convert(x.at(at), out.dtype).widened()))


rule(aten.sum.default, aten.sum.dim_IntList)(functools.partial(_plain, Fold.SUM))
rule(aten.prod.default, aten.prod.dim_int)(functools.partial(_plain, Fold.PROD))
rule(aten.amax.default, aten.max.default)(functools.partial(_plain, Fold.MAX))
rule(aten.amin.default, aten.min.default)(functools.partial(_plain, Fold.MIN))


@rule(aten.any.default, aten.any.dim, aten.any.dims)
def _any(p: LoopProgram, out: Ref, x: IndexedView, *_: Any) -> None:
    over = _Over(p, x, ()) if _dims(p) in ([], ()) else _over(p, x, _dims(p))
    found = over.fold(Fold.MAX, lambda at: x.at(at).to(torch.bool).to(torch.int32))
    over.assign(out, lambda at: found(at) > 0)


@rule(aten.mean.default, aten.mean.dim)
def _mean(p: LoopProgram, out: Ref, x: IndexedView, *_: Any) -> None:
    over = _over(p, x, _dims(p))
    over.assign(out, over.mean(lambda at: convert(x.at(at), computed_in(out.dtype))))


def _variance_about(over: _Over, mean: Element, freedom: Any = None) -> Element:
    """The variance about a known mean. A second pass over the elements cancels no digits."""

    def squared_distance(at: Indices) -> Value:
        centred = over.wide(at) - mean(at)
        return centred * centred

    return over.mean(squared_distance, freedom)


def _nan_if_infinite(value: Value) -> Value:
    """Turn an infinite mean into NaN, as PyTorch does, since it updates a mean by each element's distance from it."""
    return value.apply(Op.FMA, 0, value)


def _running_mean(over: _Over) -> Element:
    """The mean as PyTorch's `var_mean` has it: an infinity makes it NaN, unless that is the last element."""

    def term(at: Indices) -> Value:
        element = over.wide(at)
        has_successor = (inside(at[axis] + 1, over.x.sizes[axis]) for axis in over.folded)
        is_last = all_of(~test for test in has_successor)
        return where(is_last, element, _nan_if_infinite(element))

    return over.mean(term)


@rule(aten.var.correction, aten.var_mean.correction)
def _variance(p: LoopProgram, out: Ref, x: IndexedView, dims: Any, correction: Any, keepdim: bool) -> None:
    over = _over(p, x, dims)
    wide = computed_in(x.dtype)
    mean = _running_mean(over) if p.operator == "var_mean" else over.mean(over.wide)
    squares = _variance_about(over, mean, 1)
    freedom = (scalar(over.count, wide) - scalar(1 if correction is None else correction, wide)).apply(Op.MAXIMUM, 0)
    over.assign(out, lambda at: squares(at) / freedom)
    if p.operator == "var_mean":
        over.assign(_outputs(p)[1], mean)


def _arg_extreme(kind: Fold, p: LoopProgram, out: Ref, x: IndexedView, dim: int | None, keepdim: bool) -> None:
    """The first place of the extreme. A NaN beats every number."""
    over = _over(p, x, dim)
    best = over.fold(kind, over.wide)
    sizes = [x.sizes[axis] for axis in over.folded]
    dtype = torch.int32 if isinstance(over.count, int) and over.count < 2**31 else torch.int64

    def candidate(at: Indices) -> Value:
        place = index_value(flatten([at[axis] for axis in over.folded], sizes), dtype)
        return where(over.wide(at).eq(best(at)) | over.wide(at).is_nan(), place, greatest(dtype))

    *values, places = _outputs(p)
    over.assign(places, over.fold(Fold.MIN, candidate))
    if values:  # `max` and `min` give the extreme too, and `argmax` and `argmin` do not.
        over.assign(values[0], best)


rule(aten.argmax.default, aten.max.dim)(functools.partial(_arg_extreme, Fold.MAX))
rule(aten.argmin.default, aten.min.dim)(functools.partial(_arg_extreme, Fold.MIN))


@rule(aten._softmax.default, aten._log_softmax.default)
def _softmax(p: LoopProgram, out: Ref, x: IndexedView, dim: int, half_to_float: bool) -> None:
    over = _over(p, x, dim)
    top = over.fold(Fold.MAX, over.wide, nans=False)  # The sum spreads a NaN.
    total = over.fold(Fold.SUM, lambda at: exp(over.wide(at) - top(at)))
    if p.operator == "softmax":
        p.assign(out, lambda at: exp(over.wide(at) - top(at)) * (1 / total(at)))
    else:
        p.assign(out, lambda at: over.wide(at) - top(at) - total(at).apply(Op.LOG))


def _scaled(value: Value, weight: IndexedView | None, bias: IndexedView | None, at: Indices) -> Value:
    value = value if weight is None else value * convert(weight.at(at), value.dtype)
    return value if bias is None else value + convert(bias.at(at), value.dtype)


@rule(aten.native_layer_norm.default)
def _layer_norm(
    p: LoopProgram,
    out: Ref,
    x: IndexedView,
    shape: Sequence[Any],
    weight: IndexedView | None,
    bias: IndexedView | None,
    eps: float,
) -> None:
    first = x.rank - len(shape)
    over = _Over(p, x, tuple(range(first, x.rank)))
    mean = over.mean(over.wide)
    variance = _variance_about(over, mean)

    def spread(at: Indices) -> Value:
        return (variance(at) + eps).apply(Op.RSQRT)

    p.assign(out, lambda at: _scaled((over.wide(at) - mean(at)) * spread(at), weight, bias, at[first:]))
    _, mean_out, spread_out = _outputs(p)
    over.assign(mean_out, lambda at: _nan_if_infinite(mean(at)))
    over.assign(spread_out, spread)


@rule(aten.native_group_norm.default)
def _group_norm(
    p: LoopProgram, out: Ref, x: IndexedView, weight: IndexedView | None, bias: IndexedView | None, *settings: Any
) -> None:
    """Each channel is summed first, which reads memory in order whether the channels come first or last."""
    groups, eps = settings[-2:]
    pixels = _Over(p, x, tuple(range(2, x.rank)))
    members = floor_div(x.sizes[1], groups)
    count = scalar(plain(pixels.count * members), computed_in(x.dtype))

    def group_mean(term: Callable[[Indices], Value]) -> IndexedView:
        sums = pixels.fold(Fold.SUM, term)

        def channel_sum(at: Indices, member: Indices) -> Value:
            return sums([at[0], at[1] * members + member[0]])

        total = p.fold(Fold.SUM, [x.sizes[0], groups], [members], channel_sum)
        return p.define(total.sizes, lambda at: total.at(at) / count)

    def centred(at: Indices) -> Value:
        return pixels.wide(at) - mean.at([at[0], at[1] // members])

    mean = group_mean(pixels.wide)
    variance = group_mean(lambda at: centred(at) * centred(at))
    spread = p.define(variance.sizes, lambda at: (variance.at(at) + eps).apply(Op.RSQRT))

    def normalised(at: Indices) -> Value:
        return _scaled(centred(at) * spread.at([at[0], at[1] // members]), weight, bias, at[1:2])

    def scaled_and_shifted(at: Indices) -> Value:
        """PyTorch's own form. It cancels more digits, and an infinite weight can make it NaN."""
        group = [at[0], at[1] // members]
        scale = _scaled(spread.at(group), weight, None, at[1:2])
        return pixels.wide(at).apply(Op.FMA, scale, _scaled(-mean.at(group) * scale, None, bias, at[1:2]))

    p.assign(out, normalised if weight is None or _is_a_finite_weight(weight) else scaled_and_shifted)
    p.assign(_outputs(p)[1], lambda at: _nan_if_infinite(mean.at(at)))
    p.assign(_outputs(p)[2], spread.at)


def _is_a_finite_weight(view: IndexedView) -> bool:
    contents = view.tensor()
    return contents is not None and bool(contents.isfinite().all())


def _scan(kind: Fold, p: LoopProgram, out: Ref, x: IndexedView, dim: int, *_: Any) -> None:
    over = _over(p, x, dim)
    kept = [x.sizes[axis] for axis in over.kept]
    if over.count == 1 or 0 in x.sizes:
        p.assign(out, x.at)
        return
    (along,) = over.folded
    row, column = loops([volume(kept), over.count])
    at = list(unflatten(of(row), kept))
    term = convert(x.at([*at[:along], of(column), *at[along:]]), out.dtype).widened()
    scan = Scan(kind, row, column, term, transposes=x.ref is not None and x.ref.strides[along] != 1)

    def element(at: Indices) -> Value:
        line = flatten([at[axis] for axis in over.kept], kept)
        return TemplateResult(term.dtype, scan, (line, at[along]))

    p.assign(out, element)


rule(aten.cumsum.default)(functools.partial(_scan, Fold.SUM))
rule(aten.cumprod.default)(functools.partial(_scan, Fold.PROD))
rule(aten.logcumsumexp.default, aten._logcumsumexp.default)(functools.partial(_scan, Fold.LOGSUMEXP))
