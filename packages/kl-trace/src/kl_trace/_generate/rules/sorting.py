"""Sorts, searches in sorted rows, and running extremes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kl_core import Expr
from kl_trace._generate.casts import convert
from kl_trace._generate.index import ZERO, Index, Lookup, flatten, loops, of, unflatten
from kl_trace._generate.ops import Fold, Op
from kl_trace._generate.program import IndexedView, Indices, LoopProgram, Unsupported
from kl_trace._generate.rules.elementwise import common_type
from kl_trace._generate.rules.registry import rule
from kl_trace._generate.rules.scatter_reduce import ordered_key
from kl_trace._generate.sizes import volume
from kl_trace._generate.templates.rowwise import Scan
from kl_trace._generate.values import (
    TRUE,
    TemplateResult,
    TensorBuffer,
    Value,
    constant,
    index_value,
    inside,
    scalar,
    where,
)
from kl_trace._ir.tape import Operation, Ref
from kl_trace._sizes.symbols import Size

aten = torch.ops.aten

# Runs of up to this many elements are sorted by counting the smaller ones. Longer rows are merged from such runs.
_RUN = 128
# Positions have 32 bits.
_LONGEST = 2**29


def _bound(p: LoopProgram, length: Size) -> int:
    """A power of 2 that `length` never exceeds. A size read on the host may have no bound of its own."""
    if p.target.example(length) > _LONGEST:
        raise Unsupported
    bound = min(p.target.ceiling(length), _LONGEST)
    fits = Expr.call("le", p.target.expr(length), bound)
    if not p.target.holds(fits):
        p.target.limit(fits, p.event.origin)
    return bound


def _number(size: Size) -> Value:
    return scalar(size, torch.int32)


def _index(place: Value, size: Size) -> Index:
    return ZERO if size == 1 else of(Lookup(place, size))


def _search(low: Value, high: Value, most: int, is_before: Callable[[Value, Value], Value]) -> Value:
    """The first of at most `most` places from `low` that is not before the target, or else `high`.

    `is_before` takes a place, and whether it may be read. The probes are PyTorch's, so unsorted rows agree too.
    """
    for _ in range(most.bit_length()):
        is_open = low < high
        middle = (low + high).apply(Op.SHIFT_RIGHT, 1)
        goes_up = is_open & is_before(middle, is_open)
        low, high = where(goes_up, middle + 1, low), where(goes_up, high, middle)
    return low


@rule(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _searchsorted(
    p: LoopProgram,
    out: Ref,
    rows: IndexedView,
    targets: Any,
    as_int32: bool,
    right: bool,
    side: str | None,
    sorter: IndexedView | None,
) -> None:
    """Tracing has applied the `sorter`."""
    length = rows.sizes[-1]
    dtype = common_type(p, [rows, targets])
    most = _bound(p, length)

    def element(at: Indices) -> Value:
        target = convert(targets.at(at), dtype) if isinstance(targets, IndexedView) else scalar(targets, dtype)

        def is_before(place: Value, exists: Value) -> Value:
            probe = convert(rows.at([*at[: rows.rank - 1], _index(place, length)], exists), dtype)
            return ~(probe > target if right or side == "right" else probe >= target)

        return _search(_number(0), _number(length), most, is_before)

    p.assign(out, element)


class _Lines:
    """The lines of `x` along one axis, as the rows of a matrix. An operator gives values and their positions."""

    def __init__(self, p: LoopProgram, x: IndexedView, dim: int) -> None:
        if x.dtype in (torch.uint16, torch.uint32, torch.uint64):
            raise Unsupported
        self._p = p
        self._x = x
        self._axis = dim % max(x.rank, 1)
        self._outer = self._without_axis(x.sizes)
        self.count = volume(self._outer)
        self.length = x.sizes[self._axis] if x.rank else 1
        self.is_trivial = self.length == 1 or 0 in x.sizes

    def _without_axis(self, items: Any) -> list[Any]:
        return [item for axis, item in enumerate(items) if axis != self._axis]

    def _at(self, outer: Indices, place: Index) -> Value:
        return self._x.at([*outer[: self._axis], place, *outer[self._axis :]][: self._x.rank])

    def key(self, row: Index, place: Index, *, least: bool = False) -> Value:
        """An element's `ordered_key`, with 0.0 and -0.0 equal."""
        element = self._at(unflatten(row, self._outer), place).widened()
        return ordered_key(where(element.eq(0), constant(0, element.dtype), element), least=least)

    def assign(self, position: Callable[[Indices], Value]) -> None:
        """Assign the operator's values and positions.

        `position` takes a row and a place in it, and says which element of that line the result has there.
        """
        assert isinstance(self._p.event, Operation)
        values, positions = self._p.event.outputs

        def chosen(at: Indices) -> Value:
            return position([flatten(self._without_axis(at), self._outer), at[self._axis] if at else ZERO])

        def value(at: Indices) -> Value:
            return self._at(self._without_axis(at), _index(chosen(at), self.length))

        self._p.assign(values, value)
        self._p.assign(positions, chosen)


