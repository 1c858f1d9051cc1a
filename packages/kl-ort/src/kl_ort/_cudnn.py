"""Leaves cuDNN out of the sessions that have no use for it. Each of its handles leaks some host memory."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from kl_core import ONNX_DOMAIN, BackendRecord
from kl_ort._runtime import runtime_version

_SETTING, _UNUSED = "cudnn", "unused"
_OPTIONAL_SINCE = (1, 30)
# Not Softmax: ONNX Runtime fuses it with an Add before it, into a kernel that takes long rows to cuDNN.
_WITHOUT_CUDNN = {
    *("Abs", "Add", "And", "Cast", "Ceil", "Concat", "Cos", "Div", "Equal", "Erf", "Exp", "Expand", "Floor", "Gather"),
    *("GatherElements", "Gemm", "Greater", "GreaterOrEqual", "Identity", "IsNaN", "LayerNormalization", "Less"),
    *("LessOrEqual", "Log", "MatMul", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pad", "Pow", "Range"),
    *("Reciprocal", "Relu", "Reshape", "ScatterElements", "ScatterND", "Shape", "Sigmoid", "Sin", "Slice"),
    *("Split", "Sqrt", "Squeeze", "Sub", "Tanh", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where"),
}


def cudnn_settings(graph: Path) -> dict[str, str]:
    """What `build` records. With no onnx-ir to read the graph, cuDNN stays."""
    if importlib.util.find_spec("onnx_ir") is None:
        return {}
    import onnx_ir as ir

    nodes = ir.load(graph).graph.all_nodes()
    return {_SETTING: _UNUSED} if all(n.domain == ONNX_DOMAIN or n.op_type in _WITHOUT_CUDNN for n in nodes) else {}


def cudnn_options(record: BackendRecord) -> dict[str, str]:
    """For the CUDA provider."""
    unused = record.settings.get(_SETTING) == _UNUSED
    return {"enable_cudnn": "0"} if unused and runtime_version() >= _OPTIONAL_SINCE else {}
