"""Puts the large weights on the GPU in one allocation, once for all of a model's graphs.

ONNX Runtime would round each up to a multiple of 2 MiB, and give each session a copy.
"""

from __future__ import annotations

import json
import math
from collections.abc import Container
from pathlib import Path
from typing import Any

from kl_core import DTYPES, ONNX_DOMAIN, Bundle, Gpu, GpuWeights, dlpack_capsule

_INDEX = "onnx/weights.json"
# A model with one graph leaves weights of fewer bytes than this to ONNX Runtime.
_LARGE = 1 << 20
# The same limit for a model with several graphs, whose sessions would each hold a copy.
_WORTH_SHARING = 1 << 14
# The types that ONNX Runtime takes through DLPack.
_BY_DLPACK = ("float16", "bfloat16", "float32", "int8", "uint8", "int32", "int64")
# The types in the index. The C++ host reads that too, and shares quantised weights as well.
_TYPES = {DTYPES[name].onnx: name for name in (*_BY_DLPACK, "int16", "float8_e4m3fn", "float8_e5m2", "float64")}
# ONNX Runtime moves no transpose onto a weight that these operators read.
_READ_AS_STORED = frozenset({"Conv", "ConvTranspose", "Gather", "Gemm", "LayerNormalization", "MatMul"})
# It may drop one of these, and the next operator then reads the weight itself.
_MAY_BE_DROPPED = frozenset({"Cast", "Expand", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"})


def write_index(graph: Any, folder: Path) -> None:
    """List the large weights of an onnx-ir graph in a file, so that loading need not parse the graph."""
    tensors = [value.const_value for value in graph.initializers.values() if _keeps_its_layout(value)]
    large = [tensor for tensor in tensors if tensor.nbytes >= _WORTH_SHARING and int(tensor.dtype) in _TYPES]
    if large:
        rows = [[tensor.name, _TYPES[int(tensor.dtype)], list(tensor.shape), tensor.offset] for tensor in large]
        (folder / Path(_INDEX).name).write_text(json.dumps(rows))


def _keeps_its_layout(value: Any) -> bool:
    """Whether ONNX Runtime's optimisers leave a weight as it is stored, so that a host may supply its memory.

    To cancel the transposes in `(x.T + weight).T`, they transpose the weight and keep its name. A session would then
    take the host's tensor of that name, which is not transposed.
    """
    for node in value.consumers():
        converts = node.op_type == "Cast" and node.attributes["to"].value != value.dtype
        if node.domain == ONNX_DOMAIN or node.op_type in _READ_AS_STORED or converts:
            continue
        if node.op_type not in _MAY_BE_DROPPED or not _keeps_its_layout(node.outputs[0]):
            return False
    return True


def initializers(
    weights: GpuWeights, runtime: Any, bundle: Bundle, gpu: Gpu, stream: int, inputs: Container[str]
) -> dict[str, Any]:
    """Upload a graph's large initializers into `weights`, and return them by name as ONNX Runtime's values.

    It leaves out those that the session takes as `inputs`.
    Releases before 1.23 take no such values and load their own, so for them the result is empty.
    """
    if _INDEX not in bundle.manifest.files or not hasattr(runtime.OrtValue, "from_dlpack"):
        return {}
    least = _LARGE if bundle.shared is None else _WORTH_SHARING
    places = {}
    forms = {}
    for name, dtype, shape, offset in json.loads(bundle.file(_INDEX).read_text()):
        if (size := DTYPES[dtype].itemsize * math.prod(shape)) >= least and name not in inputs and dtype in _BY_DLPACK:
            places[name] = (offset, size)
            forms[name] = (tuple(shape), DTYPES[dtype])
    return {
        name: runtime.OrtValue.from_dlpack(dlpack_capsule(address, *forms[name], gpu.ordinal, None))
        for name, address in weights.upload(bundle, places, stream).items()
    }
