"""Means, variances and the norms that give them, with eager's results at an infinity.

PyTorch updates a mean by each element's distance from it, so a mean that was infinite becomes NaN.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kl_trace._ir.tape import Ref
from kl_trace._onnx import torchlib
from kl_trace._onnx.builder import Builder
from kl_trace._onnx.graph import GraphValue, first_input
from kl_trace._sizes.symbols import product

aten = torch.ops.aten


def _var_mean(
    g: Builder, out: Ref, value: GraphValue, dim: Any = None, correction: Any = None, keepdim: bool = False
) -> Any:
    """The variance and the mean. The count stays an expression, since reading the shape would put nodes on the host."""
    axes = [axis % len(value.dims) for axis in dim or range(len(value.dims))] if value.dims else []
    count = product(value.dims[axis] for axis in axes)
    mean = g.op("ReduceMean", value, g.sizes(axes))
    centred = g.op("Sub", value, mean)
    squares = g.op("Mul", centred, centred)
    total = g.op("ReduceSum", squares, g.sizes(axes))
    freedom = g.op(
        "Sub", g.scalar(count, value.torch_dtype), g.scalar(1 if correction is None else correction, value.torch_dtype)
    )
    variance = g.op("Div", total, g.op("Relu", freedom))
    # The mean stays infinite only if the infinity comes last. Each infinity has a NaN for its square.
    folded = tuple(size if axis in axes else 1 for axis, size in enumerate(value.dims))
    is_last = g.op("Equal", g.reshape(g.arange(1, count), folded), g.scalar(count, torch.int64), dtype=torch.bool)
    earlier = g.op("ReduceSum", g.select(is_last, g.scalar(0, value.torch_dtype), squares), g.sizes(axes))
    mean = g.select(g.op("IsNaN", earlier, dtype=torch.bool), earlier, mean)
    return [g.op("Reshape", part, g.sizes(out.sizes), shape=out.sizes) for part in (variance, mean)]


def _nan_if_infinite(g: Builder, value: GraphValue) -> GraphValue:
    return g.op("Add", value, g.op("Sub", value, value))


def _layer_norm(g: Builder, out: Ref, *arguments: Any) -> list[GraphValue]:
    result, mean, spread = torchlib.call(g, aten.native_layer_norm.default, list(arguments), {})
    return [result, _nan_if_infinite(g, mean), spread]


def _group_norm(
    g: Builder, out: Ref, x: GraphValue, weight: GraphValue | None, bias: GraphValue | None, *settings: Any
) -> list[GraphValue]:
    result, mean, spread = torchlib.call(g, aten.native_group_norm.default, [x, weight, bias, *settings], {})
    if weight is not None and not _is_a_finite_weight(weight):
        # PyTorch's own form. It cancels more digits, and an infinite weight can make it NaN.
        batch, channels, *pixels = x.dims
        groups = settings[-2]
        by_group = (batch, groups, 1, 1)
        by_channel = (groups, channels // groups, 1)
        scale = g.op("Mul", g.reshape(spread, by_group), g.reshape(weight, by_channel))
        shift = g.op("Neg", g.op("Mul", g.reshape(mean, by_group), scale))
        if bias is not None:
            shift = g.op("Add", shift, g.reshape(bias, by_channel))
        grouped = g.reshape(x, (batch, groups, channels // groups, product(pixels)))
        result = g.op("Add", g.op("Mul", grouped, scale), shift, shape=grouped.sizes)
    return [result, _nan_if_infinite(g, mean), spread]


def _is_a_finite_weight(value: GraphValue) -> bool:
    cast = value.made_by("Cast")
    contents = (value if cast is None else first_input(cast)).data
    return contents is not None and bool(contents.float().isfinite().all())


MOMENTS: dict[Any, Callable[..., list[GraphValue]]] = {
    aten.var.correction: _var_mean,
    aten.var_mean.correction: _var_mean,
    aten.native_layer_norm.default: _layer_norm,
    aten.native_group_norm.default: _group_norm,
}
