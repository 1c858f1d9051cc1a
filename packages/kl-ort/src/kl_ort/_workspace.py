"""Gives a session's cuBLAS a workspace of its own, as PyTorch does.

With none, cuBLAS allocates inside a captured CUDA graph, and such a graph can be neither moved nor nested.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Iterator
from pathlib import Path

from kl_core import cuda_call, cuda_driver
from kl_ort._runtime import loaded_library

_BYTES = 32 << 20
_one_at_a_time = threading.Lock()


class Workspace:
    """The GPU's context is current in all calls."""

    def __init__(self, library: Path, stream: int) -> None:
        self._find = ctypes.CDLL(str(library)).kl_ort_find_cublas
        self._find.argtypes, self._find.restype = [ctypes.c_void_p], ctypes.c_void_p
        self._stream, self._address = stream, 0
        self.pending = True

    @contextlib.contextmanager
    def attaching(self) -> Iterator[None]:
        """The run inside shows the handle to the plugin. If it shows none, captures will say what they met."""
        with _one_at_a_time:
            self._find(self._stream)
            try:
                yield
            finally:
                handle = self._find(None)
        self.pending = False
        if handle and (cublas := loaded_library("cublas")) is not None:
            self._address = int(cuda_call("cuMemAlloc", _BYTES))
            cublas.cublasSetWorkspace_v2(*map(ctypes.c_void_p, (handle, self._address)), ctypes.c_size_t(_BYTES))

    def close(self) -> None:
        if self._address:
            cuda_driver().cuMemFree(self._address)
        self._address = 0
