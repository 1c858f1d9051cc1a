"""The last steps on a graph: its outputs, and which updates may share their input's memory."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from kl_core import MAX_RANK
from kl_trace._onnx.builder import Builder
from kl_trace._onnx.dag import Node, Value
from kl_trace._onnx.lower import LAUNCH, Lowered

_ALIASES = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"}

Users = dict[Value, list[Node]]


def users_of(nodes: Sequence[Node]) -> Users:
    """For each value, the nodes that read it."""
    users: Users = collections.defaultdict(list)
    for node in nodes:
        for value in filter(None, node.inputs):
            users[value].append(node)
    return users


def choose_outputs(g: Builder, lowered: Lowered) -> list[Value]:
    """The results and then the updates, each a value of its own that some node makes."""
    wanted = [*lowered.results, *lowered.updates.values()]
    users = users_of(g.needed(wanted))
    outputs: list[Value] = []
    # Updates choose first: one that a launch writes directly costs no copy.
    for value in reversed(wanted):
        if (reshape := value.made_by("Reshape")) and not users[value] and wanted.count(value) == 1:
            source = reshape.first
            if source.made_by(LAUNCH) and users[source] == [reshape] and source not in wanted:
                value = _write_in_shape(g, lowered, source, value)
        while value.node is None or value in outputs:
            value = g.op("Identity", value, shape=value.shape)
        outputs.insert(0, value)
    return outputs


def _write_in_shape(g: Builder, lowered: Lowered, source: Value, reshaped: Value) -> Value:
    """Have the launch make its output in the final shape. A reshape into a graph output is a copy."""
    node = source.node
    assert node is not None
    if len(reshaped.dims) > MAX_RANK:
        return reshaped
    operands = lowered.launches[node][1]
    operand = next(operand for operand in operands if operand.after is source)
    source.shape = reshaped.shape
    if operand.before is not None:
        operand.before = g.reshape(operand.before, source.dims)
        node.inputs = [other.before for other in operands if other.before is not None]
    return source


def may_share(lowered: Lowered, users: Users, outputs: Sequence[Value], old: Value, new: Value) -> bool:
    """Whether every use of `old` is over before `new` is written, in whatever order a runtime goes."""
    writer = new.node
    assert writer is not None
    while writer.op in _ALIASES and writer.first.node is not None:
        # A runtime may write such a node's input straight into the output.
        new, writer = writer.first, writer.first.node
    ancestors: set[Node] = set()
    queue = [writer]
    while queue:
        fresh = {value.node for value in queue.pop().inputs if value and value.node} - ancestors
        ancestors |= fresh
        queue += fresh
    views = [old]
    for view in views:
        if view in outputs:
            return False
        for user in users[view]:
            if user.op in _ALIASES:
                views.append(user.outputs[0])
            elif user is writer:
                operands = lowered.launches[writer][1] if writer in lowered.launches else []
                if [operand.after for operand in operands if operand.before is view] != [new]:
                    return False
            elif user.op != "Shape" and user not in ancestors:
                return False
    return True
