"""Removes the events that change no result, input or state."""

from __future__ import annotations

from dataclasses import replace

from kl_trace._ir.tape import Event, Tape, is_assertion, reads, writes


def remove_dead_code(tape: Tape) -> Tape:
    """The tape, without the events that neither an assertion nor anything visible depends on.

    Requires: each launch lists all that it writes, since one that writes nothing is removed.
    Ensures: the other events keep their order, and the storages keep their numbers.
    """
    live = tape.visible()
    events: list[Event] = []
    for event in reversed(tape.events):
        if is_assertion(event) or live.intersection(writes(event)):
            live.update(reads(event))
            events.append(event)
    return replace(tape, events=events[::-1])
