"""The operators that order floats, with NaNs and infinities as PyTorch has them.

ONNX leaves a NaN to the runtime. And runtimes start from the extreme finite number, which beats an infinity.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch

from kl_trace._onnx.builder import Builder
from kl_trace._onnx.dag import Value

Apply = Callable[[Value], list[Value]]
"""The operator with its attributes and other inputs, applied to some data."""


def _keys(g: Builder, data: Value, side: int) -> Value:
    """Finite numbers in the same order, with NaN at one `side`. Only subnormal ones can become equal."""
    largest = torch.finfo(data.dtype).max
    quarter, low, high = (g.scalar(number, data.dtype) for number in (0.25, -0.26 * largest, 0.26 * largest))
    finite = g.op("Clip", g.op("Mul", data, quarter), low, high, shape=data.shape)
    return g.select(g.each("IsNaN", data), g.scalar(side * 0.27 * largest, data.dtype), finite, data.shape)


def _position(side: int, g: Builder, data: Value, apply: Apply) -> list[Value]:
    return apply(_keys(g, data, side))


def _top(g: Builder, data: Value, apply: Apply) -> list[Value]:
    _, indices = apply(_keys(g, data, 1))
    assert indices.node is not None
    axis = indices.node.attributes.get("axis", -1)
    return [g.op("GatherElements", data, indices, shape=indices.shape, axis=axis), indices]


def _pool(g: Builder, data: Value, apply: Apply) -> list[Value]:
    """A second pooling gives 1 where a window has a NaN, -1 where it has only minus infinity, and otherwise 0."""
    above, below = (g.cast(g.each(*how), data.dtype) for how in (("IsNaN", data), ("Equal", data, -math.inf)))
    (values, *places), (marks, *marked) = apply(data), apply(g.op("Sub", above, below, shape=data.shape))
    for op, number in (("Greater", math.nan), ("Less", -math.inf)):
        values = g.select(g.each(op, marks, 0), g.scalar(number, data.dtype), values, values.shape)
    pairs = zip(places, marked, strict=True)
    return [values, *(g.select(g.each("Equal", marks, 0), *pair, values.shape) for pair in pairs)]


ORDERING: dict[str, Callable[[Builder, Value, Apply], list[Value]]] = {
    "ArgMax": functools.partial(_position, 1),
    "ArgMin": functools.partial(_position, -1),
    "TopK": _top,
    "MaxPool": _pool,
}
