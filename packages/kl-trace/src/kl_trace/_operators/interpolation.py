"""Linear and nearest resizing, as PyTorch's kernels compute them. Its decompositions differ from those."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._compat.torch_api import suggest_memory_format


def interpolate(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Call `F.interpolate` with our own resizing functions patched in.

    A rewrite would come too late: PyTorch decomposes the call before the recorder sees it.
    """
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
