"""What one run of `forward` did to memory, in order.

Views leave no trace here. Each use of a tensor is a `Ref`: a storage, and how that use looks at it.
`verifier.py` lists the rules that every tape keeps.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeGuard, TypeVar

import torch

from kl_core import Expr
from kl_trace._compat.torch_api import OpOverload, schema_of
from kl_trace._ir.call import Descriptor, KernelCall, Pointer, map_arguments
from kl_trace._sizes.symbols import Size, contiguous_strides

StorageKind = Literal["input", "constant", "empty", "computed"]


@dataclass(frozen=True)
class Ref:
    """A tensor on the tape: a strided view of storage number `storage`.

    Strides and the offset count elements of `dtype`.
    """

    storage: int
    dtype: torch.dtype
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in (*self.sizes, *self.strides, self.offset))

    def __str__(self) -> str:
        place = f" + {self.offset}" if self.offset != 0 else ""
        return (
            f"%{self.storage}{place} {str(self.dtype).removeprefix('torch.')}{list(self.sizes)} by {list(self.strides)}"
        )


@dataclass(frozen=True)
class Scalar:
    """A number that follows the sizes, as a sympy expression."""

    value: Any


@dataclass(frozen=True)
class Storage:
    """One block of memory on the tape.

    Its `kind` says where its first contents come from: the caller ("input"), the model's own tensors ("constant", which
    includes state), nowhere ("empty", as from `torch.empty`), or an operator ("computed").

    `shape` is dense and in memory order. A constant's `data` is the user's own memory, in that shape. `device` is where
    the model has it, which may be the CPU beside a GPU. A storage that a pass adds has none.
    """

    kind: StorageKind
    dtype: torch.dtype
    shape: tuple[Size, ...]
    label: str = ""
    data: torch.Tensor | None = field(default=None, compare=False, repr=False)
    device: torch.device | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Operation:
    """An ATen operator that changes nothing, and whose `outputs` lie in new storages.

    After `scatter_in_place`, a scatter is the exception: its output may be its first argument.

    `proved` names its indices that are always in range, each by its argument and its item in that.
    """

    op: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[Ref | None, ...]
    origin: str
    proved: frozenset[tuple[str, int | None]] = frozenset()

    @property
    def arguments(self) -> dict[str, Any]:
        """All of the operator's arguments by name, in the schema's order."""
        return named_arguments(self.op, self.args, self.kwargs)


def named_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All arguments of a call of `op` by their names, with the defaults filled in."""
    return {
        name: args[at] if at < len(args) else kwargs.get(name, default)
        for at, (name, default) in enumerate(_defaults(op))
    }


@functools.cache
def _defaults(op: OpOverload) -> list[tuple[str, Any]]:
    return [(one.name, one.default_value) for one in schema_of(op).arguments]


@dataclass(frozen=True)
class Write:
    """The event `target.copy_(source)`. Every in-place operator becomes an `Operation` and one of these."""

    target: Ref
    source: Ref
    origin: str


@dataclass(frozen=True)
class KernelLaunch:
    """The event of launching a kernel. The pointers of `call` lead into `storages`. No pass changes its `id`.

    Compiling adds `written`, the positions of the storages that it may write, and `cases`, which pairs each call
    with the sizes at which it is the right one. A generated launch has the user's `lines` that it comes from.
    """

    call: KernelCall
    storages: tuple[int, ...]
    origin: str
    id: int
    written: frozenset[int] = frozenset()
    cases: tuple[tuple[Expr, KernelCall], ...] = ()
    lines: tuple[str, ...] = ()


@dataclass(frozen=True)
class OptionalCopy:
    """A copy that PyTorch makes only where it must, as in `contiguous()` or `reshape()`. The tape always makes it.

    It put `source` into `storage`, just before event number `position` of the traced tape.
    """

    source: Ref
    storage: int
    position: int
    origin: str


Event = Operation | Write | KernelLaunch
Renamed = TypeVar("Renamed", bound=Event | Ref)


def map_leaves(value: Any, kinds: Any, convert: Callable[[Any], Any]) -> Any:
    """`value`, with each item of these kinds in it converted."""
    return map_arguments(value, lambda item: convert(item) if isinstance(item, kinds) else item)


def leaves(value: Any, kinds: Any) -> list[Any]:
    """The items of these kinds in nested tuples, lists and dicts."""
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, (tuple, list)):
        return [value] if isinstance(value, kinds) else []
    found: list[Any] = []
    for item in value:
        if isinstance(item, (dict, tuple, list)):
            found += leaves(item, kinds)
        elif isinstance(item, kinds):
            found.append(item)
    return found


def as_key(value: Any) -> Hashable:
    """A key for nested arguments. It tells 1 from 1.0 and from True, and 0.0 from -0.0."""
    if isinstance(value, dict):
        return as_key(list(value.items()))
    if isinstance(value, (list, tuple)):
        return tuple(map(as_key, value))
    key: Hashable = repr(value) if isinstance(value, (int, float, complex)) else value
    return key


def pointers_of(call: KernelCall) -> list[Pointer]:
    """The pointers among a call's arguments, with those at which its descriptors start."""
    return [getattr(leaf, "base", leaf) for leaf in leaves(call.arguments, (Pointer, Descriptor))]


def reads(event: Event) -> list[int]:
    """The storages whose contents an event may depend on."""
    if isinstance(event, Operation):
        return [ref.storage for ref in leaves((event.args, event.kwargs), Ref)]
    if isinstance(event, Write):
        return [event.source.storage, event.target.storage]
    return list(event.storages)


