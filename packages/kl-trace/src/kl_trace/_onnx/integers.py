"""Exact forms of the integer operators that ONNX Runtime computes in float64. They wrap around as PyTorch's do.

A reduction keeps its one node where its numbers are known to be small.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kl_core import TraceError
from kl_trace._onnx.builder import Builder
from kl_trace._onnx.dag import Value
from kl_trace._onnx.magnitude import largest_count, largest_size, magnitude
from kl_trace._sizes.symbols import product

_EXACT, _DIGIT = 2**53, 2**21
_MAX_FACTORS = 2**16


@dataclass(frozen=True)
class Call:
    """`apply(data, **changed_attributes)` adds the operator itself, with its other inputs."""

    data: Value
    other: Value | None
    attributes: dict[str, Any]
    apply: Callable[..., Value]


def _split(g: Builder, value: Value, base: int = _DIGIT) -> tuple[Value, Value]:
    """The quotient, rounded towards zero, and the rest."""
    high = g.each("Div", value, base)
    return high, g.op("Sub", value, g.each("Mul", high, base), shape=value.shape)


def _join(g: Builder, high: Value, low: Value) -> Value:
    return g.op("Add", g.each("Mul", high, _DIGIT), low, shape=low.shape)


def _sum(g: Builder, call: Call) -> Value:
    """Three digits, each of which has room for 2**32 terms."""
    largest = magnitude(g, call.data) * largest_count(g, call.data)
    if largest <= min(_EXACT, torch.iinfo(call.data.dtype).max):
        return call.apply(call.data)
    wide = g.cast(call.data, torch.int64)
    if largest <= _EXACT:
        return g.cast(call.apply(wide), call.data.dtype)
    rest, low = _split(g, wide)
    high, middle = _split(g, rest)
    return g.cast(_join(g, _join(g, call.apply(high), call.apply(middle)), call.apply(low)), call.data.dtype)


def _extreme(side: int, g: Builder, call: Call) -> Value:
    """The extreme of the high digits, and then that of the low ones beside it."""
    if magnitude(g, call.data) <= _EXACT or call.data.dtype != torch.int64:
        return call.apply(call.data)
    high, low = _split(g, call.data)
    leads = g.op("Equal", high, call.apply(high, keepdims=1), dtype=torch.bool)
    rivals = g.select(leads, low, g.scalar(-side * _DIGIT, low.dtype), low.shape)
    return _join(g, call.apply(high), call.apply(rivals))


def _product(g: Builder, call: Call) -> Value:
    """The factors are padded to a power of two, and then one half multiplies the other until one is left."""
    data, dims = call.data, call.data.dims
    if magnitude(g, data) <= 1 or not dims:
        return call.apply(data)
    given = [] if call.other is None or call.other.data is None else call.other.data.flatten().tolist()
    axes = [axis % len(dims) for axis in given or range(len(dims))]
    others = [axis for axis in range(len(dims)) if axis not in axes]
    count, kept = product(dims[axis] for axis in axes), tuple(dims[axis] for axis in others)
    room = 1 << max(largest_size(g, count) - 1, 0).bit_length()
    if room > _MAX_FACTORS and not isinstance(count, int):
        raise TraceError(
            f"The code at {g.origin} multiplies integers along a dynamic axis that can be longer than {_MAX_FACTORS}.",
            "Lower that axis's max in dynamic_shapes, or multiply floats.",
        )
    rows = g.reshape(g.transpose(_wide(g, data), [*axes, *others]), (count, *kept))
    rows = g.concat([rows, g.fill(1, rows.dtype, (2 * room - count, *kept))], 0, (2 * room, *kept))
    while room:
        rows = g.op("Mul", g.slice(rows, 0, 0, room), g.slice(rows, 0, room, room), shape=(room, *kept))
        room //= 2
    ones = tuple(1 if axis in axes else size for axis, size in enumerate(dims))
    return g.cast(g.reshape(rows, ones if call.attributes.get("keepdims", 1) else kept), data.dtype)


def _power(g: Builder, call: Call) -> Value:
    """By repeated squaring."""
    assert call.other is not None
    if call.other.dtype.is_floating_point:
        return call.apply(call.data)
    base, exponent = _wide(g, call.data), call.other
    if exponent.data is not None and not exponent.dims and (number := int(exponent.data)) >= 0:
        result = base if number else g.each("Add", g.each("Mul", base, 0), 1)
        for digit in f"{number:b}"[1:]:
            result = g.op("Mul", result, result)
            result = g.op("Mul", result, base) if digit == "1" else result
        return g.cast(result, call.data.dtype)
    result = one = g.scalar(1, base.dtype)
    square, rest = base, _wide(g, exponent)
    for _ in range(max(int(magnitude(g, exponent)).bit_length(), 1)):
        rest, bit = _split(g, rest, 2)
        result = g.op("Mul", result, g.select(g.each("Equal", bit, 0), one, square))
        square = g.op("Mul", square, square)
    # Only 1 and -1 have a whole reciprocal.
    fraction = g.op("Not", g.each("Equal", g.op("Abs", base), 1))
    vanishes = g.op("And", g.each("Less", _wide(g, exponent), 0), fraction)
    return g.cast(g.select(vanishes, g.scalar(0, base.dtype), result), call.data.dtype)


def _wide(g: Builder, value: Value) -> Value:
    return g.cast(value, torch.promote_types(value.dtype, torch.int32))


EXACT: dict[str, Callable[[Builder, Call], Value]] = {
    "ReduceSum": _sum,
    "ReduceMax": functools.partial(_extreme, 1),
    "ReduceMin": functools.partial(_extreme, -1),
    "ReduceProd": _product,
    "Pow": _power,
}
