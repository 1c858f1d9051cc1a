"""What one run of `forward` did to memory, in order.

Views leave no trace here. Each use of a tensor is a `Ref`: a storage, and how that use looks at it.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from kl_trace._capture.call import Call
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

    def fingerprints(self, runs: Sequence[tuple[int, Sequence[Ref]]]) -> Iterator[str]:
        """For each run (where its events end, and its results), a digest of the graph that it makes.

        It covers which memory each launch gets, but not how the launch is made.
        """
        contents = [_digest(s, s.data is not None and _identity(s)) for s in self.storages]
        initial, start = list(contents), 0
        for end, results in runs:
            # State starts each run as a value of its own, whatever the run before left in it.
            contents[:] = [
                first if s.kind == "constant" else now
                for s, first, now in zip(self.storages, initial, contents, strict=True)
            ]
            touches: dict[int, str] = {}
            effects: list[Any] = []
            describe = functools.partial(_describe, contents, touches)
            for event in self.events[start:end]:
                if isinstance(event, KernelLaunch):
                    effects.append([(contents[s], touches.get(s)) for s in event.storages])
                    touches.update({s: f"{len(effects)}.{at}" for at, s in enumerate(event.storages)})
                elif isinstance(event, Write):
                    contents[event.target.storage] = _digest(describe(event.target), describe(event.source))
                    if self.storages[event.target.storage].kind in ("input", "constant"):
                        effects.append(contents[event.target.storage])
                else:
                    made = _digest(event.op, map_leaves((event.args, event.kwargs), Ref, describe))
                    for at, storage in enumerate(writes(event)):
                        contents[storage] = _digest(contents[storage], made, at)
            start = end
            yield _digest(effects, [describe(ref) for ref in results])


def _identity(storage: Storage) -> Any:
    """A tensor that `forward` made from Python numbers is new in each run, so its values identify it."""
    assert storage.data is not None
    return storage.data.data_ptr() if storage.label else storage.data.tolist()


def _describe(contents: list[str], touches: dict[int, str], ref: Ref) -> Any:
    return (
        contents[ref.storage],
        touches.get(ref.storage),
        ref.dtype,
        *map(_text, (*ref.sizes, *ref.strides, ref.offset)),
    )


_text = functools.lru_cache(4096)(str)


def _digest(*parts: Any) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()
