"""GPU memory for hosts that have no array library of their own."""

from __future__ import annotations

import collections
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from kl_core._arrays import dlpack
from kl_core._cuda.driver import Gpu, copy_and_wait, cuda_call, cuda_driver, current_gpu, get_gpu, wait_for
from kl_core._errors import InputError, RunError
from kl_core._spec.domain import Shape
from kl_core._spec.dtypes import DTYPES

_MAX_SPARE_BLOCKS = 256
_MAX_SPARE_BYTES = 4 << 30
_WORTH_FREEING = 1 << 20
_Key = tuple[int, int, int]  # A block's device, its stream, and its size in bytes.

# Freed blocks, oldest first, as ((device, stream, size), address). The driver's own free waits for the
# whole GPU, while a block that stays on its stream can be used again at once. Finalisers add to this
# at any moment, so it is touched only by single deque operations, which need no lock.
_spare: collections.deque[tuple[_Key, int]] = collections.deque()


def release_spare_memory(keep_blocks: int = 0, keep_bytes: int = 0) -> None:
    """Free the oldest blocks that dead arrays have left, until at most so many blocks and bytes remain."""
    while _spare and (len(_spare) > keep_blocks or sum(key[2] for key, _ in _spare.copy()) > keep_bytes):
        try:
            (device, _, _), address = _spare.popleft()
        except IndexError:
            return
        with get_gpu(device).current():
            cuda_driver().cuMemFree(address)


def _take(block: tuple[_Key, int]) -> bool:
    """Remove this block from the spare ones. Returns whether it was still there."""
    try:
        _spare.remove(block)
    except ValueError:  # Another thread was quicker.
        return False
    return True


def _allocate(gpu: Gpu, key: _Key) -> tuple[_Key, int]:
    """A block for `key`: a spare one of that size or up to twice that size, or else a new one.

    Before it allocates, it frees the large spare blocks that the new one could stand in for. So sizes that keep growing
    leave little spare memory behind.
    """
    blocks = _spare.copy()
    size = key[2]
    for block in reversed(blocks):
        if block[0] == key and _take(block):
            return block
    alike = sorted(block for block in blocks if block[0][:2] == key[:2])
    for block in alike:
        if size < block[0][2] <= 2 * size and _take(block):
            return block
    release_spare_memory(_MAX_SPARE_BLOCKS, _MAX_SPARE_BYTES)
    with gpu.current():
        for block in alike:
            if max(size // 2, _WORTH_FREEING) < block[0][2] < size and _take(block):
                cuda_driver().cuMemFree(block[1])
        try:
            return key, int(cuda_call("cuMemAlloc", size))
        except RunError:
            release_spare_memory()
            return key, int(cuda_call("cuMemAlloc", size))


class DeviceArray:
    """A dense array on a GPU, which any library takes through DLPack or `__cuda_array_interface__`.

    Its contents are ready in the order of `stream`, and its memory is reused in that order too.
    """

    address = 0
    _whole: DeviceArray | None = None  # The array whose memory this one shares, if it has none of its own.

    def __init__(self, shape: Shape, dtype: str, device: int | None = None, stream: int = 0) -> None:
        self.shape = tuple(shape)
        self.dtype = dtype
        self.stream = stream
        self.nbytes = DTYPES[dtype].itemsize * math.prod(shape)
        self._gpu = current_gpu() if device is None else get_gpu(device)
        # Eight sizes to each power of two, so that arrays of varying shapes share blocks.
        step = max(512, 1 << max(self.nbytes.bit_length() - 4, 0))
        steps = max(-(-self.nbytes // step), 1)
        self._wanted = (self._gpu.ordinal, max(stream, 1), steps * step)
        self._key, self.address = _allocate(self._gpu, self._wanted)

    @staticmethod
    def maker(shape: Shape, dtype: str, device: int, stream: int) -> Callable[[], tuple[DeviceArray, int]]:
        """A function that makes such an array faster than the constructor does, and returns it with its address."""
        fields = {
            name: value for name, value in vars(DeviceArray(shape, dtype, device, stream)).items() if name != "address"
        }
        gpu = fields["_gpu"]
        key = fields["_wanted"]

        def make() -> tuple[DeviceArray, int]:
            array = object.__new__(DeviceArray)
            array.__dict__.update(fields)
            array._key, array.address = _allocate(gpu, key)
            return array, array.address

        return make

    def __del__(self) -> None:
        if self.address and self._whole is None and not sys.is_finalizing():
            _spare.append((self._key, self.address))

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceArray.from_numpy, (self.numpy(),)

    @staticmethod
    def from_numpy(array: np.ndarray[Any, Any], device: int | None = None, stream: int = 0) -> DeviceArray:
        if array.dtype.name not in DTYPES or not array.dtype.isnative:
            raise InputError(f"The dtype {array.dtype} is not supported.", f"Use one of {', '.join(DTYPES)}.")
        made = DeviceArray(array.shape, array.dtype.name, device, stream)
        made.upload(array)
        return made

    @property
    def device(self) -> int:
        return self._gpu.ordinal

    def first_rows(self, count: int) -> DeviceArray:
        """The array `self[:count]`, in the same memory."""
        part = object.__new__(DeviceArray)
        count = len(range(self.shape[0])[:count])
        nbytes = self.nbytes // max(self.shape[0], 1) * count
        vars(part).update(vars(self), _whole=self, shape=(count, *self.shape[1:]), nbytes=nbytes)
        return part

    def upload(self, array: np.ndarray[Any, Any]) -> None:
        """Overwrite the contents with the bytes of `array`, and wait for that."""
        dense = np.ascontiguousarray(array)
        if dense.nbytes != self.nbytes:
            raise InputError(f"Expected {self.nbytes} bytes, got {dense.nbytes}.", "Match the shape and dtype.")
        with self._gpu.current():
            copy_and_wait("cuMemcpyHtoDAsync", self.address, dense.ctypes.data, self.nbytes, self.stream)

    def numpy(self) -> np.ndarray[Any, Any]:
        """A copy on the host, once the stream has produced it."""
        host = np.empty(self.shape, DTYPES[self.dtype].numpy())
        with self._gpu.current():
            copy_and_wait("cuMemcpyDtoHAsync", host.ctypes.data, self.address, self.nbytes, self.stream)
        return host

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        dtype = DTYPES[self.dtype]
        return {
            "version": 3,
            "data": (self.address, False),
            "shape": self.shape,
            "strides": None,
            "typestr": dtype.typestr or f"<V{dtype.itemsize}",
            "stream": max(self.stream, 1),
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.CUDA, self.device

    def __dlpack__(
        self, *, stream: int | None = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("A DeviceArray is only shared where it lies. Use its numpy() for a copy.")
        if stream != -1:
            with self._gpu.current():
                wait_for(stream or 1, self.stream)
        return dlpack.make_capsule(self.address, self.shape, DTYPES[self.dtype], self.device, self)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self.device})"
