"""Makes ONNX Runtime's CPU provider compute what its CUDA provider does."""

from __future__ import annotations

import functools
from pathlib import Path

import onnx_ir as ir

from kl_trace._onnx.upcast import upcast

# The provider's float32 Tanh is an approximation. Its Softmax gives 0 for a subnormal result on a CPU without AVX-512.
_LOSE_TINY_NUMBERS = ("Tanh", "Softmax")


def graph_for_cpu(file: Path) -> bytes:
    """The serialised model in `file`, rewritten for the CPU provider."""
    model = ir.load(file)
    # That provider has hardly any bfloat16 kernels. Where it widens float16 itself, it does not round between nodes.
    upcast(model.graph, halves=(ir.DataType.BFLOAT16, ir.DataType.FLOAT16))
    for node in list(model.graph):
        if node.outputs[0].dtype == ir.DataType.INT64:
            _mend_int64(model.graph, node)
        elif node.op_type in _LOSE_TINY_NUMBERS and node.outputs[0].dtype == ir.DataType.FLOAT:
            _compute_in_float64(model.graph, node)
    return bytes(ir.to_proto(model).SerializeToString())


def _compute_in_float64(graph: ir.Graph, node: ir.Node) -> None:
    wide = _before(graph, node, "Cast", *node.inputs, to=int(ir.DataType.DOUBLE))
    attributes = {name: attribute.as_int() for name, attribute in node.attributes.items()}
    _become(node, "Cast", _before(graph, node, node.op_type, wide, **attributes))
    node.attributes.add(ir.AttrInt64("to", int(ir.DataType.FLOAT)))


def _mend_int64(graph: ir.Graph, node: ir.Node) -> None:
    before = functools.partial(_before, graph, node)
    if node.op_type in ("Max", "Min") and len(node.inputs) == 2:
        first_wins = before("Greater" if node.op_type == "Max" else "Less", *node.inputs)
        _become(node, "Where", first_wins, *node.inputs)
    elif node.op_type == "Mod" and node.attributes.get_int("fmod"):  # It would go through float64.
        top, bottom = node.inputs
        _become(node, "Sub", top, before("Mul", before("Div", top, bottom), bottom))


def _before(graph: ir.Graph, node: ir.Node, op_type: str, *inputs: ir.Value | None, **attributes: int) -> ir.Value:
    result = ir.val(f"{node.outputs[0].name}.{op_type}")
    graph.insert_before(node, ir.node(op_type, inputs, attributes, outputs=[result], name=result.name))
    return result


def _become(node: ir.Node, op_type: str, *inputs: ir.Value | None) -> None:
    node.op_type = op_type
    node.attributes.clear()
    node.resize_inputs(len(inputs))
    for at, value in enumerate(inputs):
        node.replace_input_with(at, value)
