"""What the model's code has asked about its tensors' memory in one trace, beyond their shapes.

A graph is traced for dense inputs that share no memory, and for sizes in general. If other inputs would get another
answer, as a transposed one does from `x.is_contiguous()`, each call of the bundle checks its inputs. If a size of 1
would get another answer, that size gets a trace of its own.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType
from typing import Literal

from kl_trace._ir.tape import Ref

Kind = Literal["distinct", "separate", "layout", "start"]
"""What is assumed of some inputs. `kl_core.Assumption` describes each kind."""

Assumed = dict[tuple[Kind, tuple[int, ...]], str]
"""Maps each assumption, which is a kind and the positions of some inputs, to the line that asked."""

Instruction = tuple[CodeType, int]
"""A function's code, and an offset in it."""


@dataclass(frozen=True)
class LayoutQuestion:
    """A question such as `x.stride(0)`, whose answer depends on the layout of `inputs`.

    `about_one`: whether the answer may be another when a dynamic size is 1.
    """

    kind: Kind
    inputs: frozenset[int]
    about_one: bool
    origin: str


@dataclass(frozen=True)
class LayoutCopy:
    """A call such as `contiguous()`, for which the layout of `inputs` decides whether it copies.

    `storages` are those of its operand and its result. `position` is the number of events on the tape after the call.
    """

    inputs: frozenset[int]
    storages: frozenset[int]
    position: int
    origin: str


@dataclass
class Asked:
    """The questions of one trace.

    - `assumed`: what the graph is known to depend on.
    - `questions` and `copies`: what the graph may depend on.
    - `wanted`: each copy that `contiguous()` or a reshape has made, by its storage, with that function's name.
    - `needs_exact`: whether the code got an answer that is wrong at a size of 1, so that it must be traced again with
      exact sizes.
    """

    assumed: Assumed = field(default_factory=dict)
    questions: dict[Instruction, LayoutQuestion] = field(default_factory=dict)
    copies: list[LayoutCopy] = field(default_factory=list)
    wanted: dict[int, tuple[str, Ref]] = field(default_factory=dict)
    needs_exact: bool = False

    def assume_of_each(self, kind: Kind, inputs: Iterable[int], origin: str) -> None:
        for at in sorted(inputs):
            self.assumed.setdefault((kind, (at,)), origin)
