"""The kernel for matrix products. What follows a product is computed on its accumulator."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from kl_trace._generate.index import Div, Mod, Var, of, stride_along
from kl_trace._generate.rewrite import Rewrite, find
from kl_trace._generate.stores import Store
from kl_trace._generate.target import Target
from kl_trace._generate.templates.base import Part, Point, Template, TileConfig
from kl_trace._generate.templates.matmul_configs import FEW_ROWS, FULL_TILE, LAST_RESORT, ProductSizes, row_limits
from kl_trace._generate.templates.tma import tma_access
from kl_trace._generate.values import TRUE, Load, Local, Value
from kl_trace._generate.writer import Writer, type_name
from kl_trace._kernels.archs import FLOAT8
from kl_trace._sizes.arithmetic import ceil_div, known_factor, next_power_of_2, power_of_2_factor, volume
from kl_trace._sizes.symbols import Size

FLOAT8_RUN = 128
"""So many float8 products may be added with few bits, as in cuBLAS. A block scale covers as many."""
_GROUP = 8  # Programs that run together share this many blocks of rows, which keeps both operands in the cache.


class Product(Template):
    """The sum over `depth` of `left * right`, for each batch, row and column. It adds in float32.

    A config's blocks are a tile's rows, columns and depth. `precision` matters for float32 and float8 operands:

    - "ieee": float32 operands are multiplied as they are.
    - "tf32x3": each float32 product is three TF32 products of the operands' high and low bits.
    - "tf32": float32 operands are rounded to TF32. The caller must have rounded `right` already.
    - "fast": tensor cores add all float8 products, in an accumulator that has fewer bits than float32.
    - "promoted": they add at most `FLOAT8_RUN` float8 products that way, and those sums are added in float32.
    """

    timed_in_each_bucket = True
    gathers = False
    """Whether `left` is no matrix in memory, but is gathered from the windows of an image."""
    sum_type = torch.float32

    def __init__(self, axes: tuple[Var, ...], depth: Var, left: Value, right: Value, *, precision: str) -> None:
        self.axes = axes
        self.depth = depth
        self.tiles = (left, right)
        self._precision = precision

    def accepts(self, tile: Load) -> bool:
        return stride_along(tile.position, self.depth) == 1

    def buckets(self, target: Target) -> tuple[Size, list[int]]:
        rows = self.axes[1].size
        limits = row_limits(target, target.example(self.axes[2].size))
        if target.example(rows) == 1:
            limits = [1, *limits]
        return rows, limits

    def loads_early(self, config: TileConfig) -> bool:
        return config.blocks[0] == 1

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        batch, rows, depth = (target.at(axis.size, point) for axis in (*self.axes[:2], self.depth))
        if rows == 1 and self._streams():
            return [_vector_config(depth)]
        sizes = ProductSizes(
            target,
            batch=batch,
            rows=rows,
            widths=[target.at(part.template.axes[2].size, point) for part in parts],
            depth=depth,
            itemsize=self.tiles[0].dtype.itemsize,
            depth_block=self._depth_block,
            gathers=self.gathers,
            splits=self.tiles[0].dtype == torch.float32 and self._precision == "tf32x3",
        )
        is_fitted = point == target.samples.point(0) or rows <= FEW_ROWS
        return [*(sizes.fitted_configs() if is_fitted else sizes.shared_configs()), LAST_RESORT]

    def _streams(self) -> bool:
        """Whether a single row can be multiplied with all of the depth in one load."""
        depth = self.depth.size
        return isinstance(depth, int) and depth <= 16384 and isinstance(self.tiles[1], Load)

    def _depth_block(self, block: int, depth: int) -> int:
        """The depth of one step for these operands. `block` is that for 16-bit operands which load in wide runs."""
        left = self.tiles[0]
        block = min(block * 2 // left.dtype.itemsize, next_power_of_2(depth), block if depth % 8 == 0 else 32)
        if isinstance(left, Load) and left.mask is not None:  # A step should stay within one tap of a convolution.
            for atom in left.position.atoms():
                if isinstance(atom, (Div, Mod)) and self.depth in atom.index.free:
                    run = known_factor(atom.divisor)
                    if run % 16 == 0:
                        block = min(block, power_of_2_factor(run))
        return max(block, 32 if left.dtype.itemsize == 1 else 16)

    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        batch, row, column = self.axes
        rows, columns, _ = config.blocks
        tiles = volume([batch.size, ceil_div(row.size, rows), ceil_div(column.size, columns)])
        w.define_result("result", (row, column))
        if rows == 1:
            self._write_vector(w, config, stores)
            return tiles
        w.wait()
        if not config.persistent:
            self._write_tile(w, config, stores, "pid")
            return tiles
        with w.scope(f"for tile in tl.range(pid, {w.size(tiles)}, {w.target.processors}, flatten=True):"):
            self._write_tile(w, config, stores, "tile")
        return w.target.processors

    def _locate(self, w: Writer, config: TileConfig, tile: str) -> None:
        """Write the code that sets `row_start` and `column_start` for the tile whose number is in `tile`."""
        batch, row, column = self.axes
        rows, columns, _ = config.blocks
        down, across = ceil_div(row.size, rows), ceil_div(column.size, columns)
        if batch.size != 1:
            each = w.size(volume([down, across]))
            w.bind(batch, f"{tile} // {each}", "batch")
            tile = w.let(f"{tile} % {each}", "tile")
        if w.target.largest(across) <= _GROUP:
            w.line(f"row_start = {tile} // {w.size(across)} * {rows}")
            w.line(f"column_start = {tile} % {w.size(across)} * {columns}")
            return
        group = w.size(across * _GROUP)
        w.line(
            f"first = {tile} // {group} * {_GROUP}",
            f"height = tl.minimum({w.size(down)} - first, {_GROUP})",
            f"row_start = (first + {tile} % {group} % height) * {rows}",
            f"column_start = {tile} % {group} // height * {columns}",
        )

    def _write_tile(self, w: Writer, config: TileConfig, stores: Sequence[Store], tile: str) -> None:
        self._locate(w, config, tile)
        self._write_product(w, config, stores, w.blocks(self.depth.size, config.blocks[2]))

    def _bind(self, w: Writer, axis: Var, start: str, block: int, *, across: bool) -> None:
        w.bind_block(axis, start, block, "column" if across else "row", across=across)

    def _write_product(
        self, w: Writer, config: TileConfig, stores: Sequence[Store], steps: str, start: str = ""
    ) -> None:
        """Write the loop and the stores of the tile at `row_start` and `column_start`.

        The loop runs `steps` times. Its sums begin at `start` if that is given, and else at 0.
        """
        _, row, column = self.axes
        rows, columns, _ = config.blocks
        zeros = f"tl.zeros(({rows}, {columns}), {type_name(self.sum_type)})"
        w.line(f"result = {zeros} + {start}" if start else f"result = {zeros}")
        self._write_sums(w, config, steps)
        self._bind(w, row, "row_start", rows, across=False)
        self._bind(w, column, "column_start", columns, across=True)
        w.size(column.size, aligns=True)
        plain_stores = []
        for store in stores:
            matrix = None
            is_unconditional = store.mask is TRUE and store.atomic is None
            if config.persistent and store is stores[0] and is_unconditional and find(Local, [store.value]):
                matrix = tma_access(store.buffer, store.position, row, column, (rows, columns))
            if matrix is None:
                plain_stores.append(store)
            else:
                matrix.store(w, "row_start", "column_start", w.value(store.value))
        w.store(plain_stores)

    def _write_sums(self, w: Writer, config: TileConfig, steps: str) -> None:
        """Write the loop that adds the tile's products to `result`."""
        self._write_loop(w, config, steps, "result", self.tiles[0])

    def _write_loop(self, w: Writer, config: TileConfig, steps: str, total: str, left_site: Value) -> None:
        _, row, column = self.axes
        rows, columns, _ = config.blocks
        with w.scope(f"for step in range({steps}):"):
            left = self._read(w, config, left_site, row, "row_start", rows, across=False)
            right = self._read(w, config, self.tiles[1], column, "column_start", columns, across=True)
            self._add(w, config, total, (left, right))

    def _add(self, w: Writer, config: TileConfig, total: str, blocks: tuple[str, str]) -> None:
        """Write the line that adds the product of the operands' blocks to `total`."""
        left, right = blocks
        dtype = self.tiles[0].dtype
        option = ""
        if self._precision == "tf32":  # The tensor cores cut the low bits off, which would bias each sum.
            left = f"round_to_tf32({left})"
        if dtype == torch.float32:
            option = f', input_precision="{self._precision}"'
        elif dtype == torch.int8:
            option = ", out_dtype=tl.int32"
        elif dtype.itemsize == 1 and w.target.oldest < FLOAT8:  # Each float8 is a float16 too.
            left, right = w.cast(left, dtype, torch.float16), w.cast(right, self.tiles[1].dtype, torch.float16)
        elif self._precision == "promoted":
            option = f", max_num_imprecise_acc={min(config.blocks[2], FLOAT8_RUN)}"
        operands = f"{right}, {left}" if config.flipped else f"{left}, {right}"
        w.line(f"{total} = tl.dot({operands}, {total}{option})")

    def _read(
        self, w: Writer, config: TileConfig, site: Value, axis: Var, start: str, block: int, *, across: bool
    ) -> str:
        """Load one step's block of an operand, and return its name.

        `axis` is the operand's axis besides the depth. It runs `across` the result, or else down it.
        """
        deep = config.blocks[2]
        if config.tma and isinstance(site, Load) and site.mask is None:
            step = f"step * {deep}"
            # The operand's rows in memory may run along either of its axes.
            if matrix := tma_access(site.buffer, site.position, axis, self.depth, (block, deep)):
                return w.let(matrix.load(w, start, step) + (".T" if across else ""), "block")
            if matrix := tma_access(site.buffer, site.position, self.depth, axis, (deep, block)):
                return w.let(matrix.load(w, step, start) + ("" if across else ".T"), "block")
        with w.scope():
            self._bind(w, axis, start, block, across=across)
            if known_factor(self.depth.size) % deep == 0:
                steps, lanes = Var(ceil_div(self.depth.size, deep)), Var(deep)
                w.bind_block(lanes, "0", deep, "lane", across=not across)
                w.bind(steps, "step", "step")
                site = Rewrite({self.depth: of(steps) * deep + of(lanes)})(site)
            else:
                w.size(self.depth.size, aligns=True)
                lanes = self.depth
                w.bind_block(lanes, f"step * {deep}", deep, "depth", across=not across)
            name = full_block(w, site, lanes, axis, (deep, block) if across else (block, deep))
            for mask in [] if isinstance(site, Load) else w.range_mask([lanes]):  # A prologue of zeros may be NaN.
                name = w.let(f"tl.where({mask}, {name}, tl.zeros_like({name}))")
            return name

    def _write_vector(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> None:
        """Write the product of a single row, with all of the depth in one load."""
        _, row, column = self.axes
        _, columns, deep = config.blocks
        self._locate(w, config, "pid")
        w.bind(row, "row_start", "row")
        w.bind_block(column, "column_start", columns, "column", across=False)
        w.bind_block(self.depth, "0", deep, "depth", across=True)
        w.wait(self.tiles)
        left, right = (full_block(w, site, self.depth, column, (columns, deep)) for site in self.tiles)
        w.line(f"result = tl.sum({left}.to(tl.float32) * {right}.to(tl.float32), 1, keep_dims=True)")
        w.store(stores)


class Matmul(Product):
    """A plain matrix product, which the runtime's library could run instead.

    `position` is the place of its operator on the tape.
    """

    def __init__(self, axes: tuple[Var, ...], depth: Var, left: Value, right: Value, *, position: int) -> None:
        super().__init__(axes, depth, left, right, precision="tf32x3")
        self.position = position

    def accepts(self, tile: Load) -> bool:
        return any(stride_along(tile.position, axis) == 1 for axis in (self.depth, *self.axes[1:]))

    def joins(self, other: Template, target: Target) -> bool:
        """Linear layers on one input share a launch, if neither fills the GPU alone."""
        if not isinstance(other, Matmul):
            return False
        results = (target.example(volume(axis.size for axis in each.axes)) for each in (self, other))
        if max(results) > FULL_TILE * target.processors or self._left_shape != other._left_shape:
            return False
        ours, theirs = self.tiles[0], other.tiles[0]
        return isinstance(ours, Load) and isinstance(theirs, Load) and ours.buffer is theirs.buffer

    @property
    def _left_shape(self) -> list[Size]:
        return [axis.size for axis in (*self.axes[:2], self.depth)]


def _vector_config(depth: int) -> TileConfig:
    """The config for a single row. Each program takes a few columns, with all of their depth."""
    whole = next_power_of_2(depth)
    if whole > 4096:
        return TileConfig(8, (1, 2, whole))
    columns = 8192 // whole if whole > 256 else 16
    return TileConfig(4, (1, columns, whole))


def full_block(w: Writer, site: Value, depth: Var, other: Var, shape: tuple[int, int]) -> str:
    """An operand as a block of `shape`. One that is the same along an axis is repeated, but is 0 past the depth."""
    name = w.value(site)
    for mask in w.range_mask({depth} - site.free):
        name = w.let(f"tl.where({mask}, {name}, {name} * 0)")
    return name if {depth, other} <= site.free else w.let(f"tl.broadcast_to({name}, {shape})")
