"""Removes the events that change no result, input or state."""

from __future__ import annotations

from dataclasses import replace

from kl_trace._ir.tape import Tape, live_events


def remove_dead_code(tape: Tape) -> Tape:
    """The tape, without the events that neither an assertion nor anything visible depends on.

    Requires: each launch lists all that it writes, since one that writes nothing is removed.
    Ensures: the other events keep their order, and the storages keep their numbers.
    """
    return replace(tape, events=live_events(tape.events, tape.visible()))
