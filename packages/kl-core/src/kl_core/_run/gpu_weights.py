"""One copy of a model's weights on a GPU, for all of its graphs."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from kl_core._cuda.driver import cuda_call, cuda_driver
from kl_core._store.bundle import WEIGHTS, Bundle

_ALIGNMENT = 512


def _padded(size: int) -> int:
    """`size`, rounded up to a multiple of the alignment."""
    return size + -size % _ALIGNMENT


class GpuWeights:
    """The parts of a bundle's `weights.bin` that are on one GPU.

    It must outlive whatever was given their addresses. That GPU's context is current in all calls.
    """

    def __init__(self) -> None:
        self._blocks: list[int] = []
        self._addresses: dict[tuple[int, int], int] = {}

    def upload(self, bundle: Bundle, places: Mapping[str, tuple[int, int]], stream: int) -> dict[str, int]:
        """Upload the weights that are not on the GPU yet, into one allocation. Returns the address of every weight.

        `places` gives each weight's offset in the file and its size, in bytes.
        """
        if missing := sorted(set(places.values()) - self._addresses.keys()):
            self._blocks.append(int(cuda_call("cuMemAlloc", sum(_padded(size) for _, size in missing))))
            file = np.memmap(bundle.file(WEIGHTS), np.uint8, "r")
            address = self._blocks[-1]
            for offset, size in missing:
                cuda_call("cuMemcpyHtoDAsync", address, file[offset : offset + size].ctypes.data, size, stream)
                self._addresses[offset, size] = address
                address += _padded(size)
            cuda_call("cuStreamSynchronize", stream)
        return {name: self._addresses[place] for name, place in places.items()}

    def close(self) -> None:
        self._addresses.clear()
        while self._blocks:
            cuda_driver().cuMemFree(self._blocks.pop())
