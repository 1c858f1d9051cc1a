"""Functions of floats, in forms that are right over the whole range of their type.

ONNX Runtime computes a negative number's `Sigmoid` as 1 minus that of its opposite, `Elu` as `exp(x) - 1`, and
`Softplus` as `log(1 + exp(x))`. Each rounds a small result to a multiple of 6e-8, so no graph has these nodes.
onnxscript's translations of the others here go through float32, or miss an exact result.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from kl_trace._ir.tape import Ref
from kl_trace._onnx.builder import Builder
from kl_trace._onnx.graph import GraphValue

aten = torch.ops.aten

DECOMPOSED = frozenset(
    op.default for op in (aten.celu, aten.elu, aten.glu, aten.mish, aten.softplus, aten.deg2rad, aten.rad2deg)
)
"""The operators for which PyTorch's decomposition is right, and onnxscript's translation is not."""


def _plus(g: Builder, x: GraphValue, number: float) -> GraphValue:
    return g.op("Add", x, g.scalar(number, x.torch_dtype))


def _one_plus_exp_of_opposite(g: Builder, x: GraphValue) -> GraphValue:
    return _plus(g, g.op("Exp", g.op("Neg", x)), 1.0)


def _sigmoid(g: Builder, out: Ref, x: GraphValue) -> GraphValue:
    return g.op("Reciprocal", _one_plus_exp_of_opposite(g, x))


def _silu(g: Builder, out: Ref, x: GraphValue) -> GraphValue:
    return g.op("Div", x, _one_plus_exp_of_opposite(g, x))


def _expm1(g: Builder, out: Ref, x: GraphValue) -> GraphValue:
    """`tanh(x / 2) * (exp(x) + 1)`, which subtracts nothing."""
    half = g.op("Mul", x, g.scalar(0.5, x.torch_dtype))
    return g.op("Mul", g.op("Tanh", half), _plus(g, g.op("Exp", x), 1.0))


def _log1p(g: Builder, out: Ref, x: GraphValue) -> GraphValue:
    """The logarithm of the rounded `1 + x`. For a small `x`, it is corrected by what that rounding lost."""
    rounded = _plus(g, x, 1.0)
    logarithm = g.op("Log", rounded)
    lost = g.op("Sub", x, _plus(g, rounded, -1.0))
    corrected = g.op("Add", logarithm, g.op("Div", lost, rounded))
    is_small = g.op("Less", g.op("Abs", x), g.scalar(0.5, x.torch_dtype), dtype=torch.bool)
    return g.select(is_small, corrected, logarithm)


def _logarithm(base: float, g: Builder, out: Ref, x: GraphValue) -> GraphValue:
    """A logarithm that is a whole number at each power of the base.

    `log(x) / log(base)` alone can fall just short of it, which a `floor` would show.
    """
    quotient = g.op("Div", g.op("Log", x), g.scalar(math.log(base), x.torch_dtype))
    least = math.ceil(math.log(torch.finfo(x.torch_dtype).tiny, base))  # Subnormal powers are too coarse to tell.
    whole = g.op("Max", g.op("Round", quotient), g.scalar(least, x.torch_dtype))
    is_a_power = g.op("Equal", g.op("Pow", g.scalar(base, x.torch_dtype), whole), x, dtype=torch.bool)
    return g.select(is_a_power, whole, quotient)


def _is_negative(g: Builder, x: GraphValue) -> GraphValue:
    return g.op("Less", x, g.scalar(0.0, x.torch_dtype), dtype=torch.bool)


def _sign_bit(g: Builder, out: Ref, x: GraphValue) -> Any:
    """Whether a float is negative, or is -0.0, whose reciprocal is negative."""
    if not x.torch_dtype.is_floating_point:
        return NotImplemented
    return g.op("Or", _is_negative(g, x), _is_negative(g, g.op("Reciprocal", x)))


def _is_infinite(g: Builder, out: Ref, x: GraphValue, **signs: Any) -> Any:
    if x.torch_dtype != torch.float64:
        return NotImplemented
    return g.op("IsInf", x, dtype=torch.bool, **signs)


def _leaky_relu(g: Builder, out: Ref, x: GraphValue, slope: GraphValue | None = None) -> GraphValue:
    """A `LeakyRelu` node if the slope can be its attribute, which is a fixed float32. Otherwise a selection."""
    if slope is None:
        slope = g.scalar(0.01, x.torch_dtype)
    if (fixed := g.fixed_data(slope)) is not None and x.torch_dtype != torch.float64:
        return g.op("LeakyRelu", x, alpha=fixed.item())
    return g.select(_is_negative(g, x), g.op("Mul", x, slope), x)


def _clamp(g: Builder, out: Ref, x: GraphValue, low: GraphValue | None = None, high: GraphValue | None = None) -> Any:
    if low is None or high is None:
        return NotImplemented
    return g.op("Clip", x, low, high)


FLOAT_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    aten.sigmoid.default: _sigmoid,
    aten.silu.default: _silu,
    aten.expm1.default: _expm1,
    aten.log1p.default: _log1p,
    aten.log2.default: functools.partial(_logarithm, 2.0),
    aten.log10.default: functools.partial(_logarithm, 10.0),
    aten.signbit.default: _sign_bit,
    aten.isinf.default: _is_infinite,
    aten.isneginf.default: functools.partial(_is_infinite, detect_positive=0),
    aten.isposinf.default: functools.partial(_is_infinite, detect_negative=0),
    aten.leaky_relu.default: _leaky_relu,
    aten.clamp.default: _clamp,
}
