"""Replaces the functions that a trace patches where the model's code keeps them under names of its own.

A patch of `time.time` does not reach the name that `from time import time` binds, nor `self.clock = time.time`.
"""

from __future__ import annotations

import types
from typing import Any

from kl_trace._capture.python_state.repeated_calls import depends_through
from kl_trace._capture.python_state.snapshot import Place, Reach, Snapshot
from kl_trace._capture.shims.eager_types import EagerType
from kl_trace._capture.shims.outside_world import CALENDAR_METHODS, CALENDAR_STAND_INS
from kl_trace._compat.identity import ID, IDENTITY_TESTS
from kl_trace._compat.outside_world import CALENDARS, CLOCKS, OPENERS
from kl_trace._compat.patches import Patches
from kl_trace._compat.targets import HOST_DRAWS
from kl_trace._example.origin import trace_only

_ORIGINALS = {
    id(getattr(*target)): target for target in (ID, *IDENTITY_TESTS, *CLOCKS, *CALENDARS, *OPENERS, *HOST_DRAWS)
}


class _HeldGenerator:
    """Stands for a generator that the module holds, and refuses to advance: a generator cannot be rewound."""

    def __init__(self, label: str) -> None:
        self._label = label

    def __iter__(self) -> _HeldGenerator:
        return self

    def __next__(self, *_: Any) -> Any:
        raise trace_only(depends_through(repr(self._label)))

    send = __next__


class OtherNames:
    """Puts stand-ins into the places that a snapshot has found, for one call of `forward`.

    The trace's own patches must be installed first, since some stand-ins are the patched functions.
    """

    def __init__(self, patches: Patches, snapshot: Snapshot) -> None:
        self._patches = patches
        self._snapshot = snapshot
        self._served = 0

    def serve(self) -> None:
        """Put stand-ins into the places that the snapshot has found since the last call of this method."""
        places = self._snapshot.places[self._served :]
        self._served = len(self._snapshot.places)
        for place in places:
            stand_in = self._stand_in(place)
            if stand_in is not None and _swap(place.holder, place.key, place.item, stand_in):
                self._patches.callback(_swap, place.holder, place.key, stand_in, place.item)

    def _stand_in(self, place: Place) -> Any:
        value = place.item
        if id(value) in _ORIGINALS:
            return getattr(*_ORIGINALS[id(value)])
        if value is type:
            return EagerType
        if isinstance(value, types.GeneratorType):
            return _HeldGenerator(place.label) if place.reach is Reach.OWNED else None
        if CALENDAR_METHODS.isdisjoint(self._snapshot.names):
            return None
        return next((stand_in for original, stand_in in CALENDAR_STAND_INS if original is value), None)


def _swap(holder: Any, key: Any, old: Any, new: Any) -> bool:
    """Replace `old` by `new` in a cell, a dict or a list. Returns False for another holder, or if `old` is gone."""
    if type(holder) is types.CellType and holder == types.CellType(old):
        holder.cell_contents = new
    elif (type(holder) is dict and holder.get(key) is old) or (type(holder) is list and _has(holder, key, old)):
        holder[key] = new
    else:
        return False
    return True


def _has(items: list[Any], position: int, item: Any) -> bool:
    return position < len(items) and items[position] is item
