"""Working memory that grows in place, so that it is only as large as the largest run needs.

`kl_ort_pool.h` places the tensors in a range of addresses, and this puts memory behind that range. Addresses never
change, so captured graphs stay valid as it grows.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from pathlib import Path

from kl_core import GrowingMemory, RunError, cuda_call, cuda_driver

_Request = ctypes.CFUNCTYPE(None, ctypes.c_uint64)
# ONNX Runtime has one place in the process for the allocator that loading sessions take.
_one_at_a_time = threading.Lock()


class _PoolState(ctypes.Structure):
    """The part of the plugin's pool that Python reads and sets."""

    _fields_ = (
        ("base", ctypes.c_uint64),
        ("usable", ctypes.c_uint64),
        ("in_use", ctypes.c_uint64),
        ("reserved", ctypes.c_uint64),
        ("grow", _Request),
        ("reserve", _Request),
    )


def has_pool(library: Path) -> bool:
    """Whether a plugin library has an allocator to offer. Those in bundles of format 1 have none."""
    return hasattr(ctypes.CDLL(str(library)), "kl_ort_pool_open")


class Pool:
    """The plugin's allocator for ONNX Runtime's working memory.

    The pool owns `memory`, and closes it. `device` is ONNX Runtime's name for that kind of memory, such as "Cuda".
    The GPU's context is current in all calls.

    `moves` counts the runs that kept a block past their end, or freed one that an earlier run had kept. CUDA graphs
    from before such a run are invalid, since they may use that block as scratch.
    """

    def __init__(self, library: Path, memory: GrowingMemory, device: str, ordinal: int) -> None:
        self._library = ctypes.CDLL(str(library))
        self._memory = memory
        self._place = (device.encode(), ordinal)
        self._library.kl_ort_pool_open.restype = ctypes.c_void_p
        self._library.kl_ort_pool_offer.restype = ctypes.c_bool
        self._shared = _PoolState(memory.address, 0, 0, 0, _Request(self._grow), _Request(self._reserve))
        self._handle = ctypes.c_void_p()
        self._reserved: list[int] = []
        self._failure: RunError | None = None
        self._size_before = 0
        self._in_use = 0
        self.moves = 0

    @contextlib.contextmanager
    def offered(self) -> Iterator[bool]:
        """Offer the pool to a session that loads in this block. Yields whether ONNX Runtime accepted the offer."""
        if not self._handle:
            self._handle.value = self._library.kl_ort_pool_open(ctypes.byref(self._shared), *self._place)
        with _one_at_a_time:
            accepted = bool(self._handle) and self._library.kl_ort_pool_offer(self._handle, True)
            try:
                yield accepted
            finally:
                if accepted:
                    self._library.kl_ort_pool_offer(self._handle, False)

    def end_run(self, stream: int) -> None:
        """Call this after each run. If the run ran out of memory, it frees what the run took and raises that error."""
        if self._shared.in_use != self._in_use:
            self._in_use = self._shared.in_use
            self.moves += 1
        failure, self._failure = self._failure, None
        if failure is not None and not self._in_use and self._memory.size > self._size_before:
            cuda_call("cuStreamSynchronize", stream)
            self._memory.shrink(self._size_before)
        self._size_before = self._memory.size
        self._shared.usable = self._memory.size
        if failure is not None:
            raise failure

    def close(self) -> None:
        if self._handle:
            self._library.kl_ort_pool_close(self._handle)
        self._handle = ctypes.c_void_p()
        self._shared = _PoolState()
        while self._reserved:
            cuda_driver().cuMemFree(self._reserved.pop())
        self._memory.close()

    def _grow(self, size: int) -> None:
        """Serve the plugin's request for more memory. A callback cannot raise, so `end_run` raises a failure."""
        try:
            self._memory.grow(size)
        except RunError as error:
            self._failure = error
        self._shared.usable = self._memory.size

    def _reserve(self, size: int) -> None:
        with contextlib.suppress(RunError):  # The load then fails for want of memory.
            self._reserved.append(int(cuda_call("cuMemAlloc", size)))
            self._shared.reserved = self._reserved[-1]
