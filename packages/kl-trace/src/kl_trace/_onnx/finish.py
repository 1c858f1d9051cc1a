"""The last steps on a graph: its outputs, and which updates may share their input's memory."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from kl_core import MAX_RANK
from kl_trace._onnx.builder import Builder
from kl_trace._onnx.graph import GraphValue, first_input, is_launch
from kl_trace._onnx.lower import Lowered

_ALIASES = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"}


def choose_outputs(g: Builder, lowered: Lowered) -> list[GraphValue]:
    """The graph's outputs: the results, and then the updates. Nodes that they do not need are removed.

    Each output is a distinct value that a node makes, so an input, a constant or a repeated value gets an Identity.
    """
    wanted = [*lowered.results, *lowered.updates.values()]
    g.keep_only(wanted)
    reshaped_at_last = {value for value in wanted if _only_reshapes_a_launch(value, wanted)}
    outputs: list[GraphValue] = []
    # Updates choose first: one that a launch writes directly costs no copy.
    for value in reversed(wanted):
        if value in reshaped_at_last:
            value = _write_in_shape(g, lowered, value)
        while value.producer() is None or value in outputs:
            value = g.op("Identity", value, shape=value.sizes)
        outputs.insert(0, value)
    g.keep_only(outputs)
    return outputs


def _only_reshapes_a_launch(value: GraphValue, wanted: Sequence[GraphValue]) -> bool:
    """Whether `value` is a reshape of a launch's output, and nothing else uses either of the two."""
    reshape = value.made_by("Reshape")
    if reshape is None or value.uses() or wanted.count(value) > 1 or len(value.dims) > MAX_RANK:
        return False
    source = first_input(reshape)
    return is_launch(source.producer()) and len(source.uses()) == 1 and source not in wanted


def _write_in_shape(g: Builder, lowered: Lowered, reshaped: GraphValue) -> GraphValue:
    """Have the launch make its output in the final shape. A reshape into a graph output is a copy."""
    reshape = reshaped.producer()
    assert reshape is not None
    source = first_input(reshape)
    node = source.producer()
    assert node is not None
    source.sizes = reshaped.sizes
    read = (operand for operand in lowered.launches[node][1] if operand.before is not None)
    for at, operand in enumerate(read):
        if operand.after is source and operand.before is not None:
            operand.before = g.reshape(operand.before, source.dims)
            node.replace_input_with(at, operand.before)
    return source


def may_share(lowered: Lowered, outputs: Sequence[GraphValue], old: GraphValue, new: GraphValue) -> bool:
    """Whether every use of `old` is over before `new` is written, in whatever order a runtime goes."""
    writer = new.producer()
    assert writer is not None
    while writer.op_type in _ALIASES and (earlier := first_input(writer).producer()) is not None:
        # A runtime may write such a node's input straight into the output.
        new = first_input(writer)
        writer = earlier
    ancestors = _ancestors(writer)
    views: list[ir.Value] = [old]
    for view in views:
        if view in outputs:
            return False
        for user in view.consumers():
            if user.op_type in _ALIASES:
                views.append(user.outputs[0])
            elif user is writer:
                operands = lowered.launches[writer][1] if is_launch(writer) else []
                if [operand.after for operand in operands if operand.before is view] != [new]:
                    return False
            elif user.op_type != "Shape" and user not in ancestors:
                return False
    return True


def _ancestors(node: ir.Node) -> set[ir.Node]:
    found: set[ir.Node] = set()
    queue = [node]
    while queue:
        fresh = set(queue.pop().predecessors()) - found
        found |= fresh
        queue += fresh
    return found
