"""Integers that are ordered as the elements of a tensor are, for the families that compare or sort."""

from __future__ import annotations

import math

import torch

from kl_trace._generate.ops import Op
from kl_trace._generate.values import Value, bitcast, greatest, where

_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}


def ordered_key(element: Value, *, least: bool) -> Value:
    """An integer that grows with the element, or falls with it if the `least` is to win. NaN is above all."""
    wide = element.widened()
    if not wide.dtype.is_floating_point:
        return ~wide if least else wide
    ordered = mirror_negatives(bitcast(_BITS[wide.dtype], -wide if least else wide))
    return where(wide.is_nan(), greatest(ordered.dtype), ordered)


def key_bits(dtype: torch.dtype) -> int:
    """How many bits, with the sign, the `short_key` of an element of this type needs."""
    if dtype.itemsize >= 4:
        return 8 * dtype.itemsize
    if dtype.is_floating_point:  # The sign and the exponent are those of float32.
        return 9 - round(math.log2(torch.finfo(dtype).eps))
    bits = 8 * dtype.itemsize
    return bits if dtype.is_signed else bits + 1


def short_key(key: Value, dtype: torch.dtype) -> Value:
    """The `ordered_key` of an element of `dtype`, without the low bits that a narrow float does not have."""
    if dtype.is_floating_point and dtype.itemsize < 4:
        return key.apply(Op.SHIFT_RIGHT, 32 - key_bits(dtype))
    return key


def mirror_negatives(bits: Value) -> Value:
    """Reverse the order of negative floats' bits, which count upwards as the floats fall. It is its own inverse."""
    return where(bits < 0, bits.apply(Op.XOR, greatest(bits.dtype)), bits)
