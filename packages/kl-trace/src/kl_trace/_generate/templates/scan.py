"""The kernels for running sums, products and extremes.

A program walks along its rows, and carries their totals from block to block. A few long rows would leave most of the
GPU idle, so they are cut into shares: `ShareTotals` folds each, and `Scan` starts each from the totals before it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kl_trace._generate.index import Var
from kl_trace._generate.ops import Fold
from kl_trace._generate.stores import Store
from kl_trace._generate.target import Target
from kl_trace._generate.templates.base import Part, Point, Template, TileConfig
from kl_trace._generate.templates.rowwise import combined
from kl_trace._generate.values import Value, neutral
from kl_trace._generate.writer import Writer
from kl_trace._sizes.arithmetic import ceil_div, next_power_of_2, volume
from kl_trace._sizes.symbols import Size

_SCANS = {
    Fold.SUM: "tl.cumsum({}, 1)",
    Fold.PROD: "tl.cumprod({}, 1)",
    Fold.LOGSUMEXP: "tl.associative_scan({}, 1, log_add_exp)",
    Fold.MAX: "tl.associative_scan({}, 1, greater)",
}
# A product is absent: a reduction multiplies terms that are no neighbours, and so can overflow where no scan does.
_TOTALS = {
    Fold.SUM: "tl.sum({}, 1, keep_dims=True)",
    Fold.LOGSUMEXP: "tl.reduce({}, 1, log_add_exp, keep_dims=True)",
    Fold.MAX: "tl.max({}, 1, keep_dims=True)",
}
_TILE = 2048  # The elements of the usual tile.
_ACROSS = 128  # The rows that a warp reads in one go, where they are neighbours in memory.
_PROGRAMS = 2048  # About so many shares keep the whole GPU busy.
_LONGEST_SHARE = 1 << 19
_WORTH_TUNING = 1 << 20  # A kernel with fewer elements gets just one config.


def _tile(rows: int, length: int, elements: int, *, transposes: bool) -> tuple[int, int]:
    """The rows and the columns of a tile of up to so many `elements`."""
    rows, length = next_power_of_2(rows), next_power_of_2(length)
    columns = min(length, max(elements // min(rows, _ACROSS), 2) if transposes else elements)
    return min(elements // columns, rows), columns


def share_of(target: Target, rows: Size, length: Size, *, transposes: bool) -> int | None:
    """How many columns one program should take, or None if whole rows are best. It is a power of 2."""
    count, columns = target.example(rows), target.example(length)
    down, across = _tile(count, columns, _TILE, transposes=transposes)
    programs = ceil_div(max(count, 1), down)
    share = max(next_power_of_2(programs * columns // _PROGRAMS), 2 * across)
    is_busy = programs >= (4 if transposes else 2) * target.processors
    return None if is_busy or columns <= 2 * share else min(share, _LONGEST_SHARE)


@dataclass(frozen=True)
class Shares:
    """How a scan's rows are cut: into pieces of `length` columns, which `number` counts.

    `total` is the fold of that share alone. If it is `running`, it is the fold of the row up to that share's end.
    """

    length: int
    number: Var
    total: Value
    running: bool


class _Walk(Template):
    """What both templates share: a `fold` along `column`, whose value so far is the local `carry`.

    `transposes` says that a row's elements are not neighbours in memory. `share` is the number of columns that one
    program takes, or None if it takes whole rows. A config's blocks are a tile's rows and columns.
    """

    def __init__(self, fold: Fold, column: Var, share: int | None, *, transposes: bool) -> None:
        self._fold = fold
        self._column = column
        self._share = share
        self._transposes = transposes

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        rows, length = target.at(self.axes[0].size, point), target.at(self._column.size, point)
        reach = self._share or (length if isinstance(self._column.size, int) else max(length, 32))
        if self._transposes:
            # With one warp, each thread has whole columns of the tile, and needs nothing from another.
            shapes = [(1 if rows >= _ACROSS else 4, _TILE), (4, 2 * _TILE), (1, _TILE // 2)]
        elif reach > _TILE:
            shapes = [(8, 2 * _TILE), (4, _TILE), (4, 2 * _TILE)]
        else:
            shapes = [(4, _TILE), (4, _TILE // 2), (1, _TILE // 4)]
        configs = [TileConfig(warps, _tile(rows, reach, size, transposes=self._transposes)) for warps, size in shapes]
        return list(dict.fromkeys(configs)) if rows * length >= _WORTH_TUNING else configs[:1]

    def _begin(self, w: Writer, rows: int) -> tuple[str, str, Size]:
        """Bind the program's rows and `share`. Returns its first column, the end of its columns, and the grid."""
        row, length = self.axes[0], self._column.size
        tiles = ceil_div(row.size, rows)
        first_row = f"pid % {w.size(tiles)} * {rows}" if self._share else f"pid * {rows}"
        w.bind_block(row, first_row, rows, "row", across=False)
        w.wait()
        w.line(f"carry = tl.broadcast_to({self._neutral(w)}, ({rows}, 1))")
        end = w.size(length, aligns=not self._transposes)
        if self._share is None:
            return "0", end, tiles
        w.line(f"share = pid // {w.size(tiles)}")
        end = f"tl.minimum((share + 1) * {self._share}, {end})"
        return f"share * {self._share}", end, volume([tiles, ceil_div(length, self._share)])

    def _neutral(self, w: Writer) -> str:
        return w.value(neutral(self._fold, self.extras[0].dtype))

    def _after_carry(self, block: str) -> str:
        return combined(self._fold, "carry", block, self.extras[0].dtype)

    def _carry_on(self, w: Writer, terms: str, shape: tuple[int, ...]) -> None:
        """Fold a block of `terms` into the carry."""
        terms = f"tl.broadcast_to({terms}, {shape})"
        if self._fold in _TOTALS:
            total = _TOTALS[self._fold].format(terms)
        else:
            total = _last_column(_SCANS[self._fold].format(terms), shape[1])
        w.line(f"carry = {self._after_carry(total)}")


