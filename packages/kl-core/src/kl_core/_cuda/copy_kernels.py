"""Launches the kernels of `copy_kernels.ptx`."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kl_core._arrays.views import View
from kl_core._cuda.driver import cuda_call
from kl_core._errors import InputError

WRITE_BYTES_LIMIT = 512
_MAX_AXES, _THREADS = 8, 256


class KernelArguments:
    """Parameter values in one buffer, each at a multiple of 8, and the `void**` that the driver takes."""

    def __init__(self, values: Sequence[bytes]) -> None:
        padded = [value.ljust(-(-len(value) // 8) * 8, b"\0") for value in values]
        data = b"".join(padded)
        self.words = (ctypes.c_uint64 * (len(data) // 8)).from_buffer_copy(data)
        self._pointers = (ctypes.c_uint64 * len(values))()
        at = ctypes.addressof(self.words)
        for index, value in enumerate(padded):
            self._pointers[index], at = at, at + len(value)
        self.address = ctypes.addressof(self._pointers)


@functools.cache
def _module(device: int) -> Any:
    return cuda_call("cuModuleLoadData", Path(__file__).with_suffix(".ptx").read_bytes() + b"\0")


def helper_function(name: str, device: int) -> Any:
    """The device's context must be current."""
    return cuda_call("cuModuleGetFunction", _module(device), name.encode())


def strided_copy(view: View, dense: int, stream: int, *, gather: bool) -> None:
    """Copy `view` to the dense array at the address `dense`, or the other way."""
    if view.is_dense:
        cuda_call(
            "cuMemcpyDtoDAsync", *((dense, view.address) if gather else (view.address, dense)), view.nbytes, stream
        )
        return
    width = math.gcd(view.itemsize, view.address, *view.strides)
    axes = [(view.itemsize // width, width)]
    for size, stride in reversed(list(zip(view.shape, view.strides, strict=True))):
        inner_size, inner_stride = axes[-1]
        if inner_size == 1:
            axes[-1] = (size, stride)
        elif stride == inner_size * inner_stride:
            axes[-1] = (size * inner_size, inner_stride)
        elif size > 1:
            axes.append((size, stride))
    if len(axes) > _MAX_AXES:
        raise InputError(f"An input is strided along more than {_MAX_AXES} axes.", "Make it contiguous.")
    count = view.nbytes // width
    layout = b"".join(struct.pack("<qq", *axis) for axis in axes).ljust(16 * _MAX_AXES, b"\0")
    scalars = (view.address, dense, count, width, len(axes), int(gather))
    arguments = KernelArguments([*(struct.pack("<Q", scalar) for scalar in scalars), layout])
    function = helper_function("strided_copy", view.device or 0)
    cuda_call("cuLaunchKernel", function, -(-count // _THREADS), 1, 1, _THREADS, 1, 1, 0, stream, arguments.address, 0)
