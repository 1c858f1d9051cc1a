"""Does the work on weights alone at compile time, as long as that leaves the weights no larger.

So quantised weights stay quantised. Small tables that come from next to nothing may be stored too.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from kl_trace._ir.constants import Constants
from kl_trace._ir.tape import (
    Event,
    KernelLaunch,
    Operation,
    Storage,
    Tape,
    Write,
    follows_sizes,
    is_assertion,
    reads,
    whole,
    writes,
)
from kl_trace._sizes.symbols import product

# In bytes: a result that may be stored whatever it comes from, and a table that comes from no more than a seed.
_SMALL, _SEED, _TABLE, _ALL_TABLES = 16 << 10, 4 << 10, 1 << 20, 16 << 20


def fold_constants(tape: Tape) -> Tape:
    """The tape, with constants in place of the events that depend on weights alone."""
    sources = _sources(tape)
    folded, kept = _choose(tape, sources)
    writers = collections.Counter(storage for event in tape.events for storage in writes(event))
    values, storages = _evaluate(tape, sources, folded), list(tape.storages)
    events: list[Event] = []
    for position, event in enumerate(tape.events):
        events += [event] * (position in kept)
        for storage, data in values.get(position, {}).items():
            constant = Storage("constant", storages[storage].dtype, storages[storage].shape, data=data)
            if writers[storage] == 1:
                storages[storage] = constant
            else:
                storages.append(constant)
                events.append(Write(whole(storages, storage), whole(storages, len(storages) - 1), event.origin))
    return replace(tape, storages=storages, events=events)


def _bytes(storage: Storage) -> int:
    return int(product(storage.shape)) * storage.dtype.itemsize


def _sources(tape: Tape) -> dict[int, frozenset[int]]:
    """By position, the events that depend on nothing but constants, and those constants."""
    states = tape.states()
    known = {at: frozenset({at}) for at, storage in enumerate(tape.storages) if storage.kind == "constant"}
    known = {at: roots for at, roots in known.items() if at not in states}
    known |= {at: frozenset() for at, storage in enumerate(tape.storages) if storage.kind == "empty"}
    unwritten = {at for at, storage in enumerate(tape.storages) if storage.kind == "empty"}
    found = {}
    for position, event in enumerate(tape.events):
        operands = [event.source.storage] if isinstance(event, Write) else reads(event)
        fixed = not isinstance(event, KernelLaunch) and not follows_sizes(event, tape.storages)
        if fixed and known.keys() >= set(reads(event)) and unwritten.isdisjoint(operands):
            found[position] = frozenset().union(*(known[storage] for storage in reads(event)))
            known |= dict.fromkeys(writes(event), found[position])
        else:
            for storage in writes(event):
                known.pop(storage, None)
        unwritten.difference_update(writes(event))
    return found


def _choose(tape: Tape, sources: Mapping[int, frozenset[int]]) -> tuple[dict[int, list[int]], set[int]]:
    """The events whose results are stored, with those storages, and the events that stay.

    A stored result uses up the room of the weights that it replaces. One that the model also reads has none.
    """
    direct = {storage for at, event in enumerate(tape.events) if at not in sources for storage in reads(event)}
    direct |= {ref.storage for ref in tape.results}
    room = {root: 0 if root in direct else _bytes(tape.storages[root]) for roots in sources.values() for root in roots}
    live, tables = tape.visible(), _ALL_TABLES
    folded, kept = {}, set()
    for position, event in reversed(list(enumerate(tape.events))):
        needed = [storage for storage in writes(event) if storage in live]
        if not (needed or is_assertion(event)):
            continue
        is_fill = isinstance(event, Operation) and event.op is torch.ops.aten.full.default
        if needed and position in sources and not is_fill:
            size, roots = sum(_bytes(tape.storages[storage]) for storage in needed), sorted(sources[position])
            limit = _TABLE if sum(_bytes(tape.storages[root]) for root in roots) <= _SEED else _SMALL
            if size <= sum(room[root] for root in roots) or size <= min(limit, tables):
                for root in roots:
                    size, room[root] = max(size - room[root], 0), max(room[root] - size, 0)
                tables -= size
                folded[position] = needed
                live.difference_update(needed)
                continue
        kept.add(position)
        live.update(reads(event))
    return folded, kept


def _evaluate(
    tape: Tape, sources: Mapping[int, frozenset[int]], folded: Mapping[int, Sequence[int]]
) -> dict[int, dict[int, torch.Tensor]]:
    """An intermediate value is dropped after its last use."""
    wanted: set[int] = set()
    steps: list[tuple[int, set[int]]] = []
    for position in sorted(sources, reverse=True):
        event = tape.events[position]
        if position in folded or wanted.intersection(writes(event)):
            steps.append((position, {*reads(event), *writes(event)} - wanted))
            wanted.update(reads(event))
    constants, values = Constants(tape, int), {}
    for position, finished in reversed(steps):
        event = tape.events[position]
        assert not isinstance(event, KernelLaunch)
        constants.apply(event)
        values[position] = {storage: constants.memory[storage] for storage in folded.get(position, ())}
        for storage in finished:
            constants.memory.pop(storage, None)
    return values
