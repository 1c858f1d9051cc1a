"""Gives each scalar input and output one axis. A plugin needs one, and so does Triton Inference Server."""

from __future__ import annotations

import onnx_ir as ir

from kl_core import Signature
from kl_trt._passes.edit import Editor


def scalars_as_vectors(editor: Editor, signature: Signature) -> None:
    """Give the graph's scalar inputs and outputs the shape [1]."""
    graph = editor.root
    for value, info in zip(graph.inputs, signature.graph_inputs, strict=True):
        if not info.shape:
            uses = list(value.uses())
            value.shape = ir.Shape([1])
            scalar = editor.op("Squeeze", value, editor.constant([0]), shape=ir.Shape([]))
            for node, position in uses:
                node.replace_input_with(position, scalar)
    for position, (value, info) in enumerate(zip(list(graph.outputs), signature.graph_outputs, strict=True)):
        if not info.shape:
            value.name = editor.fresh_name()
            vector = editor.op("Reshape", value, editor.constant([1]), shape=ir.Shape([1]))
            graph.outputs[position] = vector
            vector.name = info.name
