"""Makes the nodes that a runtime has no narrow kernel for compute in float32. The upcast is exact."""

from __future__ import annotations

import itertools
from collections.abc import Sequence, Set

import numpy as np
import onnx_ir as ir

from kl_trace._onnx.graph import FLOAT8, cast_attributes

_ANY_TYPE = frozenset({"Cast", "Identity", "Reshape", "Shape"})

BFLOAT16_ON_GPU = _ANY_TYPE | {
    *("Add", "Concat", "Div", "Expand", "Gather", "Gemm", "MatMul", "Mul", "Relu", "Slice", "Softmax", "Squeeze"),
    *("Sub", "Transpose", "Unsqueeze"),
}
"""The operators that both opset 18 and ONNX Runtime's CUDA provider take bfloat16 for."""


def upcast(
    graph: ir.Graph, kept: Set[str] = _ANY_TYPE, halves: Sequence[ir.DataType] = (ir.DataType.BFLOAT16,)
) -> None:
    """Put casts around each node that may not compute in a narrow type.

    Only the operators in `kept` may see the types in `halves`, and none may compute in float8.
    """
    widened: dict[ir.Value, ir.Value] = {}
    taken = set(ir.convenience.create_value_mapping(graph))

    def name_for(value: ir.Value, role: str) -> str:
        """A graph may be upcast more than once, so the plain name may be taken."""
        candidates = (f"{value.name}.{role}{count}" for count in itertools.count())
        name = next(candidate for candidate in candidates if candidate not in taken)
        taken.add(name)
        return name

    for node in list(graph):
        if node.domain or node.op_type in _ANY_TYPE:
            continue
        narrow = FLOAT8 if node.op_type in kept else (*FLOAT8, *halves)
        for at, value in enumerate(node.inputs):
            if value is not None and value.dtype in narrow:
                if value not in widened:
                    widened[value] = _widen(graph, node, value, name_for(value, "wide"))
                node.replace_input_with(at, widened[value])
        for value in reversed(node.outputs):
            if value.dtype in narrow:
                _round_after(graph, node, value, name_for(value, "unrounded"))
    for name, value in list(graph.initializers.items()):
        if not value.uses():
            del graph.initializers[name]


def _widen(graph: ir.Graph, user: ir.Node, value: ir.Value, name: str) -> ir.Value:
    wide = ir.val(name, ir.DataType.FLOAT)
    if value.const_value is None or isinstance(value.const_value, ir.ExternalTensor):
        graph.insert_before(
            user, ir.node("Cast", [value], cast_attributes(ir.DataType.FLOAT), outputs=[wide], name=name)
        )
    else:  # An operator may want this on the host, where a cast on the GPU would make it wait.
        wide.const_value = ir.Tensor(np.asarray(value.const_value.numpy(), np.float32), name=name)
        graph.register_initializer(wide)
    return wide


def _round_after(graph: ir.Graph, node: ir.Node, result: ir.Value, name: str) -> None:
    """The node's `result` becomes float32 under this `name`, and a cast of it takes its old name and its place."""
    assert result.dtype is not None
    rounded = ir.val(result.name, result.dtype, result.shape)
    attributes = cast_attributes(result.dtype)
    result.replace_all_uses_with(rounded, replace_graph_outputs=True)
    result.name = name
    result.type = ir.TensorType(ir.DataType.FLOAT)
    result.shape = None
    graph.insert_after(node, ir.node("Cast", [result], attributes, outputs=[rounded], name=f"{name}.rounded"))
