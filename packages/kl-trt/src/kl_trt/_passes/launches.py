"""Turns each launch into the node that its plugin expects: see `kl_trt_node.h`."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from kl_core import ONNX_DOMAIN, Buffer, KernelSpec, Manifest
from kl_trt._api import BRIDGED, HALVES_MARK, PLUGIN_VERSION, V3, Api
from kl_trt._passes.edit import Editor, operand


def drop_scratch(editor: Editor, manifest: Manifest) -> None:
    for node in editor.nodes(domain=ONNX_DOMAIN):
        node.resize_outputs(len(manifest.kernel(node.op_type).outputs))


def present_launches(editor: Editor, manifest: Manifest, api: Api, namespace: str) -> None:
    for node in editor.nodes(domain=ONNX_DOMAIN):
        spec = manifest.kernel(node.op_type)
        for position, buffer in enumerate(spec.inputs):
            node.replace_input_with(position, _carried(editor, operand(node, position), buffer))
        if not spec.inputs:
            node.resize_inputs(1)
            node.replace_input_with(0, editor.constant([0], np.float32))
        for value, buffer in zip(node.outputs, spec.outputs, strict=True):
            _restore(editor, value, buffer)
    for node in editor.nodes(domain=ONNX_DOMAIN):
        label_plugin(node, api, namespace, aliased=_aliases(node, manifest.kernel(node.op_type), api))


def label_plugin(node: ir.Node, api: Api, namespace: str, **own: str) -> None:
    label = node.name or node.op_type
    for name, text in {"plugin_version": PLUGIN_VERSION, "plugin_namespace": namespace, "node": label, **own}.items():
        node.attributes[name] = ir.AttrString(name, text)
    if api is not V3:
        node.name = label + HALVES_MARK + "".join("01"[value.dtype == ir.DataType.FLOAT16] for value in node.outputs)


def _carried(editor: Editor, value: ir.Value, buffer: Buffer) -> ir.Value:
    if buffer.dtype == "bool":
        value = editor.cast(value, ir.DataType.INT32)
    return value if buffer.shape else editor.op("Reshape", value, editor.constant([1]), shape=ir.Shape([1]))


def _restore(editor: Editor, value: ir.Value, buffer: Buffer) -> None:
    if buffer.dtype == "bool":
        editor.replace(value, lambda wide: editor.cast(wide, ir.DataType.BOOL), ir.DataType.INT32)
    if not buffer.shape:
        editor.replace(value, lambda vector: editor.op("Squeeze", vector, editor.constant([0])))
        value.shape = ir.Shape([1])


def _aliases(node: ir.Node, spec: KernelSpec, api: Api) -> str:
    """Only another launch's output, used nowhere else, is sure to be memory that may be overwritten.

    TensorRT may turn any other value into a weight or a view of the caller's input.
    """

    def is_spare(buffer: Buffer) -> bool:
        if api is not V3 or buffer.reads is None or buffer.dtype in BRIDGED:
            return False
        value = operand(node, buffer.reads)
        producer = value.producer()
        from_launch = producer is not None and producer.domain == ONNX_DOMAIN
        return from_launch and len(value.uses()) == 1 and not value.is_graph_output()

    return "".join("1" if is_spare(buffer) else "0" for buffer in spec.outputs)
