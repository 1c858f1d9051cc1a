"""Gives each sequence of requests a state of its own."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from kl_core._errors import InputError
from kl_core._spec.manifest import RANDOM_STATE

Key = int | str
State = dict[str, np.ndarray[Any, Any]]


class Stateful(Protocol):
    """What `Sequences` needs of a loaded model."""

    def get_state(self, backend: str | None) -> State: ...

    def set_state(self, state: State, backend: str | None) -> None: ...


class Sequences:
    """The states of a server's sequences. The model holds the latest one's, and the others wait in host memory.

    The server admits at most `most` sequences at once. It drops one that has been idle for `idle_s` seconds, and does
    not tell the model.
    """

    def __init__(self, model: Stateful, backend: str | None, most: int, idle_s: float) -> None:
        self._model = model
        self._backend = backend
        self._most = most
        self._idle_s = idle_s
        self._first = self._read()
        self._waiting: dict[Key, State] = {}
        self._last_seen: dict[Key, float] = {}  # From the oldest to the newest.
        self._current: Key | None = None

    @contextlib.contextmanager
    def turn(self, key: Key, *, starts: bool, ends: bool) -> Iterator[None]:
        """Inside the block, the model has the state of sequence `key`. A request that fails still starts or ends it."""
        try:
            if starts:
                self._forget(key)
                self._waiting[key] = self._first
            if key != self._current:
                self._switch_to(key)
            self._last_seen.pop(key, None)
            self._last_seen[key] = time.monotonic()
            self._drop_abandoned()
            yield
        finally:
            if ends:
                self._forget(key)

    def _switch_to(self, key: Key) -> None:
        if key not in self._waiting:
            raise InputError(f"The model has no state for the sequence {key!r}.", "Start it again.")
        if self._current is not None:
            self._waiting[self._current] = self._read()
            self._current = None
        self._model.set_state(self._waiting[key], self._backend)
        del self._waiting[key]
        self._current = key

    def _drop_abandoned(self) -> None:
        while len(self._last_seen) > self._most:
            key, seen = next(iter(self._last_seen.items()))
            if time.monotonic() - seen < self._idle_s:
                return
            self._forget(key)

    def _forget(self, key: Key) -> None:
        self._waiting.pop(key, None)
        self._last_seen.pop(key, None)
        if key == self._current:
            self._current = None

    def _read(self) -> State:
        """A copy of the model's state. It leaves out the random state, which all sequences share."""
        return {name: array for name, array in self._model.get_state(self._backend).items() if name != RANDOM_STATE}
