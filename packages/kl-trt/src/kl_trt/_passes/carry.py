"""Chooses the `Form` of each tensor that a plugin reads or writes.

A tensor that no standard operator touches travels between plugins as int32 words, whatever its dtype. So TensorRT
carries even the types that it lacks.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx_ir as ir

from kl_core import DTYPES, MAX_RANK, Expr, Signature
from kl_trt._api import Api
from kl_trt._passes.edit import Editor, attribute, dtype_name, operand
from kl_trt._passes.plugins import PluginNodes, is_computed, standard_users
from kl_trt._passes.types import describe, refusal
from kl_trt._shapes.forms import WORD, WORD_BYTES, Form, as_words, at_edge
from kl_trt._shapes.sizes import onnx_shape

Forms = dict[ir.Value, Form]

_INT32 = ir.DataType.INT32


def choose_forms(editor: Editor, plugins: PluginNodes, signature: Signature, api: Api, root: Path) -> Forms:
    """Give each tensor that a plugin touches its form. `root` holds the weights."""
    forms = _forms_at_edges(editor, signature, api)
    weights: dict[ir.Value, ir.Value] = {}
    for node, plugin in plugins.live(editor):
        for position, (_, form) in enumerate(plugin.inputs):
            value = operand(node, position)
            if value.is_initializer():
                if value not in weights:
                    weights[value] = _weight(editor, value, api, root, forms)
                node.replace_input_with(position, weights[value])
            elif value not in forms and form.dtype == "int64" and form.dtype not in api.types:
                pairs = _as_pairs(editor, value, len(form.shape), api)
                node.replace_input_with(position, pairs)
                forms[pairs] = as_words(form)
            else:
                forms.setdefault(value, form)
        for value, (name, form) in zip(node.outputs, plugin.outputs, strict=True):
            only_plugins_read = not (value.is_graph_output() or standard_users(value))
            forms[value] = as_words(form) if only_plugins_read else at_edge(form, api)
            _require_untouched(value, form, forms[value], plugin.describe(name), api)
    for value, form in forms.items():
        set_form(value, form)
    return forms


def set_form(value: ir.Value, form: Form) -> None:
    """Give `value` this type and shape."""
    value.type = ir.TensorType(ir.DataType(DTYPES[form.dtype].onnx))
    value.shape = onnx_shape(form.shape)


def reads_shared_axes(node: ir.Node, own: Form, carried: Form) -> bool:
    """Whether the node is a `Shape` that reads only axes that both forms have."""
    axes = slice(attribute(node, "start", 0), attribute(node, "end"))
    return node.op_type == "Shape" and own.shape[axes] == carried.shape[axes]


def _forms_at_edges(editor: Editor, signature: Signature, api: Api) -> Forms:
    """The forms of the graph's inputs, and of the int64 outputs that this splits into words for TensorRT 8.6."""
    graph = editor.root
    forms = Forms()
    for value, info in zip(graph.inputs, signature.graph_inputs, strict=True):
        form = Form(info.dtype, info.shape)
        forms[value] = at_edge(form, api)
        _require_untouched(value, form, forms[value], f"the input {info.label!r}", api)
    for position, (value, info) in enumerate(zip(list(graph.outputs), signature.graph_outputs, strict=True)):
        if is_computed(value) and info.dtype == "int64" and info.dtype not in api.types:
            value.name = editor.fresh_name()
            pairs = _as_pairs(editor, value, len(info.shape), api)
            graph.outputs[position] = pairs
            pairs.name = info.name
            forms[pairs] = at_edge(Form(info.dtype, info.shape), api)
    return forms


def _require_untouched(value: ir.Value, own: Form, carried: Form, what: str, api: Api) -> None:
    """Refuse a tensor that a standard operator reads, if it is `carried` in another form than its `own`.

    `Shape` may still read the axes that both forms have.
    """
    if carried.dtype not in api.types:
        raise refusal(f"{what}, of {len(own.shape)} dimensions,", own.dtype, api)
    if own == carried:
        return
    for node in standard_users(value):
        if not reads_shared_axes(node, own, carried):
            raise refusal(f"{what}, which {describe(node)} reads,", own.dtype, api)


def _as_pairs(editor: Editor, value: ir.Value, rank: int, api: Api) -> ir.Value:
    """An int64 value as its low and high int32 words, along a new last axis.

    TensorRT 8.6 holds the value in 32 bits, so the high word is only its sign. `require_small_integers` checks that
    the value fits.
    """
    if rank == MAX_RANK:
        raise refusal(f"the value {value.name!r}, of {rank} dimensions,", "int64", api)
    negative = editor.op("Less", value, editor.constant(0), dtype=ir.DataType.BOOL)
    high = editor.op("Where", negative, editor.constant(-1, np.int32), editor.constant(0, np.int32), dtype=_INT32)
    words = (editor.op("Unsqueeze", word, editor.constant([rank])) for word in (editor.cast(value, _INT32), high))
    return editor.op("Concat", *words, axis=rank)


def _weight(editor: Editor, value: ir.Value, api: Api, root: Path, forms: Forms) -> ir.Value:
    """The initializer that plugins read in the place of `value`: its words, unless standard operators share it."""
    tensor = value.const_value
    assert tensor is not None
    own = Form(str(dtype_name(value)), tuple(map(Expr.of, tensor.shape.numpy())))
    if standard_users(value) and own.dtype in api.computes:
        forms[value] = own
        return value
    name = f"{value.name}.words"
    count = -(-tensor.nbytes // WORD_BYTES)
    words: ir.TensorProtocol
    if isinstance(tensor, ir.ExternalTensor) and _holds(root / tensor.location, tensor.offset, count * WORD_BYTES):
        place = tensor.location, tensor.offset, count * WORD_BYTES
        words = ir.ExternalTensor(*place, _INT32, shape=ir.Shape([count]), name=name, base_dir=root)
    else:
        words = ir.Tensor(np.frombuffer(tensor.tobytes().ljust(count * WORD_BYTES, b"\0"), np.int32), name=name)
    made = ir.Value(name=name, const_value=words)
    editor.root.register_initializer(made)
    forms[made] = Form(WORD, (Expr.of(count),))
    return made


def _holds(file: Path, offset: int | None, length: int) -> bool:
    """Whether the file has `length` bytes from `offset` on. A weight's last word may reach past the file's end."""
    return (offset or 0) + length <= file.stat().st_size
