"""How large the numbers in an integer tensor can be, whatever the inputs."""

from __future__ import annotations

import functools
import math

import torch

from kl_core import Expr
from kl_trace._onnx.builder import Builder
from kl_trace._onnx.dag import Value
from kl_trace._sizes.symbols import Size, product

_MAX_DEPTH = 64
_FROM_FIRST = {
    *("Abs", "Cast", "Div", "Expand", "Flatten", "Gather", "GatherElements", "Neg", "ReduceMax", "ReduceMin", "Relu"),
    *("Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze"),
}
_FROM_ANY = {"Clip", "Concat", "Max", "Min", "Range", "Where"}
_PLACES = {"ArgMax", "ArgMin", "MaxPool", "Shape", "TopK"}


def largest_size(g: Builder, size: Size) -> int:
    """A dynamic size is rounded up to a power of two."""
    if isinstance(size, int):
        return size
    return next((2**bits for bits in range(63) if g.holds(Expr.call("le", g.expr(size), 2**bits))), 2**63)


def largest_count(g: Builder, value: Value) -> int:
    return 2**63 if value.shape is None else largest_size(g, product(value.shape))


def magnitude(g: Builder, start: Value) -> float:
    @functools.cache
    def bound(value: Value, depth: int) -> float:
        if value.dtype.is_floating_point:
            return math.inf
        if value.data is not None and value.data.numel():
            return float(value.data.double().abs().max())
        limit = 1 if value.dtype == torch.bool else 2.0 ** (8 * value.dtype.itemsize - value.dtype.is_signed)
        if value.node is None or depth == _MAX_DEPTH or not value.dtype.is_signed:
            return limit
        node = value.node
        operands = (bound(each, depth + 1) for each in node.inputs if each is not None)
        if node.op in _FROM_FIRST or (node.op == "TopK" and value is node.outputs[0]):
            found = next(operands)
        elif node.op in _FROM_ANY:
            found = max(operands)
        elif node.op in _PLACES:
            found = largest_count(g, node.first)
        elif node.op in ("ReduceSum", "CumSum"):
            found = next(operands) * largest_count(g, node.first)
        elif node.op in ("Add", "Sub", "Mul"):
            found = (math.prod if node.op == "Mul" else sum)(operands)
        else:
            found = [*operands][1] if node.op == "Mod" else limit
        return min(found, limit)

    return bound(start, 0)
