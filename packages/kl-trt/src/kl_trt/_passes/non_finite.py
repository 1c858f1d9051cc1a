"""Keeps the NaNs and the infinities that TensorRT would lose."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from kl_trt._passes.edit import Editor, constant_of, operand

_BOOL = ir.DataType.BOOL
_FLOAT = ir.DataType.FLOAT
_FLOATS = (_FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_ELEMENTWISE = ("Max", "Min", "Relu", "Clip", "HardSigmoid")
_REDUCTIONS = ("ReduceMax", "ReduceMin")


def keep_infinities(editor: Editor) -> None:
    """Replace each constant that is a single infinity by a lookup in a table of two values.

    TensorRT 8.6 reads such a constant as 1e38, but keeps an infinity that is picked from a longer table.
    """
    for node in editor.nodes():
        for position, value in enumerate(node.inputs):
            if value is None or value.dtype not in _FLOATS or not _is_single(value):
                continue
            if (held := constant_of(value)) is not None and np.isinf(held).all():
                table = editor.constant(np.append(held, 1), held.dtype)
                picked = editor.op("Gather", table, editor.constant(np.zeros(held.shape)), shape=value.shape)
                node.replace_input_with(position, picked)


def _is_single(value: ir.Value) -> bool:
    return value.shape is not None and all(size == 1 for size in value.shape)


def keep_nans(editor: Editor) -> None:
    """Make maxima and minima keep a NaN, as PyTorch's do."""
    for node in editor.nodes(*_ELEMENTWISE, *_REDUCTIONS):
        if node.outputs[0].dtype not in _FLOATS:
            continue
        if node.op_type in _REDUCTIONS:
            _reduction(editor, node)
        else:
            _elementwise(editor, node)


def _may_be_nan(value: ir.Value) -> bool:
    held = constant_of(value)
    return held is None or bool(np.isnan(held).any())


def _elementwise(editor: Editor, node: ir.Node) -> None:
    """Make the result NaN wherever an operand is."""
    operands = [value for value in node.inputs if value is not None and _may_be_nan(value)]

    def mend(result: ir.Value) -> ir.Value:
        for value in operands:
            is_nan = editor.op("IsNaN", value, dtype=_BOOL)
            result = editor.op("Where", is_nan, value, result, dtype=result.dtype)
        return result

    if operands:
        editor.replace(node.outputs[0], mend)


def _reduction(editor: Editor, node: ir.Node) -> None:
    """Make the result NaN wherever one of the reduced elements is."""
    data = operand(node, 0)
    marks = editor.cast(editor.op("IsNaN", data, dtype=_BOOL, shape=data.shape), _FLOAT)
    settings = {name: held.value for name, held in node.attributes.items()}
    found = editor.op("ReduceMax", marks, *filter(None, node.inputs[1:]), **settings)
    has_nan = editor.op("Greater", found, editor.constant(0, np.float32), dtype=_BOOL)

    def mend(result: ir.Value) -> ir.Value:
        nan = editor.cast(editor.constant(np.nan, np.float32), result.dtype or _FLOAT)
        return editor.op("Where", has_nan, nan, result, dtype=result.dtype)

    editor.replace(node.outputs[0], mend)
