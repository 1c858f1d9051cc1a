"""The kinds of work that fusion makes of a program."""

from __future__ import annotations

from dataclasses import dataclass

from kl_trace._generate.steps import Kept
from kl_trace._generate.templates.base import Part
from kl_trace._generate.values import TensorBuffer


@dataclass(frozen=True)
class PlainCopy:
    """A step that gives `target` the bytes of `source`. The graph needs no kernel for that."""

    target: TensorBuffer
    source: TensorBuffer

    @property
    def reads(self) -> set[TensorBuffer]:
        return {self.source}

    @property
    def writes(self) -> set[TensorBuffer]:
        return {self.target}


@dataclass(frozen=True)
class CheckPart:
    """The check of the event at `position`. It writes no storage, so another part's kernel must take it in."""

    part: Part
    position: int

    @property
    def reads(self) -> set[TensorBuffer]:
        return self.part.reads

    @property
    def writes(self) -> set[TensorBuffer]:
        return set()


Item = Part | CheckPart | Kept | PlainCopy
