"""Computes once what the model computes again and again, such as a mask or a rotary table in each layer."""

from __future__ import annotations

import collections
from collections.abc import Hashable
from dataclasses import replace

from kl_trace._ir.tape import Event, Operation, Tape, as_key, reads, renamed, writes


def remove_repeats(tape: Tape) -> Tape:
    """The tape, with each repeated operator computed once.

    An operator's result serves for a later one's if neither is ever changed, and its operands have not changed between.

    Requires: each operator's outputs are new storages, so it runs before `scatter_in_place`.
    Ensures: later events and the results use the first operator's outputs. So a launch may get one storage twice.
    """
    writers = collections.Counter(storage for event in tape.events for storage in writes(event))
    versions: collections.Counter[int] = collections.Counter()
    seen: dict[Hashable, Operation] = {}
    same: dict[int, int] = {}
    events: list[Event] = []
    for original in tape.events:
        event = renamed(original, same)
        if isinstance(event, Operation) and all(writers[storage] == 1 for storage in writes(event)):
            layouts = [ref and replace(ref, storage=0) for ref in event.outputs]
            key = as_key((event.op, event.arguments, layouts, [versions[storage] for storage in reads(event)]))
            first = seen.setdefault(key, event)
            if first is not event:
                same.update(zip(writes(event), writes(first), strict=True))
                continue
        versions.update(writes(event))
        events.append(event)
    return replace(tape, events=events, results=[renamed(ref, same) for ref in tape.results])
