"""The kernels for matrix products of quantised operands."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from kl_trace._generate.index import Var, of, stride_along
from kl_trace._generate.rewrite import Rewrite
from kl_trace._generate.target import Target
from kl_trace._generate.templates.base import Part, Point, Template, TileConfig
from kl_trace._generate.templates.matmul import FLOAT8_RUN, Product, full_block
from kl_trace._generate.templates.tma import tma_access
from kl_trace._generate.values import TRUE, Load, Value, inside, load
from kl_trace._generate.writer import Writer
from kl_trace._sizes.arithmetic import ceil_div, next_power_of_2
from kl_trace._sizes.symbols import Size

STREAMING_ROWS = 64
"""Up to so many rows, a product is bound by reading its weights."""


class _WeightsFirst(Product):
    """A product that can be computed transposed, with the weights as the left operand of `tl.dot`.

    On sm_90, a tile of the left operand needs 64 rows, and one of the right needs only 8 columns. So a small batch
    wastes little on the right. The left operand may also stay in registers, which is where a prologue computes the
    weights. A step is one `tl.dot` for each `span` of its depth.
    """

    def buckets(self, target: Target) -> tuple[Size, list[int]]:
        return self.axes[1].size, [8, 16, 32, STREAMING_ROWS, 128, 256, 512, 1024]

    def joins(self, other: Template, target: Target) -> bool:
        """Linear layers on one input share a launch, if they have few rows."""
        if not isinstance(other, _WeightsFirst) or target.example(self.axes[1].size) > STREAMING_ROWS:
            return False
        ours, theirs = self.tiles[0], other.tiles[0]
        on_one_input = isinstance(ours, Load) and isinstance(theirs, Load) and ours.buffer is theirs.buffer
        return on_one_input and self._kind == other._kind

    @property
    def _kind(self) -> tuple[object, ...]:
        """What two products must have in common to share a config."""
        return type(self), self.axes[1].size, len(self.tiles)

    def _span(self, config: TileConfig) -> int:
        return config.blocks[2]

    def _write_transposed(self, w: Writer, config: TileConfig, steps: str) -> None:
        _, row, column = self.axes
        rows, columns, deep = config.blocks
        span = self._span(config)
        step, lane = Var(ceil_div(self.depth.size, deep)), Var(span)
        left = self.tiles[0]
        if row.size == 1 and isinstance(left, Load):  # A block that is only broadcast would not be loaded ahead.
            row = Var(rows)
            left = load(left.buffer, left.indices, inside(of(row), 1) & (left.mask or TRUE))
        w.line("flipped = tl.trans(result)")
        with w.scope(f"for step in range({steps}):"):
            w.bind(step, "step", "step")
            w.bind_block(column, "column_start", columns, "column", across=False)
            w.bind_block(row, "row_start", rows, "row", across=True)
            w.bind_block(lane, "0", span, "lane", across=True)
            for start in range(0, deep, span):
                place = Rewrite({self.depth: of(step) * deep + start + of(lane)})
                weights = full_block(w, place(self.tiles[1]), lane, column, (columns, span))
                self._add(w, config, "flipped", (self._inputs(w, config, left, row, step, start), weights))
        w.line("result = tl.trans(flipped)")

    def _inputs(self, w: Writer, config: TileConfig, site: Value, row: Var, step: Var, start: int) -> str:
        """Load the block of the left operand that begins `start` into the step, with its rows across."""
        rows, _, deep = config.blocks
        span = self._span(config)
        matrix = None
        if config.tma and isinstance(site, Load) and site.mask is None:
            matrix = tma_access(site.buffer, site.position, row, self.depth, (rows, span))
        if matrix is not None:
            return w.let(matrix.load(w, "row_start", f"step * {deep} + {start}") + ".T", "block")
        lane = Var(span)
        w.bind_block(lane, "0", span, "lane", across=False)
        placed = Rewrite({self.depth: of(step) * deep + start + of(lane)})(site)
        return full_block(w, placed, lane, row, (span, rows))

    def _common_depth(self, target: Target, point: Point, parts: Sequence[Part]) -> int:
        """The greatest number that divides the depth of each part."""
        products = [part.template for part in parts if isinstance(part.template, Product)]
        return math.gcd(*(target.at(product.depth.size, point) for product in products))


class RepackedProduct(_WeightsFirst):
    """A product whose right operand is computed from repacked codes. Its depth is a multiple of `fields * span`."""

    def __init__(self, axes: tuple[Var, ...], depth: Var, left: Value, right: Value, *, fields: int, span: int) -> None:
        super().__init__(axes, depth, left, right, precision="tf32x3")
        self._fields = fields
        self._lanes = span

    @property
    def _kind(self) -> tuple[object, ...]:
        return *super()._kind, self._fields, self._lanes

    def _span(self, config: TileConfig) -> int:
        return self._lanes

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        rows = target.at(self.axes[1].size, point)
        depth = self._common_depth(target, point, parts)
        least = self._fields * self._lanes
        itemsize = self.tiles[0].dtype.itemsize
        tall = max(next_power_of_2(rows), 8)
        # With more than 16 columns for a warp, Triton would move the unpacked weights through shared memory.
        if rows <= STREAMING_ROWS:
            shapes = [(4, tall, 64, 128), (4, tall, 64, 256), (2, tall, 32, 256)]
        elif itemsize == 4:
            shapes = [(4, 64, 64, 64)]
        elif rows <= 256:
            shapes = [(4, 128, 64, 128), (8, 128, 128, 128), (4, 64, 64, 128)]
        else:
            shapes = [(8, 256, 128, 64), (8, 128, 128, 64), (4, 128, 64, 64)]
        found = []
        for warps, tall, wide, deep in shapes:
            deep = max(math.gcd(deep, depth), least)
            stage_bytes = deep * (tall * itemsize + wide * 2 // self._fields) + 8 * wide * self._fields
            room = target.shared_bytes // (4 if rows <= STREAMING_ROWS else 1)
            stages = max(min(room // stage_bytes, depth // deep + 1, 4), 2)
            tma = rows > STREAMING_ROWS and target.oldest >= 90
            found.append(TileConfig(warps, (tall, wide, deep), stages, tma=tma, flipped=True))
        return [*dict.fromkeys(found), TileConfig(4, (16, 32, least), 2, flipped=True, timed=False)]

    def _write_sums(self, w: Writer, config: TileConfig, steps: str) -> None:
        self._write_transposed(w, config, steps)


class ByteProduct(_WeightsFirst):
    """A product of float8 or int8 operands on tensor cores. Integers are added in int32.

    `scales` has a factor for each operand that is the same over each `FLOAT8_RUN`, or is empty. If the product
    `adds_fast`, its sums are not promoted.
    """

    def __init__(
        self,
        axes: tuple[Var, ...],
        depth: Var,
        left: Value,
        right: Value,
        *,
        scales: Sequence[Value] = (),
        adds_fast: bool = False,
    ) -> None:
        super().__init__(axes, depth, left, right, precision="fast" if adds_fast or scales else "promoted")
        self.tiles = (left, right, *scales)
        self.sum_type = torch.float32 if left.dtype.is_floating_point else torch.int32
        self._promotes = bool(scales) or (left.dtype.is_floating_point and not adds_fast)

    @property
    def _has_block_scales(self) -> bool:
        return len(self.tiles) > 2

    def accepts(self, tile: Load) -> bool:
        return tile.dtype.itemsize > 1 or stride_along(tile.position, self.depth) == 1

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        batch, rows, columns = (target.at(axis.size, point) for axis in self.axes)
        depth = self._common_depth(target, point, parts)
        last_resort = TileConfig(4, (32, 32, FLOAT8_RUN), 2, timed=False)
        if rows <= STREAMING_ROWS and depth % FLOAT8_RUN == 0 and not self._has_block_scales:
            tall = max(next_power_of_2(rows), 8)
            shapes = [(64, 128, 6), (64, math.gcd(depth, 256), 3), (128, 128, 4)]
            flipped = [TileConfig(4, (tall, wide, deep), stages, flipped=True) for wide, deep, stages in shapes]
            return [*flipped, last_resort]
        if rows <= STREAMING_ROWS:
            tall = max(next_power_of_2(rows), 16)
            return [*(TileConfig(4, (tall, wide, FLOAT8_RUN), 4) for wide in (32, 64)), last_resort]
        # Sums that are promoted need a second accumulator.
        tiles = [(8, 128, 128), (4, 64, 128), (4, 64, 64)]
        if not self._promotes:
            tiles = [(8, 128, 256), (4, 128, 128), *tiles[1:]]
        found = []
        for warps, tall, wide in tiles:
            count = batch * math.ceil(rows / tall) * math.ceil(columns / wide)
            room = target.shared_bytes // (1 if warps == 8 else 2) - 2048
            stage_bytes = (tall + wide) * FLOAT8_RUN
            config = TileConfig(warps, (tall, wide, FLOAT8_RUN), min(room // stage_bytes, 5), tma=target.oldest >= 90)
            if config.tma and warps == 8 and count > target.processors and len(parts) == 1:
                stages = min((room - 2 * tall * wide) // stage_bytes, 5)
                found.append(replace(config, stages=stages, persistent=True))
            if config.stages >= 2 and (2 * count > target.processors or (tall, wide) == tiles[-1][1:]):
                found.append(config)
        return [*found[:4], last_resort]

    def _write_sums(self, w: Writer, config: TileConfig, steps: str) -> None:
        if config.flipped:
            self._write_transposed(w, config, steps)
        elif self._has_block_scales:
            self._write_scaled_blocks(w, config, steps)
        else:
            super()._write_sums(w, config, steps)

    def _write_scaled_blocks(self, w: Writer, config: TileConfig, steps: str) -> None:
        """Write a loop that multiplies each step's product by its scales before it adds it."""
        _, row, column = self.axes
        rows, columns, _ = config.blocks
        with w.scope(f"for step in range({steps}):"):
            left = self._read(w, config, self.tiles[0], row, "row_start", rows, across=False)
            right = self._read(w, config, self.tiles[1], column, "column_start", columns, across=True)
            w.line(f"block = tl.zeros(({rows}, {columns}), tl.float32)")
            self._add(w, config, "block", (left, right))
            self._bind(w, row, "row_start", rows, across=False)
            self._bind(w, column, "column_start", columns, across=True)
            w.bind(self.depth, f"step * {FLOAT8_RUN}", "depth")
            w.line(f"result = tl.fma(block, {w.value(self.tiles[2] * self.tiles[3])}, result)")
