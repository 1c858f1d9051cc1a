"""Sorts, the order statistics that are taken from them, and searches in sorted rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kl_core import Expr
from kl_trace._compat.torch_api import OpOverload
from kl_trace._generate.casts import convert
from kl_trace._generate.index import ZERO, Index, Lookup, flatten, of, unflatten
from kl_trace._generate.ops import Op
from kl_trace._generate.program import IndexedView, Indices, LoopProgram, Unsupported
from kl_trace._generate.values import Value, constant, scalar, where
from kl_trace._ir.operators import (
    Arguments,
    Call,
    WhenEmpty,
    decomposes,
    demands,
    onnx_cliff,
    rewrites,
    rule,
    when_empty,
)
from kl_trace._ir.tape import Operation, Ref
from kl_trace._operators.arguments import common_type, require_shape
from kl_trace._operators.ordering import key_bits, ordered_key, short_key
from kl_trace._operators.sorted_rows import Keys, first_places
from kl_trace._sizes.arithmetic import plain, volume
from kl_trace._sizes.symbols import Size

aten = torch.ops.aten


# The longest row that a kernel sorts or searches, since positions have 32 bits.
_LONGEST = 2**29


def length_bound(p: LoopProgram, length: Size) -> int:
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
    """A binary search for each target. `sorter` is not read, since `_search_in_order` has already applied it."""
    length = rows.sizes[-1]
    dtype = common_type(p, [rows, targets])
    most = length_bound(p, length)

    def element(at: Indices) -> Value:
        target = convert(targets.at(at), dtype) if isinstance(targets, IndexedView) else scalar(targets, dtype)

        def is_before(place: Value, exists: Value) -> Value:
            probe = convert(rows.at([*at[: rows.rank - 1], _index(place, length)], exists), dtype)
            return ~(probe > target if right or side == "right" else probe >= target)

        return _search(_number(0), _number(length), most, is_before)

    p.assign(out, element)


class Lines:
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

    def _at(self, outer: Indices, place: Index, exists: Value | None = None) -> Value:
        return self._x.at([*outer[: self._axis], place, *outer[self._axis :]][: self._x.rank], exists)

    def key(self, row: Index, place: Index, exists: Value | None = None, *, least: bool = False) -> Value:
        """An element's `ordered_key`, with 0.0 and -0.0 equal."""
        element = self._at(unflatten(row, self._outer), place, exists).widened()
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
            # The values read the positions, so that one kernel writes both.
            place = chosen(at) if positions is None else self._p.view(positions).at(at)
            return self._at(self._without_axis(at), _index(place, self.length))

        self._p.assign(positions, chosen)
        self._p.assign(values, value)


def _most(p: LoopProgram, size: Size) -> int:
    """A number that `size` never exceeds."""
    bound = length_bound(p, size)
    return int(min(bound, p.target.interval(size)[1]))


def _assign_first(p: LoopProgram, x: IndexedView, dim: int, count: Size | None, *, descending: bool) -> None:
    """Assign the first `count` elements of each sorted line, or all, and their positions."""
    lines = Lines(p, x, dim)
    if lines.is_trivial or count == 0:
        lines.assign(lambda at: _number(0))
        return

    def key(row: Index, place: Index, exists: Value) -> Value:
        ascending = short_key(lines.key(row, place, exists), x.dtype)
        return ~ascending if descending else ascending

    keys = Keys(lines.count, lines.length, _most(p, lines.length), key_bits(x.dtype), key)
    count = lines.length if count is None else count
    lines.assign(first_places(p, keys, count, _most(p, count)).at)


@rule(aten.sort.default)
def _sort(p: LoopProgram, out: Ref, x: IndexedView, dim: int, descending: bool) -> None:
    _assign_first(p, x, dim, None, descending=descending)


@rule(aten.sort.stable)
def _stable_sort(p: LoopProgram, out: Ref, x: IndexedView, stable: bool | None, dim: int, descending: bool) -> None:
    _assign_first(p, x, dim, None, descending=descending)


@rule(aten.topk.default)
def _top(p: LoopProgram, out: Ref, x: IndexedView, count: Size, dim: int, largest: bool, in_order: bool) -> None:
    _assign_first(p, x, dim, plain(count), descending=largest)


@rewrites(aten.sort.default)
def _sort_a_mask(op: OpOverload, value: Tensor, *how: Any) -> Any:
    """Sort booleans as integers, since ONNX sorts only numbers."""
    if value.dtype != torch.bool:
        return NotImplemented
    ordered, places = op(value.int(), *how)
    return ordered.bool(), places


@rewrites(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _search_in_order(
    op: OpOverload, rows: Tensor, targets: Any, *, sorter: Tensor | None = None, **options: Any
) -> Any:
    if sorter is None:
        return NotImplemented
    return op(rows.gather(-1, sorter), targets, **options)


@demands(aten.searchsorted)
def _each_row_has_its_targets(named: Arguments) -> None:
    rows, targets, sorter = named["sorted_sequence"], named["self"], named["sorter"]
    if sorter is not None:
        require_shape("the sorter", sorter.shape, rows.shape)
    if rows.ndim > 1:
        require_shape("the values, but for their last axis,", targets.shape[:-1], rows.shape[:-1])


def _pick_in_order(x: Tensor, dim: int, keepdim: bool, rank: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """Pick one element of each line along `dim` by its place in sorted order, and give its value and its position.

    `rank` gets `x` with that axis last, and says which place to take in each line.
    """
    lines = torch.atleast_1d(x).movedim(dim, -1)
    place = rank(lines).clamp(0, lines.shape[-1] - 1)
    value, position = (part.gather(-1, place).movedim(-1, dim) for part in lines.sort(stable=True))
    return (value, position) if keepdim and x.ndim else (value.squeeze(dim), position.squeeze(dim))


def _numbers_in(lines: Tensor) -> Tensor:
    return (~lines.isnan()).sum(-1, keepdim=True)


@decomposes(aten.kthvalue.default)
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _pick_in_order(x, dim, keepdim, lambda lines: torch.full_like(lines[..., :1], k - 1, dtype=torch.int64))


@decomposes(aten.median.dim)
def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The median of each line. That of a line with NaNs is its first NaN."""

    def rank(lines: Tensor) -> Tensor:
        numbers = _numbers_in(lines)
        return torch.where(numbers == lines.shape[-1], (numbers - 1) // 2, numbers)

    return _pick_in_order(x, dim, keepdim, rank)


@decomposes(aten.nanmedian.dim)
def _nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _pick_in_order(x, dim, keepdim, lambda lines: (_numbers_in(lines) - 1) // 2)


@decomposes(aten.mode.default)
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The least of the most frequent values, at its last position."""

    def rank(lines: Tensor) -> Tensor:
        ordered = lines.sort(stable=True).values
        places = torch.arange(lines.shape[-1], device=x.device)
        starts = torch.where(ordered != ordered.roll(1, -1), places, 0).cummax(-1).values
        return (places - starts).argmax(-1, keepdim=True)

    return _pick_in_order(x, dim, keepdim, rank)


decomposes(aten.median.default)(lambda x: _median(x.flatten(), 0)[0])
decomposes(aten.nanmedian.default)(lambda x: _nanmedian(x.flatten(), 0)[0])
when_empty(WhenEmpty.GIVES_EMPTY, aten.searchsorted)


@onnx_cliff(aten.topk.default, aten.sort.default)
def _has_long_rows(call: Call) -> bool:
    """ONNX Runtime's `TopK` gives a whole row to one block of threads."""
    length = (call.first.sizes or (1,))[call.named["dim"]]
    return isinstance(length, int) and length > 16384
