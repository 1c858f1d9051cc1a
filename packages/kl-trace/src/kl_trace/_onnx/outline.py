"""A bundle's graph, as people read it."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from kl_core import DTYPES, GRAPH, Bundle, KernelSpec, format_shape
from kl_trace._onnx.graph import is_launch

_DTYPE_NAMES = {dtype.onnx: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class OutlineRow:
    """An "input", an "operator", a "launch" or an "output". `sources` are the earlier rows that it reads."""

    kind: str
    name: str
    title: str
    gives: str
    origin: str = ""
    sources: tuple[int, ...] = ()


def outline(bundle: Bundle) -> list[OutlineRow]:
    """The rows of a bundle's graph in its order, without weights and the nodes that only compute sizes."""
    graph = ir.load(bundle.file(GRAPH)).graph
    signature = bundle.manifest.signature
    given = zip(signature.graph_inputs, graph.inputs, strict=True)
    rows = [OutlineRow("input", info.name, info.label, _describe(value)) for info, value in given]
    made: dict[ir.Value | None, int] = {value: at for at, value in enumerate(graph.inputs)}
    for node in graph:
        spec = bundle.manifest.kernel(node.op_type) if is_launch(node) else None
        read = node.inputs if spec is None else _pointed_into(spec, node)
        sources = tuple(dict.fromkeys(made[value] for value in read if value in made))
        makes_sizes = not sources and all(value.dtype == ir.DataType.INT64 for value in node.outputs)
        if spec is None and (node.op_type == "Shape" or makes_sizes):
            continue
        kind, title = ("operator", node.op_type) if spec is None else ("launch", spec.name)
        made.update(dict.fromkeys(node.outputs, len(rows)))
        gives = ", ".join(map(_describe, node.outputs))
        rows.append(OutlineRow(kind, node.name or "", title, gives, node.doc_string or "", sources))
    for info, value in zip(signature.graph_outputs, graph.outputs, strict=True):
        sources = (made[value],) if value in made else ()
        rows.append(OutlineRow("output", info.name, info.label, _describe(value), sources=sources))
    return rows


def _pointed_into(spec: KernelSpec, node: ir.Node) -> list[ir.Value | None]:
    """The inputs of a launch that its kernel gets pointers into. The others only carry a size."""
    used = {param.buffer for variant in spec.variants for param in variant.params}
    return [node.inputs[b.reads] for at, b in enumerate(spec.buffers) if at in used and b.reads is not None]


def _describe(value: ir.Value) -> str:
    shape = "" if value.shape is None else format_shape([str(dim) for dim in value.shape])
    return f"{_DTYPE_NAMES.get(value.dtype or 0, '')} {shape}".strip()
