"""`F.embedding_bag`, as a lookup and a fold for each bag. The operator's other results serve only its gradient."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kl_trace._capture.checked_values import ascend_to
from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._compat.size_checks import require
from kl_trace._generate.index import ZERO, Index, loops, of
from kl_trace._generate.ops import Fold, Op
from kl_trace._generate.program import Element, IndexedView, Indices, LoopProgram
from kl_trace._generate.templates.segments import Segments
from kl_trace._generate.values import TRUE, TemplateResult, Value, constant, index_value, neutral, scalar, where
from kl_trace._ir.operators import Arguments, IndexUse, indices, own_operator, rejects, rule, traces_function
from kl_trace._ir.tape import Ref
from kl_trace._operators.places import look_up
from kl_trace._sizes.symbols import Size

aten = torch.ops.aten

_MEAN, _MAX = 1, 2  # PyTorch's numbers for `mode`. 0 is the sum.


def _by_pytorch(
    table: Tensor, picks: Tensor, bounds: Tensor, mode: int, weights: Tensor | None, padding: int | None
) -> Tensor:
    bags: Tensor = aten.embedding_bag(table, picks, bounds, False, mode, False, weights, True, padding)[0]
    return bags


_BAGS = own_operator(
    "embedding_bag(Tensor table, Tensor picks, Tensor bounds, int mode, Tensor? weights, int? padding) -> Tensor",
    _by_pytorch,
    lambda table, picks, bounds, *_: table.new_empty(bounds.shape[0] - 1, table.shape[1]),
)
"""The bags alone. Bag `i` has the rows that `picks[bounds[i] : bounds[i + 1]]` names, but for the row `padding`."""


@traces_function("embedding_bag")
def _embedding_bag(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Call `F.embedding_bag`, which checks its arguments and brings them into one form."""
    with Patches() as patches:
        patches.wrap(targets.EMBEDDING_BAG, lambda _, *given: (_bags(*given), None, None, None))
        return function(*args, **kwargs)


def _bags(
    table: Tensor,
    picks: Tensor,
    offsets: Tensor,
    scales_gradient: bool,
    mode: int,
    sparse_gradient: bool,
    weights: Tensor | None,
    has_last_offset: bool,
    padding: int | None,
) -> Tensor:
    """`torch.embedding_bag`. An offset that does not ascend from 0 becomes -1, which a run reports as out of range."""
    is_first = torch.arange(offsets.shape[0], device=offsets.device) == 0
    bounds = offsets.masked_fill(torch.where(is_first, offsets != 0, offsets < offsets.roll(1)), -1)
    if not has_last_offset:
        bounds = torch.cat([bounds, bounds.new_full((1,), picks.shape[0])])
    if padding is not None:
        rows = table.shape[0]
        require((-rows <= padding) & (padding < rows), lambda: "padding_idx is no row of the table")
        padding %= rows
    bags: Tensor = _BAGS(table, picks, bounds, mode, weights, padding)
    return bags


@indices(_BAGS)
def _picks_and_bounds(named: Arguments) -> list[IndexUse]:
    picks, bounds = named["picks"], named["bounds"]
    return [IndexUse("picks", picks, named["table"].sizes[0]), IndexUse("bounds", bounds, picks.sizes[0] + 1)]


@rule(_BAGS)
def _fold_bags(
    p: LoopProgram,
    out: Ref,
    table: IndexedView,
    picks: IndexedView,
    bounds: IndexedView,
    mode: int,
    weights: IndexedView | None,
    padding: int | None,
) -> None:
    count, width = out.sizes
    (length,) = picks.sizes
    if length == 0:
        p.assign(out, lambda at: constant(0, out.dtype))
        return

    def bound(bag: Index) -> Value:
        """Where a bag starts. It is clamped, so that offsets which fail their check reach no other memory."""
        return bounds.at([bag]).to(torch.int64).apply(Op.MAXIMUM, 0).apply(Op.MINIMUM, scalar(length, torch.int64))

    def fold(kind: Fold, columns: Size, term: Callable[[Index, Index], Value]) -> Element:
        """Fold `term` of a place and a column over the places of each bag that hold no padding."""
        bag, column, place = loops([count, columns, length])
        value = term(of(place), of(column))
        if padding is not None:
            value = where(picks.at([of(place)]).ne(padding), value, neutral(kind, value.dtype))
        kernel = Segments(kind, (bag, column), place, value, (bound(of(bag)), bound(of(bag) + 1)))
        return lambda at: TemplateResult(value.dtype, kernel, tuple(at))

    def row(place: Index, column: Index, exists: Value = TRUE) -> Value:
        pick, valid = look_up(picks.at([place], exists), table.sizes[0], wraps=False)
        value = where(valid, table.at([pick, column], valid).widened(), math.nan)
        return value if weights is None else value * weights.at([place]).widened()

    def number(place: Index, column: Index) -> Value:
        value = row(place, column)
        return where(~value.is_nan(), value, -math.inf)

    def greatest(at: Indices) -> Value:
        """A bag's maximum, or 0 if the bag is empty. PyTorch passes over a NaN, unless it is the bag's first."""
        place, exists = look_up(firsts.at([at[0], ZERO]), length, wraps=False)
        first = row(place, at[1], exists)
        return where(exists, where(first.is_nan(), first, fold(Fold.MAX, width, number)(at)), 0)

    def mean(at: Indices) -> Value:
        total = fold(Fold.SUM, width, row)(at)
        size = bound(at[0] + 1) - bound(at[0]) if padding is None else members.at([at[0], ZERO])
        return total / size.apply(Op.MAXIMUM, 1).to(total.dtype)

    if mode == _MAX:
        firsts = p.define([count, 1], fold(Fold.MIN, 1, lambda place, _: index_value(place)), now=True)
        p.assign(out, greatest)
    elif mode == _MEAN:
        members = p.define([count, 1], fold(Fold.SUM, 1, lambda *_: constant(1, torch.int64)), now=True)
        p.assign(out, mean)
    else:
        p.assign(out, fold(Fold.SUM, width, row))


@rejects(aten.embedding_bag, aten._embedding_bag, aten._embedding_bag_forward_only)
def _bad_offsets(named: Arguments) -> str | None:
    offsets = named["offsets"]
    if offsets[:1].any() or not ascend_to(offsets, named["indices"].numel()):
        return "offsets that do not ascend from 0 within its indices"
    return None
