"""The caller's array library: its current stream, and its allocator for our outputs.

None of them is imported here. A library that made an input is loaded already.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kl_core._arrays.device_array import DeviceArray
from kl_core._arrays.torch_overrides import active_mode
from kl_core._arrays.views import dense_strides, is_torch
from kl_core._errors import UsageError
from kl_core._spec.domain import Shape
from kl_core._spec.dtypes import DTYPES


def stream_handle(stream: Any) -> int | None:
    """The `CUstream` of an integer, or of a stream object from torch, CuPy or cuda-python."""
    if stream is None:
        return None
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        return int((protocol() if callable(protocol) else protocol)[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, (bool, float)) or not hasattr(handle, "__int__") or int(handle) < 0:
        raise UsageError(f"stream={stream!r} is not a CUDA stream.", "Pass a stream object or its handle.")
    return int(handle)


Maker = Callable[[], tuple[Any, int]]


@dataclass(frozen=True)
class Shortcut:
    """What lets a repeated call skip its checks, for one array library.

    - `describe` gives all that the checks depend on in an array, and its address.
    - `current_stream` gives the stream that a call would run on now.
    - `maker` gives a function that allocates an output of some shape and dtype.
    - `obstacle` gives something other than None while calls must be checked all the same, as under a PyTorch mode.
    """

    describe: Callable[[Any], tuple[Any, int]]
    current_stream: Callable[[], int]
    maker: Callable[[Shape, str], Maker]
    obstacle: Callable[[], object] = lambda: None


class Library:
    """An array library. This base serves arrays of any other origin, whose outputs are `DeviceArray`s."""

    def current_stream(self, device: int) -> int | None:
        return None

    def shortcut(self, arrays: Sequence[Any], device: int, *, strided: bool) -> Shortcut | None:
        """How later calls with arrays like these can skip the checks, if they can.

        `strided`: whether the graph takes a layout that is not contiguous. A description must then have the strides.
        """
        streams = {max(array.stream, 1) if type(array) is DeviceArray else None for array in arrays}
        stream = streams.pop() if len(streams) == 1 else None
        if stream is None:
            return None
        return Shortcut(
            lambda array: ((array.shape, array.dtype, array.device, array.stream), array.address),
            lambda: stream,
            functools.partial(DeviceArray.maker, device=device, stream=stream),
        )

    def empty(self, shape: Shape, dtype: str, device: int, stream: int) -> tuple[Any, int]:
        """A new array and its address."""
        array = DeviceArray(shape, dtype, device, stream)
        return array, array.address


def _describe_with_strides(tensor: Any) -> tuple[Any, int]:
    return (tensor.shape, tensor.dtype, tensor.get_device(), tensor.stride()), tensor.data_ptr()


def _describe_contiguous(tensor: Any) -> tuple[Any, int]:
    return (tensor.shape, tensor.dtype, tensor.get_device(), tensor.is_contiguous()), tensor.data_ptr()


class Torch(Library):
    """PyTorch as the caller's array library."""

    def __init__(self) -> None:
        self._torch = torch = sys.modules["torch"]
        public = lambda device: torch.cuda.current_stream(device).cuda_stream  # noqa: E731
        self.raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", public)

    def current_stream(self, device: int) -> int:
        return self.raw_stream(device)

    def shortcut(self, arrays: Sequence[Any], device: int, *, strided: bool) -> Shortcut | None:
        return Shortcut(
            _describe_with_strides if strided else _describe_contiguous,
            functools.partial(self.raw_stream, device),
            functools.partial(self._maker, device),
            active_mode,
        )

    def _maker(self, device: int, shape: Shape, dtype: str) -> Maker:
        torch = self._torch
        kind = getattr(self._torch, dtype)
        strides = dense_strides(tuple(max(size, 1) for size in shape), 1)
        try:  # What Inductor's own code allocates with. It skips the dispatcher, and takes the current device.
            direct = torch._C._dynamo.guards._empty_strided_cuda
            current = torch._C._cuda_getDevice
        except AttributeError:
            return lambda: self.empty(shape, dtype, device, self.raw_stream(device))

        def make() -> tuple[Any, int]:
            here = current() == device
            tensor = direct(shape, strides, kind) if here else torch.empty(shape, dtype=kind, device=device)
            return tensor, tensor.data_ptr()

        return make

    def empty(self, shape: Shape, dtype: str, device: int, stream: int) -> tuple[Any, int]:
        cuda = self._torch.cuda
        other = None
        if max(stream, 1) != max(self.raw_stream(device), 1):
            other = cuda.ExternalStream(stream, device) if stream > 1 else cuda.default_stream(device)
        with cuda.stream(other):
            tensor = self._torch.empty(shape, dtype=getattr(self._torch, dtype), device=device)
        return tensor, tensor.data_ptr()


class CuPy(Library):
    """CuPy as the caller's array library."""

    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]

    def current_stream(self, device: int) -> int:
        return int(self._cupy.cuda.get_current_stream(device).ptr)

    def shortcut(self, arrays: Sequence[Any], device: int, *, strided: bool) -> Shortcut | None:
        return Shortcut(
            lambda array: ((array.shape, array.dtype, array.data.device_id, array.strides), array.data.ptr),
            functools.partial(self.current_stream, device),
            lambda shape, dtype: lambda: self.empty(shape, dtype, device, self.current_stream(device)),
        )

    def empty(self, shape: Shape, dtype: str, device: int, stream: int) -> tuple[Any, int]:
        if DTYPES[dtype].typestr is None:
            return super().empty(shape, dtype, device, stream)
        cuda = self._cupy.cuda
        current = cuda.get_current_stream(device)
        with cuda.Device(device), current if current.ptr == stream else cuda.ExternalStream(stream, device):
            array = self._cupy.empty(shape, dtype)
        return array, array.data.ptr


def library_of(arrays: Sequence[Any]) -> Library:
    """The library whose stream and allocator a call with these inputs uses.

    A call with no inputs uses torch, if that is imported and has a GPU.
    """
    torch = sys.modules.get("torch")
    if any(map(is_torch, arrays)) or (not arrays and torch is not None and torch.cuda.is_available()):
        return Torch()
    cupy = sys.modules.get("cupy")
    if cupy is not None and any(isinstance(array, cupy.ndarray) for array in arrays):
        return CuPy()
    return Library()
