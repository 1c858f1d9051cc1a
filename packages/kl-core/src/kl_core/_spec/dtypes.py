"""Element types, with their names and codes in torch, numpy, ONNX and DLPack."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class DType:
    """An element type.

    `name` is the name in torch and numpy. `onnx` and `dlpack` are the type's codes there. `typestr` is its name in the
    array interface, or None if numpy itself lacks the type.
    """

    name: str
    itemsize: int
    onnx: int
    dlpack: int
    typestr: str | None

    @property
    def is_float(self) -> bool:
        return "float" in self.name

    def numpy(self) -> np.dtype[Any]:
        if self.typestr is not None:
            return np.dtype(self.typestr)
        import ml_dtypes  # Slow to import, and few models need it.

        return np.dtype(getattr(ml_dtypes, self.name))  # type: ignore[no-any-return]


DTYPES: dict[str, DType] = {
    dtype.name: dtype
    for dtype in (
        DType("bool", 1, 9, 6, "|b1"),
        DType("int8", 1, 3, 0, "|i1"),
        DType("int16", 2, 5, 0, "<i2"),
        DType("int32", 4, 6, 0, "<i4"),
        DType("int64", 8, 7, 0, "<i8"),
        DType("uint8", 1, 2, 1, "|u1"),
        DType("uint16", 2, 4, 1, "<u2"),
        DType("uint32", 4, 12, 1, "<u4"),
        DType("uint64", 8, 13, 1, "<u8"),
        DType("float16", 2, 10, 2, "<f2"),
        DType("float32", 4, 1, 2, "<f4"),
        DType("float64", 8, 11, 2, "<f8"),
        DType("bfloat16", 2, 16, 4, None),
        DType("float8_e4m3fn", 1, 17, 10, None),
        DType("float8_e5m2", 1, 19, 12, None),
    )
}
