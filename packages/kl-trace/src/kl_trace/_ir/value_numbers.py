"""Tells whether two tensors of one trace have the same contents."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from kl_trace._ir.tape import KernelLaunch, Operation, Ref, Tape, map_leaves, writes


class ValueNumbers:
    """Follows a tape that is still growing. Equal operators on equal contents give equal contents."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._seen = 0
        self._numbers: dict[Hashable, int] = {}
        self._contents: dict[int, int] = {}

    def key(self, ref: Ref) -> Ref:
        """A key that two tensors share only if they have equal elements at the present end of the tape."""
        for position, event in enumerate(self._tape.events[self._seen :], self._seen):
            how: Hashable = position
            if isinstance(event, Operation):
                how = repr((event.op, map_leaves(event.arguments, Ref, self._numbered)))
            for at, storage in enumerate(event.storages if isinstance(event, KernelLaunch) else writes(event)):
                self._contents[storage] = self._numbers.setdefault((how, at), -1 - len(self._numbers))
        self._seen = len(self._tape.events)
        return self._numbered(ref)

    def _numbered(self, ref: Ref) -> Ref:
        return replace(ref, storage=self._contents.get(ref.storage, ref.storage))
