"""What an engine's host must know beyond the model's signature."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field

from kl_core import Bundle

Place = tuple[int, int]
"""An offset and a length in the bundle's weights."""


@dataclass(frozen=True)
class Bindings:
    """What a host must know of an engine beyond the model's signature.

    - `aliases`: whether an update that is `in_place` may get its target's address.
    - `weights`: the weights that the engine takes as further inputs, by their names.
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
        """The bindings of the bundle's file `graph`. If no file of bindings lies beside it, they are the defaults."""
        if Bindings.file_of(graph) not in bundle.manifest.files:
            return Bindings()
        held = json.loads(bundle.file(Bindings.file_of(graph)).read_text())
        return Bindings(held["aliases"], {name: (start, size) for name, (start, size) in held["weights"].items()})
