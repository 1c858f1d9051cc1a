"""Has PyTorch's inverse real Fourier transforms ignore on a GPU what its manual says that they ignore.

A real signal has no imaginary part at the frequency 0, nor at half its length. The CPU's kernel and a bundle ignore any
that a spectrum has there, as a vocoder's does. cuFFT lets them leak into the result, at some lengths.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kl_trace._compat.torch_api import OpOverload, TorchDispatchMode

aten = torch.ops.aten


_INVERSE_TRANSFORMS = ("fft_irfft", "fft_hfft", "istft")


class RealSpectra(TorchFunctionMode):
    """While this mode is active, an inverse real transform gets zeros for the parts that it should ignore."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_inverse = getattr(func, "__name__", "").startswith(_INVERSE_TRANSFORMS)
        with _Clearing() if is_inverse else contextlib.nullcontext():  # type: ignore[no-untyped-call]
            return func(*args, **(kwargs or {}))


class _Clearing(TorchDispatchMode):
    """Clears those parts at the operator that all these functions end in."""

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not aten._fft_c2r.default:
            return result
        spectrum, (*others, last), normalization, length = args
        spectrum = aten._fft_c2c(spectrum, others, normalization, False) if others else spectrum.clone()
        for frequency in (0, length // 2) if length % 2 == 0 else (0,):
            spectrum.select(last, frequency).imag.zero_()
        return result.copy_(func(spectrum, [last], normalization, length))
