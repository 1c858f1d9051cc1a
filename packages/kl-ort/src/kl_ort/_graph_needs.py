"""What a graph needs of cuDNN, of cuBLAS and of its inputs, as `build` records it.

Each cuDNN handle leaks some host memory, and a workspace for cuBLAS takes 32 MiB of the GPU, so sessions that have
no use for them go without.
"""

from __future__ import annotations

from typing import Any

from kl_core import ONNX_DOMAIN, BackendRecord
from kl_ort._runtime import runtime_version

_CUDNN = "cudnn"
_UNREAD = "unread_inputs"
_UNUSED = "unused"
# The operators that ONNX Runtime may compute in TF32.
_PRODUCTS = {"Attention", "Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN"}
_NEVER_TF32 = {"FLOAT16", "BFLOAT16", "DOUBLE"}
_CUDNN_OPTIONAL_SINCE = (1, 30)
_PLANNED_BY_SHAPE = {"Conv", "ConvTranspose"}
# The operators that never call cuDNN. Softmax is not among them: ONNX Runtime fuses it with an Add before it, into a
# kernel that takes long rows to cuDNN.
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
    settings = _unused_libraries(operators)
    if unread:
        settings[_UNREAD] = unread
    if operators & _PLANNED_BY_SHAPE and not any(map(_may_use_tf32, graph.all_nodes())):
        settings["tf32"] = _UNUSED  # See `Manifest.tf32_switch`.
    return settings


def _may_use_tf32(node: Any) -> bool:
    """Whether a node multiplies matrices or convolves in float32, or in a type that the graph does not state."""
    if node.op_type not in _PRODUCTS:
        return False
    dtype = node.inputs[0].dtype
    return dtype is None or dtype.name not in _NEVER_TF32


def _unused_libraries(operators: set[str]) -> dict[str, str]:
    settings = {}
    if operators <= _WITHOUT_CUDNN:
        settings[_CUDNN] = _UNUSED
        if not operators & {"Gemm", "MatMul"}:
            settings["cublas"] = _UNUSED
    elif not operators & _PLANNED_BY_SHAPE:
        settings["convolutions"] = _UNUSED
    return settings


def unread_inputs(record: BackendRecord) -> set[int]:
    """The positions of the inputs that no node reads. If bound, they would be copied to the host in every run."""
    return set(map(int, record.settings.get(_UNREAD, "").split()))


def may_use_cublas(record: BackendRecord) -> bool:
    """Whether the graph may have a product that cuBLAS runs."""
    return record.settings.get("cublas") != _UNUSED


def may_convolve(record: BackendRecord) -> bool:
    """Whether the graph may have a convolution that cuDNN runs."""
    return _UNUSED not in (record.settings.get(_CUDNN), record.settings.get("convolutions"))


def cudnn_options(record: BackendRecord) -> dict[str, str]:
    """The CUDA provider's options that leave cuDNN out, if the graph needs none."""
    unused = record.settings.get(_CUDNN) == _UNUSED
    return {"enable_cudnn": "0"} if unused and runtime_version() >= _CUDNN_OPTIONAL_SINCE else {}
