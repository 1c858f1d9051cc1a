"""Casts that give PyTorch's results, where Triton's own would differ."""

from __future__ import annotations

import torch

from kl_trace._generate.ops import Op
from kl_trace._generate.values import Constant, Value, bitcast, where

_SATURATES = not torch.tensor(1e4).to(torch.float8_e4m3fn).float().isnan().item()
"""Whether this PyTorch turns a number that is too large for float8_e4m3fn into that type's greatest, and not NaN."""
_WRAPS_FROM = {torch.uint8: torch.int64, torch.int8: torch.int32, torch.int16: torch.int32}
"""For each narrow integer type, the wider one to which PyTorch casts a float first. So 300.0 becomes 44 in uint8."""


def convert(value: Value, dtype: torch.dtype) -> Value:
    """Cast as PyTorch does. Triton's cast saturates on the way to float8, and goes there only from floats."""
    if value.dtype == dtype or isinstance(value, Constant):
        return value.to(dtype)
    if value.dtype.is_floating_point and value.dtype.itemsize < 4:
        value = value.widened()
    if dtype.is_floating_point and dtype.itemsize < 4:
        value = value.to(torch.float32)
    if dtype in _WRAPS_FROM and value.dtype.is_floating_point:
        value = value.to(_WRAPS_FROM[dtype])
    if dtype == torch.float8_e4m3fn and not _SATURATES:
        # The type's greatest number is 448, and anything up to 464 is rounded to it.
        value = where(value.apply(Op.ABS) <= 464, value, float("nan"))
    if dtype == torch.float8_e5m2:
        # This type is the high byte of a float16, so that has the bits of an infinity of the right sign.
        infinity = bitcast(torch.int16, (value * float("inf")).to(torch.float16)).apply(Op.SHIFT_RIGHT, 8)
        overflows = value.apply(Op.ABS) >= 61440  # Halfway from the type's greatest number, 57344, to 2^16.
        bits = where(overflows, infinity.to(torch.int8), bitcast(torch.int8, value.to(dtype)))
        return bitcast(dtype, bits)
    return value.to(dtype)
