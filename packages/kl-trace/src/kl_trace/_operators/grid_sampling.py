"""`grid_sample` of an image or a volume, as lookups: in a generated kernel, or in other operators.

PyTorch decomposes it for images only, and there a tap outside reads the first pixel at a weight of 0, which spreads
that pixel's NaN or infinity along every border. PyTorch's kernels differ at coordinates that are not finite, so
these follow the one that eager runs.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kl_trace._capture.tensor_math import widened
from kl_trace._generate.index import ZERO, Lookup, of
from kl_trace._generate.ops import Op
from kl_trace._generate.program import IndexedView, Indices, LoopProgram
from kl_trace._generate.values import Value, computed_in, constant, scalar, where
from kl_trace._ir.operators import WhenEmpty, decomposes, rule, traced_as, when_empty
from kl_trace._ir.tape import Ref
from kl_trace._operators.sampling import (
    assign_samples,
    cubic_shares,
    has_vectors_of_channels,
    is_channels_last,
    weighted,
)
from kl_trace._sizes.arithmetic import plain, volume

aten = torch.ops.aten

_SAMPLERS = aten.grid_sampler_2d.default, aten.grid_sampler_3d.default
_NEAREST, _CUBIC = 1, 2  # PyTorch's numbers for `mode`. 0 is linear.
_ZEROS, _REFLECTION = 0, 2  # Its numbers for `padding_mode`. 1 repeats the border.

_ON_VALUES = SimpleNamespace(
    abs=lambda x: x.apply(Op.ABS),
    floor=lambda x: x.apply(Op.FLOOR),
    fmod=lambda x, y: x.apply(Op.FMOD, y),
    isnan=Value.is_nan,
    minimum=lambda x, y: x.apply(Op.MINIMUM, y),
    ones_like=lambda x: constant(1, x.dtype),
    relu=lambda x: x.apply(Op.MAXIMUM, 0),
    round=lambda x: x.apply(Op.RINT),
    where=where,
)
"""The functions of `torch` that `_Sampler` calls, for the generator's values."""


@dataclass(frozen=True)
class _Corner:
    """A pixel that a point reads, and its share. If the pixel is not `inside` the source, it counts as 0."""

    places: Sequence[Any]
    inside: Any
    share: Any


@dataclass(frozen=True)
class _Sampler:
    """Finds the pixels that a point reads. It computes with tensors if `math` is `torch`, and else with values."""

    math: Any
    mode: int
    padding: int
    aligns_corners: bool
    on_cpu: bool
    rank: int

    def corners(self, coordinates: Sequence[Any], lasts: Sequence[Any]) -> Iterator[_Corner]:
        """The pixels of a point. Each axis has a coordinate in -1..1, and a last position."""
        # A coordinate that is not finite has NaN for its shares. Some of PyTorch's kernels apply those to the padding.
        is_by_cudnn = self.aligns_corners and self.padding == _ZEROS
        weighs_padding = self.mode == _CUBIC or (self.rank == 2 and (self.on_cpu or is_by_cudnn))
        for corner in itertools.product(*map(self._taps, coordinates, lasts)):
            places, shares = zip(*corner, strict=True)
            tests = [(place >= 0) & (place < last + 1) for place, last in zip(places, lasts, strict=True)]
            safe = [self.math.where(test, place, 0) for test, place in zip(tests, places, strict=True)]
            inside, share = reduce(operator.and_, tests), reduce(operator.mul, shares)
            yield _Corner(safe, inside, share if weighs_padding else self.math.where(inside, share, 0))

    def _taps(self, coordinate: Any, last: Any) -> list[tuple[Any, Any]]:
        """The positions that a coordinate reads along an axis, each with its share."""
        place = (coordinate + 1) * 0.5 * last if self.aligns_corners else ((coordinate + 1) * (last + 1) - 1) * 0.5
        if self.mode == _CUBIC:
            lower = self.math.floor(place)
            shares = enumerate(cubic_shares(place - lower), start=-1)
            return [(self._padded(lower + step, last), share) for step, share in shares]
        place = self._padded(place, last)
        if self.mode == _NEAREST:
            return [(self.math.round(place), self.math.ones_like(place))]
        lower = self.math.floor(place)
        return [(lower, lower + 1 - place), (lower + 1, place - lower)]

    def _padded(self, place: Any, last: Any) -> Any:
        """The position that `place` stands for. A NaN stands for the first, but in a volume on the CPU for the last."""
        math = self.math
        if self.padding == _ZEROS:
            return place
        if self.padding == _REFLECTION:
            margin, span = (0.0, math.where(last > 0, last, 1)) if self.aligns_corners else (0.5, last + 1)
            folded = math.fmod(math.abs(place + margin), span * 2)
            place = math.minimum(folded, span * 2 - folded) - margin
        nan_place = last if self.on_cpu and self.rank == 3 else 0
        return math.where(~math.isnan(place), math.minimum(math.relu(place), last), nan_place)


