"""Which tiles suit a matrix product of given sizes, and how to run each. The rule was fitted to times on an H100."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kl_trace._generate.target import Target
from kl_trace._generate.templates.base import TileConfig
from kl_trace._sizes.arithmetic import next_power_of_2

FEW_ROWS = 32
FULL_TILE = 128 * 128
"""The results of the smallest tile that keeps a processor's tensor cores busy."""
LAST_RESORT = TileConfig(4, (32, 32, 32), 2, timed=False)
"""For a GPU with little shared memory, or an epilogue that needs much."""

_TIMED = 4  # The most configs that are timed for one bucket.
_CLOSE = 1.5  # The rule may misjudge two tiles whose costs are within this factor.
_NARROW = 64  # In `shared_configs`, the large tile for a product of at most so many columns is `_TALL`.


class Tile(NamedTuple):
    """The block of a result that one program computes, and the depth of each of its steps."""

    rows: int
    columns: int
    depth: int
    warps: int = 4


_SMALL = Tile(16, 32, 256), Tile(64, 32, 128), Tile(64, 64, 128)
_WIDE = Tile(64, 128, 64), Tile(128, 128, 64), Tile(128, 256, 64, warps=8)
_TALL = Tile(128, 64, 64)
# These lose to squarer tiles, unless the product is no wider than they are.
_SLIM = Tile(256, 64, 64, warps=8), Tile(128, 32, 128), Tile(64, 16, 128)
# A product of split operands holds two accumulators, so its tiles are smaller.
_SPLIT = Tile(64, 32, 64), Tile(64, 64, 64), Tile(128, 64, 64), Tile(128, 128, 64, warps=8)


def row_limits(target: Target, width: int) -> list[int]:
    """The counts of rows that separate a product's buckets. They end where large tiles fill the GPU twice."""
    end = max(2 * target.processors * 128 * 256 // max(width, 256), 1024)
    steps = [step << doublings for doublings in range(end.bit_length()) for step in (128, 192)]
    return [FEW_ROWS // 2, FEW_ROWS, 2 * FEW_ROWS, *(step for step in steps if step <= end)]


@dataclass(frozen=True)
class ProductSizes:
    """The sizes of the products in one launch. The products differ only in their `widths`.

    `depth_block` gives what a tile's depth becomes for these operands. A convolution `gathers` its left operand.
    A float32 product `splits` each operand into high and low bits, unless it may round to TF32.
    """

    target: Target
    batch: int
    rows: int
    widths: Sequence[int]
    depth: int
    itemsize: int
    depth_block: Callable[[int, int], int]
    gathers: bool
    splits: bool

    def fitted_configs(self) -> list[TileConfig]:
        """The few configs that are worth timing, the likeliest first. Each is arranged for just these sizes."""
        if self.rows <= FEW_ROWS:
            rows = max(next_power_of_2(self.rows), 16)
            tiles = [Tile(rows, 16, 256), Tile(rows, 32, 256), Tile(rows, 64, 128)]
        elif self.splits:
            tiles = list(_SPLIT)
        else:
            tiles = [*_SMALL, *_WIDE, _TALL, *(tile for tile in _SLIM if max(self.widths) <= tile.columns)]
        results = self.batch * self.rows * sum(self.widths)
        found = [config for tile in sorted(tiles, key=self._cost) for config in self._arrangements(tile, results)]
        return list(dict.fromkeys(found))[:_TIMED]

    def shared_configs(self) -> list[TileConfig]:
        """Like `fitted_configs`, but no tile's arrangement depends on the rows, so buckets can share their cubins.

        The rule takes a small tile only while one wave of it does all the work, and a large one for more.
        """
        small: Sequence[Tile] = (*_SMALL, _WIDE[0])
        large: Sequence[Tile] = [_TALL] if max(self.widths) <= _NARROW else _WIDE[1:]
        if self.splits:
            small, large = _SPLIT[:2], _SPLIT[2:]
        tiles = sorted({*small, *large}, key=lambda tile: (self._cost(tile), tile))
        found: list[TileConfig] = []
        for tile in tiles:
            waves = 2 if tile in large else 1
            results = tile.rows * tile.columns * self.target.processors * waves
            is_close = self._cost(tile) <= _CLOSE * self._cost(tiles[0])
            if is_close or not found:
                found += self._arrangements(tile, results)
        return list(dict.fromkeys(found))[:_TIMED]

    def _cost(self, tile: Tile) -> int:
        """An estimate of the time with this tile.

        A wave is one tile on each processor. It takes the time to multiply, the time to load, and a fixed latency.
        """
        across = sum(math.ceil(width / tile.columns) for width in self.widths)
        waves = math.ceil(self.batch * math.ceil(self.rows / tile.rows) * across / self.target.processors)
        return waves * (tile.rows * tile.columns + 48 * (tile.rows + tile.columns) + 4000)

    def _arrangements(self, tile: Tile, results: int) -> list[TileConfig]:
        """The configs that run this tile, for a launch that computes `results` elements.

        With several waves of tiles, the time of a tile's stores should be hidden. Either two programs share a processor
        and its shared memory (`crowded`), or a persistent program loops over the tiles.
        """
        target = self.target
        area = tile.rows * tile.columns
        is_joined = len(self.widths) > 1
        has_waves = results // area > target.processors
        crowded = has_waves and area <= (FULL_TILE // 2 if self.splits else FULL_TILE)
        deep = self.depth_block(min(tile.depth, 64) if crowded and tile.rows > FEW_ROWS else tile.depth, self.depth)
        stage_bytes = (tile.rows + tile.columns) * deep * self.itemsize
        # Triton gives a kernel of several parts the shared memory of two.
        room = target.shared_bytes // 2 - 2048 if crowded or is_joined else target.shared_bytes
        if self.splits:  # The two halves of the right operand need room too.
            room -= 2 * tile.columns * deep * self.itemsize
        stages = min(room // stage_bytes, math.ceil(self.depth / deep) + 1, 4 if crowded else 6)
        if self.splits and crowded:  # Each step waits for its product, so more programs gain more than more stages.
            stages = min(stages, 3)
        if stages < 2:
            return []
        tma = target.oldest >= 90 and self.itemsize == 2 and results * self.depth >= 1 << 27 and tile.rows >= 64
        config = TileConfig(tile.warps, (tile.rows, tile.columns, deep), stages, tma=tma)
        loop_stages = min((target.shared_bytes - 1024 - area * self.itemsize) // stage_bytes, 5)
        if is_joined or not (tma and has_waves and area >= FULL_TILE and loop_stages >= 3):
            return [config]
        persistent = replace(config, stages=loop_stages, persistent=True)
        if self.gathers:
            return [config, persistent]
        return [persistent, config] if crowded else [persistent]
