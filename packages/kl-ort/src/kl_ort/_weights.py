"""Puts the large weights on the GPU in one allocation, once for all of a model's graphs.

ONNX Runtime would round each up to a multiple of 2 MiB, and give each session a copy.
"""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from kl_core import DTYPES, WEIGHTS, Bundle, Gpu, cuda_call, cuda_driver, dlpack_capsule

_INDEX = "onnx/weights.json"
_LARGE, _WORTH_SHARING, _ALIGNMENT = 1 << 20, 1 << 14, 512
# DLPack cannot bring ONNX Runtime the others.
_TYPES = {DTYPES[name].onnx: name for name in ("float16", "bfloat16", "float32", "int8", "uint8", "int32", "int64")}


def write_index(graph: Any, folder: Path) -> None:
    """List the weights of an onnx-ir graph that are worth it, so that loading need not parse it."""
    tensors = [value.const_value for value in graph.initializers.values()]
    large = [tensor for tensor in tensors if tensor.nbytes >= _WORTH_SHARING and int(tensor.dtype) in _TYPES]
    if large:
        rows = [[tensor.name, _TYPES[int(tensor.dtype)], list(tensor.shape), tensor.offset] for tensor in large]
        (folder / Path(_INDEX).name).write_text(json.dumps(rows))


class Weights:
    """A model's large weights on one GPU.

    It must outlive the sessions that it gave values to. The GPU's context is current in all calls.
    """

    def __init__(self) -> None:
        self._blocks: list[int] = []
        self._addresses: dict[tuple[int, int], int] = {}

    def upload(self, runtime: Any, bundle: Bundle, gpu: Gpu, stream: int) -> dict[str, Any]:
        """That graph's initializers, by name. Releases before 1.23 have no way to take them, and load their own."""
        if _INDEX not in bundle.manifest.files or not hasattr(runtime.OrtValue, "from_dlpack"):
            return {}
        places, least = {}, _LARGE if bundle.shared is None else _WORTH_SHARING
        for name, dtype, shape, offset in json.loads(bundle.file(_INDEX).read_text()):
            if (size := DTYPES[dtype].itemsize * math.prod(shape)) >= least:
                places[name] = (offset, size), tuple(shape), DTYPES[dtype]
        if missing := sorted({place for place, _, _ in places.values()} - self._addresses.keys()):
            self._blocks.append(int(cuda_call("cuMemAlloc", sum(size + -size % _ALIGNMENT for _, size in missing))))
            file, address = np.memmap(bundle.file(WEIGHTS), np.uint8, "r"), self._blocks[-1]
            for offset, size in missing:
                cuda_call("cuMemcpyHtoDAsync", address, file[offset : offset + size].ctypes.data, size, stream)
                self._addresses[offset, size] = address
                address += size + -size % _ALIGNMENT
            cuda_call("cuStreamSynchronize", stream)
        return {
            name: runtime.OrtValue.from_dlpack(dlpack_capsule(self._addresses[place], shape, dtype, gpu.ordinal, None))
            for name, (place, shape, dtype) in places.items()
        }

    def close(self) -> None:
        self._addresses.clear()
        while self._blocks:
            cuda_driver().cuMemFree(self._blocks.pop())
