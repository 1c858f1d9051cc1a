"""A bundle's graph, as people read it."""

from __future__ import annotations

from dataclasses import dataclass

import onnx

from kl_core import DTYPES, GRAPH, ONNX_DOMAIN, Bundle, KernelSpec, format_shape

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
    graph = onnx.load(bundle.file(GRAPH), load_external_data=False).graph
    signature = bundle.manifest.signature
    types = {info.name: _describe(info) for info in (*graph.input, *graph.value_info, *graph.output)}
    rows = [OutlineRow("input", info.name, info.label, types[info.name]) for info in signature.graph_inputs]
    made = {row.name: at for at, row in enumerate(rows)}
    for node in graph.node:
        is_launch = node.domain == ONNX_DOMAIN
        read = _pointed_into(bundle.manifest.kernel(node.op_type), node) if is_launch else node.input
        sources = tuple(dict.fromkeys(made[name] for name in read if name in made))
        gives = [types[name] for name in node.output if name in types]
        if not is_launch and (node.op_type == "Shape" or (not sources and all(t.startswith("int64") for t in gives))):
            continue
        kind, title = ("launch", bundle.manifest.kernel(node.op_type).name) if is_launch else ("operator", node.op_type)
        made.update(dict.fromkeys(node.output, len(rows)))
        rows.append(OutlineRow(kind, node.name, title, ", ".join(gives), node.doc_string, sources))
    for info in signature.graph_outputs:
        sources = (made[info.name],) if info.name in made else ()
        rows.append(OutlineRow("output", info.name, info.label, types[info.name], sources=sources))
    return rows


def _pointed_into(spec: KernelSpec, node: onnx.NodeProto) -> list[str]:
    """Its other inputs only carry a size."""
    used = {param.buffer for variant in spec.variants for param in variant.params}
    return [node.input[b.reads] for at, b in enumerate(spec.buffers) if at in used and b.reads is not None]


def _describe(info: onnx.ValueInfoProto) -> str:
    tensor = info.type.tensor_type
    shape = format_shape([dim.dim_param or dim.dim_value for dim in tensor.shape.dim])
    return f"{_DTYPE_NAMES.get(tensor.elem_type, '')} {shape if tensor.HasField('shape') else ''}".strip()
