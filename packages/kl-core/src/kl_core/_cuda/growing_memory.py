"""GPU memory that grows at its end, and keeps its address."""

from __future__ import annotations

import contextlib

from kl_core._cuda.driver import FREE_MEMORY, Gpu, cuda_call, cuda_driver
from kl_core._errors import RunError


class GrowingMemory:
    """One range of GPU addresses, with memory mapped behind it as needed.

    It reserves addresses for all of the GPU, and has memory behind the first `size` bytes of them. Its GPU's context is
    current in all calls.
    """

    def __init__(self, gpu: Gpu) -> None:
        driver = cuda_driver()
        self._kind = driver.CUmemAllocationProp()
        self._access = driver.CUmemAccessDesc()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._kind.location, self._access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = gpu.ordinal
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._page = int(cuda_call("cuMemGetAllocationGranularity", self._kind, least))
        self._limit = self._in_pages(cuda_call("cuDeviceTotalMem", gpu.ordinal))
        self.address = int(cuda_call("cuMemAddressReserve", self._limit, 0, 0, 0))
        self._starts: list[int] = []
        self.size = 0

    @staticmethod
    def is_supported(gpu: Gpu) -> bool:
        attribute = cuda_driver().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
        return bool(cuda_call("cuDeviceGetAttribute", attribute, gpu.ordinal))

    def grow(self, size: int) -> None:
        """Grow to at least `size` bytes. It adds at least a sixteenth, so that it seldom has to grow."""
        if size > self._limit:
            raise RunError(
                f"The GPU is out of memory: a run needs {size >> 20} MiB, and it has {self._limit >> 20}.", FREE_MEMORY
            )
        added = min(self._in_pages(max(size, self.size + self.size // 16)), self._limit) - self.size
        driver = cuda_driver()
        end = self.address + self.size
        handle = cuda_call("cuMemCreate", added, self._kind, 0)
        with contextlib.ExitStack() as undo:
            try:
                cuda_call("cuMemMap", end, added, 0, handle, 0)
            finally:
                driver.cuMemRelease(handle)  # The mapping keeps it.
            undo.callback(driver.cuMemUnmap, end, added)
            cuda_call("cuMemSetAccess", end, added, [self._access], 1)
            undo.pop_all()
        self._starts.append(self.size)
        self.size += added

    def shrink(self, size: int) -> None:
        """Shrink to a size that it had before. The GPU must be done with the rest."""
        while self.size > size:
            start = self._starts.pop()
            cuda_driver().cuMemUnmap(self.address + start, self.size - start)
            self.size = start

    def close(self) -> None:
        self.shrink(0)
        if self.address:
            cuda_driver().cuMemAddressFree(self.address, self._limit)
        self.address = 0

    def _in_pages(self, size: int) -> int:
        return size + -size % self._page
