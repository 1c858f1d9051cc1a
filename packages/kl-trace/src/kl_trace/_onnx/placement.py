"""The nodes that ONNX Runtime's CUDA provider has no kernel for, as of its release 1.30 and opset 18."""

from __future__ import annotations

import onnx_ir as ir

from kl_core import TraceError
from kl_trace._onnx.builder import Builder

_Type = ir.DataType
_NARROW = {_Type.INT8, _Type.UINT8, _Type.INT16}
_INTEGERS = {*_NARROW, _Type.INT32, _Type.INT64}

# Each group has operators, and the types that have no kernel: of their first input, or of what `Where` selects.
_MISSING = (
    ("Acos Acosh Asin Asinh Atan Atanh Celu Cosh Mish Sinh Tan", set(_Type)),
    ("BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor", set(_Type)),
    ("Col2Im Det DFT GlobalLpPool GroupNormalization Hardmax LpPool MaxUnpool Mean STFT Unique", set(_Type)),
    ("ArgMax ArgMin Einsum Gemm MatMul Pad ReduceLogSum ReduceLogSumExp ReduceSumSquare Relu", _INTEGERS),
    ("DepthToSpace SpaceToDepth", {*_INTEGERS, _Type.BOOL}),
    ("Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod", _NARROW),
    ("ReduceL1 ReduceL2 ReduceMean ReduceProd", {_Type.INT64}),
    ("GatherND", {*_NARROW, _Type.INT32}),
    ("Clip", {_Type.INT16, _Type.INT32}),
    ("Where", {_Type.BOOL, _Type.INT8, _Type.INT16}),
    ("Resize", {_Type.BOOL, _Type.INT8, _Type.INT16, _Type.INT64}),
    ("Tile", {*_NARROW, _Type.BOOL}),
    ("GridSample", {_Type.FLOAT16, _Type.DOUBLE}),
    ("LpNormalization", {_Type.DOUBLE}),
)
_BY_OPERATOR = {name: types for names, types in _MISSING for name in names.split()}


def require_gpu_nodes(g: Builder) -> None:
    """Refuse a plain graph that a runtime could not run on the GPU, and that generated kernels would serve."""
    node = next(filter(falls_to_the_cpu, g.graph), None)
    if node is not None:
        raise TraceError(
            f"The code at {node.doc_string} needs {node.op_type}, which would run on the CPU.", "Let it be generated."
        )
    if g.float64_origins:
        origin = g.float64_origins[0]
        raise TraceError(
            f"The code at {origin} computes with sizes in float64, which TensorRT lacks.", "Let it be generated."
        )


def falls_to_the_cpu(node: ir.Node) -> bool:
    """Whether the runtime would take this node's operands to the host, which also stops replay."""
    if node.domain or node.op_type not in _BY_OPERATOR:
        return False
    operand = node.inputs[1 if node.op_type == "Where" else 0]
    return operand is not None and operand.dtype in _BY_OPERATOR[node.op_type]
