"""Does the work on weights alone at compile time, as long as that leaves the weights no larger.

So quantised weights stay quantised. Small tables that come from next to nothing may be stored too, and so may larger
ones that are costly to compute, such as a resized position embedding.
"""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence, Set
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

# A result may be stored though it replaces no weights, if it has at most `_SMALL_BYTES`. One that comes from at most
# `_SEED_BYTES` of constants, as a rotary table does, may have `_TABLE_BYTES`. `_ALL_TABLES_BYTES` bounds their sum.
_SMALL_BYTES = 16 << 10
_SEED_BYTES = 4 << 10
_TABLE_BYTES = 1 << 20
_ALL_TABLES_BYTES = 16 << 20
# These operators blend several gathers for each element. What comes from them has a budget of its own.
_RESAMPLING = {"resample", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "grid_sampler_2d", "grid_sampler_3d"}
_ALL_RESAMPLED_BYTES = 64 << 20


def fold_constants(tape: Tape) -> Tape:
    """The tape, with constants in place of the events that depend on weights alone.

    Requires: `tape.shared` lists the states that other graphs change, so that none is taken for a weight.
    Ensures: a folded storage with one writer is now a constant. One with several gets a `Write` from a new constant.
    No dead event is left, and the user's weights are not changed.
    """
    sources = _sources(tape)
    direct = {storage for at, event in enumerate(tape.events) if at not in sources for storage in reads(event)}
    direct |= {ref.storage for ref in tape.results}
    while True:
        folded, kept = _choose(tape, sources, direct)
        remaining = {storage for at in kept for storage in reads(tape.events[at])}
        if (remaining - direct).isdisjoint(root for at in folded for root in sources[at]):
            break
        direct |= remaining  # A weight that is replaced only in part, as by one of its two nibbles, stays too.
    writers = collections.Counter(storage for event in tape.events for storage in writes(event))
    values = _evaluate(tape, sources, folded)
    storages = list(tape.storages)
    events: list[Event] = []
    for position, event in enumerate(tape.events):
        if position in kept:
            events.append(event)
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


def _may_hold_codes(weight: Storage) -> bool:
    return _bytes(weight) > _SEED_BYTES and (weight.dtype.itemsize == 1 or not weight.dtype.is_floating_point)


def _sources(tape: Tape) -> dict[int, frozenset[int]]:
    """For the position of each event that depends on nothing but constants, the storages of those constants."""
    states = tape.states()
    known: dict[int, frozenset[int]] = {}  # The storages whose present contents come from constants, and from which.
    unwritten: set[int] = set()
    for number, described in enumerate(tape.storages):
        if described.kind == "constant" and number not in states:
            known[number] = frozenset({number})
        elif described.kind == "empty":
            known[number] = frozenset()
            unwritten.add(number)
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


def _resampled(tape: Tape, sources: Mapping[int, frozenset[int]]) -> set[int]:
    """The positions of the events that resample constants, and of those that go on from there without broadcasting."""
    elements: dict[int, int] = {}  # For each storage that comes from a resampling, the size of that one's result.
    found = set()
    for position in sources:
        event = tape.events[position]
        written = sum(int(product(tape.storages[storage].shape)) for storage in writes(event))
        most = max((elements.get(storage, 0) for storage in reads(event)), default=0)
        if isinstance(event, Operation) and event.op.overloadpacket.__name__ in _RESAMPLING:
            most = written
        if 0 < written < 2 * most:  # That leaves room for a few more rows, such as a class token's.
            found.add(position)
            elements |= dict.fromkeys(writes(event), most)
    return found


def _choose(
    tape: Tape, sources: Mapping[int, frozenset[int]], direct: Set[int]
) -> tuple[dict[int, list[int]], set[int]]:
    """Decide which results to store. Gives the storages to store by their event's position, and the events that stay.

    Each weight has as much room as it has bytes, and a stored result uses up the room of the weights that it replaces.
    Those in `direct` stay in the bundle anyway, so they have no room.
    """
    room: dict[int, int] = {}
    for weights in sources.values():
        for root in weights:
            room[root] = 0 if root in direct else _bytes(tape.storages[root])
    live = tape.visible()
    room_for_tables = _ALL_TABLES_BYTES
    resampled = _resampled(tape, sources)
    room_for_resampled = _ALL_RESAMPLED_BYTES
    folded: dict[int, list[int]] = {}
    kept: set[int] = set()
    in_prologues: set[int] = set()  # The storages from which kept events compute a quantised weight.
    for position, event in reversed(list(enumerate(tape.events))):
        needed = [storage for storage in writes(event) if storage in live]
        if not (needed or is_assertion(event)):
            continue
        is_fill = isinstance(event, Operation) and event.op is torch.ops.aten.full.default
        if needed and position in sources and not is_fill:
            size = sum(_bytes(tape.storages[storage]) for storage in needed)
            roots = sorted(sources[position])
            comes_from_seed = sum(_bytes(tape.storages[root]) for root in roots) <= _SEED_BYTES
            limit = _TABLE_BYTES if comes_from_seed else _SMALL_BYTES
            if roots and in_prologues.intersection(needed):
                limit = 0
            is_small = size <= sum(room[root] for root in roots) or size <= min(limit, room_for_tables)
            if is_small or (position in resampled and size <= room_for_resampled):
                for root in roots:
                    taken = min(size, room[root])
                    room[root] -= taken
                    size -= taken
                if is_small:
                    room_for_tables -= size
                else:
                    room_for_resampled -= size
                folded[position] = needed
                live.difference_update(needed)
                continue
        kept.add(position)
        if position in sources:
            reads_codes = any(_may_hold_codes(tape.storages[root]) for root in sources[position])
            if reads_codes or in_prologues.intersection(needed):
                in_prologues.update(reads(event))
        live.update(reads(event))
    return folded, kept


def _evaluate(
    tape: Tape, sources: Mapping[int, frozenset[int]], folded: Mapping[int, Sequence[int]]
) -> dict[int, dict[int, torch.Tensor]]:
    """The contents of the `folded` storages, by their event's position. Other values are freed after last use."""
    wanted: set[int] = set()
    steps: list[tuple[int, set[int]]] = []
    for position in sorted(sources, reverse=True):
        event = tape.events[position]
        if position in folded or wanted.intersection(writes(event)):
            steps.append((position, {*reads(event), *writes(event)} - wanted))
            wanted.update(reads(event))
    constants = Constants(tape, int)
    values = {}
    for position, finished in reversed(steps):
        event = tape.events[position]
        assert not isinstance(event, KernelLaunch)
        constants.apply(event)
        values[position] = {storage: constants.memory[storage] for storage in folded.get(position, ())}
        for storage in finished:
            constants.memory.pop(storage, None)
    return values