def writes(event: Event) -> list[int]:
    """The storages that an event makes or changes."""
    if isinstance(event, KernelLaunch):
        return [event.storages[at] for at in sorted(event.written)]
    if isinstance(event, Write):
        return [event.target.storage]
    return [ref.storage for ref in event.outputs if ref]


def is_assertion(event: Event) -> TypeGuard[Operation]:
    """Whether `event` is a `torch._assert_async` of a vector of one bool. It writes nothing, but is never dead."""
    return isinstance(event, Operation) and event.op is torch.ops.aten._assert_async.default


def live_events(events: Sequence[Event], wanted: Set[int]) -> list[Event]:
    """The events that an assertion or the final contents of the `wanted` storages depend on, in order."""
    live = set(wanted)
    found = []
    for event in reversed(events):
        if is_assertion(event) or live.intersection(writes(event)):
            live.update(reads(event))
            found.append(event)
    return found[::-1]


def follows_sizes(event: Operation | Write, storages: Sequence[Storage]) -> bool:
    """Whether an event involves a dynamic size."""
    parts = (event.target, event.source) if isinstance(event, Write) else (event.args, event.kwargs, event.outputs)
    shapes = (size for ref in leaves(parts, Ref) for size in storages[ref.storage].shape)
    fixed = all(ref.is_static for ref in leaves(parts, Ref)) and all(isinstance(size, int) for size in shapes)
    return not fixed or bool(leaves(parts, Scalar))


def renamed(item: Renamed, storages: Mapping[int, int]) -> Renamed:
    """An event or a reference, with other storages in place of these."""
    if isinstance(item, Ref):
        return replace(item, storage=storages[item.storage]) if item.storage in storages else item
    if storages.keys().isdisjoint([*reads(item), *writes(item)]):
        return item
    if isinstance(item, KernelLaunch):
        return replace(item, storages=tuple(storages.get(storage, storage) for storage in item.storages))
    names = ("target", "source") if isinstance(item, Write) else ("args", "kwargs", "outputs")
    return replace(
        item, **{name: map_leaves(getattr(item, name), Ref, lambda ref: renamed(ref, storages)) for name in names}
    )


def whole(storages: Sequence[Storage], storage: int) -> Ref:
    """The contiguous view of all of a storage."""
    shape = storages[storage].shape
    return Ref(storage, storages[storage].dtype, shape, contiguous_strides(shape), 0)


def new_tensor(storages: list[Storage], dtype: torch.dtype, sizes: Sequence[Size]) -> Ref:
    """Append a storage for an operator's contiguous result to `storages`, and return the view of all of it."""
    storages.append(Storage("computed", dtype, tuple(sizes)))
    return whole(storages, len(storages) - 1)


def _describe(event: Event) -> str:
    if isinstance(event, Write):
        return f"{event.target} <- {event.source}"
    if isinstance(event, KernelLaunch):
        storages = (f"%{one}!" if at in event.written else f"%{one}" for at, one in enumerate(event.storages))
        return f"launch {event.id}: {event.call.name}({', '.join(storages)})"
    arguments = map_leaves(
        [*event.args, *event.kwargs.values()], (Ref, Scalar), lambda leaf: str(getattr(leaf, "value", leaf))
    )
    return f"{', '.join(str(ref) for ref in event.outputs if ref)} = {event.op}({', '.join(map(str, arguments))})"


@dataclass
class Tape:
    """The storages that a run of `forward` used, and the events that happened to them, in order.

    Its first storages are the inputs. `results` are the new tensors that `forward` returns.

    - `index_checks` describes the checks that its generated launches make, by number.
    - `shared` is for a model with several graphs. It lists all of that model's states in order, also those that only
      another graph changes.
    - `handed` lists the inputs that a stage takes after the model's own.
    """

    storages: list[Storage] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    copies: list[OptionalCopy] = field(default_factory=list)
    results: list[Ref] = field(default_factory=list)
    index_checks: tuple[str, ...] = ()
    shared: tuple[int, ...] = ()
    handed: tuple[int, ...] = ()

    def __str__(self) -> str:
        """One line for each event. A launch writes the storages that are marked with `!`."""
        lines = [f"{_describe(event)}  # {event.origin}" for event in self.events]
        return "\n".join([*lines, f"return {', '.join(map(str, self.results))}"])

    def states(self) -> set[int]:
        """The model's own tensors that a run changes."""
        changed = {storage for event in self.events for storage in writes(event)}.union(self.shared)
        return {storage for storage in changed if self.storages[storage].kind == "constant"}

    def visible(self) -> set[int]:
        """The storages whose final contents are seen after a run."""
        changed = {storage for event in self.events for storage in writes(event)}
        kept = {storage for storage in changed if self.storages[storage].kind in ("input", "constant")}
        return kept | {ref.storage for ref in self.results}

    @property
    def launches(self) -> list[KernelLaunch]:
        return [event for event in self.events if isinstance(event, KernelLaunch)]

    def history(self, storage: int) -> tuple[list[Event], set[int]]:
        """The events and the storages that the present contents of `storage` may depend on."""
        needed = {storage}
        events = []
        for event in reversed(self.events):
            if isinstance(event, KernelLaunch):
                touched = [s for s in event.storages if self.storages[s].kind == "empty"]
            else:
                touched = writes(event)
            if needed.intersection(touched):
                events.append(event)
                needed.update(reads(event))
        return events[::-1], needed
