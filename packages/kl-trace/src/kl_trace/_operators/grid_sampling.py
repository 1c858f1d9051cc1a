"""`grid_sample` of an image or a volume, as lookups.

PyTorch decomposes it for images only, and there a tap outside reads the first pixel at a weight of 0, which spreads
that pixel's NaN or infinity along every border. PyTorch's kernels differ at coordinates that are not finite, so
these follow the one that eager runs.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from kl_trace._capture.tensor_math import widened
from kl_trace._ir.operators import decomposes, traced_as

aten = torch.ops.aten

_NEAREST, _CUBIC = 1, 2
_ZEROS, _REFLECTION = 0, 2
_SHARPNESS = -0.75


@dataclass(frozen=True)
class _Axis:
    """An axis of the source, whose positions end at `last`.

    Unless the padding is zeros, a coordinate that is NaN reads the position `nan_place`.
    """

    last: Tensor
    padding: int
    corners: bool
    nan_place: Tensor | int

    def padded(self, place: Tensor) -> Tensor:
        """The position that `place` stands for."""
        if self.padding == _ZEROS:
            return place
        if self.padding == _REFLECTION:
            if self.corners:
                margin = 0.0
                span = self.last + (self.last == 0)
            else:
                margin = 0.5
                span = self.last + 1
            folded = (place + margin).abs().fmod(2 * span)
            place = torch.minimum(folded, 2 * span - folded) - margin
        return torch.where(place.isnan(), self.nan_place, place.relu().minimum(self.last))


def _cubic_shares(fraction: Tensor) -> list[Tensor]:
    """The weights of the four taps of a cubic. They are written in factors, so that one near 0 keeps its digits."""

    def two_taps(distance: Tensor, rest: Tensor) -> list[Tensor]:
        return [_SHARPNESS * distance * rest * rest, rest * (1 + distance - (_SHARPNESS + 2) * distance * distance)]

    return [*two_taps(fraction, 1 - fraction), *reversed(two_taps(1 - fraction, fraction))]


def _taps(coordinate: Tensor, axis: _Axis, mode: int) -> list[tuple[Tensor, Tensor]]:
    """The positions that a coordinate in -1..1 reads along an axis, each with its share."""
    place = (coordinate + 1) / 2 * axis.last if axis.corners else ((coordinate + 1) * (axis.last + 1) - 1) / 2
    if mode == _CUBIC:
        lower = place.floor()
        shares = enumerate(_cubic_shares(place - lower), start=-1)
        return [(axis.padded(lower + step), share) for step, share in shares]
    place = axis.padded(place)
    if mode == _NEAREST:
        return [(place.round(), torch.ones_like(place))]
    lower = place.floor()
    return [(lower, lower + 1 - place), (lower + 1, place - lower)]


@decomposes(aten.grid_sampler_2d.default, aten.grid_sampler_3d.default)
def _sample(source: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    sizes = source.shape[2:]
    coordinates = reversed(widened(grid)[:, None].unbind(-1))
    is_cpu_image = not source.is_cuda and len(sizes) == 2
    is_cpu_volume = not source.is_cuda and len(sizes) == 3
    axes = []
    for size, along in zip(sizes, coordinates, strict=True):
        last = along.new_full((), size - 1)
        axes.append(_taps(along, _Axis(last, padding, corners, nan_place=last if is_cpu_volume else 0), mode))
    channel = torch.arange(source.shape[1], device=source.device).view(-1, *[1] * len(sizes))
    batch = torch.arange(source.shape[0], device=source.device).view(-1, 1, *[1] * len(sizes))
    # A coordinate that is not finite has NaN for its shares. Some of PyTorch's kernels apply those to the padding.
    is_by_cudnn = len(sizes) == 2 and corners and padding == _ZEROS
    weighs_padding = mode == _CUBIC or is_cpu_image or is_by_cudnn
    terms: list[Tensor] = []
    for corner in itertools.product(*axes):
        places, shares = zip(*corner, strict=True)
        inside = [(place >= 0) & (place < size) for place, size in zip(places, sizes, strict=True)]
        indices = [torch.where(ok, place, 0).long() for ok, place in zip(inside, places, strict=True)]
        value = widened(aten._unsafe_index(source, [batch, channel, *indices]))
        is_inside = reduce(torch.logical_and, inside)
        share = reduce(torch.mul, shares)
        if weighs_padding:
            terms.append(torch.where(is_inside, value, 0) * share)
        else:
            terms.append(torch.where(is_inside, value * share, 0))
    return reduce(torch.add, terms).to(source.dtype)


@traced_as(aten.cudnn_grid_sampler.default)
def _sample_as_cudnn(image: Tensor, grid: Tensor) -> Any:
    """On a GPU, `grid_sample` calls this if it is bilinear, pads with zeros and aligns the corners."""
    return aten.grid_sampler_2d(image, grid, interpolation_mode=0, padding_mode=0, align_corners=True)
