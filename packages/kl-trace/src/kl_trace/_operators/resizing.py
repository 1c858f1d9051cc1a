"""`F.interpolate`, as PyTorch's kernels compute it. Its decompositions differ from those.

With antialiasing, each element is a weighted mean of a window, whose width follows the scale.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kl_trace._capture.tensor_math import widened
from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._compat.torch_api import suggest_memory_format
from kl_trace._generate.index import ZERO, Index, Lookup, of
from kl_trace._generate.ops import Fold, Op
from kl_trace._generate.program import IndexedView, Indices, LoopProgram, Unsupported
from kl_trace._generate.values import Value, computed_in, constant, index_value, scalar, where
from kl_trace._ir.operators import WhenEmpty, decomposes, onnx_fault, own_operator, rule, traces_function, when_empty
from kl_trace._ir.tape import Ref
from kl_trace._operators.arguments import replaced
from kl_trace._operators.sampling import assign_samples, cubic_shares, is_channels_last, sampled, weighted
from kl_trace._sizes.arithmetic import ceil_div, plain
from kl_trace._sizes.symbols import Size

aten = torch.ops.aten

_MAX_UNROLLED = 48  # A window of more taps is a loop.


@traces_function("interpolate")
def _interpolate(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Call `F.interpolate` with our own resizing patched in."""
    with Patches() as patches:
        for target in targets.LINEAR_RESIZES:
            patches.wrap(target, functools.partial(_blend, False))
        patches.wrap(targets.CUBIC_RESIZE, functools.partial(_blend, True))
        for group, offset in ((targets.NEAREST_RESIZES, 0.0), (targets.EXACT_NEAREST_RESIZES, 0.5)):
            for target in group:
                patches.wrap(target, functools.partial(_nearest, offset))
        return function(*args, **kwargs)


def _scaled(sizes: Sequence[int], factors: Sequence[float]) -> list[Any]:
    return [torch.sym_int(size * factor) for size, factor in zip(sizes, factors, strict=True)]


def _whole_factors(x: Tensor, offset: float) -> tuple[int, ...]:
    """The whole factors for which some of PyTorch's kernels have a shortcut.

    Such a kernel ignores the given factor if the sizes come out as with a whole one. So with a factor of 1.1 it copies
    an axis of 5 pixels, where the other kernels repeat the first pixel and drop the last.
    """
    if x.is_cuda:
        return (1,) if x.ndim == 4 else ()
    return () if offset or x.ndim == 3 else (1, 2)


def _takes_shortcuts(x: Tensor, counts: Sequence[Any]) -> Tensor | bool:
    """Whether eager runs a kernel with the shortcuts of `_whole_factors`.

    The CPU has one for small images, and for channels-last tensors with 4 or more channels.
    """
    if x.is_cuda:
        return True
    if suggest_memory_format(x) != torch.contiguous_format and x.shape[1] >= 4:
        return True
    return x.ndim == 4 and x.new_full((), sum(counts), dtype=torch.int64) <= 128


