"""Writes a finished graph as `model.onnx`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper

from kl_core import DTYPES, GRAPH, ONNX_DOMAIN, WEIGHTS, Expr
from kl_trace._example import dtype_name
from kl_trace._onnx.dag import Node, Value
from kl_trace._onnx.upcast import BFLOAT16_ON_GPU, cast_node, upcast
from kl_trace._onnx.weights_file import WeightsFile

OPSET, FLOAT8_OPSET = 18, 19
_INLINE_BYTES = 1024
# The graph's own values are named after an operator, a launch or "constant", or end as these do.
_PLAIN_LABEL = re.compile(r"(?!constant\b|.*\.(launch\d|memory$|wide\d|unrounded$))[a-z0-9_][\w.]*", re.ASCII)


def onnx_type(dtype: torch.dtype) -> int:
    """ONNX's number for a dtype."""
    return DTYPES[dtype_name(dtype)].onnx


def raw_bytes(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """The bytes of a contiguous copy of `tensor`, on the host."""
    dense = tensor.detach().contiguous().cpu().reshape(-1)
    return dense.view(torch.uint8).numpy() if dense.numel() else np.empty(0, np.uint8)


def to_array(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """`tensor` as a numpy array, also for types such as bfloat16."""
    return raw_bytes(tensor).view(DTYPES[dtype_name(tensor.dtype)].numpy()).reshape(tuple(tensor.shape))


def to_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """A node's attributes as `onnx.helper` takes them. Empty lists are left out, since their type is unknown."""
    return {
        name: onnx.numpy_helper.from_array(to_array(value)) if isinstance(value, torch.Tensor) else value
        for name, value in attributes.items()
        if not (isinstance(value, (list, tuple)) and not value)
    }


def write_graph(
    folder: Path,
    weights: WeightsFile,
    labels: Mapping[tuple[int, int], str],
    nodes: Sequence[Node],
    inputs: Mapping[Value, str],
    outputs: Mapping[Value, str],
    launches: Mapping[Node, str],
    expr: Callable[[Any], Expr],
) -> None:
    """Write these nodes as the graph in `folder`, and their large constants to `weights`.

    `inputs` and `outputs` have their names. `launches` are the custom nodes, with theirs. `labels` has the names of the
    module's tensors, by their addresses and sizes in bytes.
    """
    names = {**inputs, **outputs}
    graph, taken = onnx.GraphProto(name="model"), set(names.values())

    def describe(value: Value) -> onnx.ValueInfoProto:
        dims = None if value.shape is None else [s if isinstance(s, int) else str(expr(s)) for s in value.shape]
        return helper.make_tensor_value_info(names[value], onnx_type(value.dtype), dims)

    for index, node in enumerate(nodes):
        name = launches.get(node, f"{node.op}.{index}")
        for value in filter(None, node.inputs):
            if value not in names:
                assert value.data is not None
                label = labels.get((value.data.data_ptr(), value.data.nbytes), "")
                usable = _PLAIN_LABEL.fullmatch(label) and label not in taken and value.data.is_contiguous()
                taken.add(names.setdefault(value, label if usable else f"constant.{len(graph.initializer)}"))
                graph.initializer.append(_initializer(names[value], value, weights))
        for at, value in enumerate(node.outputs):
            if value not in names:
                names[value] = f"{name}.{at}"
                graph.value_info.append(describe(value))
        sources, targets = [names[v] if v else "" for v in node.inputs], [names[v] for v in node.outputs]
        if node.op == "Cast":
            made = cast_node(sources[0], targets[0], onnx_type(node.outputs[0].dtype), name)
        elif node in launches:
            made = helper.make_node(node.op, sources, targets, name, domain=ONNX_DOMAIN)
        else:
            made = helper.make_node(node.op, sources, targets, name, **to_attributes(node.attributes))
        made.doc_string = node.origin
        graph.node.append(made)
    graph.input.extend(map(describe, inputs))
    graph.output.extend(map(describe, outputs))
    upcast(graph, BFLOAT16_ON_GPU)
    standard = (value for node in nodes if node not in launches for value in (*node.inputs, *node.outputs) if value)
    float8 = any(value.dtype.is_floating_point and value.dtype.itemsize == 1 for value in standard)
    opsets = [helper.make_opsetid("", FLOAT8_OPSET if float8 else OPSET), helper.make_opsetid(ONNX_DOMAIN, 1)]
    model = helper.make_model(graph, opset_imports=opsets, producer_name="kernel-lens", ir_version=9)
    (folder / GRAPH).write_bytes(model.SerializeToString())


def _initializer(name: str, value: Value, weights: WeightsFile) -> onnx.TensorProto:
    assert value.data is not None
    data = raw_bytes(value.data)
    tensor = onnx.TensorProto(name=name, data_type=onnx_type(value.dtype), dims=value.dims)
    if data.nbytes <= _INLINE_BYTES:
        tensor.raw_data = data.tobytes()
        return tensor
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, entry in {"location": WEIGHTS, "offset": weights.add(data), "length": data.nbytes}.items():
        tensor.external_data.add(key=key, value=str(entry))
    return tensor
