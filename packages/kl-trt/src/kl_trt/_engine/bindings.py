"""What an engine's host must know beyond the model's signature."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field

import numpy as np

from kl_core import WEIGHTS, Bundle, cuda_call, cuda_driver

Place = tuple[int, int]
"""An offset and a length in the bundle's weights."""

_ALIGNMENT = 512


@dataclass(frozen=True)
class Bindings:
    """What a host must know of an engine beyond the model's signature.

    If the engine `aliases`, an update that is `in_place` may get its target's address. `weights` are further inputs, by
    their names.
    """

    aliases: bool = False
    weights: dict[str, Place] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def file_of(graph: str) -> str:
        return f"{graph.removesuffix('.onnx')}.json"

    @staticmethod
    def of(bundle: Bundle, graph: str) -> Bindings:
        """A graph with no such file has the defaults."""
        if Bindings.file_of(graph) not in bundle.manifest.files:
            return Bindings()
        held = json.loads(bundle.file(Bindings.file_of(graph)).read_text())
        return Bindings(held["aliases"], {name: (start, size) for name, (start, size) in held["weights"].items()})


class Weights:
    """One copy on a GPU, for all of a model's engines. That GPU is current in all calls."""

    def __init__(self) -> None:
        self._blocks: list[int] = []
        self._addresses: dict[Place, int] = {}

    def upload(self, bundle: Bundle, places: dict[str, Place], stream: int) -> dict[str, int]:
        """The address of each."""
        if missing := sorted(set(places.values()) - self._addresses.keys()):
            self._blocks.append(int(cuda_call("cuMemAlloc", sum(size + -size % _ALIGNMENT for _, size in missing))))
            file, address = np.memmap(bundle.file(WEIGHTS), np.uint8, "r"), self._blocks[-1]
            for start, size in missing:
                cuda_call("cuMemcpyHtoDAsync", address, file[start : start + size].ctypes.data, size, stream)
                self._addresses[start, size] = address
                address += size + -size % _ALIGNMENT
            cuda_call("cuStreamSynchronize", stream)
        return {name: self._addresses[place] for name, place in places.items()}

    def close(self) -> None:
        self._addresses.clear()
        while self._blocks:
            cuda_driver().cuMemFree(self._blocks.pop())
