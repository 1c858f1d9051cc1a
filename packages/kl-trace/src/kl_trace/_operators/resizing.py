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

from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._compat.torch_api import suggest_memory_format
from kl_trace._generate.index import Index, Lookup, of
from kl_trace._generate.ops import Fold, Op
from kl_trace._generate.program import IndexedView, Indices, LoopProgram, Unsupported
from kl_trace._generate.values import Value, computed_in, constant, index_value, scalar, where
from kl_trace._ir.operators import onnx_fault, rule, traces_function
from kl_trace._ir.tape import Ref
from kl_trace._sizes.arithmetic import ceil_div, plain
from kl_trace._sizes.symbols import Size

aten = torch.ops.aten


@traces_function("interpolate")
def _interpolate(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Call `F.interpolate` with our own linear and nearest resizing patched in."""
    with Patches() as patches:
        for target in targets.LINEAR_RESIZES:
            patches.wrap(target, _linear)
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


def _linear(
    original: Callable[..., Any], x: Tensor, counts: Any, corners: bool, factors: Sequence[float] | None
) -> Any:
    """Linear resizing, as a weighted sum. PyTorch's decomposition subtracts neighbours, which makes infinities NaN."""
    if not x.is_floating_point():
        return original(x, counts, corners, factors)
    sizes = x.shape[2:]
    wide = torch.promote_types(x.dtype, torch.float32)
    counts = counts or _scaled(sizes, factors or ())

    def number(value: Any) -> Tensor:
        return x.new_full((), value, dtype=wide)

    # PyTorch copies where a size stays: on the CPU along each such axis, and on the GPU only if all sizes do.
    stays = [number(size) == number(count) for size, count in zip(sizes, counts, strict=True)]
    if x.is_cuda:
        all_stay = functools.reduce(torch.logical_and, stays)
        stays = [all_stay] * len(stays)
    taps = []
    for axis, (size, count) in enumerate(zip(sizes, counts, strict=True)):
        result = torch.arange(count, device=x.device).to(wide).view(-1, *[1] * (len(sizes) - axis - 1))
        if corners:
            place = result * (number(size - 1) / number(count - 1).maximum(number(1)))
        else:
            step = number(1 / factors[axis]) if factors else number(size) / number(count)
            place = ((result + 0.5) * step - 0.5).relu()
        place = torch.where(stays[axis], result, place)
        lower = place.long().clamp(max=size - 1)
        upper = torch.where(stays[axis], lower, (lower + 1).clamp(max=size - 1))
        taps.append((lower, upper, (place - lower).minimum(number(1))))

    def blend(*chosen: Tensor) -> Tensor:
        if len(chosen) == len(taps):
            return torch.ops.aten._unsafe_index(x, [None, None, *chosen]).to(wide)  # type: ignore[no-any-return]
        lower, upper, share = taps[len(chosen)]
        return blend(*chosen, lower) * (1 - share) + blend(*chosen, upper) * share

    return blend().to(x.dtype).contiguous(memory_format=suggest_memory_format(x))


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

onnx_fault(
    "ignores the scale factor",
    aten._upsample_bilinear2d_aa,
    aten._upsample_bicubic2d_aa,
    when=lambda call: call.on_floats,
)
