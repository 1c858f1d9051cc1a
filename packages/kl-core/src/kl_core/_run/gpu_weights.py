"""One copy of a model's weights on a GPU, for all of its graphs."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from kl_core._cuda.driver import cuda_call, cuda_driver, current_gpu
from kl_core._store.bundle import WEIGHTS, Bundle
from kl_core._store.new_weights import NewBytes

_ALIGNMENT = 512


def _padded(size: int) -> int:
    """`size`, rounded up to a multiple of the alignment."""
    return size + -size % _ALIGNMENT


class GpuWeights:
    """The parts of a bundle's `weights.bin` that are on one GPU.

    It must outlive whatever was given their addresses. That GPU's context is current in all calls.
    `version` counts the tensors that have been overwritten.
    """

    def __init__(self) -> None:
        self._blocks: list[int] = []
        self._addresses: dict[tuple[int, int], int] = {}
        self._written: dict[tuple[int, int], object] = {}
        self.version = 0

    def upload(self, bundle: Bundle, places: Mapping[str, tuple[int, int]], stream: int) -> dict[str, int]:
        """Upload the weights that are not on the GPU yet, into one allocation. Returns the address of every weight.

        `places` gives each weight's offset in the file and its size, in bytes.
        """
        lent = bundle.lent.get(current_gpu().ordinal, {}) if bundle.lent else {}
        if missing := sorted(set(places.values()) - self._addresses.keys() - lent.keys()):
            self._blocks.append(int(cuda_call("cuMemAlloc", sum(_padded(size) for _, size in missing))))
            file = np.memmap(bundle.file(WEIGHTS), np.uint8, "r")
            address = self._blocks[-1]
            for offset, size in missing:
                cuda_call("cuMemcpyHtoDAsync", address, file[offset : offset + size].ctypes.data, size, stream)
                self._addresses[offset, size] = address
                address += _padded(size)
            cuda_call("cuStreamSynchronize", stream)
        return {name: lent.get(place) or self._addresses[place] for name, place in places.items()}

    def overwrite(self, changes: NewBytes, stream: int) -> None:
        """Replace the weights that are here and do not have these bytes yet. No run may be under way."""
        for place, address in self._addresses.items():
            data = changes.get(place[0])
            if data is not None and self._written.get(place) is not data:
                cuda_call("cuMemcpyHtoDAsync", address, data.ctypes.data, data.size, stream)
                self._written[place] = data
                self.version += 1
        cuda_call("cuStreamSynchronize", stream)

    def close(self) -> None:
        self._addresses.clear()
        self._written.clear()
        while self._blocks:
            cuda_driver().cuMemFree(self._blocks.pop())
