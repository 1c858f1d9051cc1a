"""Replays a tape into a graph in which nothing is changed in place."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kl_core import MAX_RANK, Expr, SizeSource
from kl_trace._ir.tape import KernelLaunch, Tape, Write
from kl_trace._layout import inverse
from kl_trace._onnx import aten
from kl_trace._onnx.builder import Builder
from kl_trace._onnx.dag import Node, Value
from kl_trace._onnx.memory import Memory
from kl_trace._sizes.declare import Declaration
from kl_trace._sizes.symbols import product

LAUNCH = "launch"


@dataclass
class Operand:
    """One storage of a launch, before and after it."""

    before: Value | None
    after: Value | None


@dataclass
class Lowered:
    """`inputs` has the storages of the model's inputs and then of its states, and `updates` their new values.

    `permuted` are the inputs that the graph takes in their example's order, and `sources` has the graph's axes.
    """

    inputs: dict[int, Value]
    results: list[Value]
    updates: dict[int, Value]
    launches: dict[Node, tuple[KernelLaunch, list[Operand]]]
    permuted: set[int]
    sources: tuple[SizeSource, ...]


def lower(g: Builder, tape: Tape, declaration: Declaration) -> Lowered:
    orders = {at: order for at, order in enumerate(declaration.orders) if order}
    # Standard operators would transpose the memory back, so a plain graph gains nothing from taking it as it lies.
    permuted = {at for at, order in orders.items() if tape.launches and len(order) < MAX_RANK}
    transposed = {at: list(order) for at, order in orders.items() if at not in permuted}
    storages = [replace(one, shape=(1, *one.shape)) if at in permuted else one for at, one in enumerate(tape.storages)]
    tape = replace(tape, storages=storages)
    memory, states, inputs = Memory(g, tape), sorted(tape.states()), {}
    for storage in (*range(len(declaration.shapes)), *states):
        dtype, shape = tape.storages[storage].dtype, tape.storages[storage].shape
        if storage in transposed:
            inputs[storage] = Value(dtype, tuple(shape[axis] for axis in inverse(transposed[storage])))
            memory.replace(storage, g.transpose(inputs[storage], transposed[storage]))
        else:
            inputs[storage] = Value(dtype, shape)
            memory.replace(storage, inputs[storage])
    initial = dict(memory.values)
    sources = tuple(
        replace(source, axis=1 + orders[source.tensor].index(source.axis)) if source.tensor in permuted else source
        for source in declaration.sources
    )
    for symbol, source in zip(declaration.symbols, sources, strict=True):
        g.read_size_from(symbol, inputs[source.tensor], source.axis, source.scale, source.offset)
    launches: dict[Node, tuple[KernelLaunch, list[Operand]]] = {}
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
    updates = {
        storage: g.transpose(new, inverse(transposed[storage])) if storage in transposed else new
        for storage in inputs
        if (new := memory.whole(storage)) is not initial[storage]
    }
    return Lowered(inputs, results, updates, launches, permuted, sources)


def _write(g: Builder, memory: Memory, event: Write) -> None:
    target, source = event.target, event.source
    value = g.cast(memory.read(source), target.dtype)
    extra = len(value.dims) - len(target.sizes)
    memory.write(target, g.expand(g.reshape(value, value.dims[extra:]) if extra > 0 else value, target.sizes))


def _launch(g: Builder, memory: Memory, tape: Tape, event: KernelLaunch) -> tuple[Node, list[Operand]]:
    befores: list[Value | None] = []
    made = {}
    for at, storage in enumerate(event.storages):
        described = tape.storages[storage]
        shape = described.shape if len(described.shape) <= MAX_RANK else (product(described.shape),)
        blank = memory.is_blank(storage)
        befores.append(None if blank else g.reshape(memory.whole(storage), shape))
        if blank or at in event.written:
            made[at] = (described.dtype, shape)
    node = g.node(LAUNCH, list(filter(None, befores)), made.values(), id=event.id)
    afters = dict(zip(made, node.outputs, strict=True))
    for at in event.written:
        memory.replace(event.storages[at], afters[at])
    return node, [Operand(before, afters.get(at)) for at, before in enumerate(befores)]


def dims_of(g: Builder, value: Value) -> tuple[Expr, ...]:
    return tuple(map(g.expr, value.dims))
