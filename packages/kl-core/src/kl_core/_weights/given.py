"""Reads the weights that a user gives: tensors by name, or safetensors files."""

from __future__ import annotations

import functools
import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kl_core._arrays.device_array import DeviceArray
from kl_core._arrays.views import is_torch
from kl_core._errors import InputError
from kl_core._spec.domain import Shape

Array = np.ndarray[Any, Any]

_MAX_HEADER_BYTES = 100_000_000  # The limit of the safetensors format.
# Each type of safetensors, with its name in PyTorch and its size in bytes.
_SAFETENSORS_TYPES = {
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (f"float{bits}", bits // 8) for bits in (16, 32, 64)},
    "BOOL": ("bool", 1),
    "BF16": ("bfloat16", 2),
    "C64": ("complex64", 8),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
}


@dataclass(frozen=True)
class GivenWeight:
    """One of the user's tensors. `read` gives its bytes on the host, in row-major order, from any thread.

    `read` need not copy, so the bytes may be the user's own memory.
    """

    dtype: str
    shape: Shape
    read: Callable[[], Array]


def plain_tensors(tensors: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The items of a `state_dict`, with each wrapper tensor replaced by the plain tensors inside it.

    For example, a `weight` that torchao has quantised gives `weight.qdata` and `weight.scale`.
    """
    for name, tensor in tensors.items():
        if is_torch(tensor) and hasattr(tensor, "__tensor_flatten__"):
            parts, _ = tensor.__tensor_flatten__()
            yield from plain_tensors({f"{name}.{part}": getattr(tensor, part) for part in parts})
        else:
            yield name, tensor


def given_weights(weights: Any) -> dict[str, GivenWeight]:
    """Describe the argument of `load_weights`. No tensor is read yet."""
    if isinstance(weights, (str, os.PathLike)):
        return _in_files(Path(weights))
    if not isinstance(weights, Mapping) or not all(isinstance(name, str) for name in weights):
        raise InputError(
            f"Expected tensors by name or a path, got a {type(weights).__name__}.",
            "Pass module.state_dict(), some of its items, or the path of a .safetensors file.",
        )
    tensors = dict(plain_tensors(weights))
    for device in {tensor.device for tensor in tensors.values() if is_torch(tensor) and tensor.is_cuda}:
        sys.modules["torch"].cuda.current_stream(device).synchronize()  # Other threads read them, on other streams.
    return {name: _described(name, tensor) for name, tensor in tensors.items()}


def _described(name: str, tensor: Any) -> GivenWeight:
    if is_torch(tensor):
        if tensor.is_meta or str(tensor.layout) != "torch.strided":
            raise InputError(f"The weight {name!r} is a meta or sparse tensor.", "Pass a dense one, or leave it out.")
        dtype = str(tensor.dtype).removeprefix("torch.")
        return GivenWeight(dtype, tuple(tensor.shape), functools.partial(tensor_bytes, tensor))
    if isinstance(tensor, DeviceArray):
        return GivenWeight(tensor.dtype, tensor.shape, lambda: _array_bytes(tensor.numpy()))
    if isinstance(tensor, (np.ndarray, np.generic)):
        dtype = tensor.dtype.name if tensor.dtype.isnative else tensor.dtype.str
        return GivenWeight(dtype, tensor.shape, functools.partial(_array_bytes, tensor))
    raise InputError(
        f"The weight {name!r} is a {type(tensor).__name__}.", "Pass a torch tensor or a numpy array, or leave it out."
    )


def tensor_bytes(tensor: Any) -> Array:
    """The bytes of a torch tensor on the host, in row-major order."""
    if not tensor.numel():
        return np.empty(0, np.uint8)
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous().cpu()
    data: Array = dense.as_strided((dense.numel(),), (1,)).view(sys.modules["torch"].uint8).numpy()
    return data


def _array_bytes(array: Any) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _in_files(path: Path) -> dict[str, GivenWeight]:
    """The tensors of one safetensors file, or of all those in a folder."""
    found: dict[str, GivenWeight] = {}
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files:
        raise InputError(f"The folder {path} has no .safetensors file.", "Give such a file, or a folder that has some.")
    for file in files:
        try:
            tensors = _in_file(file)
        except OSError as error:
            raise InputError(f"Cannot read {file}: {error.strerror}.", "Check the path and its permissions.") from None
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{file} is no valid safetensors file ({type(error).__name__}: {str(error)[:200]}).",
                "For another format, such as .pt, load it yourself and pass the tensors by name. Else copy it again.",
            ) from None
        if twice := found.keys() & tensors.keys():
            raise InputError(f"Several files in {path} have the weight {min(twice)!r}.", "Give the one to load.")
        found |= tensors
    return found


def _in_file(file: Path) -> dict[str, GivenWeight]:
    """The tensors of one safetensors file.

    This reads the header itself, because the format's own library cannot give bfloat16 or float8 without PyTorch.
    """
    data = np.memmap(file, np.uint8, "r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    if start > min(len(data), _MAX_HEADER_BYTES):
        raise ValueError("its header is too long")
    header = json.loads(data[8:start].tobytes())
    header.pop("__metadata__", None)
    found = {}
    for name, entry in header.items():
        dtype, itemsize = _SAFETENSORS_TYPES[entry["dtype"]]
        shape = tuple(entry["shape"])
        first, end = entry["data_offsets"]
        if not 0 <= first <= end <= len(data) - start or end - first != itemsize * math.prod(shape):
            raise ValueError(f"{name!r} does not lie inside it")
        found[name] = GivenWeight(dtype, shape, functools.partial(np.asarray, data[start + first : start + end]))
    return found
