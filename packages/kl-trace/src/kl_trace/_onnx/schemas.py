"""Refuses a node whose operands have a type that ONNX does not define its operator for. No runtime would load it."""

from __future__ import annotations

import functools

import onnx
import onnx_ir as ir

from kl_core import TraceError
from kl_trace._onnx.graph import FLOAT8
from kl_trace._onnx.onnx_file import OPSET

_WIDENED_LATER = (ir.DataType.BFLOAT16, *FLOAT8)


def require_defined_types(graph: ir.Graph) -> None:
    """Refuse the first node that has an operand of a type which its operator is not defined for."""
    for node in graph:
        if node.domain:
            continue
        for position, value in enumerate(node.inputs):
            if value is None or value.dtype is None or value.dtype in _WIDENED_LATER:
                continue
            name = value.dtype.name.lower()
            if f"tensor({name})" not in _allowed(node.op_type, position):
                raise TraceError(
                    f"The code at {node.doc_string} needs {node.op_type} on {name}, which ONNX does not define.",
                    "Compile without optimize=False (--no-optimize), so that it may become a kernel, or convert the "
                    "tensor first.",
                )


@functools.cache
def _allowed(op_type: str, position: int) -> set[str]:
    formal = onnx.defs.get_schema(op_type, OPSET).inputs
    return set(formal[min(position, len(formal) - 1)].types)
