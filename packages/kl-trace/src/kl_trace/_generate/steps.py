"""The steps of a loop program. Rules add them, and fusion groups them into kernels."""

from __future__ import annotations

from dataclasses import dataclass

from kl_trace._generate.index import Var
from kl_trace._generate.stores import Store
from kl_trace._generate.values import Sources, TensorBuffer
from kl_trace._ir.tape import Event, reads, writes


@dataclass(frozen=True)
class Define:
    """A step from which `buffer` has its value. If it is needed `now`, no later kernel computes it in passing."""

    buffer: TensorBuffer
    now: bool = False


@dataclass(frozen=True)
class PartialWrite:
    """A step that changes part of a buffer: it makes `store` for each value of `axes`."""

    store: Store
    axes: tuple[Var, ...]
    sources: Sources


@dataclass(frozen=True)
class BoundsCheck:
    """A step that checks the indices or the assertion of the event at `position`.

    The last of its `stores` reports a failure. One before it, if any, writes a copy of the indices or a token.
    """

    stores: tuple[Store, ...]
    axes: tuple[Var, ...]
    sources: Sources
    position: int


@dataclass(frozen=True)
class Kept:
    """An event that stays on the tape. `buffers` has the buffer that stands for each of its storages."""

    event: Event
    buffers: dict[int, TensorBuffer]

    @property
    def reads(self) -> set[TensorBuffer]:
        return {self.buffers[storage] for storage in reads(self.event)}

    @property
    def writes(self) -> set[TensorBuffer]:
        return {self.buffers[storage] for storage in writes(self.event)}


Step = Define | PartialWrite | BoundsCheck | Kept
