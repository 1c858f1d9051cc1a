"""Joins plugins to each other and to the graph's edges directly, and keeps their addresses aligned."""

from __future__ import annotations

import onnx_ir as ir

from kl_core import Signature
from kl_trt._api import BRIDGED
from kl_trt._passes.edit import Editor, operand
from kl_trt._passes.plugins import VIEWS, PluginNodes, behind_views, is_computed, standard_users
from kl_trt._shapes.forms import Form
from kl_trt._shapes.sizes import onnx_shape


def skip_views(editor: Editor, plugins: PluginNodes, signature: Signature) -> None:
    """Connect plugins past the reshapes between them.

    A plugin needs no reshape, which TensorRT might perform as a copy, or lack for that type.
    """
    graph = editor.root
    for node, _ in plugins.live(editor):
        for position in range(len(node.inputs)):
            if not is_computed(source := behind_views(operand(node, position))):
                node.replace_input_with(position, source)
    copies = []
    for output, info in zip(list(graph.outputs), signature.graph_outputs, strict=True):
        if (source := behind_views(output)) is not output and not is_computed(source):
            copies.append(plugins.add_copy(editor, source, Form(info.dtype, info.shape)))
            editor.substitute(output, copies[-1])
    editor.tidy()
    for copied in copies:
        _write_directly(editor, plugins, copied)
    editor.tidy()


def _write_directly(editor: Editor, plugins: PluginNodes, copied: ir.Value) -> None:
    """Have the plugin whose result is copied to an output write that output itself."""
    copy = copied.producer()
    assert copy is not None
    source = operand(copy, 0)
    node = source.producer()
    if node is None or source.is_graph_output() or standard_users(source) or copied.uses():
        return
    outputs = plugins[node].outputs
    position = list(node.outputs).index(source)
    _, form = plugins[copy].outputs[0]
    name, _ = outputs[position]
    outputs[position] = (name, form)
    editor.substitute(copied, source)
    source.shape = onnx_shape(form.shape)


def keep_aligned(editor: Editor, plugins: PluginNodes) -> None:
    """Copy each tensor of a plugin that is part of a concatenation or a slice.

    TensorRT may drop such an operator, and place the part inside the whole, at any offset.
    A bridged tensor needs no copy: its kernel sees the workspace.
    """
    for node, plugin in plugins.live(editor):
        if plugin.work is None:
            continue
        for position, (_, form) in enumerate(plugin.inputs):
            value = operand(node, position)
            source = behind_views(value)
            maker = source.producer() if is_computed(source) else None
            may_be_a_part = maker is not None and (maker.op_type in ("Slice", "Split") or _is_joined(source))
            if may_be_a_part and form.dtype not in BRIDGED:
                node.replace_input_with(position, plugins.add_copy(editor, value, form))
        for value, (_, form) in zip(node.outputs, plugin.outputs, strict=True):
            if _is_joined(value) and form.dtype not in BRIDGED:
                uses = list(value.uses())
                copied = plugins.add_copy(editor, value, form)
                for user, position in uses:
                    if not user.domain:
                        user.replace_input_with(position, copied)


def _is_joined(value: ir.Value) -> bool:
    """Whether a Concat reads this value, directly or through reshapes."""
    return any(
        node.op_type == "Concat" or (node.op_type in VIEWS and _is_joined(node.outputs[0]))
        for node in standard_users(value)
    )
