"""Finds the layers that a tape repeats, and makes the tape of the same model with fewer of them."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable
from dataclasses import dataclass, replace

from kl_trace._ir.tape import Event, Operation, Tape, reads, renamed, writes

_LENGTHS_TRIED = 16


@dataclass(frozen=True)
class Layers:
    """`count` runs of `length` events each, from event `start` on. All do the same work on tensors of equal shapes."""

    start: int
    length: int
    count: int

    def shortened(self, tape: Tape, count: int) -> Tape:
        """The tape with only the first `count` layers. The last of them stands in for those that are left out."""
        cut = self.start + count * self.length
        end = self.start + self.count * self.length
        last_layer = tape.events[cut - self.length : cut]
        made_before = {storage for event in tape.events[:cut] for storage in writes(event)}
        stand_ins: dict[int, int] = {}
        for event, twin in zip(tape.events[cut:end], itertools.cycle(last_layer)):
            for storage, stand_in in zip(writes(event), writes(twin), strict=True):
                if storage not in made_before and tape.storages[storage].kind in ("computed", "empty"):
                    stand_ins.setdefault(storage, stand_in)
        events = [*tape.events[:cut], *(renamed(event, stand_ins) for event in tape.events[end:])]
        return replace(tape, events=events, results=[renamed(result, stand_ins) for result in tape.results])


def find_layers(tape: Tape) -> Layers:
    """The longest stretch of the tape that repeats itself. Its `count` is 0 if there is none."""
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault(_kind(tape, event), len(numbers)) for event in tape.events]
    # An event that occurs once in each layer comes again after a layer's length.
    distances: collections.Counter[int] = collections.Counter()
    last_seen: dict[int, int] = {}
    for position, kind in enumerate(kinds):
        if kind in last_seen:
            distances[position - last_seen[kind]] += 1
        last_seen[kind] = position
    found = [Layers(0, 1, 0)]
    for length, _ in distances.most_common(_LENGTHS_TRIED):
        start = 0
        for repeats, run in itertools.groupby(a == b for a, b in zip(kinds, kinds[length:], strict=False)):
            events = len(list(run))
            if repeats:
                found.append(Layers(start, length, events // length + 1))
            start += events
    return max(found, key=lambda layers: (layers.count - 1) * layers.length)


def _kind(tape: Tape, event: Event) -> tuple[object, ...]:
    """What an event has in common with its twin in another layer."""
    storages = [tape.storages[number] for number in (*reads(event), *writes(event))]
    work = event.op if isinstance(event, Operation) else type(event)
    layouts = tuple((storage.dtype, storage.shape) for storage in storages)
    return work, event.origin, len(writes(event)), layouts
