"""`weight_program.json`: how the tensors in `weights.bin` come from those of the module's `state_dict`.

A *block* is a run of bytes, as a PyTorch storage is. The module's tensors lie in blocks, and a recipe computes further
blocks from those. Equal layers share their recipes, and differ only in the blocks that they give them.
"""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from kl_core._spec import serde
from kl_core._spec.domain import Shape


@dataclass(frozen=True)
class Region:
    """A tensor inside block number `block`. The strides and the offset count its elements."""

    block: int
    dtype: str
    shape: Shape
    strides: Shape
    offset: int = 0


Argument = Region | int | float | bool | str | None


@dataclass(frozen=True)
class Instruction:
    """One operator, which fills a new block as `result` says. In a recipe, a block's number is its instruction's.

    `arguments` and `lists` have the operator's arguments by name. `common` is the type to which PyTorch promotes its
    operands, if that is not the result's. `position` picks one of several results.

    Two operators compute nothing: "weight" gives the recipe's input number `position`, and "literal" gives the
    program's literal of that number.
    """

    operator: str
    result: Region | None = None
    arguments: dict[str, Argument] = field(default_factory=dict)
    lists: dict[str, tuple[Argument, ...]] = field(default_factory=dict)
    common: str | None = None
    position: int = 0

    @property
    def operands(self) -> list[Region]:
        items = (*self.arguments.values(), *(item for items in self.lists.values() for item in items))
        return [item for item in items if isinstance(item, Region)]


@dataclass(frozen=True)
class WeightRecipe:
    """Computes one tensor, `result`, from some of the module's blocks."""

    instructions: tuple[Instruction, ...]
    result: Region


@dataclass(frozen=True)
class Derivation:
    """The tensor that recipe number `recipe` computes from these `blocks` of the module."""

    recipe: int
    blocks: tuple[int, ...]


@dataclass(frozen=True)
class WeightBlock:
    """One storage of the module.

    - `stored_at`: its offset in `weights.bin`, if that file has it whole.
    - `state`: its number among the signature's states, if the model changes it.
    - `why_fixed`: why its contents cannot be replaced, as the end of a sentence. None if they can.
    """

    nbytes: int
    stored_at: int | None = None
    state: int | None = None
    why_fixed: str | None = None


@dataclass(frozen=True)
class NamedWeight:
    """One tensor of the `state_dict`. Its `region` has unsigned integers, or is None if the model cannot use it.

    If its block is fixed, `digest` is the `digest_of` its bytes in row-major order.
    """

    dtype: str
    shape: Shape
    region: Region | None
    digest: str | None = None


@dataclass(frozen=True)
class WeightProgram:
    """What a host needs to replace a bundle's weights.

    - `stored`: each tensor in `weights.bin` that comes from the module's, with its offset there.
    - `conditions`: each value that the compiler read to choose its code, with the digest that it must keep.
    - `literals`: the constants that recipes use, compressed by zlib and written in base64.
    - `adapters`: for each PEFT adapter, the settings that another one must share to take its place.
    """

    weights: dict[str, NamedWeight]
    blocks: tuple[WeightBlock, ...]
    recipes: tuple[WeightRecipe, ...]
    literals: tuple[str, ...]
    stored: tuple[tuple[int, Derivation], ...]
    conditions: tuple[tuple[str, Derivation], ...]
    adapters: dict[str, dict[str, str]] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps(serde.encode(self), separators=(",", ":")) + "\n"

    @staticmethod
    def from_json(text: bytes, what: str) -> WeightProgram:
        return serde.decode(WeightProgram, serde.parse(text, what), what)


def digest_of(data: Any) -> str:
    """A checksum of the bytes of a contiguous array."""
    return hashlib.sha256(data).hexdigest()[:32]
