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
from kl_trt._passes.held import Held
from kl_trt._passes.plugins import Plugin, PluginNodes, standard_users
from kl_trt._shapes.forms import WORD, Form
from kl_trt._shapes.sizes import onnx_shape

_ONE = Expr.of(1)
_TOKEN = Form(WORD, (_ONE,))  # The form of a tensor whose contents nothing reads.

_Named = list[tuple[str, ir.Value]]
"""A plugin's inputs or outputs, each with its name for messages."""
_Homes = dict[ir.Value, ir.Value]
"""For each output that was written over an input and is only a token, the value that has its bytes."""


class Layers:
    """The types of plugin in one library, which all graphs of a `Parts` share."""

    def __init__(self) -> None:
        self.all: list[Layer] = []
        self._known: dict[object, list[tuple[object, str]]] = {}

    def op_type(self, layer: Layer) -> str:
        """Add `layer` if it is new, and return the op type of its plugin.

        A kernel has one layer for each set of forms that its tensors take. The first has the kernel's own op type, and
        later ones add "_form1", "_form2" and so on.
        """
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
    editor: Editor, plugins: PluginNodes, forms: Forms, signature: Signature, api: Api, layers: Layers, held: Held
) -> None:
    """Give each plugin's node the tensors that the plugin expects, and add its description to `layers`.

    A launch that updates a tensor should write over its input, to save a copy. With V3, the node tells TensorRT which
    outputs are `aliased`. V2 has no way to say so. There the plugin writes into the input's memory, which becomes the
    output's home, and the output itself shrinks to a token. The node also says which of its tensors are `held`.
    """
    overwritten = {node: _overwritten(node, plugin, forms, held) for node, plugin in plugins.live(editor)}
    homes = _Homes()
    for node, plugin in plugins.live(editor):
        inputs = _inputs(node, plugin, homes)
        sources = [_source(editor, source, signature, inputs, forms) for source in signature.sources]
        if not inputs:
            unused = editor.constant([0], np.int32)
            forms[unused] = _TOKEN
            inputs.append(("unused", unused))
        if api is V3:
            aliased = _aliased(node, overwritten[node], forms)
            home_positions = [-1] * len(node.outputs)
        else:
            aliased = "0" * len(node.outputs)
            home_positions = _give_homes(node, overwritten[node], inputs, forms, homes)
        ports = _ports(node, plugin, inputs, sources, forms, signature)
        node.op_type = layers.op_type(Layer(ports, plugin.work, tuple(home_positions)))
        node.attributes["aliased"] = ir.AttrString("aliased", aliased)
        tensors = [*(value for _, value in inputs), *node.outputs]
        node.attributes["held"] = ir.AttrString("held", "".join(f"{held.targets.get(one, '')}," for one in tensors))
        node.resize_inputs(len(inputs))
        for position, (_, value) in enumerate(inputs):
            node.replace_input_with(position, value)
    _convert_bools_and_scalars(editor, plugins, forms)


def label_plugins(editor: Editor, api: Api, namespace: str) -> None:
    """Give each plugin's node the attributes by which the parser finds its plugin."""
    for node in editor.nodes(domain=ONNX_DOMAIN):
        label = node.name or node.op_type
        for name, text in {"plugin_version": PLUGIN_VERSION, "plugin_namespace": namespace, "node": label}.items():
            node.attributes[name] = ir.AttrString(name, text)
        if api is not V3:
            marks = ["1" if output.dtype == ir.DataType.FLOAT16 else "0" for output in node.outputs]
            node.name = label + HALVES_MARK + "".join(marks)


def _overwritten(node: ir.Node, plugin: Plugin, forms: Forms, held: Held) -> dict[int, int]:
    """Map the position of each output that may be written over an input to that input's position.

    Only another plugin's output, used nowhere else, is sure to be memory that may be overwritten. TensorRT may turn
    any other value into a weight or a view of the caller's input.
    """
    if not isinstance(plugin.work, KernelSpec):
        return {}
    found = {}
    for position, buffer in enumerate(plugin.work.outputs):
        if buffer.reads is not None and node.outputs[position] not in held.targets:
            value = operand(node, buffer.reads)
            producer = value.producer()
            is_spare = len(value.uses()) == 1 and not value.is_graph_output() and forms[value].dtype not in BRIDGED
            if is_spare and producer is not None and producer.domain == ONNX_DOMAIN:
                found[position] = buffer.reads
    return found


