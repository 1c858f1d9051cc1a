"""Gives hosts that know nothing of layouts a graph that takes contiguous tensors of the user's shapes."""

from __future__ import annotations

import onnx_ir as ir

from kl_core import Signature
from kl_trace._example.layout import inverse


def take_users_order(graph: ir.Graph, signature: Signature) -> None:
    """Put a transpose after each input, and before each output, that the graph has in memory order."""
    orders = {info.name: info.order for info in (*signature.inputs, *signature.graph_outputs) if info.order}
    first = graph.node(0)
    for at, inner in enumerate(list(graph.inputs)):
        if order := orders.get(inner.name or ""):
            graph.inputs[at] = outer = _outside(inner, order)
            moved = ir.val(inner.name, inner.dtype, inner.shape)
            inner.replace_all_uses_with(moved)
            graph.insert_before(first, ir.node("Transpose", [outer], {"perm": order}, outputs=[moved], name=moved.name))
    for at, inner in enumerate(list(graph.outputs)):
        if order := orders.get(inner.name or ""):
            outer = _outside(inner, order)
            graph.append(ir.node("Transpose", [inner], {"perm": inverse(order)}, outputs=[outer], name=inner.name))
            graph.outputs[at] = outer


def _outside(inner: ir.Value, order: tuple[int, ...]) -> ir.Value:
    """A value in the user's order, which takes over the name of the one in memory order."""
    assert inner.shape is not None
    outer = ir.val(inner.name, inner.dtype, [inner.shape[axis] for axis in inverse(order)])  # type: ignore[misc]
    inner.name = f"{inner.name}.memory"
    return outer
