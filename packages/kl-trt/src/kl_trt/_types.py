"""Refuses, by name, the types that TensorRT lacks. Its parser would narrow some of them silently."""

from __future__ import annotations

import onnx_ir as ir

from kl_core import MAX_RANK, Manifest
from kl_trt._api import V2, V3, Api, Refusal
from kl_trt._edit import all_values, constant_of, dtype_name, is_used

_GROWING = {"Add", "Sub", "Mul", "Neg", "Pow", "Sum", "MatMul", "Einsum", "CumSum", "ReduceSum", "ReduceProd"}


def describe(node: ir.Node) -> str:
    return f"the graph's {node.op_type} node {node.name!r}"


def _refuse(what: str, dtype: str, api: Api) -> Refusal:
    newer = f'use {V3.versions} with plugin_api="v3", ' if dtype in V3.types else ""
    return Refusal(
        f"{what[0].upper()}{what[1:]} is {dtype}, which {api.versions} cannot carry.",
        f'Convert it to one of {", ".join(sorted(api.types))}, {newer}or use the backend "onnx".',
    )


def require_interface_types(manifest: Manifest, api: Api) -> None:
    """The model's inputs and outputs, and the kernels' tensors."""
    for launch in manifest.launches:
        spec = manifest.kernel(launch.op_type)
        for buffer in spec.buffers:
            if buffer.dtype not in api.types:
                raise _refuse(
                    f"the tensor {buffer.name!r} of kernel {spec.name!r} ({launch.origin})", buffer.dtype, api
                )
    signature = manifest.signature
    for role, tensors in (("input", signature.inputs), ("buffer", signature.states), ("output", signature.results)):
        for tensor in tensors:
            if tensor.dtype not in api.types:
                raise _refuse(f"the {role} {tensor.label!r}", tensor.dtype, api)


def require_graph_types(graph: ir.Graph, api: Api) -> None:
    for value in filter(is_used, all_values(graph)):
        node, dtype = value.producer(), dtype_name(value)
        what = f"the value {value.name!r}" if node is None else f"the result of {describe(node)}"
        if dtype not in (None, "int64", *api.types):
            raise _refuse(what, str(dtype), api)
        if value.shape is not None and len(value.shape) > MAX_RANK:
            raise Refusal(
                f"TensorRT allows {MAX_RANK} dimensions, and {what} has {len(value.shape)}.",
                'Merge some dimensions, or use the backend "onnx".',
            )
    if api is V2:
        _require_small_integers(graph)


def _require_small_integers(graph: ir.Graph) -> None:
    """TensorRT 8.6 computes int64 in 32 bits. That is exact for sizes, indices and counts, and not for data."""
    data: set[ir.Value] = set()
    for node in graph.all_nodes():
        inputs = [value for value in node.inputs if value is not None]
        for value in inputs[: 1 if node.op_type == "Slice" else None]:  # A slice's bounds are clamped anyway.
            held = constant_of(value) if value.dtype == ir.DataType.INT64 else None
            if held is not None and held.size and not -(2**31) <= held.min() <= held.max() < 2**31:
                raise _refuse(f"a constant of {describe(node)}, too large for 32 bits,", "int64", V2)
        results = [value for value in node.outputs if value.dtype == ir.DataType.INT64]
        if not results or node.op_type in ("Shape", "Size"):
            continue
        source = inputs[0].dtype if node.op_type == "Cast" else None
        from_data = not data.isdisjoint(inputs)
        if (source is not None and source.is_floating_point() and _is_data(inputs[0])) or (
            from_data and node.op_type in _GROWING
        ):
            raise _refuse(f"the result of {describe(node)}", "int64", V2)
        if from_data or (source == ir.DataType.INT32 and _is_data(inputs[0])):
            data.update(results)


def _is_data(value: ir.Value) -> bool:
    """Whether it depends on the contents of an input or of a kernel's output."""
    pending, seen = [value], {value}
    while pending:
        value = pending.pop()
        node = value.producer()
        if value.is_graph_input() or (node is not None and node.domain):
            return True
        if node is not None and node.op_type not in ("Shape", "Size"):
            pending += [other for other in node.inputs if other is not None and other not in seen]
            seen.update(pending)
    return False
