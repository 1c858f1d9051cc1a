"""TensorRT 8.6 computes int64 in 32 bits. This refuses each use where that could change a number.

Sums and products stay right modulo 2**32, which is enough for an index or an int32 result. Any other use needs a
value that provably fits. For example, a cumulative sum that may pass 2**31 can be cast to int32, but not to a float.

The proof is a bound on the magnitude of each int64 value, which is carried from node to node. Sizes always fit, since
TensorRT checks its own shape arithmetic.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from kl_core import Domain, ExpressionError
from kl_trt._api import V2
from kl_trt._passes.edit import Array, attribute, constant_of, operand
from kl_trt._passes.types import describe, refusal
from kl_trt._shapes.bounds import upper_bound
from kl_trt._shapes.sizes import shape_of

_INT64 = ir.DataType.INT64
_LARGEST = 2**31 - 1

# The int64 results of these are positions in their input.
_INDICES = {"ArgMax", "ArgMin", "TopK", "NonZero", "MaxPool"}
# These take their values from their first input alone.
_MOVES = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Slice", "Split"),
    *("Gather", "GatherElements", "GatherND", "Trilu"),
}
# The low 32 bits of these operators' results depend only on the low 32 bits of their operands.
_MODULAR = {
    *_MOVES,
    *("Add", "Sub", "Sum", "Mul", "Neg", "ReduceSum", "CumSum"),
    *("Concat", "Where", "Pad", "ScatterND", "ScatterElements", "Shape", "Size"),
}
_UNBOUNDED = {"Pow", "MatMul", "Einsum", "ReduceProd", "ReduceL1", "ReduceL2", "ReduceSumSquare"}

Bounds = dict[ir.Value, float]
"""The largest magnitude that each int64 value may have."""


def require_small_integers(graph: ir.Graph, domain: Domain) -> None:
    """Refuse a graph in which 8.6 would compute an int64 that may not fit 32 bits."""
    bounds = Bounds()
    data: set[ir.Value] = set()  # The int64 values that are not sizes.
    for node in graph.all_nodes():
        operands = [value for value in node.inputs if value is not None and value.dtype == _INT64]
        _bound_constants(node, operands, bounds)
        if not _is_modular(node) and any(bounds.get(value, 0) > _LARGEST for value in operands):
            raise refusal(f"an operand of {describe(node)}, which may not fit 32 bits,", "int64", V2)
        results = [value for value in node.outputs if value.dtype == _INT64]
        if not results:
            continue
        if node.op_type in _MOVES:
            operands = operands[:1]
        bound = _bound(node, [bounds.get(value, _LARGEST) for value in operands], domain)
        if _gives_data(node, operands, data):
            if math.isinf(bound) and not _is_modular(node):
                raise refusal(f"the result of {describe(node)}", "int64", V2)
            data.update(results)
        else:
            bound = min(bound, _LARGEST)
        for result in results:
            bounds[result] = bound


def _bound_constants(node: ir.Node, operands: list[ir.Value], bounds: Bounds) -> None:
    """Record the bound of each operand that is a constant, and refuse one that is too large."""
    for value in operands:
        held = constant_of(value)
        if held is None:
            continue
        bounds[value] = _magnitude(held)
        is_clamped = node.op_type == "Slice" and value is not node.inputs[0]  # Such as the end 2**63 - 1.
        if bounds[value] > _LARGEST and not is_clamped:
            raise refusal(f"a constant of {describe(node)}, too large for 32 bits,", "int64", V2)


def _magnitude(constant: Array) -> float:
    return float(np.abs(constant.astype(np.float64)).max(initial=0))


def _is_modular(node: ir.Node) -> bool:
    """Whether the node's result is right modulo 2**32 if its operands are."""
    if node.op_type == "Cast":
        return node.outputs[0].dtype == ir.DataType.INT32
    return node.op_type in _MODULAR


def _gives_data(node: ir.Node, operands: list[ir.Value], data: set[ir.Value]) -> bool:
    """Whether the node's int64 results are anything but sizes. `data` has the earlier values that are."""
    if node.op_type in ("Shape", "Size"):
        return False
    if node.op_type in (*_INDICES, "Range"):
        return True
    if node.op_type == "Cast" and _is_data(operand(node, 0)):
        return True
    return not data.isdisjoint(operands)


def _bound(node: ir.Node, operands: list[float], domain: Domain) -> float:
    """The largest magnitude of the node's int64 results, given that of each int64 operand."""
    op = node.op_type
    if op in ("Constant", "ConstantOfShape"):
        return _magnitude(attribute(node, "value").numpy())
    dims = _largest_dims(operand(node, 0), domain)
    count = min(math.prod(dims), _LARGEST)
    if op == "Shape":
        return max(dims[attribute(node, "start", 0) : attribute(node, "end")], default=_LARGEST)
    if op in ("Size", "MaxPool"):  # MaxPool's indices count through the whole input, not along one axis.
        return count
    if op in _INDICES:
        return max(dims, default=0)
    if op == "Cast" and not operands:
        source = operand(node, 0).dtype
        if source is None or source.is_floating_point():
            return math.inf
        return {ir.DataType.BOOL: 1, ir.DataType.UINT8: 255}.get(source, _LARGEST)
    if op in ("Add", "Sub", "Sum"):
        return sum(operands)
    if op == "Mul":
        return math.prod(operands) if all(operands) else 0  # 0 times an infinite bound would be NaN.
    if op in ("ReduceSum", "CumSum"):
        return operands[0] * count
    if op in _UNBOUNDED:
        return math.inf
    return max(operands, default=_LARGEST)


def _largest_dims(value: ir.Value, domain: Domain) -> list[int]:
    """The largest size of each of the value's dimensions. One that is not known counts as the largest int32."""
    shape = shape_of(value, domain)
    highest = {symbol.name: symbol.high for symbol in domain.symbols}
    unknown = [_LARGEST] * (1 if value.shape is None else len(value.shape))
    if shape is None:
        return unknown
    try:
        return [min(upper_bound(dim, domain).integer(highest), _LARGEST) for dim in shape]
    except ExpressionError:
        return unknown


def _is_data(value: ir.Value) -> bool:
    """Whether a value of any type depends on anything but shapes and constants."""
    pending = [value]
    seen = {value}
    while pending:
        value = pending.pop()
        node = value.producer()
        if value.is_graph_input() or (node is not None and (node.domain or node.op_type == "Range")):
            return True
        if node is not None and node.op_type not in ("Shape", "Size"):
            pending += [other for other in node.inputs if other is not None and other not in seen]
            seen.update(pending)
    return False
