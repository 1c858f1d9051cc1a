"""Loads the kernels of `copy_kernels.ptx`, and packs arguments for a launch."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kl_core._cuda.driver import cuda_call

WRITE_BYTES_LIMIT = 512


class KernelArguments:
    """The arguments of a kernel, packed for the driver.

    `words` holds the values, each padded to a multiple of 8 bytes. `address` is the `void**` that the driver takes.
    """

    def __init__(self, values: Sequence[bytes]) -> None:
        padded = [value + bytes(-len(value) % 8) for value in values]
        data = b"".join(padded)
        self.words = (ctypes.c_uint64 * (len(data) // 8)).from_buffer_copy(data)
        self._pointers = (ctypes.c_uint64 * len(values))()
        at = ctypes.addressof(self.words)
        for index, value in enumerate(padded):
            self._pointers[index] = at
            at += len(value)
        self.address = ctypes.addressof(self._pointers)


@functools.cache
def _module(device: int) -> Any:
    return cuda_call("cuModuleLoadData", Path(__file__).with_suffix(".ptx").read_bytes() + b"\0")


def helper_function(name: str, device: int) -> Any:
    """The kernel of this name, loaded on `device`. That device's context must be current."""
    return cuda_call("cuModuleGetFunction", _module(device), name.encode())
