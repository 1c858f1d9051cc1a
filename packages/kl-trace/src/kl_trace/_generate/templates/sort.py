"""The kernels of a sort: one sorts runs in registers with a bitonic network, and one merges pairs of sorted runs.

Both order *entries*. An entry is one integer, or two that are compared in turn, and its last integer holds the
element's place in its row. So no two elements have equal entries, and the order is stable.
"""

from __future__ import annotations

from collections.abc import Sequence

from kl_trace._generate.index import Var, of, stride_along
from kl_trace._generate.rewrite import find
from kl_trace._generate.stores import Store
from kl_trace._generate.target import Target
from kl_trace._generate.templates.base import Part, Point, Template, TileConfig
from kl_trace._generate.values import Load, Local, TensorBuffer, Value, greatest
from kl_trace._generate.writer import Writer, type_name
from kl_trace._sizes.arithmetic import ceil_div, next_power_of_2, volume
from kl_trace._sizes.symbols import Size

_WARP = 32
_PICKED = 16  # Up to so many of the least entries are picked one by one, which is less work than a sort.
_MANY = 1 << 18  # Fewer entries leave the GPU partly idle, so each thread gets few of them.
_LARGEST_TILE = 8192
_VECTOR_BYTES = 16  # One thread loads so many neighbouring bytes.


class _Ordering(Template):
    """The base of `Sort` and `Merge`. `entry` is the entry at `place` of a `row`.

    The result is the last integer of the entry that ends up in each `slot`. If there are fewer slots than places, the
    greatest entries are dropped. The first of an entry's two integers is written to `keys`, if that is given.
    """

    def __init__(
        self, row: Var, slot: Var, place: Var, entry: Sequence[Value], run: int, keys: TensorBuffer | None
    ) -> None:
        self.axes = (row, slot)
        self.extras = tuple(entry)
        self._place = place
        self._run = run
        self._keys = keys

    def side_stores(self) -> list[Store]:
        if self._keys is None:
            return []
        return [Store(self._keys, tuple(map(of, self.axes)), Local(self._keys.dtype, "own0"))]

    def _names(self, stem: str) -> list[str]:
        """The variables that hold the integers of a block of entries."""
        return [f"{stem}{at}" for at in range(len(self.extras))]

    def _load(self, w: Writer, stem: str, exists: str | None, shape: tuple[int, ...]) -> None:
        """Read the entries at the place that is bound. Lanes where the mask `exists` is false get the greatest one."""
        for name, part in zip(self._names(stem), self.extras, strict=True):
            text = w.value(part)
            if exists:
                text = f"tl.where({exists}, {text}, {w.value(greatest(part.dtype))})"
            w.line(f"{name} = tl.broadcast_to({text}, {shape})")

    def _precedes(self, first: str, second: str) -> str:
        """The test whether the entries called `first` are less than those called `second`."""
        if len(self.extras) == 1:
            return f"({first}0 < {second}0)"
        return f"(({first}0 < {second}0) | (({first}0 == {second}0) & ({first}1 < {second}1)))"

    def _take_other(self, w: Writer, test: str) -> None:
        w.line(f"swaps = {test}")
        for own, other in zip(self._names("own"), self._names("other"), strict=True):
            w.line(f"{own} = tl.where(swaps, {other}, {own})")

    def _to_cube(self, w: Writer, rows: int, bits: int) -> None:
        """Give the entries an axis for the rows, and then one of size 2 for each bit of a place."""
        w.line(*[f"{own} = tl.reshape({own}, {(rows, *[2] * bits)})" for own in self._names("own")])
        for axis in range(1, bits + 1):
            shape = tuple(2 if other == axis else 1 for other in range(bits + 1))
            w.line(f"side{axis} = tl.reshape(tl.arange(0, 2), {shape})")

    def _exchange(self, w: Writer, axis: int) -> None:
        """Put each pair along an axis of the cube in order. The compiler reduces `a + b - a` to a move or a shuffle."""
        for own, other in zip(self._names("own"), self._names("other"), strict=True):
            w.line(f"{other} = tl.sub(tl.sum({own}, {axis}, keep_dims=True), {own}, sanitize_overflow=False)")
        self._take_other(w, f"{self._precedes('other', 'own')} != (side{axis} == 1)")

    def _store(self, w: Writer, stores: Sequence[Store], start: str, shape: tuple[int, int]) -> None:
        """Hand the entries to the stores, as the slots from `start` on."""
        w.line(*[f"{own} = tl.reshape({own}, {shape})" for own in self._names("own")])
        w.line(f"result = {self._names('own')[-1]}")
        w.bind_block(self.axes[1], start, shape[1], "slot", across=True)
        w.define_result("result", self.axes)
        w.define_result("own0", self.axes)
        w.store(stores)


