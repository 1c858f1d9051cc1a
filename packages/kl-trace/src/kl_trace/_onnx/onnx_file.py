"""Writes a finished graph as `model.onnx`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from kl_core import ONNX_DOMAIN, WEIGHTS, Expr, dimensions_as_metadata
from kl_trace._onnx.builder import Builder
from kl_trace._onnx.graph import FLOAT8, GraphValue, is_launch, onnx_type, to_array, traced
from kl_trace._onnx.upcast import BFLOAT16_ON_GPU, upcast
from kl_trace._onnx.weights.weights_file import WeightsFile

OPSET = 18
_FLOAT8_OPSET = 19
_INLINE_BYTES = 1024
# The graph's own values are named after an operator, a launch or "constant", or end as these do.
_PLAIN_LABEL = re.compile(r"(?!constant\b|.*\.(launch\d|memory$|wide\d|unrounded\d))[a-z0-9_][\w.]*", re.ASCII)


def finish_graph(
    g: Builder,
    inputs: Mapping[GraphValue, str],
    outputs: Mapping[GraphValue, str],
    weights: WeightsFile,
    labels: Mapping[tuple[int, int], str],
) -> None:
    """Give the graph these inputs and outputs, name the rest, and store its constants.

    Those that are large, or that new weights may change, go into `weights`.
    `labels` has the names of the module's tensors, by their addresses and sizes in bytes.
    """
    graph = g.graph
    named = {**inputs, **outputs}
    taken = set(named.values())
    dimensions = graph.meta.setdefault("dimensions", {})

    def dimension(size: Expr) -> str:
        dimensions[str(size)] = size
        return str(size)

    def describe(value: GraphValue, name: str) -> None:
        value.name = name
        if value.sizes is not None:
            value.shape = ir.Shape([size if isinstance(size, int) else dimension(g.expr(size)) for size in value.sizes])

    for value, name in named.items():
        describe(value, name)
    graph.inputs.extend(inputs)
    graph.outputs.extend(outputs)
    for index, node in enumerate(graph):
        if not is_launch(node):
            node.name = f"{node.op_type}.{index}"
        for value in traced(node.inputs):
            if value.data is not None and not value.is_initializer():
                label = labels.get((value.data.data_ptr(), value.data.nbytes), "")
                is_usable = _PLAIN_LABEL.fullmatch(label) and label not in taken and value.data.is_contiguous()
                name = label if is_usable else f"constant.{len(graph.initializers)}"
                taken.add(name)
                describe(value, name)
                value.const_value = _stored(value, name, weights)
                graph.register_initializer(value)
        for at, output in enumerate(node.outputs):
            if output not in named:
                output.name = f"{node.name}.{at}"
                if isinstance(output, GraphValue):
                    describe(output, output.name)


def _stored(constant: GraphValue, name: str, weights: WeightsFile) -> ir.TensorProtocol:
    data = constant.data
    dtype = onnx_type(constant.torch_dtype)
    assert data is not None
    if data.nbytes <= _INLINE_BYTES and not weights.provenance.is_derived(data):
        return ir.Tensor(to_array(data), dtype, name=name)
    offset = weights.add(data)
    return ir.ExternalTensor(WEIGHTS, offset, data.nbytes, dtype, shape=ir.Shape(data.shape), name=name)


def write_graph(graph: ir.Graph, file: Path) -> None:
    """Write a finished graph. Its nodes that cannot take bfloat16 or float8 first get casts."""
    upcast(graph, BFLOAT16_ON_GPU)
    standard = (value for node in graph if not is_launch(node) for value in (*node.inputs, *node.outputs))
    has_float8 = any(value is not None and value.dtype in FLOAT8 for value in standard)
    graph.opset_imports.update({"": _FLOAT8_OPSET if has_float8 else OPSET, ONNX_DOMAIN: 1})
    metadata = dimensions_as_metadata(graph.meta["dimensions"])
    model = ir.Model(graph, ir_version=9, producer_name="kernel-lens", metadata_props=metadata)
    file.write_bytes(ir.to_proto(model).SerializeToString())
