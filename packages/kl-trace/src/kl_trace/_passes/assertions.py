"""Turns each `torch._assert_async` into a checked index, so that a failure is reported with no sync.

A runtime drops work that no result needs. So one element of a result passes through a gather for each assertion, at
the index 0 if that holds, and otherwise at 1, which is out of range.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from kl_core import logger
from kl_trace._ir.tape import Event, Operation, Ref, Tape, Write, is_assertion, new_tensor, whole
from kl_trace._passes.index_ranges import AtMost

aten = torch.ops.aten


def check_assertions(tape: Tape, at_most: AtMost) -> Tape:
    """The tape, with checked indices in place of its assertions. It must run before dead code is removed."""
    origins = dict.fromkeys(event.origin for event in tape.events if is_assertion(event))
    if not origins:
        return tape
    if (element := _visible_element(tape, at_most)) is None:
        logger.warning("The assertion at %s is left out: each result is float8, or may be empty.", ", ".join(origins))
        return tape
    storages, value = list(tape.storages), element
    events: list[Event] = []
    gathers: list[Event] = []
    for event in tape.events:
        if not is_assertion(event):
            events.append(event)
            continue
        origin = f"{event.origin} (torch._assert_async)"
        failed, index, passed = (new_tensor(storages, dtype, (1,)) for dtype in (torch.bool, torch.int32, value.dtype))
        events.append(Operation(aten.logical_not.default, event.args, {}, (failed,), origin))
        events.append(Operation(aten._to_copy.default, (failed,), {"dtype": torch.int32}, (index,), origin))
        gathers.append(Operation(aten.index_select.default, (value, 0, index), {}, (passed,), origin))
        value = passed
    return replace(tape, storages=storages, events=[*events, *gathers, Write(element, value, gathers[-1].origin)])


def _visible_element(tape: Tape, at_most: AtMost) -> Ref | None:
    """The first element of a result that the run writes, or else of an input or a state that it changes."""
    storages = tape.storages
    results = [ref for ref in tape.results if storages[ref.storage].kind in ("computed", "empty")]
    updated = [whole(storages, storage) for storage in sorted(replace(tape, results=[]).visible())]
    for ref in (*results, *updated):
        # A kernel for a GPU before sm_89 cannot load this type.
        is_plain = ref.dtype == storages[ref.storage].dtype and ref.dtype != torch.float8_e4m3fn
        if is_plain and all(at_most(1, size) for size in ref.sizes):
            return replace(ref, sizes=(1,), strides=(1,))
    return None
