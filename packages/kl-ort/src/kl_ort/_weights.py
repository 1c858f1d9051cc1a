"""Puts the large weights on the GPU in one allocation. ONNX Runtime would round each up to a multiple of 2 MiB."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from kl_core import DTYPES, WEIGHTS, Bundle, Gpu, cuda_call, cuda_driver, dlpack_capsule

_INDEX = "onnx/weights.json"
_LARGE, _ALIGNMENT = 1 << 20, 512
# DLPack cannot bring ONNX Runtime the others.
_TYPES = {DTYPES[name].onnx: name for name in ("float16", "bfloat16", "float32", "int8", "uint8", "int32", "int64")}


def write_index(graph: Any, folder: Path) -> None:
    """List the large weights of an onnx-ir graph, so that loading need not parse it."""
    tensors = [value.const_value for value in graph.initializers.values()]
    large = [tensor for tensor in tensors if tensor.nbytes >= _LARGE and int(tensor.dtype) in _TYPES]
    if large:
        rows = [[tensor.name, _TYPES[int(tensor.dtype)], list(tensor.shape), tensor.offset] for tensor in large]
        (folder / Path(_INDEX).name).write_text(json.dumps(rows))


class Weights:
    """It must outlive the sessions that it was shared with. The GPU's context is current in all calls."""

    def __init__(self) -> None:
        self._address, self._values = 0, dict[str, Any]()

    def upload(self, runtime: Any, bundle: Bundle, gpu: Gpu, stream: int) -> None:
        """Releases before 1.23 have no way to take them, and load their own."""
        if _INDEX not in bundle.manifest.files or not hasattr(runtime.OrtValue, "from_dlpack"):
            return
        rows = json.loads(bundle.file(_INDEX).read_text())
        sizes = [DTYPES[dtype].itemsize * math.prod(shape) for _, dtype, shape, _ in rows]
        place = self._address = int(cuda_call("cuMemAlloc", sum(size + -size % _ALIGNMENT for size in sizes)))
        file = np.memmap(bundle.file(WEIGHTS), np.uint8, "r")
        for (name, dtype, shape, offset), size in zip(rows, sizes, strict=True):
            cuda_call("cuMemcpyHtoDAsync", place, file[offset : offset + size].ctypes.data, size, stream)
            capsule = dlpack_capsule(place, tuple(shape), DTYPES[dtype], gpu.ordinal, None)
            self._values[name] = runtime.OrtValue.from_dlpack(capsule)
            place += size + -size % _ALIGNMENT
        cuda_call("cuStreamSynchronize", stream)

    def share(self, options: Any) -> None:
        for name, value in self._values.items():
            options.add_initializer(name, value)

    def close(self) -> None:
        self._values.clear()
        if self._address:
            cuda_driver().cuMemFree(self._address)
        self._address = 0
