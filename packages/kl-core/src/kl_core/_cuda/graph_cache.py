"""The CUDA graphs of one shape, ready to launch at whatever addresses a call brings."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable
from typing import Any

from kl_core._cuda.driver import Gpu, cuda_call, cuda_driver
from kl_core._cuda.graph_capture import NotCapturable
from kl_core._cuda.graph_patch import Patch, find_patches
from kl_core._cuda.graph_signal import Signal, instantiate_with_event
from kl_core._errors import RunError
from kl_core._log import logger

Addresses = tuple[int, ...]
Record = Callable[[Addresses], Any]

# A loop that drops its last result sees two output addresses in turn, so few executables serve it.
_MAX_EXECUTABLES = 4
# The most sets of addresses that are watched for a second call, and the most captures at fixed addresses.
_MAX_REMEMBERED = 64
# Libraries choose kernels by alignment up to this, so a graph moves only by multiples of it.
ALIGNMENT = 256


class Replays:
    """The CUDA graphs of one shape. `ready` maps a call's addresses to an executable graph.

    An executable is either a mover, which can be patched to other addresses, or fixed. Addresses that no mover can
    serve get a fixed executable, by a capture of their own, when they recur.

    A call that brings the address of `signal` gets an executable that records its event, and other calls get one that
    does not pay for that. An executable is moved only between calls of one kind.

    The caller serialises all use of this object. Only `move` may be interrupted.
    """

    def __init__(self, gpu: Gpu, largest: int, signal: Signal | None = None) -> None:
        """`largest` is the size in bytes of the largest tensor."""
        self.ready: dict[Addresses, Any] = {}
        self._gpu = gpu
        self._largest = largest
        self._signal = signal
        self._executables: list[Any] = []
        self._graph: Any = None
        self._origin: Addresses = ()
        self._residues: list[int] = []
        self._patches: list[Patch] | None = None
        self._movable = True
        self._fixed_captures = 0
        self._quiet_movers: collections.deque[Addresses] = collections.deque()
        self._signalling_movers: collections.deque[Addresses] = collections.deque()
        self._fixed: collections.deque[Addresses] = collections.deque()
        self._seen: collections.deque[Addresses] = collections.deque(maxlen=_MAX_REMEMBERED)

    def move(self, addresses: Addresses) -> Any:
        """Point the oldest mover at `addresses` and return it. Returns None if that would take more than patching.

        The mover is out of `ready` meanwhile, so one that an interrupt leaves half patched is never launched.
        """
        movers = self._movers_like(addresses)
        if len(movers) < _MAX_EXECUTABLES or not self._fits(addresses):
            return None
        old = movers.popleft()
        executable = self.ready.pop(old)
        return self._patch(executable, old, addresses)

    def can_serve(self, addresses: Addresses) -> bool:
        """Whether `add` can make an executable for `addresses` with no capture."""
        return self._patches is not None and self._movable and self._fits(addresses)

    def add(self, addresses: Addresses) -> None:
        """Put one more executable in `ready`, unless the driver refuses."""
        with contextlib.suppress(RunError):
            self._patch(self._instantiate(self._graph, self._origin, addresses), self._origin, addresses)

    def capture(self, addresses: Addresses, record: Record) -> None:
        """Prepare for calls like this one, which had no executable. After a failure it may be tried again."""
        if self._graph is None:
            graph = record(addresses)
            try:
                executable = self._instantiate(graph, addresses, addresses)
            except RunError:
                cuda_driver().cuGraphDestroy(graph)
                raise
            self._graph = graph
            self._origin = addresses
            self._residues = [address % ALIGNMENT for address in addresses]
            self._patch(executable, addresses, addresses)
        if self._patches is None and self._movable:
            self._learn(record)
        elif addresses not in self._seen:
            self._seen.append(addresses)
        elif addresses not in self.ready and self._fixed_captures < _MAX_REMEMBERED:
            self._capture_fixed(addresses, record)

    def close(self) -> None:
        while self._executables:
            cuda_driver().cuGraphExecDestroy(self._executables.pop())
        if self._graph is not None:
            cuda_driver().cuGraphDestroy(self._graph)
        self.ready.clear()
        self._quiet_movers.clear()
        self._signalling_movers.clear()
        self._fixed.clear()
        self._graph = self._patches = None

    def _signal_of(self, addresses: Addresses) -> Signal | None:
        return self._signal if self._signal is not None and addresses[-1] == self._signal.address else None

    def _movers_like(self, addresses: Addresses) -> collections.deque[Addresses]:
        return self._quiet_movers if self._signal_of(addresses) is None else self._signalling_movers

    def _instantiate(self, graph: Any, captured_at: Addresses, addresses: Addresses) -> Any:
        """An executable of the kind that a call with `addresses` needs. It is not yet pointed at them."""
        if (signal := self._signal_of(addresses)) is None:
            executable = cuda_call("cuGraphInstantiate", graph, 0)
        else:
            executable = instantiate_with_event(graph, captured_at[-1], signal.event)
        self._executables.append(executable)
        return executable

    def _destroy(self, executable: Any) -> None:
        self._executables = [other for other in self._executables if other is not executable]
        cuda_driver().cuGraphExecDestroy(executable)

    def _fits(self, addresses: Addresses) -> bool:
        """Whether each address is aligned as it was in the first capture."""
        return [address % ALIGNMENT for address in addresses] == self._residues

    def _patch(self, executable: Any, old: Addresses, new: Addresses) -> Any:
        """Move `executable` from the `old` addresses to the `new` ones, and put it in `ready`. None if that fails."""
        try:
            for patch in self._patches or ():
                for _, position, _ in patch.sites:
                    if old[position] != new[position]:
                        patch.apply(executable, new, self._gpu.context)
                        break
        except RunError as error:
            # For example, the driver refuses to move a copy to another kind of memory.
            self._destroy(executable)
            self._stop_moving(error.cause)
            return None
        self.ready[new] = executable
        self._movers_like(new).append(new)
        return executable

    def _stop_moving(self, reason: str) -> None:
        self._movable = False
        for movers in (self._quiet_movers, self._signalling_movers):
            while movers:
                self._fixed.append(movers.popleft())
        logger.info(
            "Only calls whose tensors are at the same addresses as before are replayed: %s.", reason.rstrip(".")
        )

    def _learn(self, record: Record) -> None:
        """Find the patches, by a second capture at other addresses. Those must be valid memory, though nothing runs.

        Each address keeps its alignment, and moves by a distance that is not 0 and that no other address moves by.
        """
        count = len(self._origin)
        block = cuda_call("cuMemAlloc", self._largest + ALIGNMENT * (count * count + count + 2))
        try:
            moved: list[int] = []
            distances = {0}
            place = int(block)
            for old in self._origin:
                while place + old % ALIGNMENT - old in distances:
                    place += ALIGNMENT
                moved.append(place + old % ALIGNMENT)
                distances.add(moved[-1] - old)
                place += ALIGNMENT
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
            self._destroy(self.ready.pop(self._fixed.popleft()))
        graph = record(addresses)
        try:
            self.ready[addresses] = self._instantiate(graph, addresses, addresses)
        finally:
            cuda_driver().cuGraphDestroy(graph)
        self._fixed.append(addresses)
