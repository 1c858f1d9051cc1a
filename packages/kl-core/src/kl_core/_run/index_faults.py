"""Turns a check that failed in a generated kernel, such as that of an index, into an error."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator
from pathlib import Path

from kl_core._cuda.driver import Gpu, allocate_pinned, cuda_driver
from kl_core._errors import RunError
from kl_core._spec.kernel import FAULT_CHECK_BITS, FAULT_INDEX_LIMIT
from kl_core._spec.manifest import Manifest


class FailedCheck(RunError):
    """A check failed in a run that went on to its end."""


class IndexFaults:
    """Tells the kernels of `library` which fault word to report to, and reads their reports.

    `word` is the fault word that launches must be given now. Outside `reporting`, that is a word which this object
    owns. It lies in pinned memory, or in plain memory if there is no `gpu`.
    """

    def __init__(self, manifest: Manifest, library: Path | None, gpu: Gpu | None) -> None:
        self._name = manifest.name
        self._checks = manifest.index_checks
        self._gpu = gpu
        self._library = None if library is None else ctypes.CDLL(str(library))
        self._own_word = ctypes.c_int64()
        if gpu is not None:
            with gpu.current():
                self._own_word = ctypes.c_int64.from_address(allocate_pinned(ctypes.sizeof(ctypes.c_int64)))
        self.word = self._own_word

    @staticmethod
    def of(manifest: Manifest, library: Path | None, gpu: Gpu | None) -> IndexFaults | None:
        """The faults of a bundle, or None if it makes no check."""
        return IndexFaults(manifest, library, gpu) if manifest.index_checks else None

    @property
    def records_events(self) -> bool:
        """Whether the library can record an event after a check. Those in bundles of format 2 cannot."""
        return hasattr(self._library, "kl_report_faults_and_record")

    @contextlib.contextmanager
    def reporting(self, address: int | None = None, event: int = 0) -> Iterator[None]:
        """Have the launches that this thread queues in this block report to the fault word at `address`.

        With no `address`, they report to this object's own word, which is cleared first. If the library
        `records_events`, it records `event` after each of them.
        """
        if address is None:
            self._own_word.value = 0
        try:
            self.word = self._own_word if address is None else ctypes.c_int64.from_address(address)
            self._tell_library(ctypes.addressof(self.word), event)
            yield
        finally:
            self.word = self._own_word
            self._tell_library(0, 0)

    def raise_pending(self, word: ctypes.c_int64 | None = None) -> None:
        """Raise if a kernel has reported to `word`, by default this object's own. Each report is raised once."""
        word = self._own_word if word is None else word
        if found := word.value:
            word.value = 0
            raise self._error(*divmod(found, 1 << FAULT_CHECK_BITS))

    def close(self) -> None:
        """Free the fault word. No launch that reports to it may still be queued, or be replayed later."""
        pinned = self._own_word
        gpu = self._gpu
        self.word = self._own_word = ctypes.c_int64()
        self._gpu = self._library = None
        if gpu is not None:
            with gpu.current():
                cuda_driver().cuMemFreeHost(ctypes.addressof(pinned))

    def _tell_library(self, word: int, event: int) -> None:
        if self._library is None:
            return
        if event and self.records_events:
            self._library.kl_report_faults_and_record(ctypes.c_void_p(word), ctypes.c_void_p(event))
        else:
            self._library.kl_report_faults(ctypes.c_void_p(word))

    def _error(self, value: int, number: int) -> FailedCheck:
        """The error for a report. `number` counts the manifest's `index_checks` from 1."""
        shown = f"{value} or beyond" if abs(value) == FAULT_INDEX_LIMIT else str(value)
        check = self._checks[number - 1] if 0 < number <= len(self._checks) else "an operator"
        aftermath = (
            "The model can be called again. If it keeps state, first restore the tensors that your own kernels update, "
            "or all of them if it was compiled with optimize=False."
        )
        if check.endswith(".") or "{value}" in check:
            return FailedCheck(
                f"In {self._name!r}: {check.replace('{value}', shown)}",
                f"Pass inputs that PyTorch accepts. {aftermath}",
            )
        return FailedCheck(
            f"In {self._name!r}, the index {shown} is out of range for {check}.",
            f"Pass indices within that size. {aftermath}",
        )
