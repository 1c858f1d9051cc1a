"""Lowers a graph to what the parser of TensorRT 8.6 reads rightly. It skips newer attributes in silence."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from kl_trt._api import V2, V3, Refusal
from kl_trt._passes.edit import Editor, attribute, constant_of, operand, optional
from kl_trt._passes.types import describe

OPSET = 17

_REDUCTIONS = tuple(
    f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")
)
# The attributes that the parser skips. Each may have only its default value, which is given here.
_UNREAD: dict[str, dict[str, object]] = {
    "Resize": {"antialias": 0, "axes": None, "keep_aspect_ratio_policy": "stretch"},
    "LpPool": {"ceil_mode": 0, "dilations": None},
}


def lower_to_opset_17(editor: Editor) -> None:
    """Rewrite the operators whose form changed after opset 17."""
    for node in editor.nodes(*_UNREAD):
        for name, default in _UNREAD[node.op_type].items():
            if attribute(node, name, default) != default:
                raise _refuse(node, f"{name}={attribute(node, name)!r}")
            node.attributes.pop(name, None)
    for node in editor.nodes("Squeeze", "Unsqueeze"):
        _axes(node)  # Refuses computed ones, which the parser would read as constants.
    # The order matters: the first rewrite adds reductions, and the third adds Shape nodes.
    for node in editor.nodes("InstanceNormalization"):
        _instance_norm(editor, node)
    for node in editor.nodes(*_REDUCTIONS):
        _reduction(editor, node)
    for node in editor.nodes("Split"):
        _split(editor, node)
    for node in editor.nodes("Shape"):
        _shape(editor, node)
    editor.root.opset_imports[""] = OPSET


def _refuse(node: ir.Node, feature: str) -> Refusal:
    return Refusal(
        f"{V2.versions} cannot run {describe(node)} with {feature}.",
        f'Use {V3.versions}, or the backend "onnx".',
    )


def _axes(node: ir.Node) -> list[int]:
    if optional(node, 1) is None:
        return []
    held = constant_of(node.inputs[1])
    if held is None:
        raise _refuse(node, "axes that are computed")
    return [int(axis) for axis in held.ravel()]


def _rank(node: ir.Node) -> int:
    shape = operand(node, 0).shape
    if shape is None:
        raise _refuse(node, "an input of unknown rank")
    return len(shape)


def _reduction(editor: Editor, node: ir.Node) -> None:
    """Move a reduction's axes from its second input to an attribute. Only ReduceSum has that input in opset 17.

    A reduction over no axis becomes what it does to each element: ReduceL1 becomes Abs, for example.
    """
    axes = _axes(node)
    data = operand(node, 0)
    noop = attribute(node, "noop_with_empty_axes", 0) or (data.shape is not None and len(data.shape) == 0)
    node.attributes.pop("noop_with_empty_axes", None)
    if not axes and noop:
        each = {"ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log"}.get(node.op_type, "Identity")
        result = editor.op("Mul", data, data) if node.op_type == "ReduceSumSquare" else editor.op(each, data)
        editor.substitute(node.outputs[0], result)
    elif not axes or node.op_type != "ReduceSum":
        node.resize_inputs(1)
        if axes:
            node.attributes["axes"] = ir.AttrInt64s("axes", axes)


def _shape(editor: Editor, node: ir.Node) -> None:
    """Replace the attributes `start` and `end` of a Shape by a Gather from the whole shape."""
    start = attribute(node, "start", 0)
    end = attribute(node, "end")
    node.attributes.clear()
    if start or end is not None:
        rank = _rank(node)
        axes = editor.constant(range(rank)[start:end])
        editor.replace(node.outputs[0], lambda whole: editor.op("Gather", whole, axes, axis=0))
        node.outputs[0].shape = ir.Shape([rank])


def _split(editor: Editor, node: ir.Node) -> None:
    """Replace a Split by `num_outputs` with slices. Since opset 18, its last part may be shorter than the others."""
    if node.attributes.pop("num_outputs", None) is None:
        return
    data = operand(node, 0)
    axis = attribute(node, "axis", 0) % _rank(node)
    count = len(node.outputs)
    size = None if data.shape is None else data.shape[axis]
    if isinstance(size, int):
        length = -(-size // count)
        ends = [editor.constant([length * index]) for index in range(count + 1)]
    else:
        whole = editor.op("Gather", editor.op("Shape", data, dtype=ir.DataType.INT64), editor.constant([axis]))
        step = editor.op("Div", editor.op("Add", whole, editor.constant([count - 1])), editor.constant([count]))
        ends = [editor.op("Mul", step, editor.constant([index])) for index in range(count + 1)]
    for index, output in enumerate(node.outputs):
        editor.substitute(output, editor.op("Slice", data, ends[index], ends[index + 1], editor.constant([axis])))


def _instance_norm(editor: Editor, node: ir.Node) -> None:
    """Spell out an InstanceNormalization, for which the parser would use a stock plugin that needs cuDNN."""
    rank = _rank(node)
    data, scale, bias = (editor.cast(operand(node, position), ir.DataType.FLOAT) for position in range(3))
    axes = editor.constant(range(2, rank))
    per_channel = editor.constant([-1] + [1] * (rank - 2))
    centred = editor.op("Sub", data, editor.op("ReduceMean", data, axes))
    variance = editor.op("ReduceMean", editor.op("Mul", centred, centred), axes)
    epsilon = editor.constant(attribute(node, "epsilon", 1e-5), np.float32)
    normal = editor.op("Div", centred, editor.op("Sqrt", editor.op("Add", variance, epsilon)))
    scaled = editor.op("Mul", normal, editor.op("Reshape", scale, per_channel))
    result = editor.op("Add", scaled, editor.op("Reshape", bias, per_channel))
    editor.substitute(node.outputs[0], editor.cast(result, node.outputs[0].dtype or ir.DataType.FLOAT))
