"""The order of a model's runs on one GPU, and the state that they share.

All runs share working memory and state, so each is ordered after the one before, whatever their streams and graphs.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from typing import Any

from kl_core._arrays.device_array import DeviceArray
from kl_core._cuda.driver import Gpu, copy_and_wait, cuda_call, cuda_driver
from kl_core._run.state import Bytes, starting_value
from kl_core._spec.domain import shape_at
from kl_core._store.bundle import Bundle
from kl_core._store.shared import Shared


class RunOrder:
    """Orders a model's runs on one GPU, and holds its `states` there.

    `stream` is the model's own, for plain runs and captures. `last` is the stream of the latest run.

    `scratch` has the arrays through which bound calls pass the updates that cannot be made in place. A run is done with
    them when it ends, so all bound calls share them.

    Whoever queues a run holds `lock`. The GPU's context is current in `follow`, `note` and `finish`.
    """

    def __init__(self, bundle: Bundle, gpu: Gpu, shared: Shared) -> None:
        self.gpu = gpu
        self.scratch: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
        driver = cuda_driver()
        self.lock = shared.turn if bundle.manifest.signature.states else threading.RLock()
        with gpu.current(), contextlib.ExitStack() as undo:
            self.stream = self.last = gpu.new_stream_for_captures()
            undo.callback(driver.cuStreamDestroy, self.stream)
            self._done: Any = cuda_call("cuEventCreate", driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            undo.callback(driver.cuEventDestroy, self._done)
            self.states = []
            for index, info in enumerate(bundle.manifest.signature.states):
                self.states.append(DeviceArray(shape_at(info.shape, {}), info.dtype, gpu.ordinal, self.stream))
                self.states[-1].upload(starting_value(bundle, index, shared.seed))
            self._undo = undo.pop_all()

    def follow(self, stream: int) -> None:
        """Order `stream` after the latest run.

        `note` records the event of a run at once, since its stream may be destroyed. The default stream always exists,
        so a run on it gets its event only here, when one is needed.
        """
        if self.last <= 1:
            cuda_call("cuEventRecord", self._done, self.last)
        cuda_call("cuStreamWaitEvent", stream, self._done, 0)

    def note(self, stream: int) -> None:
        """Make what `stream` has queued the latest run."""
        self.last = stream
        if stream > 1:
            cuda_call("cuEventRecord", self._done, stream)

    def finish(self) -> None:
        """Wait until the latest run is done."""
        self.follow(self.stream)
        cuda_call("cuStreamSynchronize", self.stream)

    def read(self, index: int) -> Bytes:
        with self.lock, self.gpu.current():
            self.follow(self.stream)
            return self.states[index].numpy().reshape(-1).view("u1")

    def write(self, index: int, start: int, data: Bytes) -> None:
        with self.lock, self.gpu.current():
            self.follow(self.stream)
            target = self.states[index].address + start
            copy_and_wait("cuMemcpyHtoDAsync", target, data.ctypes.data, data.size, self.stream)

    def close(self) -> None:
        with self.gpu.current(), self._undo:
            self.states = []