def _nearest(
    offset: float, original: Callable[..., Any], x: Tensor, counts: Any, factors: Sequence[float] | None
) -> Any:
    """Nearest resizing by factors.

    PyTorch's decomposition derives its step from a size. That step is rounded twice, and can pick a pixel's neighbour.
    """
    if not factors:
        return original(x, counts, factors)
    sizes = x.shape[2:]
    chosen = []
    counts = _scaled(sizes, factors)
    for axis, (size, count, factor) in enumerate(zip(sizes, counts, factors, strict=True)):
        result = torch.arange(count, device=x.device).view(-1, *[1] * (len(sizes) - axis - 1))
        place = ((result.float() + offset) * (1 / factor)).long().clamp(max=size - 1)
        for whole in _whole_factors(x, offset):
            if isinstance(factor, torch.SymFloat) or whole < factor < whole + 1:
                is_whole = result.new_full((), size * whole) == result.new_full((), count)
                place = torch.where(is_whole & _takes_shortcuts(x, counts), result // whole, place)
        chosen.append(place)
    has_few_channels = x.is_cuda and len(sizes) == 2 and x.shape[1] < 4
    layout = torch.contiguous_format if has_few_channels else suggest_memory_format(x)
    return torch.ops.aten._unsafe_index(x, [None, None, *chosen]).contiguous(memory_format=layout)


def _blend(
    is_cubic: bool, original: Callable[..., Any], x: Tensor, counts: Any, corners: bool, factors: Sequence[float] | None
) -> Any:
    """Linear or cubic resizing, as a weighted sum. PyTorch's linear one subtracts neighbours, so infinities get NaN."""
    if not x.is_floating_point():
        return original(x, counts, corners, factors)
    sizes = x.shape[2:]
    wide = torch.promote_types(x.dtype, torch.float32)
    counts = counts or _scaled(sizes, factors or ())

    def number(value: Any) -> Tensor:
        return x.new_full((), value, dtype=wide)

    # PyTorch copies where a size stays: on the GPU if all sizes do, and on the CPU along each such axis, if linear.
    stays = [number(size) == number(count) for size, count in zip(sizes, counts, strict=True)]
    if x.is_cuda:
        all_stay = functools.reduce(torch.logical_and, stays)
        stays = [all_stay] * len(stays)
    elif is_cubic:
        stays = [torch.zeros_like(each) for each in stays]
    places, shares = [], []
    for axis, (size, count) in enumerate(zip(sizes, counts, strict=True)):
        result = torch.arange(count, device=x.device).to(wide)
        if corners:
            place = result * (number(size - 1) / number(count - 1).maximum(number(1)))
        else:
            step = number(1 / factors[axis]) if factors else number(size) / number(count)
            place = (result + 0.5) * step - 0.5
        place = torch.where(stays[axis], result, place if is_cubic else place.relu())
        lower = place.floor().long().clamp(max=size - 1)
        fraction = (place - lower).minimum(number(1))
        steps = torch.arange(*((-1, 3) if is_cubic else (0, 2)), device=x.device)[:, None]
        places.append((lower + torch.where(stays[axis], 0, steps)).clamp(min=0).clamp(max=size - 1))
        shares.append(torch.stack(cubic_shares(fraction) if is_cubic else [1 - fraction, fraction]))
    return _RESAMPLE(x, places, shares)


def _axis_by_axis(x: Tensor, places: Sequence[Tensor], shares: Sequence[Tensor]) -> Tensor:
    found = widened(x)
    for axis in reversed(range(2, x.ndim)):
        later = [1] * (x.ndim - 1 - axis)
        taps = zip(places[axis - 2].unbind(), shares[axis - 2].unbind(), strict=True)
        terms = (aten._unsafe_index(found, [*[None] * axis, place]) * share.view(-1, *later) for place, share in taps)
        found = functools.reduce(torch.add, terms)
    return found.to(x.dtype).contiguous(memory_format=suggest_memory_format(x))


def _empty_resampled(x: Tensor, places: Sequence[Tensor], shares: Sequence[Tensor]) -> Tensor:
    shape = (*x.shape[:2], *(each.shape[1] for each in places))
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=suggest_memory_format(x))


_RESAMPLE = own_operator(
    "resample(Tensor x, Tensor[] places, Tensor[] shares) -> Tensor", _axis_by_axis, _empty_resampled
)
"""Weighted sums along each axis after the channels.

Each axis has its `places` and their `shares`, with a row for each tap and a column for each result. All places must be
in range.
"""
decomposes(_RESAMPLE, when=lambda call, goal: not goal.generates)(_axis_by_axis)
when_empty(WhenEmpty.GIVES_EMPTY, _RESAMPLE)


@rule(_RESAMPLE)
def _all_axes_at_once(
    p: LoopProgram, out: Ref, x: IndexedView, places: Sequence[IndexedView], shares: Sequence[IndexedView]
) -> None:
    def blend(at: Indices, chosen: Indices) -> Value:
        axis = len(chosen)
        if axis == len(places):
            return x.at([*at[:2], *chosen]).widened()
        taps = []
        for tap in range(places[axis].sizes[0]):
            entry = [ZERO + tap, at[2 + axis]]
            place = of(Lookup(places[axis].at(entry), x.sizes[2 + axis]))
            taps.append((blend(at, [*chosen, place]), shares[axis].at(entry)))
        return weighted(taps)

    assign_samples(p, out, lambda at: blend(at, []), channels_last=is_channels_last(x), same_places=True)


