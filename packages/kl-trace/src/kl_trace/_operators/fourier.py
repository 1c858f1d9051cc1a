"""Fourier transforms, as short sums of products that the generator fuses.

A fixed length is split into its factors, as Cooley and Tukey do. Each prime factor, and a dynamic length, is one sum.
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
from kl_trace._ir.operators import decomposes, generating, on_complex, own_operator
from kl_trace._sizes.symbols import size_of

aten = torch.ops.aten

Parts = Sequence[Tensor]
"""The real part, and the imaginary one if there is any."""

_RADIX = 32
_LONGEST_SUM = 4096


def _roots(like: Tensor, rows: int, columns: int, length: int, sign: int) -> Pair:
    """exp(sign 2πi jk / length). The angle is kept within half a turn, where it has the most digits."""
    j, k = (torch.arange(count, device=like.device) for count in (rows, columns))
    steps = (j[:, None] * k + length // 2) % length - length // 2
    angle = steps.to(like.dtype) / like.new_full((), length) * (sign * 2 * math.pi)
    return angle.cos(), angle.sin()


def _first_factor(length: Any) -> int | None:
    """The largest factor up to the radix, or else the least above it. None if the length is not to be split."""
    if not isinstance(fixed := size_of(length), int) or fixed <= _RADIX:
        return None
    candidates = (*range(_RADIX, 1, -1), *range(_RADIX + 1, math.isqrt(fixed) + 1))
    return next((factor for factor in candidates if fixed % factor == 0), None)


def _along_last_axis(z: Parts, sign: int) -> Parts:
    length = z[0].shape[-1]
    if (rows := _first_factor(length)) is None:
        if length > _LONGEST_SUM:
            raise refusal(
                f"takes a Fourier transform whose length is dynamic, or has a prime factor, above {_LONGEST_SUM}",
                "Pad it to a fixed length with small factors.",
            )
        lines = [part[..., None, :] for part in z]
        roots = _roots(z[0], length, length, length, sign)
        terms = times(lines, roots) if len(z) == 2 else [lines[0] * root for root in roots]
        return [part.sum(-1) for part in terms]
    columns = length // rows
    z = _along_last_axis([part.unflatten(-1, (rows, columns)).mT for part in z], sign)
    z = _along_last_axis([part.mT for part in times(z, _roots(z[0], columns, rows, length, sign))], sign)
    return [part.mT.flatten(-2) for part in z]


def _by_pytorch(z: Parts, sign: int) -> list[Tensor]:
    whole = torch.complex(*z) if len(z) == 2 else z[0]
    found = torch.fft.fft(whole) if sign < 0 else torch.fft.ifft(whole, norm="forward")
    return [part.contiguous() for part in parts(found)]


_FOURIER = own_operator(
    "fourier(Tensor[] parts, int sign) -> Tensor[]",
    _by_pytorch,
    lambda z, sign: [z[0].new_empty(z[0].shape) for _ in range(2)],
)
"""The transform along the last axis, with no normalisation. It gives the real and the imaginary part."""
decomposes(_FOURIER, when=generating)(_along_last_axis)


def _transform(z: Parts, axes: Sequence[int], normalization: int, sign: int) -> Parts:
    """The Fourier transform of `z` along `axes`. `sign` is -1 for the forward transform, and 1 for the inverse.

    `normalization` is 0 for none, 1 to divide by the root of each length, and 2 to divide by the length.
    """
    z = [widened(part) for part in z]
    for axis in axes:
        scale = z[0].new_full((), z[0].shape[axis]) ** (-normalization / 2)
        found = _FOURIER([part.movedim(axis, -1) for part in z], sign)
        z = [part.movedim(-1, axis) * scale for part in found]
    return z


@on_complex(aten._fft_c2c)
def _complex_to_complex(
    result: torch.dtype, z: Tensor, axes: Sequence[int], normalization: int, forward: bool
) -> Parts:
    return _transform(parts(z), axes, normalization, -1 if forward else 1)


@on_complex(aten._fft_r2c)
def _real_to_complex(result: torch.dtype, x: Tensor, axes: Sequence[int], normalization: int, onesided: bool) -> Parts:
    *others, last = axes
    kept = x.shape[last] // 2 + 1 if onesided else x.shape[last]
    real, imaginary = (part.narrow(last, 0, kept) for part in _transform([x], [last], normalization, -1))
    # A frequency that is its own mirror image is exactly real. Rounding would leave its angle at π or -π by chance.
    frequency = torch.arange(kept, device=x.device).view(-1, *[1] * (x.ndim - 1 - last % x.ndim))
    imaginary = torch.where(2 * frequency % x.shape[last] == 0, 0.0, imaginary)
    return _transform((real, imaginary), others, normalization, -1)


@on_complex(aten._fft_c2r)
def _complex_to_real(result: torch.dtype, z: Tensor, axes: Sequence[int], normalization: int, length: int) -> Tensor:
    """The missing half mirrors the given one, so in the real part each frequency with a mirror image counts twice."""
    *others, last = axes
    kept = length // 2 + 1
    frequency = torch.arange(kept, device=z.device)
    copies = 1 + (2 * frequency % length != 0)
    real, imaginary = (
        aten.constant_pad_nd(part.movedim(last, -1)[..., :kept] * copies, [0, length - kept])
        for part in _transform(parts(z), others, normalization, 1)
    )
    return _transform((real, imaginary), [-1], normalization, 1)[0].movedim(-1, last)
