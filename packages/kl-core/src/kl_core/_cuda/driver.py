"""The CUDA driver, through cuda-python. Importing this module needs no GPU."""

from __future__ import annotations

import ctypes
import functools
import re
from dataclasses import dataclass
from typing import Any

from kl_core._errors import KernelLensError, RunError
from kl_core._findings import Finding
from kl_core._interrupts import then_always

_NEEDS_GPU = (
    "Run on a host with an NVIDIA GPU and driver (check `nvidia-smi`). Without one, name the backend reference when "
    'you compile or run, as in run(inputs, "reference") or --backend reference. It needs kernel-lens and PyTorch.'
)
_NO_MEMORY = re.compile("out.of.memory|failed to allocate|can't allocate|allocation failed|bad_alloc", re.IGNORECASE)

_GREEN_STREAMS_SINCE = 13000
# These calls take or give the data of a graph's edges. In cuda-bindings 12, only their names with a suffix do.
_NAMES_BEFORE_13 = {
    "cuGraphAddDependencies": "cuGraphAddDependencies_v2",
    "cuGraphNodeGetDependencies": "cuGraphNodeGetDependencies_v2",
    "cuGraphNodeGetDependentNodes": "cuGraphNodeGetDependentNodes_v2",
    "cuStreamGetCaptureInfo": "cuStreamGetCaptureInfo_v3",
    "cuStreamUpdateCaptureDependencies": "cuStreamUpdateCaptureDependencies_v2",
}

