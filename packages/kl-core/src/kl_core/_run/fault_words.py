"""Gives each caller of a graph a fault word of its own, so that a failed check reaches no other caller."""

from __future__ import annotations

import collections
import ctypes
from collections.abc import Callable

from kl_core._cuda.driver import allocate_pinned, cuda_call, cuda_driver
from kl_core._cuda.graph_cache import ALIGNMENT
from kl_core._cuda.graph_signal import Signal
from kl_core._run.index_faults import IndexFaults

_WORDS_IN_A_BLOCK = 256


class FaultWords:
    """The fault words of one graph on one GPU. A word's address is the last of a call's addresses.

    - Calls of `run` take turns with the word of `signal`. Each waits for the signal's event before it reads the word.
    - Each bound call has a word to itself.
    - Calls of `run` inside the caller's own capture share the word `for_captures`.

    The caller serialises all use but `give_back`, and makes the GPU's context current. `finish` waits for all runs.
    """

    def __init__(self, faults: IndexFaults, finish: Callable[[], None]) -> None:
        self._faults = faults
        self._finish = finish
        self._blocks: list[int] = []
        self._free: list[int] = []
        self._given_back: collections.deque[int] = collections.deque()
        self._in_callers_graphs: set[int] = set()
        self._run_is_unread = False
        self.for_captures = self.lend()
        event = cuda_call("cuEventCreate", cuda_driver().CUevent_flags.CU_EVENT_DISABLE_TIMING)
        self.signal = Signal(ctypes.addressof(faults.word), event)

    def follow(self, faults: IndexFaults) -> None:
        """Work with the faults of a new executor. The words that are lent stay valid."""
        self._faults = faults
        self.signal = Signal(ctypes.addressof(faults.word), self.signal.event)

    def start_run(self) -> None:
        """Prepare the word of `signal` for a run.

        An earlier run that failed or was interrupted may yet report, so this waits for it and drops its report.
        """
        if self._run_is_unread:
            self._finish()
            ctypes.c_int64.from_address(self.signal.address).value = 0
        self._run_is_unread = True

    def await_run(self) -> None:
        """Wait until the run's last check is done, and raise if one has failed."""
        cuda_call("cuEventSynchronize", self.signal.event)
        self._faults.raise_pending()
        self._run_is_unread = False

    def lend(self) -> int:
        """The address of a word that is clear, and that no queued run reports to."""
        if not self._free and self._given_back:
            done = [self._given_back.popleft() for _ in range(len(self._given_back))]
            self._finish()
            self._free = [address for address in done if address not in self._in_callers_graphs]
        if not self._free:
            # A graph can be moved only between addresses that are aligned alike.
            self._blocks.append(start := allocate_pinned(_WORDS_IN_A_BLOCK * ALIGNMENT))
            self._free = list(range(start, start + _WORDS_IN_A_BLOCK * ALIGNMENT, ALIGNMENT))
        address = self._free.pop()
        ctypes.c_int64.from_address(address).value = 0
        return address

    def give_back(self, address: int) -> None:
        """Return a word that `lend` gave. Finalisers call this, at any moment."""
        self._given_back.append(address)

    def note_captured(self, address: int) -> None:
        """Note that a CUDA graph of the caller's reports to this word whenever it is replayed."""
        self._in_callers_graphs.add(address)

    def is_set(self, address: int) -> bool:
        """Whether a run has reported to this lent word so far."""
        return bool(self._blocks) and ctypes.c_int64.from_address(address).value != 0

    def check(self, address: int) -> None:
        """Wait for all runs that report to this word, and raise if a check has failed in one."""
        if address in self._in_callers_graphs:
            cuda_call("cuCtxSynchronize")  # Only the caller knows on which stream that graph was replayed.
        elif address != self.for_captures:
            self._finish()
        self._faults.raise_pending(ctypes.c_int64.from_address(address))

    def close(self) -> None:
        cuda_driver().cuEventDestroy(self.signal.event)
        while self._blocks:
            cuda_driver().cuMemFreeHost(self._blocks.pop())
