"""The kernel that folds runs of rows whose bounds are read from a tensor, as `embedding_bag` does."""

from __future__ import annotations

from collections.abc import Sequence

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

_MAX_COLUMNS = 128
_WARP_ELEMENTS = 2048  # The elements that a warp loads in one step of its loop.
_WARPS_EACH = 16  # So many warps keep a processor busy.


class Segments(Template):
    """The `fold` of `term` over the values of `row` within `bounds`, for each segment and column.

    `bounds` are the first row of a segment and its end. They must lie between 0 and the size of `row`. A program takes
    some columns of one segment, so it needs no atomics. A config's blocks are a tile's rows and columns.
    """

    def __init__(self, fold: Fold, axes: tuple[Var, Var], row: Var, term: Value, bounds: tuple[Value, Value]) -> None:
        self.axes = axes
        self.extras = (term, *bounds)
        self._fold = fold
        self._row = row

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        """One config, for segments of the average length. The tuner's made-up bounds would tell it nothing."""
        segments, width, rows = (max(target.at(axis.size, point), 1) for axis in (*self.axes, self._row))
        columns = min(next_power_of_2(width), _MAX_COLUMNS)
        length = next_power_of_2(max(rows // segments, 4))
        wanted = _WARPS_EACH * target.processors // (segments * -(-width // columns))
        warps = min(next_power_of_2(max(wanted, 1)), max(length * columns // _WARP_ELEMENTS, 1), 8)
        return [TileConfig(warps, (min(length, warps * _WARP_ELEMENTS // max(columns, 16)), columns))]

    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        segment, column = self.axes
        term, *bounds = self.extras
        rows, columns = config.blocks
        across = w.blocks(column.size, columns)
        w.size(column.size, aligns=True)
        w.bind(segment, f"pid // {across}", "segment")
        w.bind_block(column, f"pid % {across} * {columns}", columns, "column", across=True)
        # A value may be a block of one element, and a loop needs scalars.
        width = "tl.int64" if w.wide else "tl.int32"
        first, stop = (f"tl.max(tl.broadcast_to({w.value(bound)}.to({width}), (1, 1)))" for bound in bounds)
        nothing = w.value(neutral(self._fold, term.dtype))
        w.line(f"stop = {stop}", f"partial = tl.broadcast_to({nothing}, ({rows}, {columns}))")
        with w.scope(f"for start in range({first}, stop, {rows}):"):
            w.bind(self._row, f"start + tl.arange(0, {rows})[:, None]", "row", is_block=True, stop="stop")
            (exists,) = w.range_mask([self._row])
            terms = f"tl.where({exists}, {w.value(term)}, {nothing})"
            w.line(f"partial = {combined(self._fold, 'partial', terms, term.dtype)}")
        w.line(f"result = tl.{self._fold}(partial, 0, keep_dims=True)")
        w.define_result("result", [column])
        w.store(stores)
        return volume([segment.size, ceil_div(column.size, columns)])
