"""The CUDA graphs of one shape, ready to launch at whatever addresses a call brings."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

from kl_core._cuda.driver import Gpu, cuda_call, cuda_driver, cuda_error
from kl_core._cuda.graph_capture import NotCapturable
from kl_core._cuda.graph_patch import Patch, find_patches
from kl_core._errors import RunError
from kl_core._log import logger

Addresses = tuple[int, ...]
Record = Callable[[Addresses], Any]

# A loop that drops its last result sees two output addresses in turn, so few executables serve it.
_MAX_EXECUTABLES, _MAX_REMEMBERED = 4, 64
# Libraries choose kernels by alignment up to this, so a graph moves only by multiples of it.
_ALIGNMENT = 256


class Replays:
    """The CUDA graphs of one shape.

    `ready` maps addresses to an executable graph. The caller serialises all use of this.
    """

    def __init__(self, gpu: Gpu, largest: int) -> None:
        """`largest` is the size in bytes of the largest tensor."""
        self.ready: dict[Addresses, Any] = {}
        self._gpu, self._largest = gpu, largest
        self._graph: Any = None
        self._origin: Addresses = ()
        self._residues: list[int] = []
        self._patches: list[Patch] | None = None
        self._movable = True
        self._fixed_captures = 0
        self._movers: collections.deque[Addresses] = collections.deque()
        self._fixed: collections.deque[Addresses] = collections.deque()
        self._seen: collections.deque[Addresses] = collections.deque(maxlen=_MAX_REMEMBERED)

    def move(self, addresses: Addresses) -> Any:
        """Point the oldest executable at `addresses`, if that takes no more than patching it."""
        if len(self._movers) < _MAX_EXECUTABLES or not self._fits(addresses):
            return None
        old = self._movers.popleft()
        executable = self.ready.pop(old)
        return self._patch(executable, old, addresses)

    def get(self, addresses: Addresses) -> Any:
        """An executable for `addresses`, or None if that would take a capture."""
        if (executable := self.ready.get(addresses) or self.move(addresses)) is not None:
            return executable
        if self._patches is None or not self._movable or not self._fits(addresses):
            return None
        status, executable = cuda_driver().cuGraphInstantiate(self._graph, 0)
        return None if status else self._patch(executable, self._origin, addresses)

    def capture(self, addresses: Addresses, record: Record) -> None:
        """Prepare for calls like this one, which `get` could not serve. After a failure it may be tried again."""
        if self._graph is None:
            graph = record(addresses)
            status, executable = cuda_driver().cuGraphInstantiate(graph, 0)
            if status:
                cuda_driver().cuGraphDestroy(graph)
                raise cuda_error("cuGraphInstantiate", status)
            self._graph, self._origin = graph, addresses
            self._residues = [address % _ALIGNMENT for address in addresses]
            self._patch(executable, addresses, addresses)
        if self._patches is None and self._movable:
            self._learn(record)
        elif addresses not in self._seen:
            self._seen.append(addresses)
        elif addresses not in self.ready and self._fixed_captures < _MAX_REMEMBERED:
            self._capture_fixed(addresses, record)

    def close(self) -> None:
        for executable in self.ready.values():
            cuda_driver().cuGraphExecDestroy(executable)
        if self._graph is not None:
            cuda_driver().cuGraphDestroy(self._graph)
        self.ready.clear()
        self._movers.clear()
        self._fixed.clear()
        self._graph = self._patches = None

    def _fits(self, addresses: Addresses) -> bool:
        return [address % _ALIGNMENT for address in addresses] == self._residues

    def _patch(self, executable: Any, old: Addresses, new: Addresses) -> Any:
        try:
            for patch in self._patches or ():
                for _, position, _ in patch.sites:
                    if old[position] != new[position]:
                        patch.apply(executable, new, self._gpu.context)
                        break
        except RunError as error:
            # The driver refuses to move a copy to another kind of memory, for one.
            cuda_driver().cuGraphExecDestroy(executable)
            self._stop_moving(error.cause)
            return None
        self.ready[new] = executable
        self._movers.append(new)
        return executable

    def _stop_moving(self, reason: str) -> None:
        self._movable = False
        self._fixed.extend(self._movers)
        self._movers.clear()
        logger.info("Only calls whose addresses recur are replayed: %s.", reason.rstrip("."))

    def _learn(self, record: Record) -> None:
        """Capture again at other addresses. They must be valid memory, though nothing runs."""
        count = len(self._origin)
        block = cuda_call("cuMemAlloc", self._largest + _ALIGNMENT * (count * count + count + 2))
        try:
            moved: list[int] = []
            distances = {0}
            place = int(block)
            for old in self._origin:
                while place + old % _ALIGNMENT - old in distances:
                    place += _ALIGNMENT
                moved.append(place + old % _ALIGNMENT)
                distances.add(moved[-1] - old)
                place += _ALIGNMENT
            graph = record(tuple(moved))
            try:
                self._patches = find_patches(self._graph, self._origin, graph, moved)
            except NotCapturable as reason:
                self._stop_moving(str(reason))
            finally:
                cuda_driver().cuGraphDestroy(graph)
        finally:
            cuda_driver().cuMemFree(block)

    def _capture_fixed(self, addresses: Addresses, record: Record) -> None:
        self._seen.remove(addresses)
        self._fixed_captures += 1
        while len(self._fixed) >= 2 * _MAX_EXECUTABLES:
            cuda_driver().cuGraphExecDestroy(self.ready.pop(self._fixed.popleft()))
        graph = record(addresses)
        try:
            self.ready[addresses] = cuda_call("cuGraphInstantiate", graph, 0)
        finally:
            cuda_driver().cuGraphDestroy(graph)
        self._fixed.append(addresses)
