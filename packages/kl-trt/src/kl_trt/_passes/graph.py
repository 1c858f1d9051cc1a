"""The graphs that TensorRT parses. Only `build` imports this module and the passes, since they need onnx-ir."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from kl_core import GRAPH, Domain, Manifest
from kl_trt._api import V2, Api
from kl_trt._passes.edit import Editor, all_values, is_used
from kl_trt._passes.int64 import require_small_integers
from kl_trt._passes.launches import drop_scratch, present_launches
from kl_trt._passes.opset17 import lower_to_opset_17
from kl_trt._passes.products import present_products
from kl_trt._passes.rewrites import rewrite_operators
from kl_trt._passes.types import require_graph_types
from kl_trt._passes.uint8 import widen_uint8
from kl_trt._shapes.profile import Tensor
from kl_trt._shapes.sizes import shape_of


@dataclass(frozen=True)
class Graphs:
    """Serialised graphs, whose weights stay in the bundle's own file. The second is there only if it differs."""

    plain: bytes
    with_cublas: bytes | None
    tensors: list[Tensor]


def tensorrt_graphs(root: Path, manifest: Manifest, api: Api, namespace: str) -> Graphs:
    model = ir.load(root / GRAPH)
    editor = Editor(model.graph)
    drop_scratch(editor, manifest)
    rewrite_operators(editor, api)
    _tidy(model.graph)
    require_graph_types(model.graph, api)
    if api is V2:
        require_small_integers(model.graph, manifest.signature.domain)
    widen_uint8(editor)
    if api is V2:
        lower_to_opset_17(editor)
    present_launches(editor, manifest, api, namespace)
    _tidy(model.graph)
    plain, tensors = ir.to_proto(model).SerializeToString(), _tensors(model.graph, manifest.signature.domain)
    # A model that launches no kernel has no plugin library.
    if api is not V2 or not manifest.kernels or not present_products(editor, manifest.signature.domain, namespace):
        return Graphs(plain, None, tensors)
    _tidy(model.graph)
    return Graphs(plain, ir.to_proto(model).SerializeToString(), tensors)


def _tidy(graph: ir.Graph) -> None:
    graph.sort()
    for node in reversed(list(graph.all_nodes())):
        if node.graph is not None and not any(map(is_used, node.outputs)):
            node.graph.remove(node, safe=True)
    for name in [name for name, value in graph.initializers.items() if not is_used(value)]:
        del graph.initializers[name]


def _tensors(graph: ir.Graph, domain: Domain) -> list[Tensor]:
    found = ((shape_of(value, domain), value.dtype) for value in all_values(graph))
    return list(dict.fromkeys((shape, int(dtype.itemsize)) for shape, dtype in found if shape and dtype is not None))