class Sort(_Ordering):
    """The template that sorts each `run` of places. A config's blocks are a tile's rows and places.

    Slots may be fewer than places only if a row is one run.
    """

    def buckets(self, target: Target) -> tuple[Size, list[int]]:
        """A row that is shorter than a run at some sizes gets a smaller network there."""
        length = self._place.size
        limits = {64, 512, next_power_of_2(max(target.example(length), 2))}
        return length, sorted(limit for limit in limits if limit < self._run)

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        length, limits = self.buckets(target)
        block = next((limit for limit in limits if limit >= target.at(length, point)), self._run)
        row = self.axes[0]

        def config(per_thread: int, least_rows: int = 1) -> TileConfig:
            # An exchange between warps goes through shared memory, so a program has as few as its tile needs.
            tile = max(least_rows * block, _WARP * per_thread)
            return TileConfig(min(tile // (_WARP * per_thread), 16), (tile // block, block))

        if target.at(row.size, point) * max(target.at(length, point), block) < _MANY:
            return [config(min(max(block // _WARP, 2), 8))]
        configs = [config(16), config(8), config(32)] if block > 256 else [config(8), config(16)]
        if any(stride_along(site.position, row) == 1 for site in find(Load, self.extras)):
            # Rows lie side by side in memory, so only several together fill a transaction.
            configs.append(config(16, min(_LARGEST_TILE // block, 8)))
        return list(dict.fromkeys(configs))

    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        row, slot = self.axes
        rows, block = config.blocks
        if w.wide:  # That bucket has rows of every length.
            rows, block = max(rows * block // self._run, 1), self._run
        runs = ceil_div(slot.size, block)
        down, start = ("pid", "0") if runs == 1 else (f"pid // {w.size(runs)}", f"pid % {w.size(runs)} * {block}")
        w.bind_block(row, f"{down} * {rows}", rows, "row", across=False)
        w.wait()
        with w.scope():
            w.bind_block(self._place, start, block, "place", across=True)
            self._load(w, "own", next(iter(w.range_mask([self._place])), None), (rows, block))
        if isinstance(slot.size, int) and slot.size <= min(_PICKED, block // 2) and slot is not self._place:
            self._pick(w, rows, slot.size)
            self._store(w, stores, "0", (rows, next_power_of_2(slot.size)))
        else:
            self._sort(w, rows, block, config.warps)
            self._store(w, stores, start, (rows, block))
        return volume([ceil_div(row.size, rows), runs])

    def _pick(self, w: Writer, rows: int, count: int) -> None:
        """Find the `count` least entries, one after the other."""
        owns, picks = self._names("own"), self._names("picked")
        tops = [w.value(greatest(part.dtype)) for part in self.extras]
        slots = next_power_of_2(count)
        for picked, part in zip(picks, self.extras, strict=True):
            w.line(f"{picked} = tl.zeros(({rows}, {slots}), {type_name(part.dtype)})")
        with w.scope(f"for rank in range({count}):"):
            w.line("least0 = tl.min(own0, 1, keep_dims=True)")
            if len(owns) > 1:
                w.line(f"least1 = tl.min(tl.where(own0 == least0, own1, {tops[1]}), 1, keep_dims=True)")
            w.line(f"is_taken = {owns[-1]} == {self._names('least')[-1]}")
            for own, picked, least, top in zip(owns, picks, self._names("least"), tops, strict=True):
                w.line(f"{picked} = tl.where(tl.arange(0, {slots})[None, :] == rank, {least}, {picked})")
                w.line(f"{own} = tl.where(is_taken, {top}, {own})")
        w.line(*[f"{own} = {picked}" for own, picked in zip(owns, picks, strict=True)])

    def _sort(self, w: Writer, rows: int, block: int, warps: int) -> None:
        """Write the bitonic network. Its phases share their code, which keeps the kernel small.

        Phase `p` sorts groups of `2 ** (p + 1)` entries. Every other group must descend, so its entries are inverted
        for that phase.
        """
        bits = block.bit_length() - 1
        # `axes` has the cube's axis for each bit of a slot, from the lowest. Low bits are exchanged most often, so they
        # take the outermost axes, which lie within a thread. The highest bits then lie across warps.
        narrowest = min((site.dtype.itemsize for site in find(Load, self.extras)), default=4)
        vector = max(_VECTOR_BYTES // narrowest, 4)
        outer = max(block // (warps * _WARP * vector), 1).bit_length() - 1 if warps > 1 else 0
        axes = [*range(outer, 0, -1), *range(bits, outer, -1)]
        self._to_cube(w, rows, bits)
        group = " + ".join(f"side{axis} * {(1 << bit) & -2}" for bit, axis in enumerate(axes))
        w.line(f"group = {group}", "turns = group ^ (group >> 1)")
        with w.scope(f"for phase in range({bits}):"):
            w.line("inverts = -((turns >> phase) & 1)")
            w.line(*[f"{own} = {own} ^ inverts" for own in self._names("own")])
            for bit, axis in reversed(list(enumerate(axes))):
                with w.scope(f"if phase >= {bit}:" if bit else None):
                    self._exchange(w, axis)
        if outer:
            w.line(*[f"{own} = tl.permute({own}, {(0, *reversed(axes))})" for own in self._names("own")])


class Merge(_Ordering):
    """The template that merges each pair of sorted runs. A config's one block counts the slots that a program fills.

    A program finds where its slots begin in both runs, and reads a block from each. The lesser of each entry and its
    mirror image in the other block are the entries that it needs. They rise and then fall, so one phase sorts them.
    """

    def configs(self, target: Target, point: Point, parts: Sequence[Part]) -> list[TileConfig]:
        count = target.at(volume(axis.size for axis in self.axes), point)
        blocks = [512, 256] if count >= _MANY else [256]
        return [TileConfig(1, (min(block, self._run),)) for block in blocks]

    def write(self, w: Writer, config: TileConfig, stores: Sequence[Store]) -> Size:
        row, slot = self.axes
        (block,) = config.blocks
        run = self._run
        tiles = ceil_div(slot.size, block)
        length = w.size(self._place.size)
        w.bind(row, f"pid // {w.size(tiles)}", "row")
        w.line(
            f"start = pid % {w.size(tiles)} * {block}",
            f"before = start % {2 * run}",
            "first = start - before",
            f"second = first + {run}",
            f"first_end = tl.minimum(second, {length})",
            f"second_end = tl.minimum(second + {run}, {length})",
        )
        w.wait()
        self._search(w)
        lanes = f"tl.arange(0, {block})[None, :]"
        self._load_until(w, "own", f"first + taken + {lanes}", "first_end", block)
        self._load_until(w, "other", f"second + before - taken + {block - 1} - {lanes}", "second_end", block)
        self._take_other(w, self._precedes("other", "own"))
        bits = block.bit_length() - 1
        self._to_cube(w, 1, bits)
        for axis in range(1, bits + 1):
            self._exchange(w, axis)
        self._store(w, stores, "start", (1, block))
        return volume([row.size, tiles])

    def _load_until(self, w: Writer, stem: str, places: str, end: str, count: int) -> None:
        with w.scope():
            w.bind(self._place, places, "place", is_block=True, stop=end)
            self._load(w, stem, w.range_mask([self._place])[0], (1, count))

    def _search(self, w: Writer) -> None:
        """Set `taken`: how many of the pair's slots `before` this program's are filled from the first run.

        Each step tries a warp's worth of counts at once. They are round numbers, so programs share their first loads.
        """
        steps = [1]
        while steps[-1] * _WARP < self._run:
            steps.append(steps[-1] * _WARP)
        w.line("taken = 0")
        for step in reversed(steps):
            w.line(f"tried = taken + (tl.arange(0, {_WARP})[None, :] + 1) * {step}")
            self._load_until(w, "last", "first + tried - 1", "first_end", _WARP)
            self._load_until(w, "rival", "second + tl.maximum(before - tried, 0)", "second_end", _WARP)
            fits = f"(tried <= before) & {self._precedes('last', 'rival')}"
            w.line(f"taken += tl.sum(({fits}).to(tl.int32)) * {step}")
