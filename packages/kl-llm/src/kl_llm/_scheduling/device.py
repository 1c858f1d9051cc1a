"""Where the arrays of a step live, and how values go there and come back while later steps run."""

from __future__ import annotations

import contextlib
import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from kl_core import DTYPES, DeviceArray, Gpu, cuda_call, cuda_driver
from kl_llm._scheduling.request import Array

Fetch = Callable[[], list[Array]]
"""Waits for some arrays to reach the host, and for nothing that was queued later."""

_ALIGNMENT = 256
_LEAST_RING_BYTES = 16 << 20


class Device(Protocol):
    """The memory and the stream that a language model runs on.

    `depth` is how many steps the host may queue before it waits: at most that many results of `send` may be left
    unfetched at a time. All methods are called inside `current()`.
    """

    depth: int
    stream: int | None

    def current(self) -> contextlib.AbstractContextManager[object]: ...

    def free_bytes(self) -> int | None:
        """How much GPU memory is free. None if the device is the host."""

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Any: ...

    def first_rows(self, array: Any, count: int) -> Any: ...

    def write(self, target: Any, values: Array) -> None:
        """Queue a copy of `values` to the start of `target`. The types must match. `values` may be reused at once."""

    def read(self, source: Any) -> Array:
        """The contents of `source`, once all queued work is done."""

    def send(self, sources: Sequence[Any]) -> Fetch:
        """Queue a copy of a few small arrays to the host."""

    def close(self) -> None: ...


class HostDevice:
    """The device for a backend that runs on the CPU. Its calls are synchronous, so no step is queued ahead."""

    depth = 1
    stream: int | None = None

    def current(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def free_bytes(self) -> None:
        return None

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        size = math.prod(shape) * DTYPES[dtype].itemsize
        memory = np.zeros(size + _ALIGNMENT, np.uint8)
        start = -memory.ctypes.data % _ALIGNMENT
        return memory[start : start + size].view(DTYPES[dtype].numpy()).reshape(shape)

    def first_rows(self, array: Array, count: int) -> Array:
        return array[:count]

    def write(self, target: Array, values: Array) -> None:
        target.reshape(-1)[: values.size] = values.reshape(-1)

    def read(self, source: Array) -> Array:
        return source.copy()

    def send(self, sources: Sequence[Array]) -> Fetch:
        copies = [source.copy() for source in sources]
        return lambda: copies

    def close(self) -> None:
        """Do nothing: numpy frees the arrays."""


class _Ring:
    """A ring buffer of pinned memory. When it is used up, it waits for the stream and starts from the front."""

    def __init__(self, stream: int) -> None:
        self._stream = stream
        self._used = 0
        self._allocate(_LEAST_RING_BYTES)

    def take(self, size: int) -> tuple[Array, int]:
        """`size` bytes that no queued copy uses, and their address."""
        if self._used + size > len(self._memory):
            cuda_call("cuStreamSynchronize", self._stream)
            self._used = 0
        if size > len(self._memory):
            self.close()
            self._allocate(4 * size)
        start = self._used
        self._used += size + -size % _ALIGNMENT
        return self._memory[start : start + size], self._address + start

    def close(self) -> None:
        self._memory = np.empty(0, np.uint8)
        cuda_driver().cuMemFreeHost(self._address)

    def _allocate(self, size: int) -> None:
        self._address = int(cuda_call("cuMemHostAlloc", size, 0))
        self._memory = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self._address))


class CudaDevice:
    """A GPU with a stream of its own. Copies pass through pinned memory, so that none of them waits.

    Copies to the host have a ring buffer of their own. They are so small that each is fetched long before the buffer
    wraps around and overwrites it.
    """

    depth = 3

    def __init__(self, gpu: Gpu) -> None:
        driver = cuda_driver()
        self._gpu = gpu
        with gpu.current():
            self._stream = int(cuda_call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
            untimed = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
            self._events = [cuda_call("cuEventCreate", untimed) for _ in range(self.depth)]
            self._outgoing = _Ring(self._stream)
            self._incoming = _Ring(self._stream)
        self.stream: int | None = self._stream

    def current(self) -> contextlib.AbstractContextManager[object]:
        return self._gpu.current()

    def free_bytes(self) -> int:
        _, free, _ = cuda_driver().cuMemGetInfo()
        return int(free)

    def zeros(self, shape: tuple[int, ...], dtype: str) -> DeviceArray:
        array = DeviceArray(shape, dtype, self._gpu.ordinal, self._stream)
        cuda_call("cuMemsetD8Async", array.address, 0, array.nbytes, self._stream)
        return array

    def first_rows(self, array: DeviceArray, count: int) -> DeviceArray:
        return array.first_rows(count)

    def write(self, target: DeviceArray, values: Array) -> None:
        assert values.nbytes <= target.nbytes
        staged, address = self._outgoing.take(values.nbytes)
        staged[:] = values.reshape(-1).view(np.uint8)
        cuda_call("cuMemcpyHtoDAsync", target.address, address, values.nbytes, self._stream)

    def read(self, source: DeviceArray) -> Array:
        return source.numpy()

    def send(self, sources: Sequence[DeviceArray]) -> Fetch:
        arrays = []
        for source in sources:
            staged, address = self._incoming.take(source.nbytes)
            cuda_call("cuMemcpyDtoHAsync", address, source.address, source.nbytes, self._stream)
            arrays.append(staged.view(DTYPES[source.dtype].numpy()).reshape(source.shape))
        event = self._events.pop(0)
        self._events.append(event)
        cuda_call("cuEventRecord", event, self._stream)

        def fetch() -> list[Array]:
            cuda_call("cuEventSynchronize", event)
            return arrays

        return fetch

    def close(self) -> None:
        driver = cuda_driver()
        driver.cuStreamSynchronize(self._stream)
        for event in self._events:
            driver.cuEventDestroy(event)
        self._outgoing.close()
        self._incoming.close()
        driver.cuStreamDestroy(self._stream)
