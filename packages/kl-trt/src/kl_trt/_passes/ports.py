"""Turns each plugin's node into what the plugin expects, and describes that as a `Layer`: see `kl_trt_node.h`."""

from __future__ import annotations

import dataclasses

import numpy as np
import onnx_ir as ir

from kl_core import ONNX_DOMAIN, Buffer, Expr, KernelSpec, Signature, SizeSource
from kl_trt._api import BRIDGED, HALVES_MARK, PLUGIN_VERSION, V3, Api
from kl_trt._layers import CublasProduct, Layer, Ports
from kl_trt._passes.carry import Forms
from kl_trt._passes.edit import Editor, operand
from kl_trt._passes.plugins import Plugin, PluginNodes, standard_users
from kl_trt._shapes.forms import WORD, Form
from kl_trt._shapes.sizes import onnx_shape

_ONE = Expr.of(1)
_TOKEN = Form(WORD, (_ONE,))


class Layers:
    """The types of plugin in one library, which all graphs of a `Parts` share."""

    def __init__(self) -> None:
        self.all: list[Layer] = []
        self._known: dict[object, list[tuple[object, str]]] = {}

    def op_type(self, layer: Layer) -> str:
        """Add `layer` if it is new. The first of a kernel's layers is named as the kernel's op is."""
        stem = layer.ports.op_type
        key = (layer.ports.buffers, layer.homes, layer.work if isinstance(layer.work, CublasProduct) else None)
        known = self._known.setdefault(stem, [])
        for other, name in known:
            if other == key:
                return name
        name = f"{stem}_form{len(known)}" if known else stem
        known.append((key, name))
        self.all.append(dataclasses.replace(layer, ports=dataclasses.replace(layer.ports, op_type=name)))
        return name


def present_plugins(
    editor: Editor, plugins: PluginNodes, forms: Forms, signature: Signature, api: Api, layers: Layers
) -> None:
    """Give each plugin's node the tensors that the plugin expects, and add its description to `layers`."""
    overwritten = {node: _overwritten(node, plugin, forms) for node, plugin in plugins.live(editor)}
    homes: dict[ir.Value, ir.Value] = {}  # Where the bytes of an output that holds none are.
    for node, plugin in plugins.live(editor):
        given = [operand(node, position) for position in range(len(node.inputs))]
        inputs = [(name, homes.get(value, value)) for (name, _), value in zip(plugin.inputs, given, strict=True)]
        inputs += [("order", value) for value in dict.fromkeys(given) if value in homes]
        sources = [_source(editor, source, signature, inputs, forms) for source in signature.sources]
        if not inputs:
            unused = editor.constant([0], np.int32)
            forms[unused] = _TOKEN
            inputs.append(("unused", unused))
        own_homes = [-1] * len(node.outputs)
        aliased = ["0"] * len(node.outputs)
        for position, reads in overwritten[node].items():
            value = node.outputs[position]
            if api is V3:
                aliased[position] = "1" if forms[value] == forms[given[reads]] else "0"
            elif forms[inputs[reads][1]].dtype == WORD and not (value.is_graph_output() or standard_users(value)):
                own_homes[position] = reads
                homes[value] = inputs[reads][1]
                forms[value] = _TOKEN
                value.shape = onnx_shape(_TOKEN.shape)
        outputs = [(name, value) for (name, _), value in zip(plugin.outputs, node.outputs, strict=True)]
        buffers = [_port(name, forms[value], at, None) for at, (name, value) in enumerate(inputs)]
        buffers += [_port(name, forms[value], None, at) for at, (name, value) in enumerate(outputs)]
        work = plugin.work
        name, domain = (work.name, work.domain) if isinstance(work, KernelSpec) else (node.op_type, signature.domain)
        ports = Ports(name, node.op_type, "", tuple(buffers), (), domain, tuple(sources))
        node.op_type = layers.op_type(Layer(ports, work, tuple(own_homes)))
        node.attributes["aliased"] = ir.AttrString("aliased", "".join(aliased))
        node.resize_inputs(len(inputs))
        for position, (_, value) in enumerate(inputs):
            node.replace_input_with(position, value)
    for node, _ in plugins.live(editor):
        for position in range(len(node.inputs)):
            node.replace_input_with(position, _carried(editor, operand(node, position), forms))
    for node, _ in plugins.live(editor):
        for value in node.outputs:
            _restore(editor, value, forms[value])


def label_plugins(editor: Editor, api: Api, namespace: str) -> None:
    """Give each plugin's node the attributes by which the parser finds its plugin."""
    for node in editor.nodes(domain=ONNX_DOMAIN):
        label = node.name or node.op_type
        for name, text in {"plugin_version": PLUGIN_VERSION, "plugin_namespace": namespace, "node": label}.items():
            node.attributes[name] = ir.AttrString(name, text)
        if api is not V3:
            marks = ["1" if output.dtype == ir.DataType.FLOAT16 else "0" for output in node.outputs]
            node.name = label + HALVES_MARK + "".join(marks)


def _overwritten(node: ir.Node, plugin: Plugin, forms: Forms) -> dict[int, int]:
    """Map the position of each output that may be written over an input to that input's position.

    Only another plugin's output, used nowhere else, is sure to be memory that may be overwritten. TensorRT may turn
    any other value into a weight or a view of the caller's input.
    """
    if not isinstance(plugin.work, KernelSpec):
        return {}
    found = {}
    for position, buffer in enumerate(plugin.work.outputs):
        if buffer.reads is not None:
            value = operand(node, buffer.reads)
            producer = value.producer()
            is_spare = len(value.uses()) == 1 and not value.is_graph_output() and forms[value].dtype not in BRIDGED
            if is_spare and producer is not None and producer.domain == ONNX_DOMAIN:
                found[position] = buffer.reads
    return found


def _source(
    editor: Editor, source: SizeSource, signature: Signature, inputs: list[tuple[str, ir.Value]], forms: Forms
) -> SizeSource:
    """Where the plugin reads a size. If none of its `inputs` has it, the graph's input that does becomes one."""
    info = signature.inputs[source.tensor]
    dim = info.shape[source.axis]
    if not any(dim in forms[value].shape for _, value in inputs):
        inputs.append((info.label, editor.root.inputs[source.tensor]))
    at, shape = next((at, forms[value].shape) for at, (_, value) in enumerate(inputs) if dim in forms[value].shape)
    return dataclasses.replace(source, tensor=at, axis=shape.index(dim))


def _port(name: str, form: Form, reads: int | None, writes: int | None) -> Buffer:
    return Buffer(name, form.dtype, form.shape or (_ONE,), reads, writes)


def _carried(editor: Editor, value: ir.Value, forms: Forms) -> ir.Value:
    form = forms[value]
    if form.dtype == "bool":
        value = editor.cast(value, ir.DataType.INT32)
    return value if form.shape else editor.op("Reshape", value, editor.constant([1]), shape=ir.Shape([1]))


def _restore(editor: Editor, value: ir.Value, form: Form) -> None:
    if form.dtype == "bool":
        editor.replace(value, lambda wide: editor.cast(wide, ir.DataType.BOOL), ir.DataType.INT32)
    if not form.shape:
        editor.replace(value, lambda vector: editor.op("Squeeze", vector, editor.constant([0])))
        value.shape = ir.Shape([1])
