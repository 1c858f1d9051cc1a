"""`grid_sample` of a volume, as lookups. PyTorch has a decomposition for images only."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from kl_trace._capture.compositions import composes, widened

_NEAREST = 1
_ZEROS, _REFLECTION = 0, 2


def _place(coordinate: Tensor, size: int, padding: int, corners: bool) -> Tensor:
    """From -1..1 to a position along an axis of `size`."""
    last = coordinate.new_full((), size - 1)
    place = (coordinate + 1) / 2 * last if corners else ((coordinate + 1) * (last + 1) - 1) / 2
    if padding == _REFLECTION:
        margin, span = (0.0, last + (last == 0)) if corners else (0.5, last + 1)
        folded = (place + margin).abs().fmod(2 * span)
        place = torch.minimum(folded, 2 * span - folded) - margin
    return place if padding == _ZEROS else place.relu().minimum(last)


@composes(torch.ops.aten.grid_sampler_3d.default)
def _sample(volume: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    taps = []
    for size, coordinate in zip(volume.shape[2:], reversed(widened(grid).unbind(-1)), strict=True):
        place = _place(coordinate[:, None], size, padding, corners)
        lower = place.round() if mode == _NEAREST else place.floor()
        shares = [torch.ones_like(place)] if mode == _NEAREST else [lower + 1 - place, place - lower]
        taps.append([(lower + step, share, size) for step, share in enumerate(shares)])
    batch = torch.arange(volume.shape[0], device=volume.device).view(-1, 1, 1, 1, 1)
    channel = torch.arange(volume.shape[1], device=volume.device).view(-1, 1, 1, 1)
    total = None
    for corner in itertools.product(*taps):
        inside = [(place >= 0) & (place < size) for place, _, size in corner]
        indices = [torch.where(ok, place, 0).long() for ok, (place, _, _) in zip(inside, corner, strict=True)]
        value = widened(torch.ops.aten._unsafe_index(volume, [batch, channel, *indices]))
        term = torch.where(inside[0] & inside[1] & inside[2], value * (corner[0][1] * corner[1][1] * corner[2][1]), 0)
        total = term if total is None else total + term
    assert total is not None
    return total.to(volume.dtype)
