"""Fourier transforms.

One kernel does a fixed length of up to 8,192 with small factors. Any other fixed length is split into two factors, as
Cooley and Tukey do. A large prime becomes a convolution of a longer length, and a dynamic length is a plain sum.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kl_trace._capture.complex_numbers import Pair, parts, times
from kl_trace._capture.tensor_math import widened
from kl_trace._example.origin import refusal
from kl_trace._generate.index import flatten, loops, of, unflatten
from kl_trace._generate.program import IndexedView, Indices, LoopProgram
from kl_trace._generate.templates.fourier import Fourier, radices_of
from kl_trace._generate.values import TemplateResult, Value
from kl_trace._ir.operators import decomposes, generating, on_complex, own_operator, rule
from kl_trace._ir.tape import Ref
from kl_trace._sizes.arithmetic import next_power_of_2, volume
from kl_trace._sizes.symbols import size_of

aten = torch.ops.aten

Parts = Sequence[Tensor]
"""The real part, and the imaginary one if there is any."""

_LONGEST_SUM = 4096  # The greatest dynamic length. Such a transform is a plain sum, whose time is quadratic.


def _by_pytorch(z: Parts, axis: int, sign: int, kept: int, width: int) -> Tensor:
    whole = torch.complex(*z) if len(z) == 2 else z[0]
    found = torch.fft.fft(whole, dim=axis) if sign < 0 else torch.fft.ifft(whole, dim=axis, norm="forward")
    return torch.stack(parts(found.narrow(axis, 0, kept))[:width], -1).contiguous()


def _empty_result(z: Parts, axis: int, sign: int, kept: int, width: int) -> Tensor:
    return z[0].new_empty(*z[0].shape[:axis], kept, *z[0].shape[axis + 1 :], width)


_FOURIER = own_operator(
    "fourier(Tensor[] parts, int axis, int sign, SymInt kept, int width) -> Tensor", _by_pytorch, _empty_result
)
"""The first `kept` frequencies of the transform along `axis`, with no normalisation.

`sign` is -1 for the forward transform, and 1 for the inverse. The result has a further, last axis of the size `width`,
for its real part and, if that is 2, its imaginary one.
"""


@rule(_FOURIER)
def _in_one_kernel(p: LoopProgram, out: Ref, z: Sequence[IndexedView], axis: int, sign: int, *_: Any) -> None:
    others = [*z[0].sizes[:axis], *z[0].sizes[axis + 1 :]]
    line, frequency, part, position = loops([volume(others), out.sizes[axis], out.sizes[-1], z[0].sizes[axis]])
    if 0 in others:
        return
    place = list(unflatten(of(line), others))
    place.insert(axis, of(position))
    kernel = Fourier((line, frequency, part), position, [each.at(place) for each in z], sign)

    def element(at: Indices) -> Value:
        which = flatten([*at[:axis], *at[axis + 1 : -1]], others)
        return TemplateResult(out.dtype, kernel, (which, at[axis], at[-1]))

    p.assign(out, element)


@decomposes(_FOURIER, when=generating)
def _in_steps(z: Parts, axis: int, sign: int, kept: int, width: int) -> Any:
    """Split a transform that one kernel cannot do into shorter ones, or into plain operators."""
    length = size_of(z[0].shape[axis])
    if not isinstance(length, int):
        return _as_sum(z, axis, sign, kept, width)
    if radices_of(length):
        return NotImplemented
    rows = next((factor for factor in range(math.isqrt(length), 1, -1) if length % factor == 0), None)
    if rows is None:
        return _as_convolution(z, axis, sign, kept, width)
    columns = length // rows
    first = _FOURIER([part.unflatten(axis, (rows, columns)) for part in z], axis, sign, rows, 2)
    later = [1] * (z[0].ndim - axis - 1)
    roots = [root.view(rows, columns, *later) for root in _roots(first, rows, columns, length, sign)]
    second = _FOURIER(times(first.unbind(-1), roots), axis + 1, sign, math.ceil(kept / rows), width)
    return second.transpose(axis, axis + 1).flatten(axis, axis + 1).narrow(axis, 0, kept)


def _as_convolution(z: Parts, axis: int, sign: int, kept: int, width: int) -> Tensor:
    """Bluestein's method: jk is (j² + k² - (k - j)²) / 2, so the transform is a convolution between two chirps."""
    length = z[0].shape[axis]
    padded = next_power_of_2(length + kept - 1)
    later = z[0].ndim - axis - 1

    def chirp(steps: Tensor, turn: int) -> list[Tensor]:
        angle = (steps * steps % (2 * length)).double() * (turn * math.pi / length)
        return [part.to(z[0].dtype).view(-1, *[1] * later) for part in (angle.cos(), angle.sin())]

    places = torch.arange(padded, device=z[0].device)
    inward = chirp(places[:length], sign)
    signal = times(z, inward) if len(z) == 2 else [z[0] * part for part in inward]
    signal = [aten.constant_pad_nd(part, [0, 0] * later + [0, padded - length]) for part in signal]
    filters = [part / padded for part in chirp(torch.where(places < kept, places, padded - places), -sign)]
    spectra = _FOURIER(signal, axis, -1, padded, 2).unbind(-1), _FOURIER(filters, 0, -1, padded, 2).unbind(-1)
    convolved = _FOURIER(times(*spectra), axis, 1, kept, 2).unbind(-1)
    return torch.stack(times(convolved, chirp(places[:kept], sign))[:width], -1)