def _last_column(block: str, columns: int) -> str:
    return f"tl.sum(tl.where(tl.arange(0, {columns})[None, :] == {columns - 1}, {block}, 0), 1, keep_dims=True)"


class ShareTotals(_Walk):
    """The template of the fold of `value` over each `share` of columns. The total of a ragged share is not defined."""

    def __init__(self, fold: Fold, row: Var, column: Var, value: Value, share: int, *, transposes: bool) -> None:
        super().__init__(fold, column, share, transposes=transposes)
        self.axes = (row, Var(ceil_div(column.size, share)))
        self.extras = (value,)

    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        rows, block = config.blocks
        first, end, programs = self._begin(w, rows)
        with w.scope(f"for start in range({first}, {end}, {block}):"):
            w.bind_block(self._column, "start", block, "column", across=True)
            self._carry_on(w, w.value(self.extras[0]), config.blocks)
        w.bind(self.axes[1], "share", "share")
        w.line("result = carry")
        w.define_result("result", self.axes)
        w.store(stores)
        return programs


class Scan(_Walk):
    """The template of a running fold of `value` along `column`, such as a cumulative sum."""

    def __init__(
        self, fold: Fold, row: Var, column: Var, value: Value, shares: Shares | None, *, transposes: bool
    ) -> None:
        super().__init__(fold, column, shares.length if shares else None, transposes=transposes)
        self.axes = (row, column)
        self.extras = (value, shares.total) if shares else (value,)
        self._shares = shares

    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        rows, block = config.blocks
        first, end, programs = self._begin(w, rows)
        if self._shares:
            self._carry_in(w, self._shares, rows, block)
        w.define_result("result", self.axes)
        with w.scope(f"for start in range({first}, {end}, {block}):"):
            w.bind_block(self._column, "start", block, "column", across=True)
            within_block = _SCANS[self._fold].format(f"tl.broadcast_to({w.value(self.extras[0])}, ({rows}, {block}))")
            w.line(f"result = {self._after_carry(within_block)}", f"carry = {_last_column('result', block)}")
            w.store(stores)
        return programs

    def _carry_in(self, w: Writer, shares: Shares, rows: int, block: int) -> None:
        """Start the carry from the totals of the earlier shares."""

        def totals(numbers: str, *, is_block: bool) -> str:
            w.bind(shares.number, numbers, "earlier", is_block=is_block, stop="share")
            (is_earlier,) = w.range_mask([shares.number])
            return f"tl.where({is_earlier}, {w.value(self.extras[1])}, {self._neutral(w)})"

        if shares.running:
            with w.scope():
                w.line(f"carry = {self._after_carry(totals('tl.maximum(share - 1, 0)', is_block=False))}")
            return
        with w.scope(f"for start in range(0, share, {block}):"):
            self._carry_on(w, totals(f"start + tl.arange(0, {block})[None, :]", is_block=True), (rows, block))
