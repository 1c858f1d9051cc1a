"""Tells whether a call of `forward` has left Python's state as the call before left it."""

from __future__ import annotations

import contextlib
import types
import weakref
from typing import Any

import torch

from kl_trace._capture.python_state import contents
from kl_trace._capture.python_state.contents import Items
from kl_trace._capture.python_state.snapshot import Change, Reach, Snapshot
from kl_trace._compat.torch_api import FakeTensor
from kl_trace._sizes.symbols import SYMBOLIC, size_of

# A bounded cache of recent arguments takes a few calls to fill.
MAX_CALLS = 6


class Comparison:
    """Compares the present state with a snapshot by value, since `forward` may build an equal object in each call.

    `changes` has all changes to the state that the module owns or the code names, and `moving` those that change a
    value. Only the tape can compare two traced tensors. So where one has replaced another, the old one goes into
    `before` and the new one into `after`. With `traced=False`, the same is done for real tensors.
    """

    def __init__(self, snapshot: Snapshot, *, traced: bool = True) -> None:
        self._snapshot = snapshot
        self._tensor_type = FakeTensor if traced else torch.Tensor
        self.before: list[torch.Tensor] = []
        self.after: list[torch.Tensor] = []
        self._compared: dict[tuple[int, int], Any] = {}
        self.changes = [change for change in snapshot.changes() if change.reach > Reach.NEARBY]
        self.moving = [change for change in self.changes if not self._keeps_value(change)]

    def _keeps_value(self, change: Change) -> bool:
        try:
            return not change.resizes and self._equal(change.before, change.after)
        except RecursionError:  # What is nested too deeply to compare counts as changed.
            return False

    def _equal(self, old: Any, new: Any) -> bool:
        if old is new or (id(old), id(new)) in self._compared:
            return True
        if type(old) is not type(new):
            return False
        if isinstance(old, self._tensor_type):
            self.before.append(old)
            self.after.append(new)
            return True
        if type(old) is int and (old, new) in zip(map(id, self.before), map(id, self.after), strict=True):
            return True  # A cache keeps the id() of each tensor that it holds.
        if isinstance(old, SYMBOLIC):
            return bool(size_of(old) == size_of(new))
        if isinstance(old, (torch.Tensor, type)):
            return False
        if isinstance(old, (float, complex)):
            return repr(old) == repr(new)
        if isinstance(old, weakref.ref):
            return old() is None or self._equal(old(), new())
        if isinstance(old, types.FunctionType) and old.__code__ is not new.__code__:
            return False
        ours = _inside(old, self._snapshot.saved_items(old))
        theirs = _inside(new, contents.read(new))
        if not ours and not theirs:
            return _equal_leaves(old, new)
        self._compared[id(old), id(new)] = old, new  # The pair counts as equal meanwhile, which ends a cycle.
        equal = len(ours) == len(theirs) and self._equal_items(ours, theirs)
        if not equal:
            del self._compared[id(old), id(new)]
        return equal

    def _equal_items(self, ours: Items, theirs: Items) -> bool:
        return all(
            self._equal(our_key, their_key) and self._equal(our_item, their_item)
            for (our_key, our_item), (their_key, their_item) in zip(ours, theirs, strict=True)
        )


def labels_of(changes: list[Change]) -> str:
    """The names of the first few changed items, for a message."""
    labels = list(dict.fromkeys(change.label for change in changes))
    return ", ".join(map(repr, labels[:4]))


def _inside(value: Any, items: Items | None) -> Items:
    return [*(items or ()), *contents.parts(value)]


def _equal_leaves(old: Any, new: Any) -> bool:
    """Whether two objects that show no contents are equal. Those that define no equality, such as locks, always are."""
    kind: Any = type(old)
    if kind.__eq__ is object.__eq__:
        return True
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        return bool(old == new)
    return False
