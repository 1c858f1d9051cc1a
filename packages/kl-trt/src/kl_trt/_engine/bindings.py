"""What an engine's host must know beyond the model's signature."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from kl_core import Bundle

Place = tuple[int, int]
"""An offset and a length in the bundle's weights."""


@dataclass(frozen=True)
class Bindings:
    """What a host must know of an engine beyond the model's signature.

    - `aliases`: whether an update that is `in_place` may get its target's address.
    - `weights`: the weights that the engine takes as further inputs, by their names.
    - `held`: the graph inputs for which the engine has only stand-ins, by their positions, each with the number of
      launches that write it. The plugins take their addresses from the host.
    """

    aliases: bool = False
    weights: dict[str, Place] = field(default_factory=dict)
    held: dict[int, int] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def file_of(graph: str) -> str:
        return f"{graph.removesuffix('.onnx')}.json"

    @staticmethod
    def of(bundle: Bundle, graph: str) -> Bindings:
        """The bindings of the bundle's file `graph`. If no file of bindings lies beside it, they are the defaults."""
        if Bindings.file_of(graph) not in bundle.manifest.files:
            return Bindings()
        return Bindings._read(bundle.file(Bindings.file_of(graph)))

    @staticmethod
    def beside(graph: Path) -> Bindings:
        """The same for a graph whose bundle may still be in the making."""
        file = Path(Bindings.file_of(str(graph)))
        return Bindings._read(file) if file.exists() else Bindings()

    @staticmethod
    def _read(file: Path) -> Bindings:
        stored = json.loads(file.read_text())
        weights = {name: (start, size) for name, (start, size) in stored["weights"].items()}
        return Bindings(stored["aliases"], weights, {int(at): writes for at, writes in stored.get("held", {}).items()})
