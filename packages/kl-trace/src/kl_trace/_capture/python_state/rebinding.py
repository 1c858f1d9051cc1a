"""Turns `self.state = f(self.state)` into an update of the tensor that the attribute held."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from kl_trace._capture.python_state.snapshot import Change, Snapshot
from kl_trace._capture.recorder import Recorder
from kl_trace._compat.torch_api import real_tensors, storage_id
from kl_trace._example.layout import reach
from kl_trace._ir.tape import KernelLaunch, Operation, Ref, Tape, Write, new_tensor, reads

Results = list[tuple[str, Ref]]


class _Move(NamedTuple):
    """An assignment that replaces the tensor `old` by `new`."""

    change: Change
    old: Ref
    new: Ref


def record_rebinding(recorder: Recorder, snapshot: Snapshot, results: Results) -> tuple[list[Change], Results]:
    """Record each assignment that can be an update as a write into the old tensor, and undo the assignment.

    Returns the other changes to Python state, and `results` with the values that they had before those writes.
    """
    tape = recorder.tape
    changes = list(snapshot.changes())
    used = {storage for event in tape.events for storage in reads(event)}
    used |= {ref.storage for _, ref in results}
    moves = [
        _Move(change, recorder.ref(change.before), recorder.ref(change.after))
        for change in changes
        if isinstance(change.before, torch.Tensor) and isinstance(change.after, torch.Tensor)
    ]
    used |= {move.new.storage for move in moves}
    moves = [move for move in moves if move.old.storage in used and _can_hold(move.old, move.new)]
    held = snapshot.held() if moves else []
    with real_tensors():
        moves = [move for move in moves if not _is_shared(move.change.before, held)]
    if _share_what_changes(tape, moves):
        return changes, results
    targets = {move.old.storage for move in moves}

    def kept(ref: Ref, label: str) -> Ref:
        """`ref`, or a copy of it if an update overwrites it. An assignment must leave the old tensor's values alone."""
        return _copy(tape, ref, label) if ref.storage in targets else ref

    results = [(label, kept(ref, label)) for label, ref in results]
    updates = [Write(old, kept(new, change.label), change.label) for change, old, new in moves]
    tape.events += updates
    for move in moves:
        move.change.undo()
    others = [change for change in changes if all(change is not move.change for move in moves)]
    return others, results


def _can_hold(old: Ref, new: Ref) -> bool:
    """Whether `new` can be written into `old`: their dtypes and sizes agree, and `old` is not broadcast."""
    repeats = any(stride == 0 and size != 1 for size, stride in zip(old.sizes, old.strides, strict=True))
    return (old.dtype, old.sizes) == (new.dtype, new.sizes) and not repeats


def _is_shared(tensor: torch.Tensor, held: Sequence[torch.Tensor]) -> bool:
    """Whether the module holds this tensor's memory in a second place, which an update would change too."""
    overlapping = [other for other in held if _overlap(tensor, other)]
    return len(overlapping) > 1


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first is second:
        return True
    if any(type(t) not in (torch.Tensor, torch.nn.Parameter) or t.layout != torch.strided for t in (first, second)):
        return False
    if storage_id(first) != storage_id(second):
        return False
    end, other_end = (one.data_ptr() + reach(one.shape, one.stride()) * one.element_size() for one in (first, second))
    return bool(first.data_ptr() < other_end and second.data_ptr() < end)


def _share_what_changes(tape: Tape, moves: Sequence[_Move]) -> bool:
    """Whether two attributes become one tensor, which the next call may change in place through either."""
    changed: set[int] = set()
    for event in tape.events:
        if isinstance(event, Write):
            changed.add(event.target.storage)
        elif isinstance(event, KernelLaunch):
            changed.update(event.storages)
    targets = {move.old.storage for move in moves}
    sources = [move.new for move in moves]
    for _, old, new in moves:
        stays = tape.storages[new.storage].kind == "constant" and new.storage not in targets
        if stays and changed & {old.storage, new.storage}:
            return True
        if sources.count(new) > 1 and old.storage in changed:
            return True
    return False


def _copy(tape: Tape, ref: Ref, origin: str) -> Ref:
    copy = new_tensor(tape.storages, ref.dtype, ref.sizes)
    tape.events.append(Operation(torch.ops.aten.clone.default, (ref,), {}, (copy,), origin))
    return copy
