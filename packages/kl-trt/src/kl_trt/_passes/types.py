"""Refuses, by name, the types that TensorRT cannot compute with. Its parser would narrow some of them silently."""

from __future__ import annotations

import onnx_ir as ir

from kl_core import MAX_RANK
from kl_trt._api import V3, Api, Refusal
from kl_trt._passes.edit import all_values, dtype_name, is_used

GENERATE = "If the model has no generated kernels yet, optimize=True (--optimize) generates most operators as kernels."


def describe(node: ir.Node) -> str:
    """A node, as messages name it."""
    origin = f" ({node.doc_string})" if node.doc_string else ""
    return f"the graph's {node.op_type} node {node.name!r}{origin}"


def refusal(what: str, dtype: str, api: Api) -> Refusal:
    """The error for a tensor of a type that TensorRT's own operators lack."""
    newer = f'use {V3.versions} with plugin_api="v3", ' if api is not V3 and dtype in V3.computes else ""
    return Refusal(
        f"{what[0].upper()}{what[1:]} is {dtype}, which {api.versions} cannot carry through operators of their own.",
        f'Convert it to one of {", ".join(sorted(api.computes))}, {newer}or use the backend "onnx". {GENERATE}',
    )


def require_graph_types(graph: ir.Graph, api: Api) -> None:
    """Refuse a value whose type or rank TensorRT lacks. Sizes and indices may be int64 in every version."""
    for value in filter(is_used, all_values(graph)):
        node = value.producer()
        dtype = dtype_name(value)
        users = [user for user, _ in value.uses()]
        standard = [one for one in (node, *users) if one is not None and not one.domain]
        if standard and dtype not in (None, "int64", *api.computes):
            role = "the result" if standard[0] is node else "an operand"
            raise refusal(f"{role} of {describe(standard[0])}", str(dtype), api)
        if value.shape is not None and len(value.shape) > MAX_RANK:
            what = f"the value {value.name!r}" if node is None else f"the result of {describe(node)}"
            raise Refusal(
                f"TensorRT allows {MAX_RANK} dimensions, and {what} has {len(value.shape)}.",
                'Merge some dimensions, or use the backend "onnx".',
            )
