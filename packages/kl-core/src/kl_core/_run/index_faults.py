"""Turns an index that a generated kernel found out of range into an error, with no sync."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from pathlib import Path

from kl_core._cuda.driver import Gpu, cuda_call, cuda_driver
from kl_core._errors import RunError
from kl_core._spec.kernel import FAULT_CHECK_BITS, FAULT_INDEX_LIMIT
from kl_core._spec.manifest import Manifest


class IndexFaults:
    """Owns the `word` that the kernels of `library` report to: in pinned memory, or with no `gpu` in plain memory.

    Its address never changes, so a replayed CUDA graph reports to it too.
    """

    def __init__(self, manifest: Manifest, library: Path | None, gpu: Gpu | None) -> None:
        self._name, self._checks, self._gpu = manifest.name, manifest.index_checks, gpu
        self._report = None
        if library is not None:
            self._report = ctypes.CDLL(str(library)).kl_report_faults
            self._report.argtypes, self._report.restype = [ctypes.c_void_p], None
        self.word = ctypes.c_int64()
        if gpu is not None:
            flags = cuda_driver().CU_MEMHOSTALLOC_PORTABLE | cuda_driver().CU_MEMHOSTALLOC_DEVICEMAP
            with gpu.current():
                address = int(cuda_call("cuMemHostAlloc", ctypes.sizeof(self.word), flags))
            self.word = ctypes.c_int64.from_address(address)
            self.word.value = 0

    @staticmethod
    def of(manifest: Manifest, library: Path | None, gpu: Gpu | None) -> IndexFaults | None:
        """None if the bundle checks no index."""
        return IndexFaults(manifest, library, gpu) if manifest.index_checks else None

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """The launches that this thread queues meanwhile report to `word`."""
        if (report := self._report) is None:
            yield
            return
        report(ctypes.addressof(self.word))
        try:
            yield
        finally:
            report(None)

    def raise_pending(self) -> None:
        """Raise, once, if a kernel has reported since the last time."""
        if not (found := self.word.value):
            return
        self.word.value = 0
        index, number = divmod(found, 1 << FAULT_CHECK_BITS)
        shown = f"{index} or beyond" if abs(index) == FAULT_INDEX_LIMIT else str(index)
        check = self._checks[number - 1] if 0 < number <= len(self._checks) else "an operator"
        raise RunError(
            f"In {self._name!r}, the index {shown} is out of range for {check}. It may come from an earlier call, "
            "whose results then hold NaN, or lack what it should have written.",
            "Pass indices within that size, and discard those results. The model can be called again.",
        )

    def close(self) -> None:
        """No launch that reports to `word` may still be queued, or be replayed later."""
        pinned, gpu = self.word, self._gpu
        self.word, self._gpu, self._report = ctypes.c_int64(), None, None
        if gpu is not None:
            with gpu.current():
                cuda_driver().cuMemFreeHost(ctypes.addressof(pinned))
