"""What the model's code has asked about its tensors' memory in one trace, beyond their shapes.

A graph takes dense, separate inputs, and holds for sizes in general. Where an answer would be another for other inputs,
a call is checked for it. Where it would be another at a size of 1, that size gets a trace of its own.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType
from typing import Literal

from kl_trace._ir.tape import Ref

Kind = Literal["distinct", "separate", "layout", "start"]
"""As in `kl_core.Assumption`."""

Assumed = dict[tuple[Kind, tuple[int, ...]], str]
"""Kinds of assumption with the inputs that each is about, and the line that asked."""

Instruction = tuple[CodeType, int]
"""A function's code, and an offset in it."""


@dataclass(frozen=True)
class LayoutQuestion:
    """A question whose answer follows the layout of `inputs`. It is `about_one` if it can change at a size of 1."""

    kind: Kind
    inputs: frozenset[int]
    about_one: bool
    origin: str


@dataclass(frozen=True)
class LayoutCopy:
    """A call such as `contiguous()`, which copies or not as the layout of `inputs` has it.

    `storages` are those of its operand and its result. The tape had `position` events by then.
    """

    inputs: frozenset[int]
    storages: frozenset[int]
    position: int
    origin: str


@dataclass
class Asked:
    """The questions of one trace.

    The graph is known to depend on what is `assumed`, and may depend on the `questions` and the `copies`. The trace
    `needs_exact` sizes if it has told the code something that is not so at a size of 1.

    `wanted` has, by its storage, each copy that `contiguous()` or a reshape has made, with that function's name.
    """

    assumed: Assumed = field(default_factory=dict)
    questions: dict[Instruction, LayoutQuestion] = field(default_factory=dict)
    copies: list[LayoutCopy] = field(default_factory=list)
    wanted: dict[int, tuple[str, Ref]] = field(default_factory=dict)
    needs_exact: bool = False

    def assume_of_each(self, kind: Kind, inputs: Iterable[int], origin: str) -> None:
        for at in sorted(inputs):
            self.assumed.setdefault((kind, (at,)), origin)
