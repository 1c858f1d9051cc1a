"""What resizing and `grid_sample` share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from kl_trace._generate.index import ZERO, flatten, loops, of, unflatten
from kl_trace._generate.ops import Op
from kl_trace._generate.program import Element, IndexedView, Indices, LoopProgram
from kl_trace._generate.templates.sampling import Sampling
from kl_trace._generate.values import TemplateResult, Value
from kl_trace._ir.tape import Ref
from kl_trace._sizes.arithmetic import known_factor, volume
from kl_trace._sizes.symbols import Size

_SHARPNESS = -0.75  # The parameter `a` of cubic convolution, as PyTorch sets it.
_FEWEST_IN_A_VECTOR = 4  # Channels are loaded as vectors only if their number is a multiple of this.


def cubic_shares(fraction: Any) -> list[Any]:
    """The weights of the four taps of a cubic, for a tensor or a value.

    They are written in factors, so that one near 0 keeps its digits.
    """

    def two_taps(distance: Any, rest: Any) -> list[Any]:
        return [distance * _SHARPNESS * rest * rest, rest * (distance + 1 - distance * (_SHARPNESS + 2) * distance)]

    return [*two_taps(fraction, 1 - fraction), *reversed(two_taps(1 - fraction, fraction))]


def weighted(taps: Sequence[tuple[Value, Value]]) -> Value:
    """The sum of each value times its share."""
    total = taps[0][0] * taps[0][1]
    for value, share in taps[1:]:
        total = value.apply(Op.FMA, share, total)
    return total


def has_vectors_of_channels(x: IndexedView) -> bool:
    """Whether a kernel could load several of a pixel's channels at once, if `x` were channels-last."""
    return known_factor(x.sizes[1]) % _FEWEST_IN_A_VECTOR == 0


def is_channels_last(x: IndexedView) -> bool:
    """Whether `x` is, or probably will be, channels-last, with channels that can be loaded as vectors."""
    return has_vectors_of_channels(x) and (x.buffer.follows or (x.ref is not None and x.ref.strides[1] == 1))


def sampled(sizes: Sequence[Size], element: Element, *, channels_last: bool, same_places: bool) -> Element:
    """`element` of a batch of images with these `sizes`, as the `Sampling` template computes it.

    With `same_places`, all images are read at the same places. Then they can count as channels of one image.
    """
    as_one = same_places and not channels_last
    images, channels = (1, volume(sizes[:2])) if as_one else sizes[:2]
    image, channel, point = loops([images, channels, volume(sizes[2:])])
    plane = unflatten(of(channel), sizes[:2]) if as_one else (of(image), of(channel))
    value = element([*plane, *unflatten(of(point), sizes[2:])])
    kernel = Sampling(image, channel, point, value, channels_last=channels_last)

    def result(at: Indices) -> Value:
        which = (ZERO, flatten(at[:2], sizes[:2])) if as_one else at[:2]
        indices = {image: which[0], channel: which[1], point: flatten(at[2:], sizes[2:])}
        return TemplateResult(value.dtype, kernel, tuple(indices[axis] for axis in kernel.axes))

    return result


def assign_samples(p: LoopProgram, out: Ref, element: Element, *, channels_last: bool, same_places: bool) -> None:
    """Give `out` the `sampled` elements. It is channels-last too, if only generated kernels see it."""
    if 0 in out.sizes:
        return
    p.assign(out, sampled(out.sizes, element, channels_last=channels_last, same_places=same_places))
    p.buffer(out.storage).follows = channels_last
