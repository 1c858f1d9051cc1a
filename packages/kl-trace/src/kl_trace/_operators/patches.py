"""`F.unfold`, which lays an image's windows side by side, and `F.fold`, which adds them up again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kl_trace._generate.index import flatten, unflatten
from kl_trace._generate.ops import Fold
from kl_trace._generate.program import IndexedView, Indices, LoopProgram, Unsupported
from kl_trace._generate.values import Value, all_of, inside
from kl_trace._ir.operators import rule, traced_as
from kl_trace._ir.tape import Ref
from kl_trace._operators.arguments import per_axis
from kl_trace._sizes.arithmetic import ceil_div, floor_div, plain
from kl_trace._sizes.symbols import Size

aten = torch.ops.aten


@dataclass(frozen=True)
class _Axis:
    """One axis of the image, of `size` pixels, with the settings of its windows."""

    size: Size
    taps: int
    dilation: int
    pad: int
    stride: int

    @property
    def windows(self) -> Size:
        reach = self.dilation * (self.taps - 1) + 1
        return plain(floor_div(plain(self.size + 2 * self.pad - reach), self.stride) + 1)


def _axes(sizes: Sequence[Size], settings: Sequence[Any]) -> list[_Axis]:
    if not all(isinstance(number, int) for part in settings for number in part):
        raise Unsupported
    return [_Axis(*parts) for parts in zip(sizes, *(per_axis(part, 2) for part in settings), strict=True)]


@rule(aten.im2col.default)
def _unfold(p: LoopProgram, out: Ref, x: IndexedView, *settings: Any) -> None:
    axes = _axes(x.sizes[-2:], settings)

    def element(at: Indices) -> Value:
        channel, *taps = unflatten(at[-2], [x.sizes[-3], *(axis.taps for axis in axes)])
        windows = unflatten(at[-1], [axis.windows for axis in axes])
        pixel = [
            window * axis.stride + tap * axis.dilation - axis.pad
            for axis, window, tap in zip(axes, windows, taps, strict=True)
        ]
        return x.at([*at[:-2], channel, *pixel], all_of(map(inside, pixel, x.sizes[-2:])))

    p.assign(out, element)


@rule(aten.col2im.default)
def _fold(p: LoopProgram, out: Ref, x: IndexedView, sizes: Any, *settings: Any) -> None:
    """Each pixel sums the windows that cover it, so nothing is scattered."""
    axes = _axes(out.sizes[-2:], settings)
    # With no dilation, only each `stride`-th tap can lie on a pixel.
    counts = [ceil_div(axis.taps, axis.stride) if axis.dilation == 1 else axis.taps for axis in axes]

    def term(at: Indices, steps: Indices) -> Value:
        taps, windows, tests = [], [], []
        for axis, pixel, step in zip(axes, at[-2:], steps, strict=True):
            if axis.dilation == 1:
                last_window, first_tap = (pixel + axis.pad).divide(axis.stride)
                tap = first_tap + step * axis.stride
                window = last_window - step
            else:
                tap = step
                lead = axis.taps * axis.dilation  # So many further windows keep the dividend from being negative.
                window, rest = (pixel + axis.pad + lead * axis.stride - tap * axis.dilation).divide(axis.stride)
                window -= lead
                tests.append(inside(rest, 1))
            taps.append(tap)
            windows.append(window)
            tests += [inside(tap, axis.taps), inside(window, axis.windows)]
        row = flatten([at[-3], *taps], [out.sizes[-3], *(axis.taps for axis in axes)])
        place = flatten(windows, [axis.windows for axis in axes])
        exists = all_of([*tests, inside(row, x.sizes[-2]), inside(place, x.sizes[-1])])
        return x.at([*at[:-3], row, place], exists).widened()

    p.assign(out, p.fold(Fold.SUM, out.sizes, counts, term, unroll=16).at)


@traced_as(aten.unfold_backward.default)
def _overlap_add(windows: Tensor, sizes: Sequence[Any], dim: int, size: int, step: int) -> Any:
    """The sum of overlapping windows along one axis, as in `istft`. It is a fold of images with one row.

    PyTorch's own decomposition may make one scatter for each of a window's `size` elements.
    """
    if not sizes or windows.ndim != len(sizes) + 1 or not windows.is_floating_point():
        return NotImplemented
    dim %= len(sizes)
    if windows.shape[dim] != (sizes[dim] - size) // step + 1:
        return NotImplemented
    columns = windows.movedim(dim, -1)
    sums = aten.col2im(columns.reshape(-1, *columns.shape[-2:]), [1, sizes[dim]], [1, size], [1, 1], [0, 0], [1, step])
    return sums.reshape(*columns.shape[:-2], sizes[dim]).movedim(-1, dim).expand(sizes).contiguous()
