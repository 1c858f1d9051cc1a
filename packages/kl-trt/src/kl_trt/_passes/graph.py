"""The graphs that TensorRT parses."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from kl_core import GRAPH, MEMORY_GRAPH, Domain, Manifest, Signature, dimensions_in
from kl_trt._api import V2, Api
from kl_trt._engine.bindings import Bindings
from kl_trt._passes.carry import choose_forms
from kl_trt._passes.edit import Editor, all_values
from kl_trt._passes.held import Held, hold_updates
from kl_trt._passes.int64 import require_small_integers
from kl_trt._passes.operators import require_buildable
from kl_trt._passes.opset17 import lower_to_opset_17
from kl_trt._passes.plugins import find_launches, is_computed, standard_users
from kl_trt._passes.ports import Layers, label_plugins, present_plugins
from kl_trt._passes.products import find_products
from kl_trt._passes.rewrites import rewrite_operators
from kl_trt._passes.scalars import scalars_as_vectors
from kl_trt._passes.types import require_graph_types
from kl_trt._passes.uint8 import widen_uint8
from kl_trt._passes.views import keep_aligned, skip_views
from kl_trt._shapes.forms import with_vectors
from kl_trt._shapes.profile import Tensor
from kl_trt._shapes.sizes import attach_sizes, shape_of


@dataclass(frozen=True)
class Options:
    """The kind of graph to make.

    - `with_cublas`: whether plugins compute the 16-bit matrix products.
    - `in_memory_order`: whether it is made from the bundle's `MEMORY_GRAPH`, if the bundle has one.
    - `weights_as_inputs`: whether the weights that only plugins read become inputs, which several engines can share.
    - `holds_updates`: whether the host holds the tensors that a run updates, if it can. See `hold_updates`.
    """

    with_cublas: bool = False
    in_memory_order: bool = False
    weights_as_inputs: bool = False
    holds_updates: bool = False


@dataclass(frozen=True)
class Graph:
    """A graph for TensorRT, whose weights stay in the bundle's own file. `tensors` has its values' shapes."""

    model: ir.Model
    bindings: Bindings
    tensors: list[Tensor]

    def serialized(self, api: Api, namespace: str) -> bytes:
        """The graph's file. `namespace` is the plugin library's, which is known only once all graphs are made."""
        label_plugins(Editor(self.model.graph), api, namespace)
        return bytes(ir.to_proto(self.model).SerializeToString())


def tensorrt_graph(root: Path, manifest: Manifest, api: Api, options: Options, layers: Layers) -> Graph | None:
    """The bundle's graph, rewritten for TensorRT. Its plugins are added to `layers`.

    Returns None if `options` ask for cuBLAS and the graph has no product that cuBLAS can run.
    """
    signature = manifest.signature.in_memory_order() if options.in_memory_order else manifest.signature
    permuted = options.in_memory_order and (root / MEMORY_GRAPH).exists()
    model = ir.load(root / (MEMORY_GRAPH if permuted else GRAPH))
    graph = model.graph
    editor = Editor(model.graph)
    domain = signature.domain
    attach_sizes(all_values(graph), dimensions_in(model.metadata_props))
    plugins = find_launches(editor, manifest)
    if options.with_cublas and not find_products(editor, plugins, domain):
        return None
    rewrite_operators(editor, api)
    scalars_as_vectors(editor, signature)
    signature = with_vectors(signature)
    editor.tidy()
    if manifest.kernels:  # Otherwise the bundle has no plugin library.
        skip_views(editor, plugins, signature)
        keep_aligned(editor, plugins)
        editor.tidy()
    forms = choose_forms(editor, plugins, signature, api, root)
    editor.tidy()
    held = hold_updates(graph, plugins, forms, signature) if options.holds_updates else Held()
    require_graph_types(graph, api)
    require_buildable(graph, api)
    if api is V2:
        require_small_integers(graph, domain)
    present_plugins(editor, plugins, forms, signature, api, layers, held)
    widen_uint8(editor)
    if api is V2:
        lower_to_opset_17(editor)
    editor.tidy()
    tensors = _distinct_tensors(graph, domain)
    weights = _take_weights_as_inputs(graph) if options.weights_as_inputs else {}
    aliases = bool(held.writes) or (api is V2 and _updates_in_place(graph, signature))
    return Graph(model, Bindings(aliases, weights, held.writes), tensors)


def _distinct_tensors(graph: ir.Graph, domain: Domain) -> list[Tensor]:
    """The shape and the element size of each value of which both are known, without repeats."""
    tensors: list[Tensor] = []
    for value in all_values(graph):
        shape = shape_of(value, domain)
        if shape and value.dtype is not None:
            tensors.append((shape, int(value.dtype.itemsize)))
    return list(dict.fromkeys(tensors))


def _take_weights_as_inputs(graph: ir.Graph) -> dict[str, tuple[int, int]]:
    """Turn the stored weights that only plugins read into inputs. Returns each one's offset and length in the file."""
    places = {}
    for name, value in list(graph.initializers.items()):
        if isinstance(tensor := value.const_value, ir.ExternalTensor) and not standard_users(value):
            places[name] = tensor.offset or 0, tensor.nbytes
            del graph.initializers[name]
            value.const_value = None
            graph.inputs.append(value)
    return places


def _updates_in_place(graph: ir.Graph, signature: Signature) -> bool:
    """Whether the graph has updates that are `in_place`, and each of them may get its target's address.

    That is safe only if plugins alone read the old tensor and write the new one. TensorRT's own layers keep no order.
    """
    found = False
    for update, new in zip(signature.updates, graph.outputs[len(signature.results) :], strict=True):
        if not update.in_place:
            continue
        old = graph.inputs[update.target]
        if is_computed(new) or any(node.op_type != "Shape" for node in standard_users(old)):
            return False
        found = True
    return found
