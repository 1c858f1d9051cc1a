"""Running sums, products and extremes along one axis."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from kl_trace._generate.casts import convert
from kl_trace._generate.index import Index, flatten, loops, of, unflatten
from kl_trace._generate.ops import Fold
from kl_trace._generate.program import IndexedView, LoopProgram
from kl_trace._generate.templates.base import Template
from kl_trace._generate.templates.scan import Scan, Shares, ShareTotals, share_of
from kl_trace._generate.values import TemplateResult, Value, constant, index_value, where
from kl_trace._ir.operators import WhenEmpty, onnx_fault, rule, when_empty
from kl_trace._ir.tape import Ref
from kl_trace._operators.reductions import reducing
from kl_trace._operators.sorting import Lines, length_bound
from kl_trace._sizes.arithmetic import volume
from kl_trace._sizes.symbols import Size

aten = torch.ops.aten


Term = Callable[[Index, Index], Value]
"""Gives the value at a column of a row."""


def _running(p: LoopProgram, kind: Fold, rows: Size, length: Size, term: Term, *, transposes: bool) -> Term:
    """The running fold of `term` along each row. `transposes` says that a row's terms are far apart in memory."""
    row, column = loops([rows, length])
    value = term(of(row), of(column))
    shares = None
    if share := share_of(p.target, rows, length, transposes=transposes):
        folds = ShareTotals(kind, row, column, value, share, transposes=transposes)
        number = folds.axes[1]
        totals = _stored(p, rows, number.size, _result_of(folds), transposes=transposes)
        # Each program folds the earlier totals itself, unless they are many beside its own terms.
        running = 4 * p.target.example(number.size) > share
        if running:
            totals = _running(p, kind, rows, number.size, totals, transposes=transposes)
            totals = _stored(p, rows, number.size, totals, transposes=transposes)
        shares = Shares(share, number, totals(of(row), of(number)), running)
    return _result_of(Scan(kind, row, column, value, shares, transposes=transposes))


def _result_of(template: Template) -> Term:
    dtype = template.extras[0].dtype
    return lambda row, column: TemplateResult(dtype, template, (row, column))


def _stored(p: LoopProgram, rows: Size, length: Size, term: Term, *, transposes: bool) -> Term:
    """`term`, read from a matrix that is written now. If it `transposes`, that has its rows side by side."""
    order = -1 if transposes else 1
    matrix = p.define([rows, length][::order], lambda at: term(*at[::order]), now=True)
    return lambda row, column: matrix.at([row, column][::order])


def _is_strided(x: IndexedView, dim: int) -> bool:
    return x.ref is not None and x.ref.strides[dim] != 1


def _scan(kind: Fold, p: LoopProgram, out: Ref, x: IndexedView, dim: int, *_: Any) -> None:
    over = reducing(p, x, dim)
    kept = [x.sizes[axis] for axis in over.kept]
    if over.count == 1 or 0 in x.sizes:
        p.assign(out, x.at)
        return
    (along,) = over.folded

    def term(row: Index, column: Index) -> Value:
        at = unflatten(row, kept)
        return convert(x.at([*at[:along], column, *at[along:]]), out.dtype).widened()

    result = _running(p, kind, volume(kept), over.count, term, transposes=_is_strided(x, along))
    p.assign(out, lambda at: result(flatten([at[axis] for axis in over.kept], kept), at[along]))


rule(aten.cumsum.default)(functools.partial(_scan, Fold.SUM))
rule(aten.cumprod.default)(functools.partial(_scan, Fold.PROD))
rule(aten.logcumsumexp.default, aten._logcumsumexp.default)(functools.partial(_scan, Fold.LOGSUMEXP))


@rule(aten.cummax.default, aten.cummin.default)
def _running_extreme(p: LoopProgram, out: Ref, x: IndexedView, dim: int) -> None:
    """The position is the last that equals the extreme so far. A NaN beats every number."""
    lines = Lines(p, x, dim)
    least = p.operator == "cummin"
    if lines.is_trivial:
        lines.assign(lambda at: constant(0, torch.int32))
        return
    length_bound(p, lines.length)
    transposes = _is_strided(x, dim)

    def running_maximum(term: Term) -> Term:
        return _running(p, Fold.MAX, lines.count, lines.length, term, transposes=transposes)

    def key(row: Index, place: Index) -> Value:
        return lines.key(row, place, least=least)

    def place_if_best(row: Index, place: Index) -> Value:
        return where(key(row, place).eq(best(row, place)), index_value(place, torch.int32), 0)

    best = _stored(p, lines.count, lines.length, running_maximum(key), transposes=transposes)
    places = _stored(p, lines.count, lines.length, running_maximum(place_if_best), transposes=transposes)
    lines.assign(lambda at: places(*at))


when_empty(WhenEmpty.GIVES_EMPTY, aten.cumsum)
onnx_fault("overflows", aten.logcumsumexp)
