"""Interpolation with antialiasing: each element is a weighted mean of a window, whose width follows the scale."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from kl_trace._generate.index import Index, Lookup, of
from kl_trace._generate.ops import Fold, Op
from kl_trace._generate.program import IndexedView, Indices, LoopProgram, Unsupported
from kl_trace._generate.rules.registry import rule
from kl_trace._generate.sizes import ceil_div, plain
from kl_trace._generate.values import Value, computed_in, constant, index_value, scalar, where
from kl_trace._ir.tape import Ref
from kl_trace._sizes.symbols import Size

aten = torch.ops.aten


@dataclass(frozen=True)
class _Filter:
    """An interpolation's filter. `weight` takes a distance, and is 0 from `radius` on."""

    radius: int
    weight: Callable[[Value], Value]


def _triangle(distance: Value) -> Value:
    return where(distance < 1, 1 - distance, 0)


def _cubic(distance: Value) -> Value:
    """Keys' kernel, with a slope of -0.5 at a distance of 1."""
    near = (distance * 1.5 - 2.5) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * -0.5
    return where(distance < 1, near, where(distance < 2, far, 0))


def _step(size: Size, count: Size, corners: bool, factor: float | None, dtype: torch.dtype) -> Value:
    """How far apart two results lie in the source. A given `factor` counts, and not the sizes that it led to."""
    if corners:
        gaps = scalar(plain(count - 1), dtype)
        return where(gaps > 0, scalar(plain(size - 1), dtype) / gaps, 0)
    return constant(1 / factor, dtype) if factor else scalar(size, dtype) / scalar(count, dtype)


def _most_taps(radius: int, size: Size, count: Size, corners: bool, factor: float | None) -> Size:
    """An upper bound of the number of elements in one window."""
    if factor and not corners:
        return 2 * math.ceil(radius * max(1 / factor, 1)) + 1
    # With corners, the step is (size - 1) / (count - 1), which is below twice size / count.
    reach = 2 * size if corners else size
    return plain(2 * radius * ceil_div(plain(reach), count) + 1)


def _along(
    p: LoopProgram, x: IndexedView, axis: int, count: Size, kind: _Filter, corners: bool, factor: float | None
) -> IndexedView:
    """Resample one axis of `x` to `count` elements."""
    size = x.sizes[axis]
    wide = computed_in(x.dtype)
    step = _step(size, count, corners, factor, wide)
    stretch = step.apply(Op.MAXIMUM, 1)
    taps = _most_taps(kind.radius, size, count, corners, factor)
    # On the CPU, PyTorch passes over an axis that keeps its size.
    skipped = scalar(size, torch.int64).eq(scalar(count, torch.int64)) if p.target.device.type == "cpu" else None

    def tap(result: Index, number: Index) -> tuple[Value, Value, Value]:
        """A tap's place in the source, whether the window has it, and its weight before normalising."""
        centre = step * (index_value(result, wide) + 0.5)
        reach = stretch * kind.radius
        place = (centre - reach + 0.5).to(torch.int64).apply(Op.MAXIMUM, 0) + index_value(number)
        counts = place < (centre + reach + 0.5).to(torch.int64).apply(Op.MINIMUM, scalar(size, torch.int64))
        weight = kind.weight(((place.to(wide) - centre + 0.5) / stretch).apply(Op.ABS))
        if skipped is not None:
            place = where(skipped, index_value(result), place)
            counts = where(skipped, index_value(number).eq(0), counts)
            weight = where(skipped, constant(1, wide), weight)
        return place, counts, where(counts, weight, 0)

    def term(at: Indices, within: Indices) -> Value:
        place, counts, weight = tap(at[axis], within[0])
        return x.at([*at[:axis], of(Lookup(place, size)), *at[axis + 1 :]], counts).widened() * weight

    weights = p.fold(Fold.SUM, [count], [taps], lambda at, within: tap(at[0], within[0])[2])
    total = p.fold(Fold.SUM, [*x.sizes[:axis], count, *x.sizes[axis + 1 :]], [taps], term)

    def mean(at: Indices) -> Value:
        mass = weights.at([at[axis]])
        return total.at(at) / where(mass.ne(0), mass, 1)

    return p.define(total.sizes, mean)


def _resample(
    kind: _Filter, p: LoopProgram, out: Ref, x: IndexedView, sizes: Sequence[Size], corners: bool, *factors: float
) -> None:
    if not x.dtype.is_floating_point:
        raise Unsupported
    for axis in (3, 2):
        x = _along(p, x, axis, out.sizes[axis], kind, corners, factors[axis - 2])
    p.assign(out, x.at)


rule(aten._upsample_bilinear2d_aa.default)(functools.partial(_resample, _Filter(1, _triangle)))
rule(aten._upsample_bicubic2d_aa.default)(functools.partial(_resample, _Filter(2, _cubic)))
