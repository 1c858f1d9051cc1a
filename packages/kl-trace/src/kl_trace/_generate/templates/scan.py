"""The kernel for running sums, products and extremes."""

from __future__ import annotations

from collections.abc import Sequence

from kl_trace._generate.index import Var
from kl_trace._generate.ops import Fold
from kl_trace._generate.stores import Store
from kl_trace._generate.target import Target
from kl_trace._generate.templates.base import Part, Point, Template, TileConfig
from kl_trace._generate.templates.rowwise import column_loop, combined
from kl_trace._generate.values import Value, lowest
from kl_trace._generate.writer import Writer, type_name
from kl_trace._sizes.arithmetic import ceil_div, next_power_of_2
from kl_trace._sizes.symbols import Size

# For each scan, the value that it starts from, and how it scans one block.
_SCANS = {
    Fold.SUM: ("0", "tl.cumsum({}, 1)"),
    Fold.PROD: ("1", "tl.cumprod({}, 1)"),
    Fold.LOGSUMEXP: ('float("-inf")', "tl.associative_scan({}, 1, log_add_exp)"),
    Fold.MAX: ("{least}", "tl.associative_scan({}, 1, greater)"),
}


class Scan(Template):
    """The template of a running fold of `value` along `column`, such as a cumulative sum.

    It `transposes` if a line's elements are not neighbours in memory. A config's blocks are a tile's rows and columns.
    """

    def __init__(self, fold: Fold, row: Var, column: Var, value: Value, *, transposes: bool) -> None:
        self.axes = (row, column)
        self.extras = (value,)
        self._fold = fold
        self._transposes = transposes

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        rows, length = (next_power_of_2(target.at(axis.size, point)) for axis in self.axes)
        columns = min(max(length, 32), 64 if self._transposes else 4096)
        return [TileConfig(4, (min(max(2048 // columns, 1), rows), columns))]

    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        row, column = self.axes
        (value,) = self.extras
        rows, block = config.blocks
        first, running = _SCANS[self._fold]
        first = first.format(least=lowest(value.dtype).number)
        w.bind_block(row, f"pid * {rows}", rows, "row", across=False)
        w.define_result("result", self.axes)
        w.wait()
        w.line(f"carry = tl.full(({rows}, 1), {first}, {type_name(value.dtype)})")
        with w.scope(column_loop(w, column, block)):
            w.bind_block(column, "start", block, "column", across=True)
            last = f"tl.arange(0, {block})[None, :] == {block - 1}"
            within_block = running.format(f"tl.broadcast_to({w.value(value)}, ({rows}, {block}))")
            w.line(
                f"result = {combined(self._fold, 'carry', within_block, value.dtype)}",
                f"carry = tl.sum(tl.where({last}, result, 0), 1, keep_dims=True)",
            )
            w.store(stores)
        return ceil_div(row.size, rows)
