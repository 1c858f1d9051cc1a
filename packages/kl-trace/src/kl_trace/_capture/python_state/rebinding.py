"""Turns `self.state = f(self.state)` into an update of the tensor that the attribute held."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from kl_trace._capture.python_state.snapshot import Change, Snapshot
from kl_trace._capture.recorder import Recorder
from kl_trace._compat.torch_api import real_tensors, storage_id
from kl_trace._ir.tape import KernelLaunch, Operation, Ref, Tape, Write, new_tensor, reads

Results = list[tuple[str, Ref]]


def record_rebinding(recorder: Recorder, snapshot: Snapshot, results: Results) -> tuple[list[Change], Results]:
    """Returns the changes that are no such update, and the results as they were before the updates."""
    tape = recorder.tape
    changes = list(snapshot.changes())
    used = {storage for event in tape.events for storage in reads(event)} | {ref.storage for _, ref in results}
    moves = [
        (change, recorder.ref(change.before), recorder.ref(change.after))
        for change in changes
        if isinstance(change.before, torch.Tensor) and isinstance(change.after, torch.Tensor)
    ]
    used |= {new.storage for _, _, new in moves}
    moves = [(c, old, new) for c, old, new in moves if old.storage in used and _can_hold(old, new)]
    held = snapshot.held() if moves else []
    with real_tensors():
        moves = [move for move in moves if sum(_overlap(move[0].before, tensor) for tensor in held) <= 1]
    if _share_what_changes(tape, [(old, new) for _, old, new in moves]):
        return changes, results
    targets = {old.storage for _, old, _ in moves}

    def kept(ref: Ref, label: str) -> Ref:
        """An assignment leaves the old tensor as it is for whoever still has it."""
        return _copy(tape, ref, label) if ref.storage in targets else ref

    results = [(label, kept(ref, label)) for label, ref in results]
    updates = [Write(old, kept(new, change.label), change.label) for change, old, new in moves]
    tape.events += updates
    for change, _, _ in moves:
        change.undo()
    return [change for change in changes if all(change is not move[0] for move in moves)], results


def _can_hold(old: Ref, new: Ref) -> bool:
    repeats = any(stride == 0 and size != 1 for size, stride in zip(old.sizes, old.strides, strict=True))
    return (old.dtype, old.sizes) == (new.dtype, new.sizes) and not repeats


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first is second:
        return True
    if any(type(t) not in (torch.Tensor, torch.nn.Parameter) or t.layout != torch.strided for t in (first, second)):
        return False
    if storage_id(first) != storage_id(second):
        return False
    (start, end), (other_start, other_end) = _span(first), _span(second)
    return start < other_end and other_start < end


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + reach * tensor.element_size()


def _share_what_changes(tape: Tape, moves: Sequence[tuple[Ref, Ref]]) -> bool:
    """Whether two attributes become one tensor, which the next call may change in place through either."""
    changed = {event.target.storage for event in tape.events if isinstance(event, Write)}
    changed |= {storage for event in tape.events if isinstance(event, KernelLaunch) for storage in event.storages}
    targets = {old.storage for old, _ in moves}
    sources = [new for _, new in moves]
    for old, new in moves:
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
