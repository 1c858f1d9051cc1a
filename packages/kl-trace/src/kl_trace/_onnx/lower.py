"""Replays a tape into a graph in which nothing is changed in place."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kl_core import MAX_RANK, Expr
from kl_trace._capture.tracer import Path
from kl_trace._ir.constants import Constants
from kl_trace._ir.tape import KernelLaunch, Operation, Write, reads, writes
from kl_trace._onnx import aten
from kl_trace._onnx.builder import Builder
from kl_trace._onnx.dag import Node, Value
from kl_trace._onnx.memory import Memory
from kl_trace._sizes.declare import Declaration
from kl_trace._sizes.symbols import product

LAUNCH = "launch"

# Work on weights alone is done here, unless its result would be larger than this and than its inputs.
_MAX_FOLDED_ELEMENTS = 1 << 22


@dataclass
class Operand:
    """One storage of a launch, before and after it."""

    before: Value | None
    after: Value | None


@dataclass
class Lowered:
    """`inputs` has the storages of the model's inputs and then of its states, and `updates` their new values."""

    inputs: dict[int, Value]
    results: list[Value]
    updates: dict[int, Value]
    launches: dict[Node, tuple[int, list[Operand]]]


def lower(g: Builder, path: Path, declaration: Declaration, written: Sequence[set[int]]) -> Lowered:
    """`written` says, for each launch, which of its storages it may write."""
    tape = path.tape
    changed = {event.target.storage for event in tape.events if isinstance(event, Write)}
    by_kernels = {launch.storages[at] for launch, which in zip(tape.launches, written, strict=True) for at in which}
    states = sorted(index for index in changed | by_kernels if tape.storages[index].kind == "constant")
    for storage in path.frozen.keys() & {*states, *by_kernels}:
        raise path.frozen[storage]
    constants = Constants(tape, lambda size: g.expr(size).evaluate({}))
    memory = Memory(g, tape, constants)
    inputs = {
        i: Value(tape.storages[i].dtype, tape.storages[i].shape) for i in (*range(len(declaration.shapes)), *states)
    }
    for storage, value in inputs.items():
        memory.replace(storage, value)
    for symbol, source in zip(declaration.symbols, declaration.sources, strict=True):
        g.read_size_from(symbol, inputs[source.tensor], source.axis, source.scale, source.offset)
    launches: dict[Node, tuple[int, list[Operand]]] = {}
    for event in tape.events:
        g.origin = event.origin
        if isinstance(event, KernelLaunch):
            node, operands = _launch(g, memory, path, event, written[len(launches)], len(launches))
            launches[node] = (len(launches), operands)
        elif isinstance(event, Write):
            _write(g, memory, constants, path, event)
        else:
            _operation(g, memory, constants, path, event)
    g.origin = g.origin or "the end of forward"
    results = [memory.read(ref) for _, ref in path.results]
    updates = {s: memory.whole(s) for s, value in inputs.items() if memory.whole(s) is not value}
    return Lowered(inputs, results, updates, launches)


def _elements(path: Path, storages: Sequence[int]) -> float:
    sizes = [product(path.tape.storages[storage].shape) for storage in storages]
    return sum(size if isinstance(size, int) else math.inf for size in sizes)


def _operation(g: Builder, memory: Memory, constants: Constants, path: Path, event: Operation) -> None:
    sources = reads(event)
    foldable = all(storage in constants.memory for storage in sources) and not aten.follows_sizes(event)
    foldable = foldable and _elements(path, writes(event)) <= max(_MAX_FOLDED_ELEMENTS, _elements(path, sources))
    # A fill stays a fill in the graph, though its contents are known for what is computed from it.
    if not foldable or event.op is torch.ops.aten.full.default:
        for ref, value in zip(event.outputs, aten.lower(g, event, memory.read), strict=True):
            if ref is not None and value is not None:
                memory.write(ref, value)
    if foldable:
        constants.apply(event)


def _write(g: Builder, memory: Memory, constants: Constants, path: Path, event: Write) -> None:
    target, source = event.target, event.source
    sizes = (size for ref in (target, source) for size in (*ref.sizes, *ref.strides, ref.offset))
    known = source.storage in constants.memory and all(isinstance(size, int) for size in sizes)
    small = _elements(path, [target.storage]) <= _MAX_FOLDED_ELEMENTS
    if known and small and (target.storage in constants.memory or memory.is_blank(target.storage)):
        constants.apply(event)
        memory.values.pop(target.storage, None)
        return
    value = g.cast(memory.read(source), target.dtype)
    extra = len(value.dims) - len(target.sizes)
    memory.write(target, g.expand(g.reshape(value, value.dims[extra:]) if extra > 0 else value, target.sizes))


def _launch(
    g: Builder, memory: Memory, path: Path, event: KernelLaunch, written: set[int], ordinal: int
) -> tuple[Node, list[Operand]]:
    befores: list[Value | None] = []
    made = {}
    for at, storage in enumerate(event.storages):
        described = path.tape.storages[storage]
        shape = described.shape if len(described.shape) <= MAX_RANK else (product(described.shape),)
        blank = memory.is_blank(storage)
        befores.append(None if blank else g.reshape(memory.whole(storage), shape))
        if blank or at in written:
            made[at] = (described.dtype, shape)
    node = g.node(LAUNCH, list(filter(None, befores)), made.values(), ordinal=ordinal)
    afters = dict(zip(made, node.outputs, strict=True))
    for at in written:
        memory.replace(event.storages[at], afters[at])
    return node, [Operand(before, afters.get(at)) for at, before in enumerate(befores)]


def dims_of(g: Builder, value: Value) -> tuple[Expr, ...]:
    return tuple(map(g.expr, value.dims))
