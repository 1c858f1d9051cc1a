"""The graph that this backend's own runner loads: the bundle's, with its weights as further inputs.

ONNX Runtime may copy an initializer, fuse it into another or build its value into a node. It does none of that with an
input, so the weights can be replaced where they lie, and captured CUDA graphs stay valid.
"""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from kl_core import DTYPES, MEMORY_GRAPH, ONNX_DOMAIN, Bundle, DType, GpuWeights, Shape, WeightUse

RUNNER_GRAPH = "onnx/runner.onnx"
_INPUTS = "onnx/runner_inputs.json"
_NAMES = {dtype.onnx: name for name, dtype in DTYPES.items()}
# These operators read any operand on the GPU, if it is a float. Others may want a constant, or want it on the host.
_ARITHMETIC = frozenset(
    {"Add", "Concat", "Conv", "ConvTranspose", "Div", "Gemm", "InstanceNormalization", "LayerNormalization", "MatMul"}
    | {"Max", "Min", "Mul", "PRelu", "Sub", "Where"}
)
# These read their first operand there, whatever its type.
_MOVES = frozenset({"Cast", "Expand", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"})


class WeightInput(NamedTuple):
    """A weight that the runner binds to the input `name`."""

    name: str
    dtype: DType
    shape: Shape
    address: int


def write_runner_graph(root: Path, folder: Path, model: Any) -> WeightUse:
    """Write that graph into `folder`, if any weight can be an input. `model` is the bundle's `GRAPH`, and changes."""
    import onnx_ir as ir

    if (root / MEMORY_GRAPH).exists():
        model = ir.load(root / MEMORY_GRAPH)
    graph = model.graph
    rows = []
    copied = set()
    for name, value in list(graph.initializers.items()):
        if not isinstance(tensor := value.const_value, ir.ExternalTensor):
            continue
        if not value.uses() or not all(_takes_an_input(node, position, value) for node, position in value.uses()):
            copied.add(tensor.offset or 0)
            continue
        rows.append([name, _NAMES[int(tensor.dtype)], list(tensor.shape), tensor.offset or 0])
        del graph.initializers[name]
        value.const_value = None
        graph.inputs.append(value)
    if rows:
        (folder / Path(RUNNER_GRAPH).name).write_bytes(ir.to_proto(model).SerializeToString())
        (folder / Path(_INPUTS).name).write_text(json.dumps(rows))
    return WeightUse(copied=tuple(sorted(copied)))


def _takes_an_input(node: Any, position: int, value: Any) -> bool:
    """Whether the node is as fast with this weight as an input."""
    if node.domain == ONNX_DOMAIN or (node.op_type in _MOVES and position == 0):
        return True
    # ONNX Runtime folds a batch norm into the constant weights of the node before it.
    precedes_norm = any(user.op_type == "BatchNormalization" for user in node.outputs[0].consumers())
    return node.op_type in _ARITHMETIC and DTYPES[_NAMES[int(value.dtype)]].is_float and not precedes_norm


def weight_inputs(weights: GpuWeights, bundle: Bundle, stream: int) -> list[WeightInput]:
    """Upload the weights that `RUNNER_GRAPH` takes as inputs into `weights`."""
    rows = json.loads(bundle.file(_INPUTS).read_text())
    places = {name: (offset, DTYPES[dtype].itemsize * math.prod(shape)) for name, dtype, shape, offset in rows}
    addresses = weights.upload(bundle, places, stream)
    return [WeightInput(name, DTYPES[dtype], tuple(shape), addresses[name]) for name, dtype, shape, _ in rows]
