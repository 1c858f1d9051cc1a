"""The parameters of a generated function, and what is passed for them."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from kl_trace._generate.values import TensorBuffer
from kl_trace._sizes.symbols import Size


@dataclass(frozen=True)
class Tiles:
    """A tensor in `buffer` that TMA moves in blocks. Its last stride is 1. Outside its `shape`, TMA reads zeros."""

    buffer: TensorBuffer
    offset: Size
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]
    block: tuple[int, ...]


Passed = TensorBuffer | Tiles | Size
"""What a launch passes for a parameter."""


class Role(enum.Enum):
    """What a parameter is for. A role's value is the stem of its parameters' names: `in0`, `in1` and so on."""

    INPUT = "in"
    WEIGHT = "weight"
    OUTPUT = "out"
    FAULT = "fault"  # The pointer to the fault word.
    TILES = "tiles"  # A TMA descriptor.
    SIZE = "size"  # An integer that follows the dynamic sizes.
    NUMBER = "number"  # A float that follows the dynamic sizes.


@dataclass(frozen=True)
class FunctionParameter:
    """One parameter of a generated function."""

    name: str
    role: Role

    @property
    def declaration(self) -> str:
        """Its text in the kernel's signature. Without an annotation, Triton would pass a float in 32 bits."""
        return f"{self.name}: tl.float64" if self.role is Role.NUMBER else self.name
