"""The kernel for attention. It holds one block of scores at a time, and visits only the keys that a mask shows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from kl_trace._generate.index import Var, of, stride_along
from kl_trace._generate.ops import Fold
from kl_trace._generate.rewrite import Rewrite, find
from kl_trace._generate.stores import Store
from kl_trace._generate.target import Target
from kl_trace._generate.templates.base import Part, Point, Template, TileConfig
from kl_trace._generate.templates.tma import TmaAccess, tma_access
from kl_trace._generate.values import TRUE, Constant, Load, Local, TensorBuffer, Value, constant
from kl_trace._generate.writer import Writer
from kl_trace._sizes.arithmetic import ceil_div, floor_div, known_factor, next_power_of_2, plain, volume
from kl_trace._sizes.symbols import Size

FEW_QUERIES = 16
"""Up to this many queries for one head of keys, as in decoding, a single tile holds all of them."""
_LOG2_E = math.log2(math.e)
_SHIFT = 'shift = tl.where(new_top == float("-inf"), 0.0, new_top)'
# From this magnitude on, neighbouring float32 numbers are at least 8 apart. See `_write_binary_weights`.
_HUGE = 2.0**26
_KEYS_FOR_TMA = 1024  # The fewest keys for which TMA, or a deeper pipeline of loads, is tried.
_MOST_CHANNELS = 256  # A program's accumulator holds so many. Wider values are divided among programs.
_KEYS, _VALUES = 0, 1
NO_BIAS = constant(0, torch.float32)


@dataclass(frozen=True)
class Window:
    """Which keys a query sees.

    Attributes:
        start: The query sees no key before this one.
        stop: The query sees no key from this one on.
        plain_stop: The query sees all keys from `start` up to this one, and the mask leaves their scores unchanged.
            The kernel need not read the mask there. For causal query 5, `stop` and `plain_stop` are both 6.
        mask: Either a boolean that is true for a key that is seen, or a float to add to the key's score.
        bias: A float that is added to the score of every key, also before `plain_stop`.
    """

    start: Value
    stop: Value
    plain_stop: Value
    mask: Value
    bias: Value


@dataclass(frozen=True)
class _Step:
    """What each step over a block of keys needs.

    Attributes:
        operands: The loads of the keys and of the values. `_KEYS` and `_VALUES` index this, `widths` and `starts`.
        widths: How many channels of each a program takes.
        starts: The first of those channels, as source.
        binary: Whether the softmax is computed in base 2, with log2(e) folded into the scale.
    """

    config: TileConfig
    operands: Sequence[Value]
    widths: tuple[int, int]
    starts: tuple[str, str]
    bias: Value
    scale: Value
    binary: bool

    @property
    def precision(self) -> str:
        """The last argument of a `tl.dot`."""
        return ', input_precision="tf32x3"' if self.operands[0].dtype == torch.float32 else ""


class Attention(Template):
    """The template of a flash attention kernel.

    Its axes are the batch, the head, the query, the split of the keys, and the channel of the values. Each split
    attends to its share of the keys alone, and writes the logarithm of its sum of weights to `totals`. A config's
    blocks are a tile's queries and keys, and optionally a lag of 1 (see `_write_lagging_loop`).
    """

    contracts = True
    flushes_subnormals = True

    def __init__(
        self,
        axes: tuple[Var, ...],
        key: Var,
        channel: Var,
        operands: tuple[Value, ...],
        window: Window,
        scale: Value,
        totals: TensorBuffer | None,
    ) -> None:
        self.axes = axes
        self._key = key
        self._channel = channel
        self._totals = totals
        self.tiles = operands
        self.extras = (window.start, window.stop, window.plain_stop, window.mask, window.bias, scale)

    def accepts(self, tile: Load) -> bool:
        return any(stride_along(tile.position, axis) == 1 for axis in (self._channel, self.axes[4]))

    def side_stores(self) -> list[Store]:
        if self._totals is None:
            return []
        indices = tuple(map(of, self.axes[:4]))
        return [Store(self._totals, indices, Local(torch.float32, "log_total"))]

    def _group(self) -> int:
        """How many heads in a row read the same keys and values. One program takes them together."""
        head = self.axes[1]
        if not isinstance(head.size, int):
            return 1
        for group in range(head.size, 1, -1):
            if head.size % group == 0:
                member = Var(group)
                shared = Rewrite({head: of(Var(head.size // group)) * group + of(member)})
                if all(member not in shared(site).free for site in self.tiles[1:]):
                    return group
        return 1

    def buckets(self, target: Target) -> tuple[Size, list[int]]:
        return self.axes[2].size * self._group(), [FEW_QUERIES]

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        found = self._configs_for_plain_loads(target, point)
        if not any(find(Load, site.children) for site in self.tiles[1:]):
            return found
        fallbacks = [replace(config, timed=False) for config in found]
        if found[0].blocks[0] == FEW_QUERIES and self.tiles[0].dtype.itemsize == 2 and self._head_bytes() <= 256:
            # One warp needs no barrier for a row's maximum and sum, and more such programs share a processor.
            alone = TileConfig(1, (FEW_QUERIES, 64 if self._head_bytes() <= 128 else 32), 5)
            return [alone, *fallbacks]
        # A gather is two loads in a row, and Triton divides the stages between them.
        deeper = [replace(config, stages=2 * config.stages - 1) for config in found]
        return list(dict.fromkeys([*deeper, *fallbacks]))

    def _head_bytes(self) -> int:
        """The bytes of one key or of one value in a tile, whichever is wider."""
        return next_power_of_2(max(self._channel.size, self.axes[4].size)) * self.tiles[0].dtype.itemsize

    def _configs_for_plain_loads(self, target: Target, point: Point) -> list[TileConfig]:
        batch, heads, queries = (target.at(axis.size, point) for axis in self.axes[:3])
        width = self._head_bytes()
        if queries * self._group() <= FEW_QUERIES:
            usual = TileConfig(4, (FEW_QUERIES, 64 if width <= 256 else 32), 2)
            programs = batch * heads * target.at(self.axes[3].size, point) // self._group()
            is_long = target.at(self._key.size, point) >= _KEYS_FOR_TMA * target.at(self.axes[3].size, point)
            # Few programs with many keys each need more loads under way to use all the bandwidth.
            deep = [replace(usual, stages=4)] if is_long and programs <= 2 * target.processors else []
            return [*deep, usual, TileConfig(4, (FEW_QUERIES, 16), timed=False)]
        shapes = _tile_shapes(self.tiles[0].dtype, width)
        if batch * heads * queries < 256 * target.processors and point == target.samples.point(0):
            shapes.sort(key=lambda shape: abs(shape[1] - 64))
        found = [TileConfig(warps, (rows, keys), stages) for warps, rows, keys, stages in shapes]
        if target.oldest >= 90 and target.at(self._key.size, point) >= _KEYS_FOR_TMA and self._suits_tma():
            found = [*_tma_configs(width), found[0], *(replace(config, timed=False) for config in found[1:])]
        return [*found, TileConfig(4, (32, 16), timed=False)]

    def _suits_tma(self) -> bool:
        operands = zip(self.tiles[1:], (self._channel, self.axes[4]), strict=True)
        return all(_by_tma(site, self._key, channel, (16, 16)) for site, channel in operands)

    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        batch, head, query, split, result_channel = self.axes
        rows, keys = config.blocks[:2]
        group = self._group()
        # A program's rows run over the queries of all the heads in one group.
        row = Var(plain(query.size * group))
        shared_head = Var(ceil_div(head.size, group))
        grouped = Rewrite({query: of(row) // group, head: of(shared_head) * group + of(row) % group})
        queries, *operands = map(grouped, self.tiles)
        *window, mask, bias, scale = map(grouped, self.extras)
        blocks = ceil_div(row.size, rows)
        depth, width = (max(next_power_of_2(axis.size), 16) for axis in (self._channel, result_channel))
        width = min(width, _MOST_CHANNELS)
        slab = Var(ceil_div(result_channel.size, width))
        rest = "pid"
        for axis, stem in ((slab, "slab"), (split, "split"), (shared_head, "head")):
            if axis.size != 1:
                w.bind(axis, f"{rest} % {w.size(axis.size)}", stem)
                rest = w.let(f"{rest} // {w.size(axis.size)}", "rest")
        w.bind(batch, f"{rest} // {w.size(blocks)}", "batch")
        # Under a causal mask the last queries have the most work, so they start first.
        w.bind_block(row, f"({w.size(blocks - 1)} - {rest} % {w.size(blocks)}) * {rows}", rows, "row", across=False)
        w.bind_block(self._channel, "0", depth, "channel", across=True)
        first_channel = "0" if slab.size == 1 else f"{w.index(of(slab))} * {width}"
        w.bind_block(result_channel, first_channel, width, "channel", across=True)
        w.define_result("result", (row, result_channel))
        w.define_result("log_total", (row,))
        w.wait()
        w.line(f"queries = {self._block(w, queries, self._channel, (rows, depth))}")
        self._write_ranges(w, config, row, window)
        w.line(
            f'top = tl.full(({rows}, 1), float("-inf"), tl.float32)',
            f"total = tl.zeros(({rows}, 1), tl.float32)",
            f"result = tl.zeros(({rows}, {width}), tl.float32)",
        )
        # The softmax is in base 2, unless a float mask near the lowest number would overflow once scaled by log2(e).
        binary = mask.dtype == torch.bool and bias is NO_BIAS and isinstance(scale, Constant) and scale.number > 0
        step = _Step(config, operands, (depth, width), ("0", first_channel), bias, scale, binary)
        if rows > FEW_QUERIES:
            with w.scope(f"for place in range(start, stop - (plain_stop - plain_start), {keys}):"):
                w.line("first = tl.where(place < plain_start, place, place + (plain_stop - plain_start))")
                self._write_step(w, step, mask)
            # By default, Triton fetches only the operands of products ahead.
            ahead = "" if bias is NO_BIAS else f", num_stages={config.stages}"
            loop = f"for first in tl.range(plain_start, plain_stop, {keys}{ahead}):"
            has_lag = len(config.blocks) > 2
            if has_lag:
                self._write_lagging_loop(w, step, loop)
            else:
                with w.scope(loop):
                    self._write_step(w, step, None)
        else:
            with w.scope(f"for first in range(start, stop, {keys}):"):
                self._write_step(w, step, mask)
        w.line("result *= 1 / tl.where(total == 0, 1.0, total)  # A query that sees no key gives zeros.")
        if self._totals:
            w.line(f"log_total = top * {1 / _LOG2_E if binary else 1.0} + tl.log(total)")
        w.store([store.rewritten(grouped) for store in stores])
        w.aligning.clear()
        return volume([slab.size, split.size, shared_head.size, batch.size, blocks])

    def _write_ranges(self, w: Writer, config: TileConfig, row: Var, window: Sequence[Value]) -> None:
        """Write the code that sets the program's ranges of keys.

        Some of its queries see keys in `start..stop`. All of them see the whole blocks in `plain_start..plain_stop`.
        """
        rows, keys = config.blocks[:2]
        split = self.axes[3]

        def among_queries(fold: Fold, value: Value) -> str:
            """The least or the greatest of `value` among the program's queries."""
            name = w.value(value)
            for mask in w.range_mask({row} & value.free):
                name = w.let(f"tl.where({mask}, {name}, {0 if fold is Fold.MAX else 2**31 - 1})")
            return f"tl.{fold}(tl.broadcast_to({name}, ({rows}, 1)))" if value.children or value.free else name

        start, stop, plain_stop = window
        w.line(
            f"start = {among_queries(Fold.MIN, start)} // {keys} * {keys}", f"stop = {among_queries(Fold.MAX, stop)}"
        )
        if split.size != 1:
            w.line(
                f"share = tl.cdiv(tl.maximum(stop - start, 0), {w.size(split.size * keys)}).to(tl.int32) * {keys}",
                f"start += {w.index(of(split))}.to(tl.int32) * share",
                "stop = tl.minimum(stop, start + share)",
            )
        if rows > FEW_QUERIES:
            w.line(
                f"plain_start = tl.maximum(tl.cdiv({among_queries(Fold.MAX, start)}, {keys}) * {keys}, start)",
                f"plain_stop = tl.minimum({among_queries(Fold.MIN, plain_stop)}, stop) // {keys} * {keys}",
                "plain_stop = tl.maximum(plain_stop, plain_start)",
            )

    def _write_step(self, w: Writer, step: _Step, mask: Value | None) -> None:
        """Write the step for the block of keys from `first` on. With no `mask`, every query sees all of them."""
        ends = mask is not None and known_factor(self._key.size) % step.config.blocks[1] != 0
        with w.scope():
            self._bind_keys(w, step, ":, None", ends=ends)
            keys, values = (self._operand(w, step, side) for side in (_KEYS, _VALUES))
        w.line(f"scores = tl.dot(queries, {keys}.T{step.precision})")
        self._write_weights(w, step, mask, ends=ends)
        _add_values(w, step, values)

    def _write_lagging_loop(self, w: Writer, step: _Step, loop: str) -> None:
        """Write the loop over the keys that every query sees, with the values one block behind. It needs TMA.

        The tensor cores then weigh one block's values while the other units take the exponentials of the next.
        """
        rows, count, _ = step.config.blocks

        def add_values_before(end: str) -> None:
            # TMA gives zeros for a block outside its tensor, which is what the first step must add.
            first = f"tl.where({end} > plain_start, {end} - {count}, -{count})"
            _add_values(w, step, self._operand(w, step, _VALUES, first))

        w.line(f"weights = tl.zeros(({rows}, {count}), tl.float32)", f"decay = tl.full(({rows}, 1), 1, tl.float32)")
        with w.scope(loop):
            w.line(f"scores = tl.dot(queries, {self._operand(w, step, _KEYS)}.T)")
            add_values_before("first")
            self._write_weights(w, step, None, ends=False)
        add_values_before("plain_stop")

    def _bind_keys(self, w: Writer, step: _Step, axes: str, *, ends: bool) -> None:
        lanes = f"first + tl.arange(0, {step.config.blocks[1]})[{axes}]"
        w.bind(self._key, lanes, "key", is_block=True, overshoots=ends)

    def _write_weights(self, w: Writer, step: _Step, mask: Value | None, *, ends: bool) -> None:
        """Write `weights` and `decay` from `scores`. A block that `ends` may pass the last key."""
        key = self._key
        count = step.config.blocks[1]
        scale, binary = step.scale, step.binary
        if mask is not None or step.bias is not NO_BIAS:
            self._bind_keys(w, step, "None, :", ends=ends)
        added = step.bias
        seen = [] if mask is None else w.range_mask([key])
        if mask is not None and mask.dtype != torch.bool:
            added = mask
        elif mask is not None and mask is not TRUE:
            seen.append(w.value(mask))
        if added is not NO_BIAS and not ends:
            # A bias such as `rows[key // 64] + columns[key % 64]` then needs no division, and half of it no loop.
            blocks, lanes = Var(floor_div(key.size, count)), Var(count)
            w.bind(blocks, f"first // {count}", "block")
            w.bind_block(lanes, "0", count, "lane", across=True)
            added = Rewrite({key: of(blocks) * count + of(lanes)})(added)
        bias = "0.0" if added is NO_BIAS else w.value(added)
        if not binary:
            # A plain product could be fused with the shift below, and would then not be the number that set the shift.
            w.line(f"scores = tl.fma(scores, {w.value(scale)}, {bias})")
        if seen:
            w.line(f'scores = tl.where({" & ".join(seen)}, scores, float("-inf"))')
        w.line("best = tl.max(scores, 1, keep_dims=True)")
        if binary:
            assert isinstance(scale, Constant)
            _write_binary_weights(w, scale.number * _LOG2_E)
        else:
            w.line(
                "new_top = tl.maximum(top, best)",
                _SHIFT,
                "weights = tl.exp(scores - shift)",
                "decay = tl.exp(top - shift)",
            )
        w.line("total = total * decay + tl.sum(weights, 1, keep_dims=True)", "top = new_top")

    def _operand(self, w: Writer, step: _Step, side: int, first: str = "first") -> str:
        """Load the block of `_KEYS` or of `_VALUES`, as `side` says, from key `first` on, and return its name."""
        site = step.operands[side]
        channel = (self._channel, self.axes[4])[side]
        shape = (step.config.blocks[1], step.widths[side])
        access = _by_tma(site, self._key, channel, shape) if step.config.tma else None
        if access is None:
            return self._block(w, site, channel, shape)
        return w.let(access.load(w, first, step.starts[side]), "block")

    @staticmethod
    def _block(w: Writer, site: Value, channel: Var, shape: tuple[int, int]) -> str:
        """An operand as a block of `shape`, with zeros past the last channel."""
        name = w.value(site)
        for mask in w.range_mask({channel} - site.free):
            name = w.let(f"tl.where({mask}, {name}, {name} * 0)")
        return w.let(f"tl.broadcast_to({name}, {shape})", "block")


