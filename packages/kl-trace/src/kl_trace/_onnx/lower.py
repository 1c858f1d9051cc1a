"""Replays a tape into a graph in which nothing is changed in place."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from kl_core import MAX_RANK, Expr
from kl_trace._ir.tape import KernelLaunch, Tape, Write
from kl_trace._onnx import aten
from kl_trace._onnx.builder import Builder
from kl_trace._onnx.graph import GraphValue, traced
from kl_trace._onnx.memory import Memory
from kl_trace._sizes.declare import Declaration
from kl_trace._sizes.symbols import product


@dataclass
class Operand:
    """One storage of a launch, before and after it."""

    before: GraphValue | None
    after: GraphValue | None


@dataclass
class Lowered:
    """The values and the launches of a lowered tape.

    `inputs` has the storages of the model's inputs and then of its states, and `updates` their new values. The inputs
    and their updates have their axes in the example's order in memory.
    """

    inputs: dict[int, GraphValue]
    results: list[GraphValue]
    updates: dict[int, GraphValue]
    launches: dict[ir.Node, tuple[KernelLaunch, list[Operand]]]


def lower(g: Builder, tape: Tape, declaration: Declaration) -> Lowered:
    """Add the nodes for each event of `tape` to the graph."""
    memory = Memory(g, tape)
    states = tape.shared or sorted(tape.states())
    own_inputs = len(declaration.shapes) - len(declaration.reads)
    given = (*range(own_inputs), *tape.handed)
    inputs = {at: GraphValue(tape.storages[at].dtype, tape.storages[at].shape) for at in (*given, *states)}
    for storage, value in inputs.items():
        memory.replace(storage, value)
    for symbol, source in zip(declaration.symbols, declaration.sources, strict=True):
        order = declaration.orders[source.tensor]
        axis = order.index(source.axis) if order else source.axis
        g.read_size_from(symbol, inputs[given[source.tensor]], axis, source.scale, source.offset)
    launches: dict[ir.Node, tuple[KernelLaunch, list[Operand]]] = {}
    for event in tape.events:
        g.origin = event.origin
        if isinstance(event, KernelLaunch):
            node, operands = _launch(g, memory, tape, event)
            launches[node] = (event, operands)
        elif isinstance(event, Write):
            _write(g, memory, event)
        else:
            for ref, lowered in zip(event.outputs, aten.lower(g, event, memory.read), strict=True):
                if ref is not None and lowered is not None:
                    memory.write(ref, lowered)
    g.origin = g.origin or "the end of forward"
    results = [memory.read(ref) for ref in tape.results]
    updates = {s: memory.whole(s) for s, value in inputs.items() if memory.whole(s) is not value}
    return Lowered(inputs, results, updates, launches)


def _write(g: Builder, memory: Memory, event: Write) -> None:
    target, source = event.target, event.source
    value = g.cast(memory.read(source), target.dtype)
    extra = len(value.dims) - len(target.sizes)
    if extra > 0:
        value = g.reshape(value, value.dims[extra:])
    memory.write(target, g.expand(value, target.sizes))


def _launch(g: Builder, memory: Memory, tape: Tape, event: KernelLaunch) -> tuple[ir.Node, list[Operand]]:
    befores: list[GraphValue | None] = []
    made = {}
    for at, storage in enumerate(event.storages):
        described = tape.storages[storage]
        shape = described.shape if len(described.shape) <= MAX_RANK else (product(described.shape),)
        blank = memory.is_blank(storage)
        befores.append(None if blank else g.reshape(memory.whole(storage), shape))
        if blank or at in event.written:
            made[at] = (described.dtype, shape)
    node = g.launch(traced(befores), made.values())
    afters = dict(zip(made, traced(node.outputs), strict=True))
    for at in event.written:
        memory.replace(event.storages[at], afters[at])
    return node, [Operand(before, afters.get(at)) for at, before in enumerate(befores)]


def dims_of(g: Builder, value: GraphValue) -> tuple[Expr, ...]:
    """A value's shape, as a bundle's expressions."""
    return tuple(map(g.expr, value.dims))