@dataclass(frozen=True)
class _Filter:
    """An interpolation's filter. `weight` takes a distance, and is 0 from `radius` on."""

    radius: int
    weight: Callable[[Value], Value]


@dataclass(frozen=True)
class _Tap:
    """One tap of a window: its `place` in the source, whether it `counts`, and its `weight` before normalising."""

    place: Value
    counts: Value
    weight: Value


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
    p: LoopProgram,
    x: IndexedView,
    axis: int,
    count: Size,
    kind: _Filter,
    corners: bool,
    factor: float | None,
    channels_last: bool,
) -> IndexedView:
    """Resample one axis of `x` to `count` elements. The taps' places and shares are written as tables first."""
    size = x.sizes[axis]
    wide = computed_in(x.dtype)
    step = _step(size, count, corners, factor, wide)
    stretch = step.apply(Op.MAXIMUM, 1)
    taps = _most_taps(kind.radius, size, count, corners, factor)
    # On the CPU, PyTorch passes over an axis that keeps its size.
    skipped = scalar(size, torch.int64).eq(scalar(count, torch.int64)) if p.target.device.type == "cpu" else None

    def tap(result: Index, number: Index) -> _Tap:
        centre = step * (index_value(result, wide) + 0.5)
        reach = stretch * kind.radius
        place = (centre - reach + 0.5).to(torch.int64).apply(Op.MAXIMUM, 0) + index_value(number)
        counts = place < (centre + reach + 0.5).to(torch.int64).apply(Op.MINIMUM, scalar(size, torch.int64))
        weight = kind.weight(((place.to(wide) - centre + 0.5) / stretch).apply(Op.ABS))
        if skipped is not None:
            place = where(skipped, index_value(result), place)
            counts = where(skipped, index_value(number).eq(0), counts)
            weight = where(skipped, constant(1, wide), weight)
        return _Tap(place, counts, where(counts, weight, 0))

    def place_or_none(at: Indices) -> Value:
        found = tap(at[1], at[0])
        return where(found.counts, found.place, -1)

    def share(at: Indices) -> Value:
        mass = masses.at([at[1]])
        return tap(at[1], at[0]).weight / where(mass.ne(0), mass, 1)

    masses = p.fold(Fold.SUM, [count], [taps], lambda at, within: tap(at[0], within[0]).weight)
    shares = p.define([taps, count], share, now=True)
    places = p.define([taps, count], place_or_none, now=True)

    def factors(at: Indices, number: Index) -> tuple[Value, Value]:
        place = places.at([number, at[axis]])
        value = x.at(replaced(at, axis, of(Lookup(place, size))), place >= 0)
        return value.widened(), shares.at([number, at[axis]])

    sizes = replaced(x.sizes, axis, count)
    if not isinstance(taps, int) or taps > _MAX_UNROLLED:
        return p.fold(Fold.SUM, sizes, [taps], lambda at, within: weighted([factors(at, within[0])]))

    def element(at: Indices) -> Value:
        return weighted([factors(at, ZERO + number) for number in range(taps)])

    found = p.define(sizes, sampled(sizes, element, channels_last=channels_last, same_places=True))
    found.buffer.follows = channels_last
    return found


def _antialias(
    kind: _Filter, p: LoopProgram, out: Ref, x: IndexedView, sizes: Sequence[Size], corners: bool, *factors: float
) -> None:
    if not x.dtype.is_floating_point:
        raise Unsupported
    if 0 in out.sizes:
        return
    channels_last = is_channels_last(x)
    for axis in (3, 2):
        x = _along(p, x, axis, out.sizes[axis], kind, corners, factors[axis - 2], channels_last)
    p.assign(out, x.at)


rule(aten._upsample_bilinear2d_aa.default)(functools.partial(_antialias, _Filter(1, _triangle)))
rule(aten._upsample_bicubic2d_aa.default)(functools.partial(_antialias, _Filter(2, _cubic)))

onnx_fault(
    "ignores the scale factor",
    aten._upsample_bilinear2d_aa,
    aten._upsample_bicubic2d_aa,
    when=lambda call: call.on_floats,
)
