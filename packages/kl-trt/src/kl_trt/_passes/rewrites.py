"""Rewrites of standard operators that every TensorRT needs to give PyTorch's numbers."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from kl_trt._api import V3, Api
from kl_trt._passes.edit import Editor, attribute, constant_of, is_used, operand, optional
from kl_trt._passes.non_finite import keep_infinities, keep_nans

_SUMS = ("ReduceSum", "ReduceMean", "ReduceProd", "ReduceL1", "ReduceL2", "ReduceSumSquare", "CumSum")
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def rewrite_operators(editor: Editor, api: Api) -> None:
    """Apply each of those rewrites that this interface needs."""
    for node in editor.nodes("CastLike"):
        if (dtype := operand(node, 1).dtype) is not None:
            editor.substitute(node.outputs[0], editor.cast(operand(node, 0), dtype))
    for node in editor.nodes("LayerNormalization", "MaxPool", "Dropout"):
        if not any(map(is_used, node.outputs[1:])):
            node.resize_outputs(1)
    for node in editor.nodes("Constant"):  # TensorRT 8.6 misreads the other forms of a constant.
        if "value" not in node.attributes and (held := constant_of(node.outputs[0])) is not None:
            node.attributes.clear()
            node.attributes["value"] = ir.AttrTensor("value", ir.Tensor(held))
    for node in editor.nodes():
        takes_axes = node.op_type.startswith("Reduce") or node.op_type in ("Squeeze", "Unsqueeze", "CumSum")
        if takes_axes and (axes := constant_of(optional(node, 1))) is not None:
            node.replace_input_with(1, editor.constant(axes))
    for node in editor.nodes("Trilu"):  # Some parsers default to the other triangle.
        node.attributes["upper"] = ir.AttrInt64("upper", attribute(node, "upper", 1))
        if operand(node, 0).dtype == ir.DataType.BOOL:  # TensorRT 8.6 cannot parse that.
            _compute_in(editor, node, ir.DataType.BOOL, ir.DataType.INT32)
    for node in editor.nodes("ScatterND", "ScatterElements"):  # Some parsers refuse even the default.
        if attribute(node, "reduction") == "none":
            del node.attributes["reduction"]
    keep_nans(editor)
    for node in editor.nodes("Softmax", "LogSoftmax", "ArgMax", "ArgMin", "TopK"):
        _along_a_row(editor, node)
    for node in editor.nodes("ReduceLogSumExp"):
        _steady_log_sum_exp(editor, node)
    _accumulate_in_float32(editor, api)
    keep_infinities(editor)


def _accumulate_in_float32(editor: Editor, api: Api) -> None:
    """Compute 16-bit sums and float16 matmuls in float32, as PyTorch does.

    TensorRT 10 takes casts around a matmul as the request to accumulate in float32.
    """
    products = ("MatMul", "Gemm") if api is V3 else ()
    for node in editor.nodes(*_SUMS, *products):
        dtype = node.outputs[0].dtype
        too_narrow = _HALVES if node.op_type in _SUMS else (ir.DataType.FLOAT16,)
        if dtype is not None and dtype in too_narrow:
            _compute_in(editor, node, dtype, ir.DataType.FLOAT)


def _compute_in(editor: Editor, node: ir.Node, dtype: ir.DataType, wider: ir.DataType) -> None:
    """Cast the node's operands of `dtype` to `wider`, and its result back."""
    for position, value in enumerate(node.inputs):
        if value is not None and value.dtype == dtype:
            node.replace_input_with(position, editor.cast(value, wider))
    editor.replace(node.outputs[0], lambda wide: editor.cast(wide, dtype), wider)


def _along_a_row(editor: Editor, node: ir.Node) -> None:
    """Give a vector a first axis, since TensorRT needs two. One more axis does no harm where the rank is unknown."""
    data = operand(node, 0)
    if data.shape is None or len(data.shape) == 1:
        axis = attribute(node, "axis", 0 if node.op_type.startswith("Arg") else -1)
        node.replace_input_with(0, editor.op("Unsqueeze", data, editor.constant([0])))
        node.attributes["axis"] = ir.AttrInt64("axis", axis if axis < 0 else axis + 1)
        for output in node.outputs:
            editor.replace(output, lambda row: editor.op("Squeeze", row, editor.constant([0])))
            output.shape = None


def _steady_log_sum_exp(editor: Editor, node: ir.Node) -> None:
    """Spell out a ReduceLogSumExp that first subtracts the maximum.

    The parsers take the exponential of the raw values, which overflows.
    """
    data = operand(node, 0)
    axes = [value for value in node.inputs[1:] if value is not None]
    noop = attribute(node, "noop_with_empty_axes", 0)
    reduce = functools.partial(editor.op, keepdims=attribute(node, "keepdims", 1), noop_with_empty_axes=noop)
    wide = editor.cast(data, ir.DataType.FLOAT)
    largest = float(np.finfo(np.float32).max)
    finite = editor.op("Clip", wide, editor.constant(-largest, np.float32), editor.constant(largest, np.float32))
    shifted = editor.op("Sub", wide, reduce("ReduceMax", finite, *axes, keepdims=1))
    total = editor.op("Log", reduce("ReduceSum", editor.op("Exp", shifted), *axes))
    result = editor.op("Add", total, reduce("ReduceMax", finite, *axes))
    editor.substitute(node.outputs[0], editor.cast(result, data.dtype or ir.DataType.FLOAT))
