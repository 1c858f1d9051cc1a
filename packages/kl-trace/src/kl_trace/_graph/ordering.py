"""The operators that order floats. PyTorch lets a NaN win there, and ONNX leaves it to the runtime."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from kl_trace._graph.builder import Builder
from kl_trace._graph.dag import Value

Apply = Callable[[Value], list[Value]]
"""The operator with its attributes and other inputs, applied to some data."""


def with_nans(g: Builder, op: str, data: Value, attributes: dict[str, Any], apply: Apply) -> list[Value]:
    """The operator's outputs as PyTorch has them."""
    rule = _RULES.get(op) if data.dtype.is_floating_point else None
    return apply(data) if rule is None else rule(g, data, attributes, apply)


def _is_nan(g: Builder, data: Value) -> Value:
    return g.op("IsNaN", data, dtype=torch.bool, shape=data.shape)


def _where_marked(g: Builder, mark: Value, marked: Value, plain: Value) -> Value:
    test = g.op("Greater", mark, g.scalar(0, mark.dtype), dtype=torch.bool, shape=plain.shape)
    return g.op("Where", test, marked, plain, dtype=plain.dtype, shape=plain.shape)


def _position(g: Builder, data: Value, attributes: dict[str, Any], apply: Apply) -> list[Value]:
    """That of the first NaN, if there is one."""
    (plain,), marks = apply(data), g.cast(_is_nan(g, data), torch.float32)
    first = g.op("ArgMax", marks, dtype=plain.dtype, shape=plain.shape, **attributes)
    axes, kept = g.sizes([attributes.get("axis", 0)]), attributes.get("keepdims", 1)
    return [_where_marked(g, g.op("ReduceMax", marks, axes, shape=plain.shape, keepdims=kept), first, plain)]


def _top(g: Builder, data: Value, attributes: dict[str, Any], apply: Apply) -> list[Value]:
    """Runtimes pad with finite extremes, which beat an infinity. So the keys are scaled down to lie within those."""
    largest = torch.finfo(data.dtype).max
    quarter, low, high, nan = (g.scalar(k, data.dtype) for k in (0.25, -0.26 * largest, 0.26 * largest, 0.27 * largest))
    finite = g.op("Clip", g.op("Mul", data, quarter), low, high)
    keys = g.op("Where", _is_nan(g, data), nan, finite, dtype=data.dtype, shape=data.shape)
    _, indices = apply(keys)
    return [g.op("GatherElements", data, indices, shape=indices.shape, axis=attributes.get("axis", -1)), indices]


def _pool(g: Builder, data: Value, attributes: dict[str, Any], apply: Apply) -> list[Value]:
    plain, (mark, *places) = apply(data), apply(g.cast(_is_nan(g, data), data.dtype))
    marked = [g.scalar(math.nan, data.dtype), *places]
    return [_where_marked(g, mark, *pair) for pair in zip(marked, plain, strict=True)]


_RULES = {"ArgMax": _position, "ArgMin": _position, "TopK": _top, "MaxPool": _pool}
