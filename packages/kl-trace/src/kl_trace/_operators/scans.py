"""Running sums, products and extremes along one axis."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from kl_trace._generate.casts import convert
from kl_trace._generate.index import Index, flatten, loops, of, unflatten
from kl_trace._generate.ops import Fold
from kl_trace._generate.program import IndexedView, Indices, LoopProgram
from kl_trace._generate.templates.scan import Scan
from kl_trace._generate.values import TemplateResult, Value, constant, index_value, where
from kl_trace._ir.operators import WhenEmpty, onnx_fault, rule, when_empty
from kl_trace._ir.tape import Ref
from kl_trace._operators.reductions import reducing
from kl_trace._operators.sorting import Lines, length_bound
from kl_trace._sizes.arithmetic import volume

aten = torch.ops.aten


def _scan(kind: Fold, p: LoopProgram, out: Ref, x: IndexedView, dim: int, *_: Any) -> None:
    over = reducing(p, x, dim)
    kept = [x.sizes[axis] for axis in over.kept]
    if over.count == 1 or 0 in x.sizes:
        p.assign(out, x.at)
        return
    (along,) = over.folded
    row, column = loops([volume(kept), over.count])
    at = list(unflatten(of(row), kept))
    term = convert(x.at([*at[:along], of(column), *at[along:]]), out.dtype).widened()
    scan = Scan(kind, row, column, term, transposes=x.ref is not None and x.ref.strides[along] != 1)

    def element(at: Indices) -> Value:
        line = flatten([at[axis] for axis in over.kept], kept)
        return TemplateResult(term.dtype, scan, (line, at[along]))

    p.assign(out, element)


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

    def running_maximum(term: Callable[[Index, Index], Value]) -> IndexedView:
        row, column = loops([lines.count, lines.length])
        value = term(of(row), of(column))
        scan = Scan(Fold.MAX, row, column, value, transposes=x.ref is not None and x.ref.strides[dim] != 1)
        return p.define([row.size, column.size], lambda at: TemplateResult(value.dtype, scan, tuple(at)), now=True)

    def place_if_best(row: Index, place: Index) -> Value:
        return where(lines.key(row, place, least=least).eq(best.at([row, place])), index_value(place, torch.int32), 0)

    best = running_maximum(lambda row, place: lines.key(row, place, least=least))
    lines.assign(running_maximum(place_if_best).at)


when_empty(WhenEmpty.GIVES_EMPTY, aten.cumsum)
onnx_fault("overflows", aten.logcumsumexp)
