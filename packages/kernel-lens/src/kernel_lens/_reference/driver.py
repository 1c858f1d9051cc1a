"""Stands in for libcuda under a plugin library: launches go to Triton's interpreter, on host memory."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from ctypes import POINTER, c_int, c_uint, c_uint64
from pathlib import Path
from typing import Any

from kl_core import Binary, Bundle, RunError, arch_number, buffers_of_launch, keep_observing, kernel_file

_FAILED = 1
_CONTEXT = 1  # The handle of the only context.
_DYNAMIC_SHARED = 8  # The attribute of a kernel that limits its dynamic shared memory.
_MAJOR, _MINOR, _MOST_SHARED = 75, 76, 97  # Attributes of a device.
_MAX_TMA_RANK = 5
_NAME_BYTES = 64  # KL_CUBIN puts the cubin's file name this far before it.
_ERROR_TEXT = ctypes.create_string_buffer(b"the reference driver refused")

_Word = POINTER(c_uint64)
_Int = POINTER(c_int)


class _LaunchConfig(ctypes.Structure):
    """The start of the driver's `CUlaunchConfig`."""

    _fields_ = (("grid", c_uint * 3), ("block", c_uint * 3), ("shared_bytes", c_uint))


def _answer(value: int) -> Callable[..., None]:
    """A driver function that writes `value` through its first argument."""
    return lambda out, *_: out.__setitem__(0, value)


