"""The kernels for elementwise work and reductions: each program takes a tile of rows and columns.

A reduction runs along the columns, in registers if they fit and else in a loop. So a norm is one kernel, and
so is a matrix-vector product with the norm before it and the residual after it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from kl_core import Expr
from kl_trace._generate.index import Var
from kl_trace._generate.ops import Fold, Op
from kl_trace._generate.rewrite import find, walk
from kl_trace._generate.stores import Store
from kl_trace._generate.target import Target
from kl_trace._generate.templates.base import Part, Point, Template, TileConfig
from kl_trace._generate.values import Reduce, neutral
from kl_trace._generate.writer import Writer, arithmetic, type_name
from kl_trace._sizes.arithmetic import ceil_div, known_factor, next_power_of_2, power_of_2_factor, volume
from kl_trace._sizes.symbols import Size

# The most columns that a program holds in registers, for a fixed and for a dynamic length.
_MAX_RESIDENT = 16384
_MAX_RESIDENT_DYNAMIC = 1024
_LOOP_BLOCK = 2048  # The most columns in one step of a loop.
_SERIAL_ROWS = 256  # With so many rows for each processor, they alone keep the GPU busy.
_WORTH_TUNING = 1 << 21  # A kernel with fewer elements gets just one config.
_FOLDS = {
    Fold.SUM: "tl.sum({}, 1, keep_dims=True)",
    Fold.PROD: "tl.reduce({}, 1, multiply, keep_dims=True)",
    Fold.MAX: "tl.max({}, 1, keep_dims=True)",
    Fold.MIN: "tl.min({}, 1, keep_dims=True)",
}


def combined(fold: Fold, total: str, term: str, dtype: torch.dtype) -> str:
    """The source of one step of a fold."""
    if fold is Fold.SUM:
        return arithmetic(Op.ADD, total, term, dtype)
    if fold is Fold.PROD:
        return arithmetic(Op.MUL, total, term, dtype)
    function = {Fold.MAX: "tl.maximum", Fold.MIN: "tl.minimum", Fold.LOGSUMEXP: "log_add_exp"}[fold]
    return f"{function}({total}, {term})"


class Elementwise(Template):
    """The template of a kernel that reduces nothing.

    A config's one block counts a tile's elements.

    Args:
        transposes: Whether some load is contiguous along the rows, and not along the columns.
        example: The number of the kernel's elements at the example's sizes.
    """

    def __init__(self, row: Var, column: Var, *, transposes: bool, example: int) -> None:
        self.axes = (row, column)
        self._transposes = transposes
        self._example = example

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        if self._example < _WORTH_TUNING:
            return [TileConfig(4, (1024,))]
        if max(len(walk(part.values)) for part in parts) > 200:
            return [TileConfig(4, (1024,)), TileConfig(4, (512,))]
        return [TileConfig(4, (2048,)), TileConfig(4, (1024,))]

    def joins(self, other: Template, target: Target) -> bool:
        return isinstance(other, Elementwise)

    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        row, column = self.axes
        elements = config.blocks[0]  # A check may share the launch and the config of a reduction.
        columns = min(next_power_of_2(w.target.largest(column.size)), 64 if self._transposes else elements)
        factor = power_of_2_factor(known_factor(column.size))
        if row.size != 1 and 32 <= factor < columns and w.target.example(column.size) < 4 * columns:
            columns = factor  # No lane is wasted.
        rows = min(elements // columns, next_power_of_2(w.target.largest(row.size)))
        across = ceil_div(column.size, columns)
        w.size(column.size, aligns=True)
        if row.size != 1:
            down = "pid" if across == 1 else f"pid // {w.size(across)}"
            w.bind_block(row, f"{down} * {rows}", rows, "row", across=False)
        if across == 1:
            start = "0"
        elif row.size == 1:
            start = f"pid * {columns}"
        else:
            start = f"pid % {w.size(across)} * {columns}"
        w.bind_block(column, start, columns, "column", across=True)
        w.wait()
        w.store(stores)
        return volume([ceil_div(row.size, rows), across])


class Reduction(Template):
    """The template of a kernel that reduces along its columns.

    A config's first block counts a tile's elements. With a second block of 1, the config is serial: each thread takes
    rows of its own and goes through their columns one by one.

    Args:
        length: The length of the longest reduction, at the example's sizes.
        transposes: Whether the largest load is contiguous along the rows, and not along the columns.
        slides: Whether the largest load reads overlapping windows, as a pooling does.
        streams: Whether a reduction reads a large weight once, as a matrix-vector product does.
    """

    def __init__(self, row: Var, length: int, *, transposes: bool, slides: bool, streams: bool) -> None:
        self.axes = (row,)
        self.streams = streams
        self._length = length
        self._slides = slides
        self._transposes = transposes

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        tiled = self._tiled_configs(target)
        rows = target.example(self.axes[0].size)
        is_short = self._length < 64
        if (
            self.streams
            or not (self._transposes or self._slides or is_short)
            or rows < _SERIAL_ROWS * target.processors
        ):
            return tiled
        serial = [TileConfig(4, (1024, 1)), TileConfig(4, (256, 1))]
        if rows < 8 * _SERIAL_ROWS * target.processors:
            serial.reverse()
        return [*serial, tiled[0]] if self._slides or (self._transposes and is_short) else [*tiled, serial[1]]

    def _tiled_configs(self, target: Target) -> list[TileConfig]:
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
        if not isinstance(other, Reduction):
            return False
        return self._traits == other._traits

    @property
    def _traits(self) -> tuple[int, bool, bool, bool]:
        return self._length, self._transposes, self._slides, self.streams

    def loads_early(self, config: TileConfig) -> bool:
        return self.streams

    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        (row,) = self.axes
        values = [value for store in stores for value in store.values]
        reductions = find(Reduce, values)
        # A store that writes one element for each row has no column.
        by_column: dict[Var | None, list[Store]] = {}
        for store in stores:
            by_column.setdefault(next(iter(store.free - {row}), None), []).append(store)
        columns = [each.column for each in reductions] + [column for column in by_column if column is not None]
        rows, blocks = self._tile(w.target, config, list(dict.fromkeys(columns)))

        if row.size != 1:
            w.bind_block(row, f"pid * {rows}", rows, "row", across=False)
        for column, block in blocks.items():
            w.size(column.size, aligns=not self._transposes)
            if not block.looped:
                w.bind_block(column, "0", block.size, "column", across=True)
        w.wait(values)

        while reductions:
            ready = _next_together(reductions)
            _reduce(w, ready, row, rows, *blocks[ready[0].column])
            reductions = [each for each in reductions if each not in ready]

        resident_stores = []
        for along, some in by_column.items():
            if along is None or not blocks[along].looped:
                resident_stores += some
                continue
            with w.scope(column_loop(w, along, blocks[along].size)):
                _bind_step(w, along, blocks[along].size)
                w.store(some)
        w.store(resident_stores)
        return ceil_div(row.size, rows)

    def _tile(self, target: Target, config: TileConfig, columns: Sequence[Var]) -> tuple[int, dict[Var, _Block]]:
        """How many rows a program takes, and its block of each column."""
        (row,) = self.axes
        elements = config.blocks[0]
        is_serial = len(config.blocks) > 1
        if is_serial:
            return elements, dict.fromkeys(columns, _Block(1, looped=True))
        # Small models still get a program for each processor.
        spread = next_power_of_2(target.example(row.size) // target.processors + 1) // 2 or 1
        if self._transposes:
            rows = min(max(spread, 8), 64, next_power_of_2(target.largest(row.size)))
            return rows, {column: _block(target, column, elements // rows) for column in columns}
        blocks = {column: _block(target, column, None) for column in columns}
        widest = max(block.size for block in blocks.values())
        return min(max(elements // widest, 1), spread), blocks


class _Block(NamedTuple):
    """How many columns a program holds at a time, and whether it must loop over them."""

    size: int
    looped: bool


def _block(target: Target, column: Var, limit: int | None) -> _Block:
    """All of a column if that fits, and else the block of a loop over it. `limit` is the room, if it is fixed."""
    whole = target.ceiling(column.size)
    room = limit or (_MAX_RESIDENT if isinstance(column.size, int) else _MAX_RESIDENT_DYNAMIC)
    if whole <= room and target.holds(Expr.call("le", target.expr(column.size), whole)):
        return _Block(whole, looped=False)
    size = limit or min(max(next_power_of_2(target.example(column.size)), 128), _LOOP_BLOCK)
    return _Block(size, looped=True)


def _next_together(reductions: Sequence[Reduce]) -> list[Reduce]:
    """The reductions to compute next, in one pass: they need none of the others, and share a column."""
    waiting = set(reductions)
    ready = [each for each in reductions if waiting.isdisjoint(walk(each.children))]
    return [each for each in ready if each.column is ready[0].column]


def column_loop(w: Writer, column: Var, block: int) -> str:
    """The header of a loop over the blocks of `column`. Each begins at `start`."""
    return f"for start in range(0, {w.size(column.size)}, {block}):"


def _bind_step(w: Writer, column: Var, block: int) -> None:
    """Bind `column` inside its loop. A single column is a scalar, so its arithmetic is done once for all rows."""
    if block == 1:
        w.bind(column, "start", "column")
    else:
        w.bind_block(column, "start", block, "column", across=True)


def _reduce(w: Writer, reductions: Sequence[Reduce], row: Var, rows: int, block: int, looped: bool) -> None:
    """Write reductions that share their column, and need no result of each other."""
    column = reductions[0].column

    def lanes(reduction: Reduce) -> str:
        """A block of the reduction's terms, with the neutral value past the column's end."""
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
        with w.scope(column_loop(w, column, block)):
            _bind_step(w, column, block)
            for name, each in zip(partial, reductions, strict=True):
                w.line(f"{name} = {combined(each.fold, name, lanes(each), each.dtype)}")
    else:
        partial = [lanes(each) for each in reductions]
    for name, each in zip(partial, reductions, strict=True):
        w.define(each, name if looped and block == 1 else w.let(_FOLDS[each.fold].format(name), each.fold))
