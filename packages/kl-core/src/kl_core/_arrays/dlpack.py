"""Reads and makes DLPack capsules."""

from __future__ import annotations

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from kl_core._spec.dtypes import DType

CPU = 1
CUDA = 2
CUDA_MANAGED = 13


class DLTensor(ctypes.Structure):
    """DLPack's description of a tensor."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read_capsule(capsule: Any) -> DLTensor:
    """The tensor that a capsule describes. The capsule stays unconsumed, so it still owns and frees the memory."""
    return DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))


def array_at(
    address: int, shape: tuple[int, ...], itemsize: int, strides: tuple[int, ...] | None = None, owner: Any = None
) -> np.ndarray[Any, Any]:
    """An array of unsigned integers that lies at `address`. Making it touches no memory."""
    interface = {
        "version": 3,
        "data": (address or 256, False),
        "shape": shape,
        "strides": strides,
        "typestr": f"<u{itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))


def make_capsule(address: int, shape: tuple[int, ...], dtype: DType, device: int, owner: Any) -> Any:
    """A capsule for a dense array on a GPU, which keeps `owner` alive.

    numpy makes the capsule, since its deleter is native code and safe on any thread. This then corrects its fields.
    """
    capsule = array_at(address, shape, dtype.itemsize, owner=owner).__dlpack__()
    tensor = read_capsule(capsule)
    tensor.device_type = CUDA
    tensor.device_id = device
    tensor.code = dtype.dlpack
    return capsule
