"""The nodes that become plugins, while their tensors still have the model's own types and shapes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from kl_core import ONNX_DOMAIN, KernelSpec, Manifest
from kl_trt._layers import CublasProduct
from kl_trt._passes.edit import Editor, operand
from kl_trt._shapes.forms import Form
from kl_trt._shapes.sizes import onnx_shape

VIEWS = frozenset({"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"})
"""The operators that leave a tensor's bytes as they are."""


@dataclass
class Plugin:
    """One node that becomes a plugin.

    `work` is as in `Layer`. Each of the node's inputs and outputs has a name for messages, and a form.
    """

    work: KernelSpec | CublasProduct | None
    inputs: list[tuple[str, Form]]
    outputs: list[tuple[str, Form]]
    origin: str

    def describe(self, name: str) -> str:
        owner = f"kernel {self.work.name!r}" if isinstance(self.work, KernelSpec) else "the code"
        return f"the tensor {name!r} of {owner} ({self.origin})"


class PluginNodes(dict[ir.Node, Plugin]):
    """The plugins of a graph, by their nodes."""

    def live(self, editor: Editor) -> Iterator[tuple[ir.Node, Plugin]]:
        """The plugins whose nodes are still in the graph, in its order."""
        return ((node, self[node]) for node in editor.nodes(domain=ONNX_DOMAIN))

    def add_copy(self, editor: Editor, value: ir.Value, form: Form) -> ir.Value:
        """Add a plugin that copies `value`, which has the bytes of `form`, and return the copy.

        Unlike an Identity, TensorRT cannot drop it. Unlike a kernel, it needs no aligned address.
        """
        copied = editor.op("KernelLensCopy", value, shape=onnx_shape(form.shape))
        node = copied.producer()
        assert node is not None
        node.domain = ONNX_DOMAIN
        self[node] = Plugin(None, [("source", form)], [("copy", form)], "a copy")
        return copied


def find_launches(editor: Editor, manifest: Manifest) -> PluginNodes:
    """The plugin of each launch. Their scratch outputs are dropped, since a plugin has a workspace."""
    origins = {launch.node: launch.origin for launch in manifest.all_launches}
    found = PluginNodes()
    for node in editor.nodes(domain=ONNX_DOMAIN):
        spec = manifest.kernel(node.op_type)
        node.resize_outputs(len(spec.outputs))
        inputs = [(buffer.name, Form(buffer.dtype, buffer.shape)) for buffer in spec.inputs]
        outputs = [(buffer.name, Form(buffer.dtype, buffer.shape)) for buffer in spec.outputs]
        found[node] = Plugin(spec, inputs, outputs, origins.get(node.name or "", spec.op_type))
    return found


def behind_views(value: ir.Value) -> ir.Value:
    """The value that this one is only a reshape of, or else itself."""
    while (node := value.producer()) is not None and not node.domain and node.op_type in VIEWS:
        value = operand(node, 0)
    return value


def is_computed(value: ir.Value) -> bool:
    """Whether a standard operator makes this value, as opposed to a plugin, an input or a weight."""
    node = value.producer()
    return node is not None and not node.domain


def standard_users(value: ir.Value) -> list[ir.Node]:
    """The standard operators that read a value."""
    return [node for node, _ in value.uses() if not node.domain]