@rule(aten.sort.stable)
def _sort(p: LoopProgram, out: Ref, x: IndexedView, stable: bool | None, dim: int, descending: bool) -> None:
    lines = _Lines(p, x, dim)
    if lines.is_trivial:
        lines.assign(lambda at: _number(0))
        return
    sizes = [lines.count, lines.length]
    bound = _bound(p, lines.length)
    keys = p.define(sizes, lambda at: ~lines.key(*at) if descending else lines.key(*at))
    origins = p.define(sizes, lambda at: index_value(at[1], torch.int32))
    places = _places_in_runs(p, keys, min(bound, _RUN))
    for doublings in range((bound // _RUN).bit_length() - 1):
        keys, origins = _moved(p, keys, places), _moved(p, origins, places)
        places = _places_in_merged_runs(p, keys, _RUN << doublings)
    lines.assign(_moved(p, origins, places).at)


@rule(aten.sort.default)
def _sort_short_rows(p: LoopProgram, out: Ref, x: IndexedView, dim: int, descending: bool) -> None:
    """Sort short rows of floats, for which the runtime takes more launches. It keeps integers and long rows."""
    if not x.dtype.is_floating_point or not x.rank or p.target.ceiling(x.sizes[dim]) > _RUN:
        raise Unsupported
    _sort(p, out, x, True, dim, descending)


@rule(aten.topk.default)
def _top(p: LoopProgram, out: Ref, x: IndexedView, count: Size, dim: int, largest: bool, in_order: bool) -> None:
    """`out` takes the start of each sorted row."""
    _sort_short_rows(p, out, x, dim, largest)


def _places_in_runs(p: LoopProgram, keys: IndexedView, run: int) -> IndexedView:
    """Where each key goes if every `run` of its row is sorted."""

    def start(at: Indices) -> Index:
        return at[1] // run * run

    def comes_first(at: Indices, within: Indices) -> Value:
        place = start(at) + within[0]
        exists = inside(place, keys.sizes[1])
        own, other = keys.at(at), keys.at([at[0], place], exists)
        is_earlier = index_value(place, torch.int32) < index_value(at[1], torch.int32)
        return (exists & ((other < own) | (other.eq(own) & is_earlier))).to(torch.int32)

    ranks = p.fold(Fold.SUM, keys.sizes, [run], comes_first)
    return p.define(keys.sizes, lambda at: ranks.at(at) + index_value(start(at), torch.int32), now=True)


def _places_in_merged_runs(p: LoopProgram, keys: IndexedView, run: int) -> IndexedView:
    """Where each key goes if each pair of sorted runs is merged. The first of a pair wins a tie."""
    length = keys.sizes[1]

    def element(at: Indices) -> Value:
        place = index_value(at[1], torch.int32)
        own = keys.at(at)
        is_second = place.apply(Op.AND, run).ne(0)
        start = place.apply(Op.AND, -run).apply(Op.XOR, run)  # Where the other run of the pair starts.

        def is_before(probe: Value, exists: Value) -> Value:
            other = keys.at([at[0], _index(probe, length)], exists)
            return (other < own) | (other.eq(own) & is_second)

        end = (start + run).apply(Op.MINIMUM, _number(length)).apply(Op.MAXIMUM, start)
        return place.apply(Op.AND, ~run) + (_search(start, end, run, is_before) - start)

    return p.define(keys.sizes, element, now=True)


def _moved(p: LoopProgram, rows: IndexedView, places: IndexedView) -> IndexedView:
    """`rows`, with each element moved to its place. Each row of `places` is a permutation."""
    moved = p.whole(TensorBuffer(rows.dtype, rows.sizes, keeps_order=True))
    p.update(moved, rows.sizes, lambda at: ([at[0], _index(places.at(at), rows.sizes[1])], rows.at(at), TRUE))
    return moved


@rule(aten.cummax.default, aten.cummin.default)
def _running_extreme(p: LoopProgram, out: Ref, x: IndexedView, dim: int) -> None:
    """The position is the last that equals the extreme so far. A NaN beats every number."""
    lines = _Lines(p, x, dim)
    least = p.operator == "cummin"
    if lines.is_trivial:
        lines.assign(lambda at: _number(0))
        return
    _bound(p, lines.length)

    def running_maximum(term: Callable[[Index, Index], Value]) -> IndexedView:
        row, column = loops([lines.count, lines.length])
        value = term(of(row), of(column))
        scan = Scan(Fold.MAX, row, column, value, transposes=x.ref is not None and x.ref.strides[dim] != 1)
        return p.define([row.size, column.size], lambda at: TemplateResult(value.dtype, scan, tuple(at)), now=True)

    def place_if_best(row: Index, place: Index) -> Value:
        return where(lines.key(row, place, least=least).eq(best.at([row, place])), index_value(place, torch.int32), 0)

    best = running_maximum(lambda row, place: lines.key(row, place, least=least))
    lines.assign(running_maximum(place_if_best).at)