@decomposes(*_SAMPLERS, when=lambda call, goal: not goal.generates)
def _sample(source: Tensor, grid: Tensor, mode: int, padding: int, corners: bool) -> Tensor:
    sizes = source.shape[2:]
    sampler = _Sampler(torch, mode, padding, corners, on_cpu=not source.is_cuda, rank=len(sizes))
    coordinates = widened(grid)[:, None].unbind(-1)[::-1]
    channel = torch.arange(source.shape[1], device=source.device).view(-1, *[1] * len(sizes))
    batch = torch.arange(source.shape[0], device=source.device).view(-1, 1, *[1] * len(sizes))
    terms: list[Tensor] = []
    for corner in sampler.corners(coordinates, [coordinates[0].new_full((), size - 1) for size in sizes]):
        value = widened(aten._unsafe_index(source, [batch, channel, *(place.long() for place in corner.places)]))
        terms.append(torch.where(corner.inside, value, 0) * corner.share)
    return reduce(torch.add, terms).to(source.dtype)


@rule(*_SAMPLERS)
def _sample_in_a_kernel(
    p: LoopProgram, out: Ref, source: IndexedView, grid: IndexedView, mode: int, padding: int, corners: bool
) -> None:
    sizes = source.sizes[2:]
    sampler = _Sampler(_ON_VALUES, mode, padding, corners, on_cpu=p.target.device.type == "cpu", rank=len(sizes))
    wide = computed_in(source.dtype)
    whole = torch.int32 if all(p.target.interval(size)[1] < 2**31 for size in sizes) else torch.int64
    pixel = source.at
    channels_last = is_channels_last(source)
    # Scattered reads are far cheaper as vectors. That pays for a copy, unless the points are few.
    has_many_points = 4 * p.target.example(volume(out.sizes[2:])) >= p.target.example(volume(sizes))
    if (
        not channels_last
        and has_vectors_of_channels(source)
        and p.target.example(out.sizes[1]) >= 8
        and has_many_points
    ):
        channels_last = True
        moved = p.define(
            [source.sizes[0], *sizes, source.sizes[1]], lambda at: source.at([at[0], at[-1], *at[1:-1]]), now=True
        )
        moved.buffer.keeps_order = True

        def pixel(indices: Indices, mask: Value | None = None) -> Value:
            return moved.at([indices[0], *indices[2:], indices[1]], mask)

    def element(at: Indices) -> Value:
        coordinates = [grid.at([at[0], *at[2:], ZERO + axis]).to(wide) for axis in reversed(range(len(sizes)))]
        taps = []
        for corner in sampler.corners(coordinates, [scalar(plain(size - 1), wide) for size in sizes]):
            places = (of(Lookup(place.to(whole), size)) for place, size in zip(corner.places, sizes, strict=True))
            taps.append((pixel([*at[:2], *places], corner.inside).to(wide), corner.share))
        return weighted(taps)

    assign_samples(p, out, element, channels_last=channels_last, same_places=False)


when_empty(WhenEmpty.GIVES_EMPTY, *_SAMPLERS)


@traced_as(aten.cudnn_grid_sampler.default)
def _sample_as_cudnn(image: Tensor, grid: Tensor) -> Any:
    """On a GPU, `grid_sample` calls this if it is bilinear, pads with zeros and aligns the corners."""
    return aten.grid_sampler_2d(image, grid, interpolation_mode=0, padding_mode=0, align_corners=True)
