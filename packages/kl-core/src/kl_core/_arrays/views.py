"""One description for the arrays of every library."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kl_core._arrays import dlpack
from kl_core._cuda.driver import device_of
from kl_core._errors import InputError
from kl_core._spec.domain import Shape
from kl_core._spec.dtypes import DTYPES

_BY_TYPESTR = {dtype.typestr: dtype.name for dtype in DTYPES.values() if dtype.typestr}
_BY_DLPACK = {(dtype.dlpack, 8 * dtype.itemsize, 1): dtype.name for dtype in DTYPES.values()}
_KINDS = "Pass a torch tensor, a numpy array, or an array with DLPack or __cuda_array_interface__."


def dense_strides(shape: Shape, itemsize: int) -> Shape:
    """The strides of a contiguous array, in bytes."""
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class View:
    """An array of any library: where it lies, and how.

    `strides` are in bytes. `device` is None for host memory. `stream` is one to wait for.
    """

    owner: Any
    address: int
    dtype: str
    shape: Shape
    strides: Shape
    device: int | None
    writable: bool = True
    stream: int | None = None

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @property
    def nbytes(self) -> int:
        return self.itemsize * math.prod(self.shape)

    @property
    def is_dense(self) -> bool:
        layout = zip(self.shape, self.strides, dense_strides(self.shape, self.itemsize), strict=True)
        return 0 in self.shape or all(size == 1 or stride == dense for size, stride, dense in layout)

    def permuted(self, order: Sequence[int]) -> View:
        """The same memory, with the axes in this order."""
        shape = tuple(self.shape[axis] for axis in order)
        strides = tuple(self.strides[axis] for axis in order)
        return replace(self, shape=shape, strides=strides)

    def raw(self) -> np.ndarray[Any, Any]:
        """The elements as unsigned integers. Only those of host memory may be touched."""
        return dlpack.array_at(self.address, self.shape, self.itemsize, self.strides, self.owner)


def is_torch(array: Any) -> bool:
    """Whether it is a PyTorch tensor. Asking does not import PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def view_of(array: Any, label: str, stream: int | None = None) -> View:
    """Describe `array`. A DLPack producer is told that `stream` will use it."""
    if is_torch(array):
        return _torch_view(array, label)
    if isinstance(array, (np.ndarray, np.generic)):
        host = np.asarray(array)
        dtype = host.dtype.name if host.dtype.isnative else host.dtype.str
        return View(host, host.ctypes.data, dtype, host.shape, host.strides, None, host.flags.writeable)
    try:
        interface = getattr(array, "__cuda_array_interface__", None)
        # An interface that names no stream, such as JAX's, does not say when the values are there. DLPack does.
        complete = interface is not None and interface["typestr"] in _BY_TYPESTR and interface.get("stream") is not None
        if hasattr(array, "__dlpack__") and not complete:
            return replace(_dlpack_view(array, stream), writable=interface is None or not interface["data"][1])
        if interface is not None:
            return _interface_view(array, interface)
    except (BufferError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"Input {label!r} cannot share its memory: {error}", _KINDS) from error
    raise InputError(f"Input {label!r}: expected an array, got {type(array).__name__}.", _KINDS)


def _torch_view(tensor: Any, label: str) -> View:
    if tensor.device.type not in ("cpu", "cuda") or str(tensor.layout) != "torch.strided" or tensor.is_nested:
        raise InputError(
            f"Input {label!r}: expected a dense CPU or CUDA tensor, got {tensor.layout} on {tensor.device}.",
            "Convert it with to_dense() or to('cuda').",
        )
    if hasattr(tensor, "fake_mode"):
        raise InputError(
            f"Input {label!r} is a fake tensor: a compiled model, or its as_module(), is called inside a model that "
            "is being traced.",
            "Put the original module in its place and compile the whole, or call the compiled models one by one.",
        )
    if tensor.is_neg():
        raise InputError(f"Input {label!r} is a lazily negated view.", "Pass its resolve_neg().")
    strides = tuple(stride * tensor.element_size() for stride in tensor.stride())
    dtype = str(tensor.dtype).removeprefix("torch.")
    device = tensor.device.index if tensor.is_cuda else None
    return View(tensor, tensor.data_ptr(), dtype, tuple(tensor.shape), strides, device)


def _interface_view(array: Any, interface: dict[str, Any]) -> View:
    if interface.get("mask") is not None:
        raise ValueError("it is masked")
    address, read_only = interface["data"]
    shape = tuple(interface["shape"])
    typestr = interface["typestr"]
    strides = tuple(interface.get("strides") or dense_strides(shape, np.dtype(typestr).itemsize))
    device = device_of(address) if address else 0
    dtype = _BY_TYPESTR.get(typestr, typestr)
    return View(array, address, dtype, shape, strides, device, not read_only, interface.get("stream"))


def _dlpack_view(array: Any, stream: int | None) -> View:
    kind, ordinal = array.__dlpack_device__()
    if kind not in (dlpack.CPU, dlpack.CUDA, dlpack.CUDA_MANAGED):
        raise ValueError(f"it is on DLPack device type {int(kind)}")
    capsule = array.__dlpack__() if kind == dlpack.CPU else array.__dlpack__(stream=stream or 1)
    tensor = dlpack.read_capsule(capsule)
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    itemsize = tensor.bits // 8
    strides = dense_strides(shape, itemsize)
    if tensor.strides:
        strides = tuple(stride * itemsize for stride in tensor.strides[: tensor.ndim])
    dtype = _BY_DLPACK.get((tensor.code, tensor.bits, tensor.lanes), f"DLPack type {tensor.code}/{tensor.bits}")
    device = None if kind == dlpack.CPU else int(ordinal)
    return View((capsule, array), tensor.data + tensor.byte_offset, dtype, shape, strides, device)


def require_writable(views: Sequence[View], written: Sequence[int], labels: Sequence[str]) -> None:
    """Refuse an updated input that is read-only, or that shares memory with itself or another."""
    for index in written:
        view = views[index]
        if not view.writable or _overlaps_itself(view):
            problem = "has elements that share memory" if view.writable else "is read-only"
            raise InputError(f"The model updates {labels[index]!r}, which {problem}.", "Pass a copy of it.")
        for other in range(len(views)):
            if other != index and _overlap(view, views[other]):
                raise InputError(
                    f"The model updates {labels[index]!r}, which overlaps {labels[other]!r} in memory.",
                    "Pass a copy of one of them.",
                )


def _overlaps_itself(view: View) -> bool:
    """Whether two elements may share memory: an axis steps by less than the axes with smaller strides reach."""
    axes = [(abs(stride), size) for stride, size in zip(view.strides, view.shape, strict=True) if size > 1]
    reach = view.itemsize
    for stride, size in sorted(axes):
        if stride < reach:
            return 0 not in view.shape
        reach += stride * (size - 1)
    return False


def _overlap(first: View, second: View) -> bool:
    return first.device == second.device and np.may_share_memory(first.raw(), second.raw(), max_work=10_000)  # type: ignore[arg-type]
