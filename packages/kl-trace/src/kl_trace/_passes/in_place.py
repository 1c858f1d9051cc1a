"""Lets `x.index_put_(...)` and its kin write into `x`, where the tape has a new tensor and a copy back."""

from __future__ import annotations

import collections
from dataclasses import replace

from kl_trace._ir.operators import about
from kl_trace._ir.tape import Event, Operation, Tape, Write, reads


def may_work_in_place(event: Operation) -> bool:
    """Whether the operator's rule can write this event's result over its first argument."""
    test = about(event.op).works_in_place
    return test is not None and test(event)


def scatter_in_place(tape: Tape) -> Tape:
    """The tape, with each scatter that is only copied back into its first argument writing there itself.

    Requires: `generate_kernels` comes next. The other passes take an operator's output for a new storage.
    Ensures: the output of such a scatter is its first argument, and the `Write` that followed it is gone.
    """
    readers = collections.Counter(storage for event in tape.events for storage in reads(event))
    readers.update(ref.storage for ref in tape.results)
    events: list[Event] = []
    for event in tape.events:
        before = events[-1] if events else None
        if isinstance(event, Write) and isinstance(before, Operation) and may_work_in_place(before):
            copies_back = before.outputs == (event.source,) and before.args[0] == event.target
            if copies_back and readers[event.source.storage] == 1:
                events[-1] = replace(before, outputs=(event.target,))
                continue
        events.append(event)
    return replace(tape, events=events)
