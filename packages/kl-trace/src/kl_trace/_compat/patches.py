"""Replaces attributes of other libraries for a while."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

_ABSENT = object()

WORLD = threading.RLock()
"""Tracing and interpreting both patch Triton, so one thread at a time does either."""


class Patches(contextlib.ExitStack):
    """Leaving it undoes every patch."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if before is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, before)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Calls go to `wrapper(original, ...)`. Other threads, and any reference that is kept, get the original."""
        original, thread = getattr(owner, name), [threading.get_ident()]

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() in thread:
                return wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        self.set(owner, name, patched)
        self.callback(thread.clear)