def _add_values(w: Writer, step: _Step, values: str) -> None:
    w.line(f"result = tl.dot(weights.to({values}.dtype), {values}, result * decay{step.precision})")


def _by_tma(site: Value, key: Var, channel: Var, block: tuple[int, int]) -> TmaAccess | None:
    """The TMA access that loads `site` in blocks of keys by channels, if TMA can do that."""
    if not isinstance(site, Load) or site.mask is not None:
        return None
    return tma_access(site.buffer, site.position, key, channel, block)


def _tma_configs(width: int) -> list[TileConfig]:
    """The configs for long rows of keys in a half type, for a head of `width` bytes."""
    shapes: list[tuple[int, tuple[int, ...], int]]
    if width <= 128:
        shapes = [(4, (128, 64), 3), (8, (128, 128, 1), 3), (4, (64, 64, 1), 3)]
    elif width <= 256:
        shapes = [(8, (128, 128), 3), (8, (128, 128, 1), 3), (4, (64, 64, 1), 3)]
    elif width <= 512:
        shapes = [(8, (128, 64), 2), (8, (128, 32, 1), 4)]
    else:
        shapes = [(8, (128, 32, 1), 2), (4, (64, 32, 1), 3)]
    return [TileConfig(warps, blocks, stages, tma=True) for warps, blocks, stages in shapes]