FREE_MEMORY = "Free GPU memory, or use smaller inputs."


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` reports a lack of memory. The driver, cuBLAS, PyTorch and the runtimes word it differently."""
    text = error.cause if isinstance(error, KernelLensError) else str(error)
    return isinstance(error, MemoryError) or _NO_MEMORY.search(text) is not None


@functools.cache
def cuda_driver() -> Any:
    """The module `cuda.bindings.driver`, initialised."""
    try:
        from cuda.bindings import driver

        (status,) = driver.cuInit(0)
    except (ImportError, RuntimeError, OSError) as error:
        raise RunError(f"The CUDA driver cannot be loaded: {str(error).splitlines()[0]}", _NEEDS_GPU) from None
    if status:
        raise RunError(f"The CUDA driver cannot start: {status.name}.", _NEEDS_GPU)
    return driver


def cuda_error(name: str, status: Any) -> RunError:
    """The error for a driver call that ended in this status."""
    remedy = "If an earlier kernel faulted, restart the process and run it under compute-sanitizer."
    if "OUT_OF_MEMORY" in status.name:
        remedy = FREE_MEMORY
    return RunError(f"{name} failed with {status.name}.", remedy)


def cuda_call(name: str, *arguments: Any) -> Any:
    """Call the driver function that CUDA 13 calls `name`. Gives its one result, or a tuple of several."""
    driver = cuda_driver()
    function = getattr(driver, _NAMES_BEFORE_13.get(name, name) if driver.CUDA_VERSION < 13000 else name)
    status, *results = function(*arguments)
    if status:
        raise cuda_error(name, status)
    return results[0] if len(results) == 1 else tuple(results)


@dataclass(frozen=True)
class Gpu:
    """A device. `driver` is the CUDA version that its driver supports, such as 13000."""

    ordinal: int
    name: str
    arch: str
    driver: int

    @functools.cached_property
    def context(self) -> Any:
        """The primary context, which PyTorch and the runtimes use too."""
        return cuda_call("cuDevicePrimaryCtxRetain", self.ordinal)

    @functools.cached_property
    def shared_limit(self) -> int:
        """The bytes of shared memory that a block can get."""
        attribute = cuda_driver().CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        return int(cuda_call("cuDeviceGetAttribute", attribute, self.ordinal))

    @functools.cached_property
    def _green_context(self) -> Any:
        """A green context with all of the GPU's processors, or None where the driver gives none."""
        driver = cuda_driver()
        try:
            processors = cuda_call(
                "cuDeviceGetDevResource", self.ordinal, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
            )
            description = cuda_call("cuDevResourceGenerateDesc", [processors], 1)
            return cuda_call(
                "cuGreenCtxCreate", description, self.ordinal, driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM
            )
        except RunError:
            return None

    def new_stream_for_captures(self) -> int:
        """Create a stream to capture on. It belongs to a green context, where the driver has those.

        While a stream of the primary context is captured, CUDA fails any thread's wait for the whole device.
        A green context shares the primary one's memory, and its captures disturb no such wait.
        """
        flags = cuda_driver().CUstream_flags.CU_STREAM_NON_BLOCKING
        if self.driver >= _GREEN_STREAMS_SINCE and self._green_context is not None:
            return int(cuda_call("cuGreenCtxStreamCreate", self._green_context, flags, 0))
        return int(cuda_call("cuStreamCreate", flags))

    def current(self) -> _Current:
        """In a `with`, work on this device, unhindered by a stream capture that the application has under way."""
        return _Current(self.context)


class _Current:
    """The context manager behind `Gpu.current`.

    It is a class because a generator that an interrupt leaves suspended would pop a context whenever it is collected.
    """

    def __init__(self, context: Any) -> None:
        self._context = context

    def __enter__(self) -> None:
        self._pushes = int(cuda_call("cuCtxGetCurrent")) != int(self._context)
        if self._pushes:
            cuda_call("cuCtxPushCurrent", self._context)
        relaxed = cuda_driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._mode = cuda_call("cuThreadExchangeStreamCaptureMode", relaxed)

    def __exit__(self, *exception: object) -> None:
        try:
            cuda_driver().cuThreadExchangeStreamCaptureMode(self._mode)
        finally:
            if self._pushes:
                cuda_driver().cuCtxPopCurrent()


@functools.cache
def get_gpu(ordinal: int) -> Gpu:
    """The GPU with this number."""
    attribute = cuda_driver().CUdevice_attribute
    major = cuda_call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, ordinal)
    minor = cuda_call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, ordinal)
    name = cuda_call("cuDeviceGetName", 256, ordinal).split(b"\0")[0].decode()
    return Gpu(ordinal, name, f"sm_{major}{minor}", cuda_call("cuDriverGetVersion"))


def current_gpu() -> Gpu:
    """The device of this thread's context, or else the first one."""
    status, device = cuda_driver().cuCtxGetDevice()
    return get_gpu(0 if status else int(device))


def find_gpu() -> Gpu | None:
    """The current GPU, or None if there is none."""
    try:
        return current_gpu()
    except RunError:
        return None


def visible_gpus() -> list[Gpu]:
    """All GPUs that this process can use."""
    if find_gpu() is None:
        return []
    return [get_gpu(ordinal) for ordinal in range(cuda_call("cuDeviceGetCount"))]


def check_driver() -> Finding:
    """Whether this host has a GPU whose driver is new enough."""
    try:
        gpu = current_gpu()
    except RunError as error:
        return Finding("NVIDIA GPU", False, error.cause, "run", _NEEDS_GPU)
    detail = f"{gpu.name} ({gpu.arch}), driver for CUDA {gpu.driver // 1000}.{gpu.driver % 1000 // 10}"
    return Finding("NVIDIA GPU", gpu.driver >= 12040, detail, "run", "Upgrade the NVIDIA driver to 550 or newer.")


def device_of(address: int) -> int:
    """The number of the GPU that an address lies on."""
    attribute = cuda_driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(cuda_call("cuPointerGetAttribute", attribute, address))


def allocate_pinned(size: int) -> int:
    """The address of that many zeroed bytes of host memory, which every GPU can write."""
    flags = cuda_driver().CU_MEMHOSTALLOC_PORTABLE | cuda_driver().CU_MEMHOSTALLOC_DEVICEMAP
    address = int(cuda_call("cuMemHostAlloc", size, flags))
    ctypes.memset(address, 0, size)
    return address


def copy_and_wait(name: str, target: int, source: int, size: int, stream: int) -> None:
    """Copy to or from the host with the driver function `name`, and wait for the copy, even after an interrupt."""
    then_always(lambda: cuda_call(name, target, source, size, stream), lambda: cuda_call("cuStreamSynchronize", stream))


def wait_for(stream: int, producer: int) -> None:
    """Order what `stream` does next after all that `producer` has queued."""
    if max(stream, 1) == max(producer, 1):  # The handles 0 and 1 both name the default stream.
        return
    event = cuda_call("cuEventCreate", cuda_driver().CUevent_flags.CU_EVENT_DISABLE_TIMING)
    try:
        cuda_call("cuEventRecord", event, producer)
        cuda_call("cuStreamWaitEvent", stream, event, 0)
    finally:
        cuda_driver().cuEventDestroy(event)
