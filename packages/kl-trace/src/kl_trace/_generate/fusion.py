"""Decides which definitions a kernel computes itself, and which it loads.

A definition waits until something needs its memory. The kernel that is made then draws in the waiting
definitions that it reads, and writes those that others may want too. Writes that nobody reads go in the end.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TypeGuard

from kl_trace._generate.index import Lookup, Var, dense_axes, flatten, of, stride_along
from kl_trace._generate.items import CheckPart, Item, PlainCopy
from kl_trace._generate.ops import LIBDEVICE, Op
from kl_trace._generate.rewrite import Rewrite, definition_at, find, walk
from kl_trace._generate.steps import BoundsCheck, Define, Kept, PartialWrite, Step
from kl_trace._generate.stores import Store
from kl_trace._generate.target import Target
from kl_trace._generate.templates.attention import Attention
from kl_trace._generate.templates.base import Part, Template
from kl_trace._generate.tiling import Nest, lay_out, streams_weights
from kl_trace._generate.usage import Site, Usage, all_loads, sites_in, templates_in
from kl_trace._generate.values import (
    FAULT_WORD,
    Apply,
    Constant,
    Load,
    Reduce,
    Sources,
    TemplateResult,
    TensorBuffer,
    Value,
    load,
)
from kl_trace._sizes.arithmetic import volume

_MAX_NODES = 400  # The most values that one kernel takes in.
_CHEAP_NODES = 48  # The most values of a definition that is computed in several places.
_TINY = 64  # So few elements cost next to nothing to compute again.
# An index that views divide again and again doubles in length each time. Past this, the tensor is written.
_MAX_INDEX_LENGTH = 64
_LAUNCH_ELEMENTS = 1 << 21  # Costly work on so many elements takes about as long as one more launch.
_MAX_SITES = 4  # A definition that one kernel loads at more different places than this is written first.
_MAX_LOADS_IN_A_ROW = 16  # A kernel that reduces does not take in a definition with more loads than this.
# A vector up to this long is computed again by each program of a matrix-vector product.
_SHORT = 16384
_COSTLY = {*LIBDEVICE, Op.DIV, Op.FAST_DIV, Op.FAST_EXP, Op.SQRT, Op.INTEGER_POWER}


def fuse(steps: Sequence[Step], wanted: Sequence[TensorBuffer], target: Target) -> list[Item]:
    """The kernels and the kept events, in an order in which they can run. `wanted` must be written in the end."""
    fusion = _Fusion(steps, wanted, target)
    fusion.write_all(wanted)
    items = _without_dead_writes(fusion.items, wanted)
    written: set[TensorBuffer] = set()
    for item in items:
        assert not any(buffer.axes and buffer not in written for buffer in item.reads), "a definition was not written"
        written |= item.writes
    return items


def _without_dead_writes(items: Sequence[Item], wanted: Sequence[TensorBuffer]) -> list[Item]:
    """Drop the stores that nothing reads, and the items that then write nothing."""
    live = set(wanted)
    kept = []
    for item in reversed(items):
        if isinstance(item, Part):
            item.stores = [store for store in item.stores if store.buffer in live or store.buffer is FAULT_WORD]
        if isinstance(item, (Kept, CheckPart)) or item.writes & live:
            live |= item.reads
            kept.append(item)
    return kept[::-1]


def _covers(site: Load) -> bool:
    """Whether the load reads each element of its buffer once."""
    return site.mask is None and dense_axes(flatten(site.indices, site.buffer.shape), site.buffer.size) is not None


def _is_copy(value: Value) -> TypeGuard[Load]:
    """Whether the value is a load whose place depends on no other load, and on no template."""
    return isinstance(value, Load) and not find(Load, value.children) and not templates_in(value.children)


def _widens_a_copy(value: Value) -> bool:
    is_wider = value.applies(Op.CAST) and value.dtype.itemsize > value.operands[0].dtype.itemsize
    return is_wider and _is_copy(value.operands[0])


def _is_costly(value: Value) -> bool:
    if isinstance(value, Apply):
        return value.op in _COSTLY
    return isinstance(value, (Reduce, TemplateResult))


class _Fusion:
    """Goes through a program's steps, and groups their definitions into kernels.

    `_waiting` has the definitions that no kernel has written yet, each with the position of its step. `_cheap` has
    those that are better computed wherever they are read.
    """

    def __init__(self, steps: Sequence[Step], wanted: Sequence[TensorBuffer], target: Target) -> None:
        self._target = target
        self.items: list[Item] = []
        self._usage = Usage(steps, wanted, target)
        self._waiting: dict[TensorBuffer, int] = {}
        self._cheap: set[TensorBuffer] = set()
        for position, step in self._usage.live_steps:
            if isinstance(step, Define):
                self._define(step, position)
            elif isinstance(step, PartialWrite):
                self._update(step, position)
            elif isinstance(step, BoundsCheck):
                self._check(step)
            else:
                self.write_all(step.buffers.values())
                self._finish_readers(step.writes, position)
                self.items.append(step)

    def _volume(self, axes: Iterable[Var]) -> int:
        return math.prod(self._target.example(axis.size) for axis in axes)

    def _size(self, buffer: TensorBuffer) -> int:
        return self._target.example(buffer.size)

    def _define(self, step: Define, position: int) -> None:
        buffer = step.buffer
        assert buffer.value is not None
        for template in templates_in([buffer.value]):
            self._prepare(template, buffer, buffer.sources)
        nest = Nest(buffer.axes, [Store(buffer, tuple(map(of, buffer.axes)), buffer.value)], buffer.sources)
        self._absorb(nest)
        buffer.value = nest.stores[0].value
        buffer.follows |= nest.follows
        self._waiting[buffer] = position
        if self._is_cheap(buffer):
            self._cheap.add(buffer)
        nodes = walk([buffer.value])
        longest = max((sum(index.length for index in node.indices) for node in nodes), default=0)
        if step.now or len(nodes) > _MAX_NODES or longest > _MAX_INDEX_LENGTH:
            self.write(buffer)

    def _is_cheap(self, buffer: TensorBuffer) -> bool:
        """Whether computing an element wherever it is read beats loading it."""
        value = buffer.value
        assert value is not None
        keeps_width = value.applies(Op.CAST) and value.dtype.itemsize == value.operands[0].dtype.itemsize
        if _widens_a_copy(value) or _is_copy(value.operands[0] if keeps_width else value):
            return True
        nodes = walk([value])
        if len(nodes) > _CHEAP_NODES or any(map(_is_costly, nodes)):
            return False
        size = self._target.largest(buffer.size)
        loaded = 0
        for site in find(Load, [value]):
            loaded += self._target.largest(volume(axis.size for axis in site.free))
        return size <= _TINY or 4 * loaded <= size

    def _absorb(self, nest: Nest) -> None:
        """Draw in the definitions that cost nothing to repeat, and those that no other kernel would compute."""
        # A tensor that is only widened is better written in its own type, and widened wherever it is read.
        only_widens = all(_widens_a_copy(store.value) and not store.buffer.pinned for store in nest.stores)
        for buffer in self._waiting_in(nest.values):
            assert buffer.value is not None
            sites = [site for site in sites_in(nest.values, nest.axes) if site.load.buffer is buffer]
            once = (
                not only_widens and not buffer.pinned and self._usage.elements_read[buffer] <= 1.1 * self._size(buffer)
            )
            if buffer in self._cheap or (
                once and not self._repeats_costly_work(buffer) and self._fits(nest, buffer, sites)
            ):
                self._inline(nest, buffer)

    def _repeats_costly_work(self, buffer: TensorBuffer) -> bool:
        """Whether gathers or windows would compute a costly definition so often that a kernel for it is faster."""
        assert buffer.value is not None
        if self._usage.masked_rereads[buffer] <= max(2 * self._size(buffer), _LAUNCH_ELEMENTS):
            return False
        nodes = walk([buffer.value])
        return len(nodes) > _CHEAP_NODES or any(map(_is_costly, nodes))

    def _waiting_in(self, values: Sequence[Value]) -> list[TensorBuffer]:
        """The waiting definitions that `values` load. The latest comes first, since it may read the others."""
        buffers = {site.buffer for site in find(Load, values) if site.buffer in self._waiting}
        return sorted(buffers, key=self._waiting.__getitem__, reverse=True)

    def _inline(self, nest: Nest, buffer: TensorBuffer) -> None:
        """Replace the nest's loads of `buffer` by its definition."""

        def inlined(value: Value) -> Value:
            if isinstance(value, Load) and value.buffer is buffer:
                return definition_at(value)
            return value

        nest.rewrite(Rewrite(change=inlined))
        merged = buffer.sources | nest.sources
        nest.sources.clear()
        nest.sources.update(merged)
        nest.follows |= buffer.follows

    def _fits(self, nest: Nest, buffer: TensorBuffer, sites: Sequence[Site]) -> bool:
        """Whether one kernel can have the loops of both, without repeating much of `buffer`'s."""
        assert buffer.value is not None
        theirs = find(Reduce, [buffer.value])
        ours = find(Reduce, nest.values)
        if templates_in([buffer.value]):
            alone = len(sites) == 1 and not ours and not templates_in(nest.values)
            return alone and _covers(sites[0].load) and _moves_with(sites[0].load, nest.axes)
        if not theirs:
            return True
        if templates_in(nest.values) or any(site.load.mask for site in sites):
            return False
        if len({site.load for site in sites}) > _MAX_SITES:
            return False
        # The rows and the column of each reduction that the kernel would have.
        reductions = [(each.free, each.column) for each in ours]
        for site in sites:
            placed = dict(zip(buffer.axes, site.load.indices, strict=True))
            for each in theirs:
                rows = frozenset().union(*(placed[axis].free for axis in each.free))
                looked_up = any(isinstance(atom, Lookup) for axis in each.free for atom in placed[axis].atoms())
                if looked_up or not rows <= set(nest.axes) or self._volume(rows) > self._volume(each.free):
                    return False
                reductions.append((rows, each.column))
        all_rows = frozenset().union(*(rows for rows, _ in reductions))
        for rows, column in reductions:
            if rows != all_rows and self._target.largest(column.size) > (_TINY if rows else _SHORT):
                return False
        own_columns = self._volume(set(buffer.axes).difference(*(each.free for each in theirs)))
        longest = max(self._volume([column]) for _, column in reductions)
        return self._volume(set(nest.axes) - all_rows) <= max(2 * longest, own_columns, _TINY)

    def _prepare(self, template: Template, result: TensorBuffer, sources: Sources) -> None:
        """Write the operands that a template cannot compute itself, and inline the others."""
        template.tiles = tuple(self._plain_load(template, tile) for tile in template.tiles)
        nest = Nest(template.axes, [Store(result, (), value) for value in template.extras], sources)
        for buffer in self._waiting_in(nest.values):
            if buffer in self._waiting:
                assert buffer.value is not None
                simple = not any(isinstance(value, (Reduce, TemplateResult)) for value in walk([buffer.value]))
                once = not buffer.pinned and self._usage.elements_read[buffer] <= self._size(buffer)
                if buffer in self._cheap or (simple and once):
                    self._inline(nest, buffer)
        template.extras = tuple(store.value for store in nest.stores)
        self.write_all(site.buffer for site in find(Load, [*template.tiles, *template.extras]))

    def _plain_load(self, template: Template, tile: Value) -> Value:
        """If `tile` loads a copy that waits, load the original instead, provided that the template reads it well."""
        if not isinstance(tile, Load) or tile.buffer not in self._waiting:
            return tile
        assert tile.buffer.value is not None
        if isinstance(template, Attention) and (gather := self._as_gather(tile)) is not None:
            self.write(gather.buffer)
            if template.accepts(gather):
                return gather
        if not _is_copy(tile.buffer.value):
            return tile
        self.write(tile.buffer.value.buffer)  # That settles its order.
        through = definition_at(tile)
        return through if isinstance(through, Load) and template.accepts(through) else tile

    def _as_gather(self, tile: Load) -> Load | None:
        """The load from a table that gives the same as `tile`, if `tile` reads a waiting gather or a copy of one.

        That is how attention reads a paged cache.
        """
        site: Value = tile
        while isinstance(site, Load) and site.buffer in self._waiting and not site.buffer.pinned:
            site = definition_at(site)
            if isinstance(site, Load) and site.mask is None and find(Load, site.children):
                has_loops = any(isinstance(node, (Reduce, TemplateResult)) for node in walk([site]))
                return None if has_loops else site
        return None

    def _finish_readers(self, changed: set[TensorBuffer], position: int) -> None:
        """Write the definitions that are still needed, and that read memory which is about to change."""
        stale = set(changed)
        for buffer in list(self._waiting):
            if buffer.value is not None and any(site.buffer in stale for site in all_loads([buffer.value])):
                stale.add(buffer)
        for buffer in [buffer for buffer in reversed(self._waiting) if buffer in stale - changed]:
            if self._usage.last_read.get(buffer, -1) > position:
                self.write(buffer)
        self._forget(position)

    def _forget(self, position: int) -> None:
        """Drop the definitions that nothing can read any more."""
        needed: set[TensorBuffer] = set()
        for buffer in reversed(list(self._waiting)):
            assert buffer.value is not None
            if buffer in needed or self._usage.last_read.get(buffer, -1) >= position:
                needed.update(site.buffer for site in find(Load, [buffer.value]))
            else:
                del self._waiting[buffer]

    def _update(self, step: PartialWrite, position: int) -> None:
        """Make the kernel of a partial write, after all that must see the buffer as it was."""
        target = step.store.buffer
        self.write(target)
        for template in templates_in(step.store.values):
            self._prepare(template, target, step.sources)
        self._finish_readers({target}, position)
        nest = Nest(step.axes, [step.store], step.sources)
        self._absorb(nest)
        self._draw_in(nest)
        store = nest.stores[0]
        # A scatter may come to one element several times.
        may_repeat = store.atomic is not None or bool(store.mask.free) or not store.free <= store.position.free
        overlapping = [
            site
            for site in all_loads(nest.values)
            if site.buffer is target and (site.indices != store.indices or may_repeat)
        ]
        looped = any(isinstance(value, (Reduce, TemplateResult)) for value in walk(nest.values))
        if overlapping or (looped and any(site.buffer is target for site in all_loads(nest.values))):
            nest = self._read_first(nest)
        self.items.append(lay_out(nest, self._target, self.items.append))

    def _check(self, step: BoundsCheck) -> None:
        """Make the loop of a check. It computes the indices again if that is simple, so they need not be written."""
        nest = Nest(step.axes, list(step.stores), dict(step.sources))
        while waiting := self._waiting_in(nest.values):
            assert waiting[0].value is not None
            nodes = walk([*nest.values, waiting[0].value])
            if len(nodes) > _MAX_NODES or any(isinstance(node, (Reduce, TemplateResult)) for node in nodes):
                self.write(waiting[0])
            else:
                self._inline(nest, waiting[0])
        nest.refine()
        nest.sources = step.sources
        nest.follows = False
        part = lay_out(nest, self._target, self.items.append)
        writes_storage = len(step.stores) > 1
        self.items.append(part if writes_storage else CheckPart(part, step.position))

    def _read_first(self, nest: Nest) -> Nest:
        """Add a kernel that does all of the nest's reading, and return a nest that only writes.

        In one kernel, a program could overwrite what another has yet to read, as in `x[1:] = x[:-1] * 2`.
        """
        store = nest.stores[0]
        indices = tuple(map(of, nest.axes))
        shape = tuple(axis.size for axis in nest.axes)
        saved = {value: TensorBuffer(value.dtype, shape) for value in store.values if not isinstance(value, Constant)}
        stores = [*(Store(buffer, indices, value) for value, buffer in saved.items()), *nest.stores[1:]]
        self.items.append(lay_out(Nest(nest.axes, stores, nest.sources), self._target, self.items.append))
        loads: dict[Value, Value] = {value: load(buffer, indices) for value, buffer in saved.items()}
        return Nest(nest.axes, [store.rewritten(Rewrite(known=loads))], nest.sources)

    def write_all(self, buffers: Iterable[TensorBuffer]) -> None:
        """Write these buffers. One that others of them read comes later, since their kernels may write it too."""
        wanted = sorted((buffer for buffer in set(buffers) if buffer in self._waiting), key=self._waiting.__getitem__)
        read = {site.buffer for site in find(Load, self._reachable(wanted))}
        for buffer in (*(one for one in wanted if one not in read), *reversed(wanted)):
            self.write(buffer)

    def _reachable(self, buffers: Sequence[TensorBuffer]) -> list[Value]:
        """The definitions of `buffers`, and the waiting definitions that those read."""
        queue = list(buffers)
        for buffer in queue:
            assert buffer.value is not None
            queue += [other for other in self._waiting_in([buffer.value]) if other not in queue]
        return [buffer.value for buffer in queue if buffer.value is not None]

    def write(self, buffer: TensorBuffer) -> None:
        """Make sure that the buffer's memory holds its value."""
        if buffer not in self._waiting:
            return
        assert buffer.value is not None
        del self._waiting[buffer]
        store = Store(buffer, tuple(map(of, buffer.axes)), buffer.value)
        nest = Nest(buffer.axes, [store], dict(buffer.sources), buffer.follows)
        self._draw_in(nest)
        buffer.value = None
        store, *others = nest.stores
        source = store.value
        if not others and isinstance(source, Load) and _covers(source) and source.position == store.position:
            buffer.pinned = source.buffer.pinned = True
            self.items.append(PlainCopy(buffer, source.buffer))
        else:
            self.items.append(lay_out(nest, self._target, self.items.append))

    def _draw_in(self, nest: Nest) -> None:
        """Leave no load of a waiting definition: compute it in this kernel, or else in one before."""
        while waiting := self._waiting_in(nest.values):
            nest.refine()
            buffer = waiting[0]
            sites = [site for site in sites_in(nest.values, nest.axes) if site.load.buffer is buffer]
            if not sites:
                continue
            if self._computed_once(nest, buffer, sites):
                nest.stores.append(Store(buffer, sites[0].load.indices, sites[0].load))
                self._inline(nest, buffer)
                del self._waiting[buffer]
                buffer.value = None
            elif buffer in self._cheap or (
                self._worth_repeating(nest, buffer, sites) and self._fits(nest, buffer, sites)
            ):
                self._inline(nest, buffer)
            else:
                self.write(buffer)
        nest.refine()

    def _computed_once(self, nest: Nest, buffer: TensorBuffer, sites: Sequence[Site]) -> bool:
        """Whether the kernel's loops visit all of the buffer, and compute no element of it over and over."""
        assert buffer.value is not None
        if len({site.load for site in sites}) > _MAX_SITES or not all(_covers(site.load) for site in sites):
            return False
        if len(walk([*nest.values, buffer.value])) > _MAX_NODES or not self._fits(nest, buffer, sites):
            return False
        if find(Reduce, [buffer.value]):
            rows = frozenset().union(*(each.free for each in find(Reduce, nest.values)))
            return all(rows <= site.load.free for site in sites)
        if len(find(Load, [buffer.value])) > _MAX_LOADS_IN_A_ROW and find(Reduce, nest.values):
            return False  # Triton moves each load that all rows share through shared memory.
        if len(walk([buffer.value])) > _CHEAP_NODES // 2 and not all(self._runs_in_order(nest, site) for site in sites):
            return False  # A reduction across rows has too few programs for much arithmetic.
        # A store along a reduction's column has that reduction's loops, and not the nest's.
        return all(_moves_with(site.load, site.loops) for site in sites if site.load.free <= site.loops)

    def _runs_in_order(self, nest: Nest, site: Site) -> bool:
        """Whether a reduction around the site would walk along the memory that its definition reads."""
        loads = find(Load, [definition_at(site.load)])
        largest = max(loads, key=lambda one: self._volume(one.free), default=site.load)
        return all(stride_along(largest.position, column) == 1 for column in site.loops - set(nest.axes))

    def _worth_repeating(self, nest: Nest, buffer: TensorBuffer, sites: Sequence[Site]) -> bool:
        """Whether the nest should compute a definition itself, although other kernels may compute it too."""
        assert buffer.value is not None
        nodes = walk([buffer.value])
        if any(isinstance(node, TemplateResult) for node in nodes) or len(nodes) > _CHEAP_NODES:
            return False
        if streams_weights(nest.values, self._target):
            return self._target.largest(buffer.size) <= _SHORT
        if reductions := [node for node in nodes if isinstance(node, Reduce)]:
            return all(self._target.largest(each.column.size) <= _TINY for each in reductions)
        # A little arithmetic on the result of a reduction, which this kernel may then take in too.
        loaded = [node.buffer for node in nodes if isinstance(node, Load) and node.buffer in self._waiting]
        reduced = [other for other in loaded if other.value is not None and find(Reduce, [other.value])]
        return any(other.size == buffer.size for other in reduced)


def _moves_with(site: Load, loops: Iterable[Var]) -> bool:
    """Whether the load's place depends on each of these loops."""
    return all(axis in site.free or axis.size == 1 for axis in loops)
