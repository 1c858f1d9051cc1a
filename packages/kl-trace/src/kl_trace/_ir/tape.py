"""What one run of `forward` did to memory, in order.

Views leave no trace here. Each use of a tensor is a `Ref`: a storage, and how that use looks at it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from kl_trace._ir.call import Call
from kl_trace._sizes.symbols import Size


@dataclass(frozen=True)
class Ref:
    """Strides and the offset count elements of `dtype`."""

    storage: int
    dtype: torch.dtype
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size


@dataclass(frozen=True)
class Scalar:
    """A number that follows the sizes, as a sympy expression."""

    value: Any


@dataclass(frozen=True)
class Storage:
    """`shape` is dense and in memory order. A constant's `data` is the user's own memory, in that shape."""

    kind: Literal["input", "constant", "empty", "computed"]
    dtype: torch.dtype
    shape: tuple[Size, ...]
    label: str = ""
    data: torch.Tensor | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Operation:
    """An ATen operator that changes nothing, and whose `outputs` lie in new storages."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[Ref | None, ...]
    origin: str


@dataclass(frozen=True)
class Write:
    """`target.copy_(source)`. Every in-place operator becomes an `Operation` and one of these."""

    target: Ref
    source: Ref
    origin: str


@dataclass(frozen=True)
class KernelLaunch:
    """The pointers of `call` lead into `storages`."""

    call: Call
    storages: tuple[int, ...]
    origin: str


@dataclass(frozen=True)
class Copy:
    """An operator that copies only when it must put `source` into `storage`, before event number `position`."""

    source: Ref
    storage: int
    position: int
    origin: str


Event = Operation | Write | KernelLaunch


def map_leaves(value: Any, kinds: Any, convert: Callable[[Any], Any]) -> Any:
    """`value`, with each item of these kinds in it converted."""
    if isinstance(value, kinds):
        return convert(value)
    if isinstance(value, (tuple, list)):
        items = [map_leaves(item, kinds, convert) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: map_leaves(item, kinds, convert) for key, item in value.items()}
    return value


def leaves(value: Any, kinds: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(value, kinds, found.append)
    return found


def reads(event: Event) -> list[int]:
    if isinstance(event, Operation):
        return [ref.storage for ref in leaves((event.args, event.kwargs), Ref)]
    return [event.source.storage, event.target.storage] if isinstance(event, Write) else list(event.storages)


def writes(event: Operation | Write) -> list[int]:
    return [event.target.storage] if isinstance(event, Write) else [ref.storage for ref in event.outputs if ref]


@dataclass
class Tape:
    storages: list[Storage] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)

    @property
    def launches(self) -> list[KernelLaunch]:
        return [event for event in self.events if isinstance(event, KernelLaunch)]

    def history(self, storage: int) -> tuple[list[Event], set[int]]:
        """The events and the storages that the present contents of `storage` may depend on."""
        needed, events = {storage}, []
        for event in reversed(self.events):
            if isinstance(event, KernelLaunch):
                touched = [s for s in event.storages if self.storages[s].kind == "empty"]
            else:
                touched = writes(event)
            if needed.intersection(touched):
                events.append(event)
                needed.update(reads(event))
        return events[::-1], needed
