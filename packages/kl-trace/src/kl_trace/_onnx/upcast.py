"""Makes the nodes that a runtime has no narrow kernel for compute in float32. The upcast is exact."""

from __future__ import annotations

from collections.abc import Sequence, Set

import onnx
from onnx import TensorProto, helper, numpy_helper

_FLOAT8 = (TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E5M2)
_ANY_TYPE = frozenset({"Cast", "Identity", "Reshape", "Shape"})

BFLOAT16_ON_GPU = _ANY_TYPE | {
    *("Add", "Concat", "Div", "Expand", "Gather", "Gemm", "MatMul", "Mul", "Relu", "Slice", "Softmax", "Squeeze"),
    *("Sub", "Transpose", "Unsqueeze"),
}
"""The operators that both opset 18 and ONNX Runtime's CUDA provider take bfloat16 for."""


def cast_node(source: str, target: str, kind: int, name: str) -> onnx.NodeProto:
    """A `Cast` to the type `kind`. One to float8 does not saturate, as in PyTorch."""
    # PyTorch does not saturate on the way to float8.
    return helper.make_node("Cast", [source], [target], name, to=kind, saturate=0 if kind in _FLOAT8 else None)


def upcast(graph: onnx.GraphProto, kept: Set[str] = _ANY_TYPE, halves: Sequence[int] = (TensorProto.BFLOAT16,)) -> None:
    """Put casts around each node that may not compute in a narrow type.

    Only the operators in `kept` may see the types in `halves`. Every value of `graph` must have its type listed.
    """
    types = {info.name: info.type.tensor_type.elem_type for info in (*graph.input, *graph.output, *graph.value_info)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    inline = {tensor.name: tensor for tensor in graph.initializer if tensor.raw_data}
    nodes: list[onnx.NodeProto] = []
    widened: dict[str, str] = {}

    def declare(name: str, role: str) -> str:
        wide = f"{name}.{role}"
        graph.value_info.append(helper.make_tensor_value_info(wide, TensorProto.FLOAT, None))
        return wide

    def is_narrow(node: onnx.NodeProto, name: str) -> bool:
        if node.domain or node.op_type in _ANY_TYPE:
            return False
        return types.get(name) in _FLOAT8 or (types.get(name) in halves and node.op_type not in kept)

    for node in graph.node:
        after = []
        for at, name in enumerate(node.input):
            if is_narrow(node, name):
                if name not in widened and name in inline:
                    # An operator may want this on the host, where a cast on the GPU would make it wait.
                    widened[name] = f"{name}.wide{len(kept)}"
                    wide = numpy_helper.to_array(inline[name]).astype("float32")
                    graph.initializer.append(numpy_helper.from_array(wide, widened[name]))
                elif name not in widened:
                    widened[name] = declare(name, f"wide{len(kept)}")
                    nodes.append(cast_node(name, widened[name], TensorProto.FLOAT, widened[name]))
                node.input[at] = widened[name]
        for at, name in enumerate(node.output):
            if is_narrow(node, name):
                node.output[at] = declare(name, "unrounded")
                after.append(cast_node(node.output[at], name, types[name], f"{name}.rounded"))
        nodes += [node, *after]
    used = {name for node in nodes for name in node.input}
    ordered = onnx.GraphProto(node=nodes, initializer=[tensor for tensor in graph.initializer if tensor.name in used])
    del graph.node[:], graph.initializer[:]
    graph.MergeFrom(ordered)