def _inputs(node: ir.Node, plugin: Plugin, homes: _Homes) -> _Named:
    """The node's inputs, with each token replaced by its home. The tokens follow, only to order the node after them."""
    given = [operand(node, position) for position in range(len(node.inputs))]
    inputs = []
    for (name, _), value in zip(plugin.inputs, given, strict=True):
        inputs.append((name, homes.get(value, value)))
    for value in dict.fromkeys(given):
        if value in homes:
            inputs.append(("order", value))
    return inputs


def _aliased(node: ir.Node, overwritten: dict[int, int], forms: Forms) -> str:
    """The attribute `aliased`: "1" for each output that may overwrite an input of the same form, and else "0"."""
    marks = ["0"] * len(node.outputs)
    for position, reads in overwritten.items():
        if forms[node.outputs[position]] == forms[operand(node, reads)]:
            marks[position] = "1"
    return "".join(marks)


def _give_homes(node: ir.Node, overwritten: dict[int, int], inputs: _Named, forms: Forms, homes: _Homes) -> list[int]:
    """Turn each output that may overwrite an input into a token, and add it to `homes`. Returns `Layer.homes`.

    The input must travel as words, and only plugins may read the output, since nothing else would find its bytes.
    """
    positions = [-1] * len(node.outputs)
    for position, reads in overwritten.items():
        output = node.outputs[position]
        _, home = inputs[reads]
        if forms[home].dtype != WORD or output.is_graph_output() or standard_users(output):
            continue
        positions[position] = reads
        homes[output] = home
        forms[output] = _TOKEN
        output.shape = onnx_shape(_TOKEN.shape)
    return positions


def _source(editor: Editor, source: SizeSource, signature: Signature, inputs: _Named, forms: Forms) -> SizeSource:
    """Where the plugin reads a size. If none of its `inputs` has that size, this appends the graph's input that has."""
    info = signature.inputs[source.tensor]
    dim = info.shape[source.axis]
    for position, (_, value) in enumerate(inputs):
        if dim in forms[value].shape:
            return dataclasses.replace(source, tensor=position, axis=forms[value].shape.index(dim))
    added = editor.root.inputs[source.tensor]
    inputs.append((info.label, added))
    return dataclasses.replace(source, tensor=len(inputs) - 1, axis=forms[added].shape.index(dim))


def _ports(
    node: ir.Node, plugin: Plugin, inputs: _Named, sources: list[SizeSource], forms: Forms, signature: Signature
) -> Ports:
    """The description of the node's tensors, in the forms that they travel in."""
    buffers = []
    for position, (name, value) in enumerate(inputs):
        buffers.append(_port(name, forms[value], reads=position, writes=None))
    for position, ((name, _), value) in enumerate(zip(plugin.outputs, node.outputs, strict=True)):
        buffers.append(_port(name, forms[value], reads=None, writes=position))
    if isinstance(plugin.work, KernelSpec):
        name = plugin.work.name
        domain = plugin.work.domain
    else:
        name = node.op_type
        domain = signature.domain
    return Ports(name, node.op_type, "", tuple(buffers), (), domain, tuple(sources))


def _port(name: str, form: Form, reads: int | None, writes: int | None) -> Buffer:
    return Buffer(name, form.dtype, form.shape or (_ONE,), reads, writes)


def _convert_bools_and_scalars(editor: Editor, plugins: PluginNodes, forms: Forms) -> None:
    """Add conversions around each plugin, which takes a bool as int32 and a scalar as a vector of one element."""
    for node, _ in plugins.live(editor):
        for position in range(len(node.inputs)):
            node.replace_input_with(position, _converted_input(editor, operand(node, position), forms))
    for node, _ in plugins.live(editor):
        for value in node.outputs:
            _convert_output(editor, value, forms[value])


def _converted_input(editor: Editor, value: ir.Value, forms: Forms) -> ir.Value:
    form = forms[value]
    if form.dtype == "bool":
        value = editor.cast(value, ir.DataType.INT32)
    if not form.shape:
        value = editor.op("Reshape", value, editor.constant([1]), shape=ir.Shape([1]))
    return value


def _convert_output(editor: Editor, value: ir.Value, form: Form) -> None:
    if form.dtype == "bool":
        editor.replace(value, lambda wide: editor.cast(wide, ir.DataType.BOOL), ir.DataType.INT32)
    if not form.shape:
        editor.replace(value, lambda vector: editor.op("Squeeze", vector, editor.constant([0])))
        value.shape = ir.Shape([1])
