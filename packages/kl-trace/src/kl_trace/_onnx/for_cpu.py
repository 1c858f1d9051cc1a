"""Makes ONNX Runtime's CPU provider compute what its CUDA provider does."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from kl_trace._onnx.upcast import upcast


def graph_for_cpu(file: Path) -> bytes:
    """The serialised model in `file`, rewritten for the CPU provider."""
    model = onnx.load(file, load_external_data=False)
    graph = model.graph
    # It has hardly any bfloat16 kernels, and where it widens float16 itself, it skips the rounding between nodes.
    upcast(graph, halves=(TensorProto.BFLOAT16, TensorProto.FLOAT16))
    types = {info.name: info.type.tensor_type.elem_type for info in (*graph.output, *graph.value_info)}
    mended = onnx.GraphProto(node=[made for node in graph.node for made in _mend(node, types.get(node.output[0]))])
    del graph.node[:]
    graph.MergeFrom(mended)
    return bytes(model.SerializeToString())


def _mend(node: onnx.NodeProto, kind: int | None) -> Iterator[onnx.NodeProto]:
    result, raw = node.output[0], f"{node.output[0]}.raw"
    if kind == TensorProto.INT64 and node.op_type in ("Max", "Min") and len(node.input) == 2:
        yield helper.make_node("Greater" if node.op_type == "Max" else "Less", node.input, [raw])
        yield helper.make_node("Where", [raw, *node.input], [result])
    elif kind == TensorProto.INT64 and node.op_type == "Mod" and any(each.i for each in node.attribute):
        # Its fmod goes through float64.
        yield helper.make_node("Div", node.input, [raw])
        yield helper.make_node("Mul", [raw, node.input[1]], [f"{raw}.whole"])
        yield helper.make_node("Sub", [node.input[0], f"{raw}.whole"], [result])
    else:
        yield node
