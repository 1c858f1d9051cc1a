"""Where a tape must stop for the host to read values, and the part of it that one stage runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import torch

from kl_core import Expr, HostRead, Symbol
from kl_trace._ir.call import Descriptor, KernelCall, Varying
from kl_trace._ir.tape import (
    Event,
    KernelLaunch,
    Operation,
    Ref,
    Scalar,
    Storage,
    Tape,
    Write,
    is_assertion,
    leaves,
    live_events,
    new_tensor,
    pointers_of,
    reads,
    whole,
    writes,
)
from kl_trace._sizes.symbols import Size

ToExpr = Callable[[Any], Expr]


@dataclass(frozen=True)
class Read:
    """A value that the host reads, as `x.item()` does. Later stages have it as the size `symbol`.

    It is the int32 at `value`, which the first `position` events compute. It is never above `bound`.
    """

    symbol: Symbol
    bound: Expr
    value: Ref
    position: int
    described: HostRead


class Unread:
    """Finds what depends on the sizes in `names`, which the host has yet to read."""

    def __init__(self, tape: Tape, names: Set[str], expr: ToExpr) -> None:
        self._tape = tape
        self._names = names
        self._expr = expr

    def is_in(self, item: Event | Ref | Storage) -> bool:
        """Whether `item` mentions an unread size."""
        return bool(self._names) and any(one.symbols & self._names for one in self._exprs(item))

    def first_use(self) -> int:
        """The position of the first event that mentions an unread size, or else the end of the tape."""
        events = self._tape.events
        return next((at for at, event in enumerate(events) if self.is_in(event)), len(events))

    def matters_to(self, results: Sequence[Ref]) -> bool:
        """Whether an unread size affects `results`, an assertion, an input or a state.

        Every launch counts, since what it writes is not known yet.
        """
        if not self._names:
            return False
        live = self._tape.visible() | {ref.storage for ref in results}
        for event in reversed(self._tape.events):
            if isinstance(event, KernelLaunch) or is_assertion(event) or live.intersection(writes(event)):
                if self.is_in(event):
                    return True
                live.update(reads(event))
        return any(map(self.is_in, results))

    def without(self, end: int) -> Tape:
        """The first `end` events, less those that depend on these sizes or on what such an event made."""
        tape = self._tape
        gone: set[int] = set()
        kept = []
        for position, event in enumerate(tape.events[:end]):
            if self.is_in(event) or (gone and gone.intersection(reads(event))):
                gone.update(writes(event))
            else:
                kept.append(position)
        copies = [
            replace(copy, position=sum(position < copy.position for position in kept))
            for copy in tape.copies
            if copy.position <= end and copy.storage not in gone
        ]
        storages = [replace(one, shape=()) if self.is_in(one) else one for one in tape.storages]
        return Tape(storages, [tape.events[position] for position in kept], copies)

    def _exprs(self, item: Event | Ref | Storage) -> Iterator[Expr]:
        if isinstance(item, Storage):
            yield from map(self._expr, item.shape)
        elif isinstance(item, Ref):
            yield from map(self._expr, (*item.sizes, *item.strides, item.offset))
            yield from self._exprs(self._tape.storages[item.storage])
        elif isinstance(item, KernelLaunch):
            yield from _exprs_of_call(item.call)
            for storage in item.storages:
                yield from self._exprs(self._tape.storages[storage])
        else:
            parts = (item.target, item.source) if isinstance(item, Write) else (item.args, item.kwargs, item.outputs)
            yield from (self._expr(scalar.value) for scalar in leaves(parts, Scalar))
            for ref in leaves(parts, Ref):
                yield from self._exprs(ref)


def _exprs_of_call(call: KernelCall) -> Iterator[Expr]:
    yield from call.grid
    yield from (pointer.offset for pointer in pointers_of(call))
    yield from (number.value for number in leaves([call.arguments, call.options], Varying))
    for descriptor in leaves(call.arguments, Descriptor):
        yield from (*descriptor.shape, *descriptor.strides)


def touched(tape: Tape, end: int) -> list[Ref]:
    """The storages that the first `end` events may have left for later ones, each whole."""
    storages = {storage for event in tape.events[:end] for storage in (*reads(event), *writes(event))}
    return [whole(tape.storages, at) for at in sorted(storages) if tape.storages[at].kind != "constant"]


def with_values(tape: Tape, pending: Sequence[Read]) -> Tape:
    """The tape, with a vector of the values that are `pending` as its first result."""
    storages = list(tape.storages)
    vector = new_tensor(storages, torch.int32, (len(pending),))
    pieces = [replace(read.value, sizes=(1,), strides=(1,)) for read in pending]
    join = Operation(torch.ops.aten.cat.default, (pieces, 0), {}, (vector,), pending[-1].described.origin)
    return replace(tape, storages=storages, events=[*tape.events, join], results=[vector, *tape.results])


def made_before(tape: Tape, start: int) -> set[int]:
    """The intermediate storages that the first `start` events write."""
    written = {storage for event in tape.events[:start] for storage in writes(event)}
    return {storage for storage in written if tape.storages[storage].kind in ("empty", "computed")}


def label_of(storage: int) -> str:
    """What a storage is called on its way from one stage to another."""
    return f"tensor {storage}"


def from_event(tape: Tape, start: int, sizes: dict[str, Size], wanted: Set[int]) -> Tape:
    """The tape of the stage that begins at event `start`. Later stages need the storages in `wanted`.

    The stage is `handed` further inputs: for each of the `sizes` an empty array that has it as an axis, and then the
    storages that it needs of earlier stages.
    """
    earlier = made_before(tape, start)
    events = live_events(tape.events[start:], tape.visible() | (wanted & earlier))
    needed = {ref.storage for ref in tape.results}.union(*map(reads, events))
    storages = list(tape.storages)
    carried = sorted(earlier & needed)
    for storage in carried:
        storages[storage] = replace(storages[storage], kind="input", label=label_of(storage))
    storages += [Storage("input", torch.uint8, (size, 0), name) for name, size in sizes.items()]
    handed = (*range(len(tape.storages), len(storages)), *carried)
    return replace(tape, storages=storages, events=events, copies=[], handed=handed)
