"""The kernel for a mixture of experts: each group of rows is multiplied by a matrix of its own."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from kl_trace._generate.checks import report
from kl_trace._generate.index import Var
from kl_trace._generate.stores import Store
from kl_trace._generate.target import Target
from kl_trace._generate.templates.base import Part, Point, TileConfig
from kl_trace._generate.templates.matmul import Product
from kl_trace._generate.templates.matmul_configs import LAST_RESORT
from kl_trace._generate.values import Local, Value
from kl_trace._generate.writer import Writer
from kl_trace._sizes.arithmetic import ceil_div, next_power_of_2, volume
from kl_trace._sizes.symbols import Size

# A key is the most rows that the average group has. Each shape is a count of warps, and a tile's rows, columns, depth.
_SHAPES = {
    12: ((4, (16, 32, 256)), (4, (16, 64, 128)), (4, (16, 16, 256)), (4, (16, 128, 64))),
    96: ((4, (64, 128, 64)), (4, (32, 128, 64)), (4, (64, 64, 128)), (8, (128, 128, 64))),
    math.inf: ((8, (128, 256, 64)), (8, (128, 128, 64)), (4, (128, 128, 64)), (4, (64, 128, 64))),
}


class GroupedProduct(Product):
    """A product whose `right` depends on the `group` of a row. The matrix of an empty group is never read.

    `place` counts the groups, and then one more for the rows that are left, which give 0. `bounds` are the first row
    and the end of each place, from which each program finds its tile. If the bounds do not ascend, all rows give NaN,
    and the check whose number is `number` fails. A third of the `operands`, if any, is a factor for each column.
    """

    timed_in_each_bucket = False  # The offsets that it is timed with end at the example's rows.

    def __init__(
        self,
        axes: tuple[Var, ...],
        depth: Var,
        operands: tuple[Value, ...],
        *,
        group: Var,
        place: Var,
        bounds: tuple[Value, Value],
        number: int,
        precision: str,
    ) -> None:
        super().__init__(axes, depth, *operands[:2], precision=precision)
        self.tiles = operands
        self.extras = bounds
        self._group = group
        self._place = place
        self._number = number

    def side_stores(self) -> list[Store]:
        return [report(Local(torch.int64, "culprit"), Local(torch.bool, "is_invalid"), self._number)]

    def buckets(self, target: Target) -> tuple[Size, list[int]]:
        *limits, _ = _SHAPES
        return self.axes[1].size, [int(limit) * self._group.size for limit in limits]

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        rows, depth = (target.at(axis.size, point) for axis in (self.axes[1], self.depth))
        found = []
        shapes = next(shapes for most, shapes in _SHAPES.items() if rows <= most * self._group.size)
        for warps, (tall, wide, deep) in shapes:
            deep = self._depth_block(deep, depth)
            room = target.shared_bytes // ((tall + wide) * deep * self.tiles[0].dtype.itemsize)
            stages = min(room, math.ceil(depth / deep) + 1, 4)
            if stages >= 2:
                found.append(TileConfig(warps, (tall, wide, deep), stages))
        return [*dict.fromkeys(found), LAST_RESORT]

    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        _, row, column = self.axes
        rows, columns, deep = config.blocks
        # Each group wastes less than a tile, and each tile has a row.
        down = ceil_div(row.size, rows) + self._group.size
        if w.target.largest(row.size) < w.target.largest(down):
            down = row.size
        w.define_result("result", (row, column))
        w.define_result("culprit", ())
        w.define_result("is_invalid", ())
        w.wait()
        across = w.blocks(column.size, columns)
        w.line(f"tile = pid // {across}", f"column_start = pid % {across} * {columns}")
        self._find_rows(w, rows)
        steps = f"tl.where(has_matrix, {w.blocks(self.depth.size, deep)}, 0)"
        self._write_product(w, config, stores, steps, 'tl.where(is_invalid, float("nan"), 0.0)')
        return volume([down, ceil_div(column.size, columns)])

    def _write_sums(self, w: Writer, config: TileConfig, steps: str) -> None:
        super()._write_sums(w, config, steps)
        for factor in self.tiles[2:]:
            with w.scope():
                self._bind(w, self.axes[2], "column_start", config.blocks[1], across=True)
                w.line(f"result *= {w.value(factor)}")

    def _find_rows(self, w: Writer, rows: int) -> None:
        """Write the code that sets `row_start`, `row_stop`, `has_matrix` and the group from the number `tile`."""
        groups = self._group.size
        count = w.size(self.axes[1].size)
        with w.scope():
            place = w.bind_block(self._place, "0", next_power_of_2(groups + 1), "place", across=True)
            starts, stops = map(w.value, self.extras)
        w.line(
            f"is_wrong = ({place} < {groups}) & (({stops} < {starts}) | ({stops} > {count}))",
            "is_invalid = tl.max(is_wrong.to(tl.int32)) > 0",
            f"culprit = tl.max(tl.where(is_wrong, {stops}, -2147483648)).to(tl.int64)",
            f"starts = tl.where(is_invalid | ({place} > {groups}), 0, {starts})",
            f"stops = tl.where({place} == {groups}, {count}, tl.where(is_invalid | ({place} > {groups}), 0, {stops}))",
            f"counts = (stops - starts + {rows - 1}) // {rows}",
            "after = tl.cumsum(counts, 1)",
            "is_ours = (after - counts <= tile) & (tile < after)",
            f"row_start = tl.sum(tl.where(is_ours, starts + (tile - after + counts) * {rows}, 0))",
            "row_stop = tl.sum(tl.where(is_ours, stops, 0))",
            "found = tl.sum((after <= tile).to(tl.int32))",
            f"has_matrix = found < {groups}",
        )
        w.bind(self._group, f"tl.minimum(found, {groups - 1})", "group")

    def _bind(self, w: Writer, axis: Var, start: str, block: int, *, across: bool) -> None:
        if across:
            super()._bind(w, axis, start, block, across=across)
        else:
            w.bind(axis, f"{start} + tl.arange(0, {block})[:, None]", "row", is_block=True, stop="row_stop")
