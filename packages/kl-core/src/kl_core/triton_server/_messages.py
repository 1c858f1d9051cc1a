"""Arrays and errors, to and from the Python backend's own classes.

Numbers go through DLPack. It has bfloat16, and under NumPy 2 the backend's own conversions silently give wrong values
before release 24.11.
"""

from __future__ import annotations

import ctypes
import importlib
import traceback
from collections.abc import Mapping
from typing import Any

import numpy as np

from kl_core._arrays import dlpack
from kl_core._errors import InputError, KernelLensError, UsageError
from kl_core._spec.dtypes import DTYPES
from kl_core.triton_server._python_model import carried_as

Array = np.ndarray[Any, Any]

server: Any = importlib.import_module("triton_python_backend_utils")

_BY_DLPACK = {(dtype.dlpack, 8 * dtype.itemsize): dtype for dtype in DTYPES.values()}
_set_destructor = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p)(
    ("PyCapsule_SetDestructor", ctypes.pythonapi)
)


def array_of(tensor: Any) -> Array:
    """A copy of a server's tensor as an array, which the model may update."""
    capsule = tensor.to_dlpack()
    found = dlpack.read_capsule(capsule)
    if found.device_type == dlpack.CUDA:
        raise UsageError(
            f"The input {tensor.name()!r} came in GPU memory, and this model takes its inputs on the host.",
            "Remove FORCE_CPU_ONLY_INPUT_TENSORS from its config.",
        )
    dtype = _BY_DLPACK[found.code, found.bits]
    return dlpack.array_at(found.data, tuple(tensor.shape()), dtype.itemsize).copy().view(dtype.numpy())


def tensor_of(name: str, array: Array) -> Any:
    """An array as a tensor of the server. A scalar gets the shape [1]."""
    dtype = DTYPES[carried_as(array.dtype.name)]
    capsule = np.ascontiguousarray(array).view(f"u{dtype.itemsize}").__dlpack__()
    dlpack.read_capsule(capsule).code = dtype.dlpack
    tensor = server.Tensor.from_dlpack(name, capsule)
    # The tensor now frees the memory. It renames the capsule in a way of its own, which numpy would report as an error.
    _set_destructor(capsule, None)
    return tensor


def carries_text() -> bool:
    """Whether this server can pass text. Text cannot go through DLPack, so the backend's own conversions must work."""
    return bool(tensor_of("probe", np.array([1, 2], np.uint8)).as_numpy().tolist() == [1, 2])


def response_of(outputs: Mapping[str, Array | str]) -> Any:
    """A response with these outputs."""
    tensors = []
    for name, value in outputs.items():
        if isinstance(value, str):
            tensors.append(server.Tensor(name, np.array([value.encode()], object)))
        else:
            tensors.append(tensor_of(name, value))
    return server.InferenceResponse(tensors)


def failure_of(error: Exception) -> Any:
    """The response for a request that raised `error`."""
    if not isinstance(error, KernelLensError):
        server.Logger.log_error("".join(traceback.format_exception(error)))
    is_clients_fault = isinstance(error, (InputError, UsageError))
    code = server.TritonError.INVALID_ARG if is_clients_fault else server.TritonError.INTERNAL
    message = f"{_documented_name(error)}: {error}".encode(errors="backslashreplace").decode()
    return server.InferenceResponse([], server.TritonError(message, code))


def _documented_name(error: Exception) -> str:
    """The name of an error's class. For an internal subclass of ours, it is that of the class which the manual has."""
    documented = (kind for kind in type(error).__mro__ if kind.__module__ == KernelLensError.__module__)
    return next(documented, type(error)).__name__
