"""Keeps arrays alive until the GPU has read them.

An allocator reuses memory at once if it believes that all readers are on one stream of its own. A run on any other
stream would read what the next owner writes.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
from typing import Any

from kl_core._cuda.driver import Gpu, cuda_call, cuda_driver
from kl_core._errors import RunError

_Held = tuple[Gpu, Any, object]


class InFlight:
    """Holds `arrays` for the GPU. Once it is dropped, they live on until the work before the last `mark` is done."""

    _held: _Held | None = None

    def __init__(self, gpu: Gpu, arrays: object) -> None:
        flags = cuda_driver().CUevent_flags
        self._waiting = _start_reaper()
        with gpu.current():
            event = cuda_call("cuEventCreate", flags.CU_EVENT_DISABLE_TIMING | flags.CU_EVENT_BLOCKING_SYNC)
        self._held = gpu, event, arrays

    def mark(self, stream: int) -> None:
        """Keep the arrays until all that `stream` has queued so far is done.

        A stream under capture runs nothing now, so it is not marked. Whoever replays its graph must keep the arrays.
        """
        assert self._held is not None
        gpu, event, _ = self._held
        with gpu.current():
            if not cuda_call("cuStreamIsCapturing", stream):
                cuda_call("cuEventRecord", event, stream)

    def __del__(self) -> None:
        if self._held is not None:
            self._waiting.put(self._held)


@functools.cache
def _start_reaper() -> queue.SimpleQueue[_Held]:
    """Start the thread that waits for each event in the returned queue, and then drops the arrays that came with it."""
    waiting: queue.SimpleQueue[_Held] = queue.SimpleQueue()

    def reap() -> None:
        while True:
            _wait(*waiting.get())

    threading.Thread(target=reap, name="kernel-lens inputs", daemon=True).start()
    return waiting


def _wait(gpu: Gpu, event: Any, arrays: object) -> None:
    # After a fault on the GPU nothing reads any more, and the caller learns of it from its own next call.
    with contextlib.suppress(RunError), gpu.current():
        cuda_driver().cuEventSynchronize(event)
        cuda_driver().cuEventDestroy(event)
