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
from kl_trace._generate.ops import Fold, Op
from kl_trace._generate.program import IndexedView, Indices, LoopProgram, Unsupported
from kl_trace._generate.values import TRUE, TensorBuffer, Value, constant, index_value, inside, scalar, where
from kl_trace._ir.operators import Arguments, WhenEmpty, decomposes, demands, rewrites, rule, when_empty
from kl_trace._ir.tape import Operation, Ref
from kl_trace._operators.arguments import common_type, require_shape
from kl_trace._operators.ordering import ordered_key
from kl_trace._sizes.arithmetic import volume
from kl_trace._sizes.symbols import Size

aten = torch.ops.aten


# Runs of up to this many elements are sorted by counting the smaller ones. Longer rows are merged from such runs.
_RUN = 128
# Positions have 32 bits.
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
    """`_search_in_order` has applied the `sorter`."""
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
    lines = Lines(p, x, dim)
    if lines.is_trivial:
        lines.assign(lambda at: _number(0))
        return
    sizes = [lines.count, lines.length]
    bound = length_bound(p, lines.length)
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


@rewrites(aten.sort.default)
def _sort_a_mask(op: OpOverload, value: Tensor, *how: Any) -> Any:
    """ONNX sorts only numbers."""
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
