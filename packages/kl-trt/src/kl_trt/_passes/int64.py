"""TensorRT 8.6 computes int64 in 32 bits. This refuses each use where that could change a number.

Sums and products stay right modulo 2**32, which is enough for an index or an int32 result. Any other use
needs a value that provably fits. Sizes fit, since TensorRT checks its own shape arithmetic.
"""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from kl_core import Domain, ExpressionError
from kl_trt._api import V2
from kl_trt._passes.edit import attribute, constant_of, operand
from kl_trt._passes.types import describe, refusal
from kl_trt._shapes.bounds import upper_bound
from kl_trt._shapes.sizes import shape_of

_INT64 = ir.DataType.INT64
_LARGEST = 2**31 - 1

_INDICES = {"ArgMax", "ArgMin", "TopK", "NonZero", "MaxPool"}
# These take their values from their first input alone.
_MOVES = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Slice", "Split"),
    *("Gather", "GatherElements", "GatherND", "Trilu"),
}
_MODULAR = {
    *_MOVES,
    *("Add", "Sub", "Sum", "Mul", "Neg", "ReduceSum", "CumSum"),
    *("Concat", "Where", "Pad", "ScatterND", "ScatterElements", "Shape", "Size"),
}


def require_small_integers(graph: ir.Graph, domain: Domain) -> None:
    """Refuse a graph in which 8.6 would compute an int64 that may not fit 32 bits."""
    bounds: dict[ir.Value, float] = {}  # Of magnitudes.
    data: set[ir.Value] = set()  # The int64 values that are not sizes.
    for node in graph.all_nodes():
        wide = [value for value in node.inputs if value is not None and value.dtype == _INT64]
        for value in wide:
            if (held := constant_of(value)) is not None:
                bounds[value] = float(np.abs(held.astype(np.float64)).max(initial=0))
                is_bound = node.op_type == "Slice" and value is not node.inputs[0]  # Those are clamped anyway.
                if bounds[value] > _LARGEST and not is_bound:
                    raise refusal(f"a constant of {describe(node)}, too large for 32 bits,", "int64", V2)
        modular = node.op_type in _MODULAR or (node.op_type == "Cast" and node.outputs[0].dtype == ir.DataType.INT32)
        if not modular and any(bounds.get(value, 0) > _LARGEST for value in wide):
            raise refusal(f"an operand of {describe(node)}, which may not fit 32 bits,", "int64", V2)
        results = [value for value in node.outputs if value.dtype == _INT64]
        if not results:
            continue
        wide = wide[:1] if node.op_type in _MOVES else wide
        bound = _bound(node, [bounds.get(value, _LARGEST) for value in wide], domain)
        made = node.op_type in (*_INDICES, "Range") or (node.op_type == "Cast" and _is_data(operand(node, 0)))
        if made or (node.op_type not in ("Shape", "Size") and not data.isdisjoint(wide)):
            data.update(results)
            if math.isinf(bound) and not modular:
                raise refusal(f"the result of {describe(node)}", "int64", V2)
        bounds.update(dict.fromkeys(results, bound if results[0] in data else min(bound, _LARGEST)))


def _bound(node: ir.Node, operands: list[float], domain: Domain) -> float:
    op = node.op_type
    if op in ("Constant", "ConstantOfShape"):
        held = attribute(node, "value").numpy()
        return float(np.abs(held.astype(np.float64)).max(initial=0))
    dims = _largest_dims(operand(node, 0), domain)
    count = min(math.prod(dims), _LARGEST)
    if op == "Shape":
        return max(dims[attribute(node, "start", 0) : attribute(node, "end")], default=_LARGEST)
    if op in (*_INDICES, "Size"):
        return count if op in ("Size", "MaxPool") else max(dims, default=0)
    if op == "Cast" and not operands:
        source = operand(node, 0).dtype
        if source is None or source.is_floating_point():
            return math.inf
        return {ir.DataType.BOOL: 1, ir.DataType.UINT8: 255}.get(source, _LARGEST)
    if op in ("Add", "Sub", "Sum"):
        return sum(operands)
    if op == "Mul":
        return math.prod(operands) if all(operands) else 0
    if op in ("ReduceSum", "CumSum"):
        return operands[0] * count
    if op in ("Pow", "MatMul", "Einsum", "ReduceProd", "ReduceL1", "ReduceL2", "ReduceSumSquare"):
        return math.inf
    return max(operands, default=_LARGEST)


def _largest_dims(value: ir.Value, domain: Domain) -> list[int]:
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
    """Whether it depends on anything but shapes and constants."""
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