def _as_sum(z: Parts, axis: int, sign: int, kept: int, width: int) -> Tensor:
    length = z[0].shape[axis]
    if length > _LONGEST_SUM:
        raise refusal(
            f"takes a Fourier transform whose length is dynamic and above {_LONGEST_SUM}",
            "Pad it to a fixed length.",
        )
    lines = [part.movedim(axis, -1)[..., None, :] for part in z]
    roots = _roots(z[0], kept, length, length, sign)
    terms = times(lines, roots) if len(z) == 2 else [lines[0] * root for root in roots]
    return torch.stack([part.sum(-1).movedim(-1, axis) for part in terms[:width]], -1)


def _roots(like: Tensor, rows: int, columns: int, length: int, sign: int) -> Pair:
    """exp(sign 2πi jk / length). The angle is kept within half a turn, where it has the most digits."""
    j, k = (torch.arange(count, device=like.device) for count in (rows, columns))
    steps = (j[:, None] * k + length // 2) % length - length // 2
    angle = steps.to(like.dtype) / like.new_full((), length) * (sign * 2 * math.pi)
    return angle.cos(), angle.sin()


def _along(z: Parts, axis: int, normalization: int, sign: int, *, kept: int | None = None, width: int = 2) -> Tensor:
    """`_FOURIER`, normalised: `normalization` is 1 to divide by the root of the length, and 2 by the length."""
    length = z[0].shape[axis]
    kept = length if kept is None else kept
    found: Tensor = _FOURIER([widened(part) for part in z], axis % z[0].ndim, sign, kept, width)
    return found * found.new_full((), length) ** (-normalization / 2) if normalization else found


def _transform(pairs: Tensor, axes: Sequence[int], normalization: int, sign: int) -> Tensor:
    """The transform along each of `axes`. The last axis of `pairs` and of the result has the two parts."""
    for axis in axes:
        pairs = _along(pairs.unbind(-1), axis, normalization, sign)
    return pairs


def _pairs(z: Tensor) -> Tensor:
    return torch.stack(parts(z), -1) if z.is_conj() else torch.view_as_real(z)


@on_complex(aten._fft_c2c)
def _complex_to_complex(
    result: torch.dtype, z: Tensor, axes: Sequence[int], normalization: int, forward: bool
) -> Tensor:
    found = _transform(_pairs(z), axes, normalization, -1 if forward else 1)
    return torch.view_as_complex(found.to(result.to_real(), copy=not axes))


@on_complex(aten._fft_r2c)
def _real_to_complex(result: torch.dtype, x: Tensor, axes: Sequence[int], normalization: int, onesided: bool) -> Tensor:
    *others, last = axes
    length = x.shape[last]
    kept = length // 2 + 1 if onesided else length
    found = _along([x], last, normalization, -1, kept=kept)
    # A frequency that is its own mirror image is exactly real. Rounding would leave its angle at π or -π by chance.
    frequency = torch.arange(kept, device=x.device).view(-1, *[1] * (x.ndim - last % x.ndim))
    is_imaginary = torch.arange(2, device=x.device) == 1
    found = torch.where(((frequency == 0) | (2 * frequency == length)) & is_imaginary, 0.0, found)
    return torch.view_as_complex(_transform(found, others, normalization, -1).to(result.to_real()))


@on_complex(aten._fft_c2r)
def _complex_to_real(result: torch.dtype, z: Tensor, axes: Sequence[int], normalization: int, length: int) -> Tensor:
    """The inverse transform of a one-sided spectrum, as in `irfft`.

    The missing half mirrors the given one, so in the real part each frequency with a mirror image counts twice.
    """
    *others, last = axes
    last %= z.ndim
    kept = length // 2 + 1
    frequency = torch.arange(kept, device=z.device).view(-1, *[1] * (z.ndim - 1 - last))
    is_own_mirror = (frequency == 0) | (2 * frequency == length)
    real, imaginary = _transform(_pairs(z), others, normalization, 1).narrow(last, 0, kept).unbind(-1)
    weighted = torch.where(is_own_mirror, real, 2 * real), torch.where(is_own_mirror, 0.0, 2 * imaginary)
    pads = [0, 0] * (z.ndim - 1 - last) + [0, length - kept]
    return _along([aten.constant_pad_nd(part, pads) for part in weighted], last, normalization, 1, width=1)[..., 0]
