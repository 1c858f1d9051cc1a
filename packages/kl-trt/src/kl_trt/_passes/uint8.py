"""TensorRT has uint8 only as a network's input or output. Between those, int32 holds the same numbers."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from kl_trt._api import Refusal
from kl_trt._passes.edit import Editor, all_values, attribute, operand
from kl_trt._passes.types import describe

_UINT8 = ir.DataType.UINT8
_INT32 = ir.DataType.INT32
_FLOAT = ir.DataType.FLOAT

# The int32 result of these operators may leave 0..255, and is right modulo 256.
_WRAPPING = {"Add", "Sub", "Mul", "Neg", "Cast"}
# These give the same numbers in int32.
_EXACT = {
    *("Abs", "Clip", "Concat", "Div", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"),
    *("Max", "Min", "Mod", "Pad", "ReduceMax", "ReduceMin", "Reshape", "ScatterElements", "ScatterND", "Slice"),
    *("Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where"),
    *("Constant", "ConstantOfShape"),
}


def widen_uint8(editor: Editor) -> None:
    """Hold each uint8 tensor inside the graph as int32."""
    graph = editor.root
    outputs = [position for position, value in enumerate(graph.outputs) if value.dtype == _UINT8]
    for value in [value for value in all_values(graph) if value.dtype == _UINT8]:
        node = value.producer()
        editor.graph = value.graph if isinstance(value.graph, ir.Graph) else graph
        if node is not None:
            _widen_result(editor, node, value)
        elif value.const_value is not None:
            value.const_value = ir.Tensor(value.const_value.numpy().astype(np.int32), name=value.name)
            value.type = ir.TensorType(_INT32)
        elif uses := list(value.uses()):
            wide = editor.cast(value, _FLOAT, _INT32)  # TensorRT casts uint8 only to and from floats.
            for user, position in uses:
                user.replace_input_with(position, wide)
    editor.graph = graph
    for position in outputs:
        wide = graph.outputs[position]
        narrow = editor.cast(wide, _FLOAT, _UINT8)
        graph.outputs[position] = narrow
        name = wide.name
        wide.name = editor.fresh_name()
        narrow.name = name


def _widen_result(editor: Editor, node: ir.Node, value: ir.Value) -> None:
    exact = node.op_type in _EXACT and attribute(node, "reduction", "none") == "none"
    if not (node.domain or exact or node.op_type in _WRAPPING):
        raise Refusal(
            f"TensorRT cannot compute {describe(node)} in uint8.",
            'Convert its operands to int32, or use the backend "onnx".',
        )
    value.type = ir.TensorType(_INT32)
    if node.domain:
        return
    if "value" in node.attributes:
        node.attributes["value"] = ir.AttrTensor("value", ir.Tensor(attribute(node, "value").numpy().astype(np.int32)))
    if node.op_type == "Cast":
        node.attributes["to"] = ir.AttrInt64("to", int(_INT32))
    if node.op_type in _WRAPPING and operand(node, 0).dtype != ir.DataType.BOOL:
        editor.replace(value, lambda wide: editor.op("Mod", wide, editor.constant(256, np.int32)))
