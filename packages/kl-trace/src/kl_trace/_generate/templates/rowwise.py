"""The kernels for elementwise work and reductions: each program takes a tile of rows and columns.

A reduction runs along the columns, in registers if they fit and else in a loop. So a norm is one kernel, and
so is a matrix-vector product with the norm before it and the residual after it.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from kl_core import Expr
from kl_trace._generate.index import Var
from kl_trace._generate.ops import Fold, Op
from kl_trace._generate.rewrite import find, walk
from kl_trace._generate.sizes import ceil_div, known_factor, next_power_of_2, volume
from kl_trace._generate.stores import Store
from kl_trace._generate.target import Target
from kl_trace._generate.templates.base import Part, Point, Template, TileConfig
from kl_trace._generate.values import Reduce, Value, lowest, neutral
from kl_trace._generate.writer import Writer, arithmetic, type_name
from kl_trace._sizes.symbols import Size

_MAX_RESIDENT, _MAX_RESIDENT_DYNAMIC, _LOOP_BLOCK = 16384, 1024, 2048
_WORTH_TUNING = 1 << 21
_FOLDS = {
    Fold.SUM: "tl.sum({}, 1, keep_dims=True)",
    Fold.PROD: "tl.reduce({}, 1, multiply, keep_dims=True)",
    Fold.MAX: "tl.max({}, 1, keep_dims=True)",
    Fold.MIN: "tl.min({}, 1, keep_dims=True)",
}
_SCANS = {
    Fold.SUM: ("0", "tl.cumsum({}, 1)"),
    Fold.PROD: ("1", "tl.cumprod({}, 1)"),
    Fold.LOGSUMEXP: ('float("-inf")', "tl.associative_scan({}, 1, log_add_exp)"),
    Fold.MAX: ("{least}", "tl.associative_scan({}, 1, greater)"),
}


def _combined(fold: Fold, total: str, term: str, dtype: torch.dtype) -> str:
    """The source of one step of a fold."""
    if fold is Fold.SUM:
        return arithmetic(Op.ADD, total, term, dtype)
    if fold is Fold.PROD:
        return arithmetic(Op.MUL, total, term, dtype)
    function = {Fold.MAX: "tl.maximum", Fold.MIN: "tl.minimum", Fold.LOGSUMEXP: "log_add_exp"}[fold]
    return f"{function}({total}, {term})"


class Elementwise(Template):
    """The template of a kernel that reduces nothing.

    If it `transposes`, some load runs along the rows. A config's one block counts a tile's elements.
    """

    def __init__(self, row: Var, column: Var, *, transposes: bool, example: int) -> None:
        self.axes, self._transposes, self._example = (row, column), transposes, example

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        if max(len(walk(part.values)) for part in parts) > 200:
            return [TileConfig(4, (1024,)), TileConfig(4, (512,))][: 1 + (self._example >= _WORTH_TUNING)]
        if self._example < _WORTH_TUNING:
            return [TileConfig(4, (1024,))]
        return [TileConfig(4, (2048,)), TileConfig(4, (1024,))]

    def joins(self, other: Template, target: Target) -> bool:
        return isinstance(other, Elementwise)

    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        (row, column), (elements,) = self.axes, config.blocks
        columns = min(next_power_of_2(w.target.largest(column.size)), 64 if self._transposes else elements)
        factor = known_factor(column.size)
        if row.size != 1 and 32 <= factor & -factor < columns and w.target.example(column.size) < 4 * columns:
            columns = factor & -factor  # No lane is wasted.
        rows = min(elements // columns, next_power_of_2(w.target.largest(row.size)))
        across = ceil_div(column.size, columns)
        w.size(column.size, aligns=True)
        if row.size != 1:
            down = "pid" if across == 1 else f"pid // {w.size(across)}"
            w.bind_block(row, f"{down} * {rows}", rows, "row", across=False)
        start = "0" if across == 1 else f"{'pid' if row.size == 1 else f'pid % {w.size(across)}'} * {columns}"
        w.bind_block(column, start, columns, "column", across=True)
        w.wait()
        w.store(stores)
        return volume([ceil_div(row.size, rows), across])


class Reduction(Template):
    """The template of a kernel that reduces or scans along its columns.

    If it `transposes`, the largest load runs along the rows. If it `streams`, that load is a weight. A config's one
    block counts a tile's elements.
    """

    def __init__(self, row: Var, length: int, *, transposes: bool, streams: bool) -> None:
        self.axes, self._length, self._transposes, self.streams = (row,), length, transposes, streams

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        block = min(next_power_of_2(self._length), _MAX_RESIDENT)
        if self._transposes:
            return [TileConfig(8, (4096,))]
        if self.streams:
            return [TileConfig(4, (8192,)) if block <= 4096 else TileConfig(8, (16384,))]
        usual = TileConfig(min(max(block // 512, 4), 16), (max(block, 2048),))
        if target.example(self.axes[0].size) * self._length < _WORTH_TUNING or block > 2048:
            return [usual]
        return [usual, TileConfig(1 if block <= 1024 else 2, (max(block, 1024),)), TileConfig(8, (4096,))]

    def joins(self, other: Template, target: Target) -> bool:
        return isinstance(other, Reduction) and (self._length, self._transposes, self.streams) == (
            other._length,
            other._transposes,
            other.streams,
        )

    def loads_early(self, config: TileConfig) -> bool:
        return self.streams

    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        (row,), (elements,), target = self.axes, config.blocks, w.target
        values = [value for store in stores for value in store.values]
        reductions = find(Reduce, values)
        by_column: dict[Var | None, list[Store]] = {}
        for store in stores:
            by_column.setdefault(next(iter(store.free - {row}), None), []).append(store)
        columns = list(dict.fromkeys([*(each.column for each in reductions), *filter(None, by_column)]))
        # Small models still get a program for each processor.
        spread = next_power_of_2(target.example(row.size) // target.processors + 1) // 2 or 1
        rows = min(max(spread, 8), 64, next_power_of_2(target.largest(row.size))) if self._transposes else 0
        blocks = {column: _block(target, column, elements // rows if rows else None) for column in columns}
        rows = rows or min(max(elements // max(block for block, _ in blocks.values()), 1), spread)
        if row.size != 1:
            w.bind_block(row, f"pid * {rows}", rows, "row", across=False)
        for column, (block, looped) in blocks.items():
            w.size(column.size, aligns=not self._transposes)
            if not looped:
                w.bind_block(column, "0", block, "column", across=True)
        w.wait(values)
        while reductions:
            waiting = set(reductions)
            ready = [each for each in reductions if waiting.isdisjoint(walk(each.children))]
            ready = [each for each in ready if each.column is ready[0].column]
            _reduce(w, ready, row, rows, *blocks[ready[0].column])
            reductions = [each for each in reductions if each not in ready]
        looped_stores = {column: some for column, some in by_column.items() if column and blocks[column][1]}
        for column, some in looped_stores.items():
            with w.scope(_loop(w, column, blocks[column][0])):
                w.bind_block(column, "start", blocks[column][0], "column", across=True)
                w.store(some)
        w.store([store for column, some in by_column.items() if column not in looped_stores for store in some])
        return ceil_div(row.size, rows)


def _block(target: Target, column: Var, limit: int | None) -> tuple[int, bool]:
    """How many columns a program holds at a time, and whether it must loop over them."""
    whole = target.ceiling(column.size)
    room = limit or (_MAX_RESIDENT if isinstance(column.size, int) else _MAX_RESIDENT_DYNAMIC)
    if whole <= room and target.holds(Expr.call("le", target.expr(column.size), whole)):
        return whole, False
    return limit or min(max(next_power_of_2(target.example(column.size)), 128), _LOOP_BLOCK), True


def _loop(w: Writer, column: Var, block: int) -> str:
    return f"for start in range(0, {w.size(column.size)}, {block}):"


def _reduce(w: Writer, reductions: Sequence[Reduce], row: Var, rows: int, block: int, looped: bool) -> None:
    """They share their column, and need no result of each other."""
    column = reductions[0].column

    def lanes(reduction: Reduce) -> str:
        fold, body = reduction.fold, reduction.term
        name = w.value(body)
        for mask in w.range_mask([column]):
            name = w.let(f"tl.where({mask}, {name}, {w.value(neutral(fold, body.dtype))})")
        return name if column in body.free else w.let(f"{name} + tl.zeros((1, {block}), {type_name(body.dtype)})")

    if looped:
        partial = [w.fresh("partial") for _ in reductions]
        for name, each in zip(partial, reductions, strict=True):
            first = w.value(neutral(each.fold, each.dtype))
            w.line(f"{name} = tl.broadcast_to({first}, ({rows if row in each.free else 1}, {block}))")
        with w.scope(_loop(w, column, block)):
            w.bind_block(column, "start", block, "column", across=True)
            for name, each in zip(partial, reductions, strict=True):
                w.line(f"{name} = {_combined(each.fold, name, lanes(each), each.dtype)}")
    else:
        partial = [lanes(each) for each in reductions]
    for name, each in zip(partial, reductions, strict=True):
        w.define(each, w.let(_FOLDS[each.fold].format(name), each.fold))


class Scan(Template):
    """Folds `value` along `column`, and gives each step. A config's blocks are a tile's rows and columns."""

    def __init__(self, fold: Fold, row: Var, column: Var, value: Value, *, transposes: bool) -> None:
        self.axes, self.extras, self._fold, self._transposes = (row, column), (value,), fold, transposes

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        rows, length = (next_power_of_2(target.at(axis.size, point)) for axis in self.axes)
        columns = min(max(length, 32), 64 if self._transposes else 4096)
        return [TileConfig(4, (min(max(2048 // columns, 1), rows), columns))]

    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        (row, column), (value,), (rows, block) = self.axes, self.extras, config.blocks
        first, running = _SCANS[self._fold]
        first = first.format(least=lowest(value.dtype).number)
        w.bind_block(row, f"pid * {rows}", rows, "row", across=False)
        w.define_result("result", self.axes)
        w.wait()
        w.line(f"carry = tl.full(({rows}, 1), {first}, {type_name(value.dtype)})")
        with w.scope(_loop(w, column, block)):
            w.bind_block(column, "start", block, "column", across=True)
            last = f"tl.arange(0, {block})[None, :] == {block - 1}"
            within_block = running.format(f"tl.broadcast_to({w.value(value)}, ({rows}, {block}))")
            w.line(
                f"result = {_combined(self._fold, 'carry', within_block, value.dtype)}",
                f"carry = tl.sum(tl.where({last}, result, 0), 1, keep_dims=True)",
            )
            w.store(stores)
        return ceil_div(row.size, rows)
