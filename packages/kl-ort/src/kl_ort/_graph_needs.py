"""What a graph needs of cuDNN, of cuBLAS and of its inputs, as `build` records it.

Each cuDNN handle leaks some host memory, and a workspace for cuBLAS takes 32 MiB of the GPU, so sessions that have
no use for them go without.
"""

from __future__ import annotations

from typing import Any

from kl_core import ONNX_DOMAIN, BackendRecord
from kl_ort._runtime import runtime_version

_SETTING, _UNUSED, _UNREAD = "cudnn", "unused", "unread_inputs"
_OPTIONAL_SINCE = (1, 30)
_PLANNED_BY_SHAPE = {"Conv", "ConvTranspose"}
# Not Softmax: ONNX Runtime fuses it with an Add before it, into a kernel that takes long rows to cuDNN.
_WITHOUT_CUDNN = {
    *("Abs", "Add", "And", "Cast", "Ceil", "Concat", "Cos", "Div", "Equal", "Erf", "Exp", "Expand", "Floor", "Gather"),
    *("GatherElements", "Gemm", "Greater", "GreaterOrEqual", "Identity", "IsNaN", "LayerNormalization", "Less"),
    *("LessOrEqual", "Log", "MatMul", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Pad", "Pow", "Range"),
    *("Reciprocal", "Relu", "Reshape", "ScatterElements", "ScatterND", "Shape", "Sin", "Slice"),
    *("Sqrt", "Squeeze", "Sub", "Tanh", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where"),
}


def graph_settings(graph: Any) -> dict[str, str]:
    """What `build` records of an onnx-ir graph."""
    unread = " ".join(str(at) for at, value in enumerate(graph.inputs) if not value.uses())
    operators = {node.op_type for node in graph.all_nodes() if node.domain != ONNX_DOMAIN}
    return _libraries_for(operators) | ({_UNREAD: unread} if unread else {})


def _libraries_for(operators: set[str]) -> dict[str, str]:
    if not operators <= _WITHOUT_CUDNN:
        return {} if operators & _PLANNED_BY_SHAPE else {"convolutions": _UNUSED}
    return {_SETTING: _UNUSED} | ({} if operators & {"Gemm", "MatMul"} else {"cublas": _UNUSED})


def unread_inputs(record: BackendRecord) -> set[int]:
    """Their positions. ONNX Runtime would copy such an input to the host, in every run."""
    return set(map(int, record.settings.get(_UNREAD, "").split()))


def may_use_cublas(record: BackendRecord) -> bool:
    """Whether the graph may have a product that cuBLAS runs."""
    return record.settings.get("cublas") != _UNUSED


def may_convolve(record: BackendRecord) -> bool:
    """Whether the graph may have a convolution that cuDNN runs."""
    return _UNUSED not in (record.settings.get(_SETTING), record.settings.get("convolutions"))


def cudnn_options(record: BackendRecord) -> dict[str, str]:
    """The CUDA provider's options that leave cuDNN out, if the graph needs none."""
    unused = record.settings.get(_SETTING) == _UNUSED
    return {"enable_cudnn": "0"} if unused and runtime_version() >= _OPTIONAL_SINCE else {}
