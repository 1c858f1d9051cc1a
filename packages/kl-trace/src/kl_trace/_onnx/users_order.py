"""Gives hosts that know nothing of layouts a graph that takes contiguous tensors of the user's shapes."""

from __future__ import annotations

from pathlib import Path

import onnx
from onnx import helper

from kl_core import GRAPH, MEMORY_GRAPH, Signature
from kl_trace._layout import inverse
from kl_trace._onnx.onnx_file import FLOAT8_OPSET
from kl_trace._onnx.upcast import BFLOAT16_ON_GPU, upcast


def write_users_graph(folder: Path, signature: Signature) -> None:
    """Wrap a graph whose tensors are in memory order in one that takes them contiguous.

    The `GRAPH` in `folder` takes its inputs in memory order. It becomes `MEMORY_GRAPH`, and a new one wraps it.
    """
    model = onnx.load((folder / GRAPH).rename(folder / MEMORY_GRAPH), load_external_data=False)
    graph = model.graph
    orders = {info.name: info.order for info in (*signature.inputs, *signature.graph_outputs) if info.order}
    inner = {name: f"{name}.memory" for name in orders}
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [inner.get(name, name) for name in names]
    first, last = [], []
    for info in (info for info in (*graph.input, *graph.output) if info.name in orders):
        name, order = info.name, orders[info.name]
        inside = graph.value_info.add()
        inside.CopyFrom(info)
        inside.name = inner[name]
        for axis, dim in zip(order, inside.type.tensor_type.shape.dim, strict=True):
            info.type.tensor_type.shape.dim[axis].CopyFrom(dim)
        if info in graph.input:
            first.append(helper.make_node("Transpose", [name], [inner[name]], inner[name], perm=order))
        else:
            last.append(helper.make_node("Transpose", [inner[name]], [name], inner[name], perm=inverse(order)))
    wrapped = onnx.GraphProto(node=[*first, *graph.node, *last])
    del graph.node[:]
    graph.MergeFrom(wrapped)
    if any(info.order and info.dtype.startswith("float8") for info in signature.inputs):
        upcast(graph, BFLOAT16_ON_GPU)
        model.opset_import[0].version = FLOAT8_OPSET
    (folder / GRAPH).write_bytes(model.SerializeToString())
