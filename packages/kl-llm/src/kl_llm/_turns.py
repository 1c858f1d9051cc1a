"""Lets threads take turns with a model's one cache."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from kl_core import UsageError


class Turns:
    """A lock that a paused generator may hold. A thread that would wait for itself gets an error."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: threading.Thread | None = None

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        if self._holder is threading.current_thread():
            raise UsageError(
                "This thread has an unfinished stream of the same model.",
                "Read that stream to its end, or call its close().",
            )
        with self._lock:
            self.resume()
            try:
                yield
            finally:
                self._holder = None

    def resume(self) -> None:
        """Note that this thread now holds the turn. A paused generator may be continued by another thread."""
        self._holder = threading.current_thread()
