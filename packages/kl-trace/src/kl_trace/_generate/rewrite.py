"""Searches and rewrites the graph of a value."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import TypeVar

import torch

from kl_trace._generate.index import Index, Lookup, Var, of
from kl_trace._generate.ops import Op
from kl_trace._generate.values import (
    TRUE,
    Apply,
    IndexValue,
    Inside,
    Load,
    Reduce,
    TemplateResult,
    Value,
    all_of,
    index_value,
    inside,
    load,
    where,
)

_Kind = TypeVar("_Kind", bound=Value)


def walk(roots: Iterable[Value], stop: Callable[[Value], bool] | None = None) -> list[Value]:
    """List `roots` and all that they need: each value once, and after its children.

    A value for which `stop` is true is listed, but its children are not visited.
    """
    done: dict[Value, None] = {}
    path: list[tuple[Value, Iterator[Value]]] = []  # The values under way, each with the siblings that follow it.
    remaining = iter(roots)
    while True:
        for value in remaining:
            if value in done:
                continue
            if value.children and not (stop and stop(value)):
                path.append((value, remaining))
                remaining = iter(value.children)
                break
            done[value] = None
        else:
            if not path:
                return list(done)
            value, remaining = path.pop()
            done[value] = None


def find(kind: type[_Kind], roots: Iterable[Value]) -> list[_Kind]:
    """The values of one kind, such as `Load`, among `roots` and all that they need."""
    return [value for value in walk(roots) if isinstance(value, kind)]


class Rewrite:
    """A function that rebuilds values, children first, and simplifies them on the way.

    `bindings` gives an index for each loop variable to replace. `change` then gets each rebuilt value, and may return
    another. A value in `known` is replaced whole, with no look at its children.
    """

    def __init__(
        self,
        bindings: Mapping[Var, Index] | None = None,
        change: Callable[[Value], Value] | None = None,
        known: Mapping[Value, Value] | None = None,
    ) -> None:
        self._bindings = bindings or {}
        self._change = change
        self._done = dict(known or {})

    def __call__(self, root: Value) -> Value:
        for value in walk([root], self._done.__contains__):
            if value not in self._done:
                made = self._rebuild(value)
                self._done[value] = self._change(made) if self._change else made
        return self._done[root]

    def index(self, index: Index) -> Index:
        """Rewrite an index: its variables, and the values that it looks up."""
        if index.free.isdisjoint(self._bindings) and not any(isinstance(atom, Lookup) for atom in index.atoms()):
            return index
        return index.replace(self._leaf)

    def _leaf(self, atom: Var | Lookup) -> Index:
        if isinstance(atom, Lookup):
            return of(Lookup(self(atom.value), atom.size))
        return self._bindings.get(atom, atom.as_index)

    def _rebuild(self, value: Value) -> Value:
        operands = tuple(map(self._done.__getitem__, value.operands))
        indices = tuple(map(self.index, value.indices))
        if operands == value.operands and indices == value.indices:
            return value
        if isinstance(value, Apply):
            return _applied(value.op, value.dtype, operands)
        if isinstance(value, Load):
            return load(value.buffer, indices, operands[0] if operands else None)
        if isinstance(value, IndexValue):
            return index_value(indices[0], value.dtype)
        if isinstance(value, Inside):
            return inside(indices[0], value.size)
        if isinstance(value, Reduce):
            return Reduce(value.fold, value.column, operands[0])
        assert isinstance(value, TemplateResult), "the other kinds have no operands and no indices"
        return TemplateResult(value.dtype, value.template, indices)


def _applied(op: Op, dtype: torch.dtype, operands: tuple[Value, ...]) -> Value:
    """An operation on new operands, which may allow a simpler form."""
    if op is Op.AND and dtype == torch.bool:
        return all_of(operands)
    if op is Op.WHERE:
        return where(*operands)
    if op is Op.CAST:
        return operands[0].to(dtype)
    return Apply(op, dtype, operands)


def definition_at(site: Load) -> Value:
    """The value that the load `site` would read, computed in its place from the buffer's definition."""
    buffer, mask = site.buffer, site.mask
    assert buffer.value is not None
    value = Rewrite(dict(zip(buffer.axes, site.indices, strict=True)))(buffer.value)
    if mask is None:
        return value
    return where(mask, guarded(value, mask, but_for=set(walk(site.children))), 0)


def guarded(value: Value, mask: Value, but_for: Container[Value] = ()) -> Value:
    """`value`, changed so that it loads nothing where `mask` is false. The loads in `but_for` stay as they are."""

    def guard(site: Value) -> Value:
        if not isinstance(site, Load) or site in but_for:
            return site
        return load(site.buffer, site.indices, mask & (site.mask or TRUE))

    return value if mask is TRUE else Rewrite(change=guard)(value)
