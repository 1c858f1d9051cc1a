"""Refuses, by name, the types that TensorRT lacks. Its parser would narrow some of them silently."""

from __future__ import annotations

import onnx_ir as ir

from kl_core import MAX_RANK, Manifest
from kl_trt._api import V3, Api, Refusal
from kl_trt._passes.edit import all_values, dtype_name, is_used


def describe(node: ir.Node) -> str:
    return f"the graph's {node.op_type} node {node.name!r}"


def refusal(what: str, dtype: str, api: Api) -> Refusal:
    newer = f'use {V3.versions} with plugin_api="v3", ' if dtype in V3.types else ""
    return Refusal(
        f"{what[0].upper()}{what[1:]} is {dtype}, which {api.versions} cannot carry.",
        f'Convert it to one of {", ".join(sorted(api.types))}, {newer}or use the backend "onnx".',
    )


def require_interface_types(manifest: Manifest, api: Api) -> None:
    """The model's inputs and outputs, and the kernels' tensors."""
    for launch in manifest.all_launches:
        spec = manifest.kernel(launch.op_type)
        for buffer in spec.buffers:
            if buffer.dtype not in api.types:
                raise refusal(
                    f"the tensor {buffer.name!r} of kernel {spec.name!r} ({launch.origin})", buffer.dtype, api
                )
    signature = manifest.signature
    for role, tensors in (("input", signature.inputs), ("buffer", signature.states), ("output", signature.results)):
        for tensor in tensors:
            if tensor.dtype not in api.types:
                raise refusal(f"the {role} {tensor.label!r}", tensor.dtype, api)


def require_graph_types(graph: ir.Graph, api: Api) -> None:
    for value in filter(is_used, all_values(graph)):
        node, dtype = value.producer(), dtype_name(value)
        what = f"the value {value.name!r}" if node is None else f"the result of {describe(node)}"
        if dtype not in (None, "int64", *api.types):
            raise refusal(what, str(dtype), api)
        if value.shape is not None and len(value.shape) > MAX_RANK:
            raise Refusal(
                f"TensorRT allows {MAX_RANK} dimensions, and {what} has {len(value.shape)}.",
                'Merge some dimensions, or use the backend "onnx".',
            )
