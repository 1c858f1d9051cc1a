"""What the loaded graphs of one model have in common, such as its state and its weights."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar


class Closable(Protocol):
    """A resource that must be closed."""

    def close(self) -> None: ...


Resource = TypeVar("Resource", bound=Closable)


class Shared:
    """The resources that the loaded graphs of one model share.

    A resource is made when its first user acquires it, and closed when its last one releases it.

    `turn` is the lock on the model's state. A call holds it across all of its stages, and a copy of the state holds it
    across all tensors. `seed` is what the model's random numbers start from, and differs for each load.
    """

    def __init__(self) -> None:
        self.turn = threading.RLock()
        self.seed = secrets.randbits(64)
        self._held: dict[Hashable, tuple[Any, int]] = {}
        self._lock = threading.RLock()

    def acquire(self, key: Hashable, make: Callable[[], Resource]) -> Resource:
        resource: Resource
        with self._lock:
            if key in self._held:
                resource, users = self._held[key]
            else:
                resource = make()
                users = 0
            self._held[key] = resource, users + 1
            return resource

    def release(self, key: Hashable) -> None:
        with self._lock:
            resource, users = self._held.pop(key)
            if users > 1:
                self._held[key] = resource, users - 1
                return
        resource.close()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._held
