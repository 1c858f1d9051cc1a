"""`weights.bin`, which all graphs of a bundle read."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from kl_core import WEIGHTS

_ALIGNMENT = 4096


class WeightsFile:
    """Appends tensors to a bundle's `weights.bin`. If the file is `shared`, equal bytes are stored once."""

    def __init__(self, folder: Path, *, shared: bool) -> None:
        self._file = folder / WEIGHTS
        self._shared = shared
        self._offsets: dict[bytes, int] = {}
        self._file.write_bytes(b"")

    def add(self, data: np.ndarray[Any, Any]) -> int:
        """Store these bytes, and give their offset in the file."""
        if not self._shared:
            return self._append(data)
        digest = hashlib.sha256(data.data).digest()
        if digest not in self._offsets:
            self._offsets[digest] = self._append(data)
        return self._offsets[digest]

    def _append(self, data: np.ndarray[Any, Any]) -> int:
        with self._file.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset = file.tell()
            file.write(data.data)
        return offset
