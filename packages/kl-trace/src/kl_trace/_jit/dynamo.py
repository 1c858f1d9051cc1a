"""Adapts the graphs that `torch.compile` hands to a backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx


def from_dynamo(captured: fx.GraphModule, jit: Callable[[torch.nn.Module], Any]) -> Callable[..., Any]:
    """A function that runs a graph of Dynamo's through `jit`. The weights are among that graph's inputs.

    Dynamo passes each dynamic size as an integer too, and a float that has changed as a tensor on the host. Here such a
    size is read from its tensor, so that one bundle serves all its values, and such a float is a constant again.
    """
    graph = fx.Graph()
    graph.output(graph.graph_copy(captured.graph, {}))
    inputs = list(graph.find_nodes(op="placeholder"))
    first = next(node for node in graph.nodes if node.op != "placeholder")
    axes: dict[str, tuple[fx.Node, int]] = {}
    for node in inputs:
        if isinstance(value := node.meta.get("example_value"), torch.Tensor):
            axes |= {str(size): (node, axis) for axis, size in enumerate(value.shape)}
    kept = []
    floats = set()
    for position, node in enumerate(inputs):
        value = node.meta.get("example_value")
        if isinstance(value, torch.SymInt) and str(value) in axes:
            with graph.inserting_before(first):
                node.replace_all_uses_with(graph.call_method("size", axes[str(value)]))
            graph.erase_node(node)
            continue
        kept.append(position)
        if _is_a_wrapped_float(node, value):
            floats.add(position)
            for user in list(node.users):
                user.replace_all_uses_with(node)
                graph.erase_node(user)
    jitted = jit(fx.GraphModule(captured, graph))
    return lambda *given: jitted(*(given[at].item() if at in floats else given[at] for at in kept))


def _is_a_wrapped_float(node: fx.Node, value: Any) -> bool:
    is_host_scalar = isinstance(value, torch.Tensor) and value.ndim == 0 and value.device.type == "cpu"
    return is_host_scalar and value.dtype == torch.float64 and all(user.target == "item" for user in node.users)