def _tile_shapes(dtype: torch.dtype, width: int) -> list[tuple[int, int, int, int]]:
    """The warps, queries, keys and stages of the tiles that suit a head of `width` bytes."""
    if dtype == torch.float32:
        if width <= 256:
            return [(4, 64, 32, 2), (4, 32, 32, 2), (4, 16, 16, 1)]
        if width <= 512:
            return [(4, 32, 32, 2), (4, 16, 16, 1)]
        return [(4, 16, 16, 1)]
    if width <= 128:
        return [(4, 128, 64, 3), (4, 64, 64, 3), (8, 128, 64, 3)]
    if width <= 256:
        return [(8, 128, 64, 3), (4, 64, 64, 2), (8, 128, 128, 2), (4, 64, 32, 2)]
    if width <= 512:
        return [(8, 128, 64, 2), (4, 64, 32, 2), (4, 32, 32, 1)]
    return [(8, 128, 32, 2), (4, 64, 32, 3), (4, 32, 32, 1)]


def _write_binary_weights(w: Writer, factor: float) -> None:
    """Write the code that sets `new_top`, `weights` and `decay` in base 2, with one multiply-add for each score.

    That product is exact and the shift is rounded, so the best score gets the weight 2 ** (the rounding error). For a
    huge score this would overflow. Such a row is scaled by the next power of 2 instead, which rounds nothing. It
    changes only the weights of scores that are a rounding or two below the best.
    """
    exact = 2.0 ** math.ceil(math.log2(factor))
    w.line(
        f"scaled = best * {factor!r}",
        f"new_top = tl.maximum(top, tl.where(tl.abs(scaled) < {_HUGE}, scaled, best * {exact!r}))",
        _SHIFT,
        f"factor = tl.where(tl.abs(shift) < {_HUGE}, {factor!r}, {exact!r})",
        "weights = tl.exp2(tl.fma(scores, factor, -shift))",
        "decay = tl.exp2(top - shift)",
    )