class ReferenceDriver:
    """The functions of the CUDA driver that one plugin library calls.

    A failure reaches the plugin as a status, and the caller through `raise_pending`.
    """

    def __init__(self, library: Path, arch: str) -> None:
        self._arch = arch_number(arch)
        self._known: dict[str, tuple[Binary, str]] = {}
        self._buffer_counts: dict[str, int] = {}
        self._loaded: list[tuple[Binary, Any]] = []
        self._shared_limits: dict[int, int] = {}
        self._pinned: list[ctypes.Array[ctypes.c_char]] = []
        self._pending = threading.local()
        calls: dict[str, tuple[Any, ...]] = {
            "cuGetErrorString": (lambda _, out: out.__setitem__(0, ctypes.addressof(_ERROR_TEXT)), c_int, _Word),
            "cuDriverGetVersion": (_answer(99000), _Int),
            "cuStreamGetCtx": (lambda _, out: out.__setitem__(0, _CONTEXT), c_uint64, _Word),
            "cuCtxGetCurrent": (_answer(_CONTEXT), _Word),
            "cuCtxPushCurrent_v2": (lambda: None,),
            "cuCtxPopCurrent_v2": (lambda: None,),
            "cuCtxGetDevice": (_answer(0), _Int),
            "cuDeviceGetAttribute": (self._attribute, _Int, c_int),
            "cuDevicePrimaryCtxRetain": (_answer(_CONTEXT), _Word),
            "cuPointerGetAttribute": (_answer(0), _Int),
            "cuLibraryLoadData": (self._load, _Word, c_uint64),
            "cuLibraryGetKernel": (self._get_kernel, _Word, c_uint64, ctypes.c_char_p),
            "cuKernelSetAttribute": (self._set_attribute, c_int, c_int, c_uint64),
            "cuThreadExchangeStreamCaptureMode": (lambda: None,),
            "cuMemHostAlloc": (self._allocate, _Word, c_uint64),
            "cuMemcpyDtoDAsync_v2": (ctypes.memmove, c_uint64, c_uint64, c_uint64),
            "cuTensorMapEncodeTiled": (self._encode, c_uint64, c_int, c_uint, c_uint64, _Word, _Word, POINTER(c_uint)),
            "cuLaunchKernelEx": (self._launch, POINTER(_LaunchConfig), c_uint64, c_uint64),
        }
        self._calls: dict[bytes, Any] = {}
        for name, (function, *argument_types) in calls.items():
            self._calls[name.encode()] = ctypes.CFUNCTYPE(c_int, *argument_types)(self._guarded(function))
        self._find = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(
            lambda name: ctypes.cast(self._calls[name], ctypes.c_void_p).value if name in self._calls else None
        )
        plugin = ctypes.CDLL(str(library))
        plugin.kl_use_driver(self._find)
        self._sanitizes = os.environ.get("KERNEL_LENS_SANITIZE", "0") not in ("", "0")
        if self._sanitizes:
            keep_observing(plugin)

    def learn(self, bundle: Bundle) -> None:
        """Note the bundle's kernels, so that the plugin can load them."""
        self._buffer_counts |= {spec.op_type: len(spec.buffers) for spec in bundle.manifest.kernels}
        for binary in bundle.manifest.binaries:
            self._known[f"{binary.digest}.cubin"] = (
                binary,
                bundle.file(kernel_file(binary.digest, "json")).read_text(),
            )

    def raise_pending(self) -> None:
        error = vars(self._pending).pop("error", None)
        if error is not None:
            raise error

    def _guarded(self, function: Callable[..., Any]) -> Callable[..., int]:
        def call(*args: Any) -> int:
            try:
                function(*args)
            except BaseException as error:  # Nothing can be raised through the plugin's frames.
                self._pending.error = error
                return _FAILED
            return 0

        return call

    def _attribute(self, out: Any, attribute: int) -> None:
        out[0] = {_MAJOR: self._arch // 10, _MINOR: self._arch % 10, _MOST_SHARED: 1 << 30}[attribute]

    def _allocate(self, out: Any, size: int) -> None:
        self._pinned.append(memory := ctypes.create_string_buffer(size))
        out[0] = ctypes.addressof(memory)

    def _load(self, out: Any, image: int) -> None:
        from kl_trace import InterpretedKernel

        binary, recipe = self._known[ctypes.string_at(image - _NAME_BYTES).decode()]
        self._loaded.append((binary, InterpretedKernel(recipe)))
        out[0] = len(self._loaded)

    def _get_kernel(self, out: Any, handle: int, entry: bytes) -> None:
        _require(entry.decode() == self._loaded[handle - 1][0].entry, "an entry point that its cubin lacks")
        out[0] = handle

    def _set_attribute(self, attribute: int, value: int, handle: int) -> None:
        if attribute == _DYNAMIC_SHARED:
            self._shared_limits[handle] = value

    @staticmethod
    def _encode(out: int, _: int, rank: int, address: int, shape: Any, strides: Any, box: Any) -> None:
        from kl_trace import TENSOR_MAP

        _require(not any(n % 16 for n in (address, *strides[: rank - 1])), "a tensor map that is not aligned")
        numbers = []
        for part in (shape[:rank], strides[: rank - 1], box[:rank]):
            numbers += part + [0] * (_MAX_TMA_RANK - len(part))
        packed = TENSOR_MAP.pack(address, rank, *numbers)
        ctypes.memmove(out, packed, len(packed))

    def _launch(self, pointer: Any, handle: int, params: int) -> None:
        config = pointer[0]
        binary, kernel = self._loaded[handle - 1]
        x, y, z = config.grid
        _require(0 < x < 2**31 and 0 < y < 2**16 and 0 < z < 2**16 and x % binary.ctas == 0, "an invalid grid")
        _require(tuple(config.block) == (binary.threads, 1, 1), "a block that its cubin was not built for")
        limit = self._shared_limits.get(handle, 48 << 10)
        _require(binary.shared_bytes <= config.shared_bytes <= limit, "shared memory that it did not opt in to")
        buffers = buffers_of_launch(self._buffer_counts) if self._sanitizes else None
        kernel.launch((x // binary.ctas, y, z), params, buffers)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise RunError(f"The plugin asked the driver for {what}.", "This is a fault in kernel-lens. Please report it.")


# A library is never unloaded, and it keeps pointers into its driver.
_drivers: dict[Path, ReferenceDriver] = {}
_lock = threading.Lock()


def attach_driver(library: Path, bundle: Bundle) -> ReferenceDriver:
    """Load `library`, which was built from `bundle`. That copy of it never uses a GPU again."""
    path = Path(library).resolve()
    with _lock:
        if path not in _drivers:
            _drivers[path] = ReferenceDriver(path, bundle.manifest.archs[0])
        _drivers[path].learn(bundle)
        return _drivers[path]
