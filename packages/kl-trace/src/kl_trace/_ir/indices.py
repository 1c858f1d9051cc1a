"""Which of an event's indices may be out of range."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kl_trace._compat.torch_api import OpOverload
from kl_trace._ir.operators import Arguments, IndexUse, about
from kl_trace._ir.tape import Event, Operation, is_assertion


def unproved_indices(event: Operation) -> list[IndexUse]:
    """The indices that may hold a value which PyTorch rejects."""
    uses = index_uses(event.op, event.arguments)
    return [use for use in uses if 0 not in use.ref.sizes and (use.argument, use.item) not in event.proved]


def needs_check(event: Event) -> bool:
    """Whether the event can fail for some values: it is an assertion, or it has an index that is not proved."""
    return is_assertion(event) or (isinstance(event, Operation) and bool(unproved_indices(event)))


def index_uses(op: OpOverload, named: Arguments) -> list[IndexUse]:
    """All indices among the arguments of `op`, which may work in place."""
    find = about(op).indices
    return [] if find is None else find(named)


def with_index(named: Mapping[str, Any], use: IndexUse, index: object) -> dict[str, Any]:
    """An operator's arguments, with `index` in the place of `use`."""
    if use.item is None:
        return {**named, use.argument: index}
    return {**named, use.argument: [index if at == use.item else old for at, old in enumerate(named[use.argument])]}
