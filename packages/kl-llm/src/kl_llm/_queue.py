"""Where the arrays of a step live, and how its tokens reach the host while later steps run."""

from __future__ import annotations

import collections
import ctypes
import itertools
import weakref
from typing import Any, Protocol

import numpy as np

from kl_core import DeviceArray, Gpu, cuda_call, cuda_driver

Array = np.ndarray[Any, Any]


class Queue(Protocol):
    """Holds the arrays of a step, and carries its tokens to the host.

    At most `depth` arrays of tokens may have been sent and not yet received.
    """

    depth: int
    stream: int | None

    def allocate(self, like: Array) -> Any: ...

    def write(self, target: Any, values: Array) -> None: ...

    def read(self, source: Any) -> Array:
        """The contents of `source`, once all queued work is done."""

    def send(self, tokens: Any) -> None:
        """Queue a copy of `tokens` to the host, behind the work that is queued already."""

    def receive(self) -> list[int]:
        """Wait for the oldest tokens that were sent, and for nothing later."""

    def discard(self) -> None:
        """Forget the tokens that were sent."""

    def close(self) -> None: ...


class HostQueue:
    """The queue for a runner on the CPU. That has finished when its call returns, so it cannot work ahead."""

    depth = 1
    stream: int | None = None

    def __init__(self) -> None:
        self._sent: list[int] = []

    def allocate(self, like: Array) -> Array:
        memory = np.zeros(like.nbytes + 256, np.uint8)
        start = -memory.ctypes.data % 256
        return memory[start : start + like.nbytes].view(like.dtype).reshape(like.shape)

    def write(self, target: Array, values: Array) -> None:
        target[...] = values

    def read(self, source: Array) -> Array:
        return source.copy()

    def send(self, tokens: Array) -> None:
        self._sent = tokens.tolist()

    def receive(self) -> list[int]:
        return self._sent

    def discard(self) -> None:
        self._sent = []

    def close(self) -> None:
        self.discard()


class CudaQueue:
    """The queue for a GPU: a stream, and a ring of slots in pinned memory. An event says when each slot is filled."""

    depth = 3

    def __init__(self, gpu: Gpu, max_batch: int) -> None:
        driver = cuda_driver()
        slot_bytes = max_batch * ctypes.sizeof(ctypes.c_int64)
        with gpu.current():
            stream = int(cuda_call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
            pinned = int(cuda_call("cuMemHostAlloc", self.depth * slot_bytes, 0))
            untimed = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
            events = [cuda_call("cuEventCreate", untimed) for _ in range(self.depth)]
        self._gpu = gpu
        self._stream = stream
        self.stream: int | None = stream
        self._slots = itertools.cycle([(pinned + index * slot_bytes, event) for index, event in enumerate(events)])
        self._sent: collections.deque[tuple[int, Any, int]] = collections.deque()
        self._release = weakref.finalize(self, _release, gpu, stream, pinned, events)
        self._release.atexit = False

    def allocate(self, like: Array) -> DeviceArray:
        return DeviceArray(like.shape, like.dtype.name, self._gpu.ordinal, self._stream)

    def write(self, target: DeviceArray, values: Array) -> None:
        target.upload(values)

    def read(self, source: DeviceArray) -> Array:
        return source.numpy()

    def send(self, tokens: DeviceArray) -> None:
        address, event = next(self._slots)
        with self._gpu.current():
            cuda_call("cuMemcpyDtoHAsync", address, tokens.address, tokens.nbytes, self._stream)
            cuda_call("cuEventRecord", event, self._stream)
        self._sent.append((address, event, tokens.shape[0]))

    def receive(self) -> list[int]:
        address, event, count = self._sent.popleft()
        with self._gpu.current():
            cuda_call("cuEventSynchronize", event)
        return list((ctypes.c_int64 * count).from_address(address))

    def discard(self) -> None:
        self._sent.clear()

    def close(self) -> None:
        self._release()


def _release(gpu: Gpu, stream: int, pinned: int, events: list[Any]) -> None:
    driver = cuda_driver()
    with gpu.current():
        driver.cuStreamSynchronize(stream)
        for event in events:
            driver.cuEventDestroy(event)
        driver.cuMemFreeHost(pinned)
        driver.cuStreamDestroy(stream)
