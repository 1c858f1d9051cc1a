"""Maps the loops of fused definitions onto a kernel's rows and columns, and chooses the order of its results."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from kl_trace._generate.index import Div, Index, Mod, Var, dense_axes, loops, of, stride_along, unflatten
from kl_trace._generate.rewrite import Rewrite, find, walk
from kl_trace._generate.stores import Store
from kl_trace._generate.target import Target
from kl_trace._generate.templates.base import Part, template_of
from kl_trace._generate.templates.rowwise import Elementwise, Reduction
from kl_trace._generate.values import Load, Local, Reduce, Sources, TemplateResult, TensorBuffer, Value, column, load
from kl_trace._sizes.arithmetic import plain, quotient, volume

_STREAMED = 1 << 16  # A weight with this many elements counts as large.


@dataclass
class Nest:
    """Stores inside loops over `axes`. The first store is the one that the kernel is made for.

    `follows`: whether the buffers that the nest writes may be laid out in the order of its loops. That is how a ReLU
    after a convolution stays channels-last.
    """

    axes: tuple[Var, ...]
    stores: list[Store]
    sources: Sources
    follows: bool = False

    @property
    def values(self) -> list[Value]:
        return [value for store in self.stores for value in store.values]

    def rewrite(self, rewrite: Rewrite) -> None:
        self.stores = [store.rewritten(rewrite) for store in self.stores]

    def refine(self) -> None:
        """Split each loop that an index divides, so that the division goes: `i // 4` becomes the outer of two loops."""
        while split := next(self._divided(), None):
            axis, outer, inner = split
            at = self.axes.index(axis)
            self.axes = (*self.axes[:at], outer, inner, *self.axes[at + 1 :])
            self.rewrite(Rewrite({axis: of(outer) * inner.size + of(inner)}))

    def _divided(self) -> Iterator[tuple[Var, Var, Var]]:
        """Each loop that an index divides evenly, with an outer and an inner loop to replace it."""
        indices = (index for value in walk(self.values) for index in value.indices)
        for index in indices:
            for atom in index.atoms():
                if not isinstance(atom, (Div, Mod)):
                    continue
                axis = atom.index.atom
                if not (isinstance(axis, Var) and axis in self.axes):
                    continue
                count = quotient(axis.size, atom.divisor)
                if count not in (None, 1):
                    yield axis, Var(count), Var(atom.divisor)


def streams_weights(values: Sequence[Value], target: Target) -> bool:
    """Whether a reduction reads a large weight once, as a matrix-vector product does."""
    for reduction in find(Reduce, values):
        if not reduction.free:
            continue
        for site in find(Load, reduction.children):
            is_weight = site.buffer.data is not None
            if is_weight and site.free >= reduction.free and _volume(site.free, target) >= _STREAMED:
                return True
    return False


def lay_out(nest: Nest, target: Target, run_before: Callable[[Part], None]) -> Part:
    """Choose a template for a nest of loops, and map the loops onto its axes.

    `run_before` takes a further kernel, in the rare case that the loops do not fit one.
    """
    nest.axes = tuple(axis for axis in nest.axes if axis.size != 1)
    for result in find(TemplateResult, nest.values):
        if (part := _around_template(nest, result)) is not None:
            return part
        _spill(nest, result, target, run_before)
    loads = sorted(find(Load, nest.values), key=lambda site: -_volume(site.free, target) * site.dtype.itemsize)
    large = [site for site in loads if 4 * _volume(site.free, target) >= _volume(nest.axes, target)]
    # The results may take the order of one large load.
    leader = next((site for site in large if site.buffer.follows), None)
    if leader is None and large and nest.follows:
        leader = large[0]
    if leader is not None:
        columns = dict.fromkeys(each.column for each in find(Reduce, nest.values))
        _follow(nest, _by_stride([*nest.axes, *columns], leader.position, target))
    axes = _by_stride(nest.axes, nest.stores[0].position, target)
    if reductions := find(Reduce, nest.values):
        return _reduction(nest, axes, reductions, loads, target)
    return _elementwise(nest, axes, large, target)


def _spill(nest: Nest, result: TemplateResult, target: Target, run_before: Callable[[Part], None]) -> None:
    """Have a template write its result in a kernel of its own, and make the nest load that."""
    axes = loops(axis.size for axis in template_of(result).axes)
    indices = tuple(map(of, axes))
    spilled = TensorBuffer(result.dtype, tuple(axis.size for axis in axes))
    alone = Store(spilled, indices, TemplateResult(result.dtype, result.template, indices))
    run_before(lay_out(Nest(axes, [alone], nest.sources), target, run_before))
    nest.rewrite(Rewrite(known={result: load(spilled, result.indices)}))


def _volume(axes: Iterable[Var], target: Target) -> int:
    return math.prod(target.example(axis.size) for axis in axes)


def _by_stride(axes: Sequence[Var], position: Index, target: Target) -> list[Var]:
    """Sort `axes` by their strides in `position`, the outermost first. Axes that do not move evenly precede all."""

    def stride(axis: Var) -> float:
        return abs(target.largest(stride_along(position, axis) or 0)) or math.inf

    return sorted(axes, key=stride, reverse=True)


def _follow(nest: Nest, axes: Sequence[Var]) -> None:
    """Lay the buffers that only generated kernels see out in the order of `axes`."""
    depth = {axis: at for at, axis in enumerate(axes)}
    for store in nest.stores:
        buffer = store.buffer
        if not (buffer.pinned or buffer.keeps_order):
            ranks = [max((depth.get(axis, len(depth)) for axis in index.free), default=-1) for index in store.indices]
            buffer.order = tuple(sorted(range(len(ranks)), key=ranks.__getitem__))
            buffer.follows = True


def _flattened(axes: Sequence[Var], into: Var) -> dict[Var, Index]:
    """Bindings that replace the loops over `axes` by the one loop `into`."""
    return dict(zip(axes, unflatten(of(into), [axis.size for axis in axes]), strict=True))


def _around_template(nest: Nest, result: TemplateResult) -> Part | None:
    """Make the nest the epilogue of a template. That needs loops which visit each element of `result` once."""
    template = template_of(result)
    groups = [dense_axes(index, axis.size) for index, axis in zip(result.indices, template.axes, strict=True)]
    order = [axis for group in groups for axis in group or ()]
    if None in groups or len(order) != len(nest.axes) or set(order) != set(nest.axes):
        return None
    if nest.follows:
        _follow(nest, order)
    bindings: dict[Var, Index] = {}
    for group, axis in zip(groups, template.axes, strict=True):
        bindings |= _flattened(group or (), axis)
    nest.rewrite(Rewrite(bindings, known={result: Local(result.dtype, "result")}))
    return Part(template, [*nest.stores, *template.side_stores()], nest.sources)


def _reduction(
    nest: Nest, axes: list[Var], reductions: Sequence[Reduce], loads: Sequence[Load], target: Target
) -> Part:
    """Lay out a nest that has reductions. `loads` has the largest load first."""
    # A tile has one axis of columns, so a store along a reduction's column has all its other axes in the rows.
    along = [store for store in nest.stores if not store.free <= set(axes)]
    folded = frozenset().union(*(each.free for each in reductions), *(store.free & set(axes) for store in along))
    rows = [axis for axis in axes if axis in folded]
    columns = [axis for axis in axes if axis not in folded]
    # If the largest load runs along a row axis, and along no other, that axis becomes the innermost of the rows.
    turned = []
    slides = False
    if loads:
        largest = loads[0]
        slides = _overlaps_itself(largest, target)
        if not any(stride_along(largest.position, axis) == 1 for axis in largest.free - folded):
            turned = [axis for axis in rows if stride_along(largest.position, axis) == 1]
    rows = [*(axis for axis in rows if axis not in turned), *turned]
    row = Var(volume(axis.size for axis in rows))
    streams = streams_weights(nest.values, target)
    nest.rewrite(Rewrite(_flattened(rows, row) | _flattened(columns, column(volume(axis.size for axis in columns)))))
    length = max(target.example(each.column.size) for each in reductions)
    return Part(
        Reduction(row, length, transposes=bool(turned), slides=slides, streams=streams), nest.stores, nest.sources
    )


def _overlaps_itself(site: Load, target: Target) -> bool:
    """Whether a load reads each element many times, at the places of overlapping windows."""
    return _volume(site.free, target) >= 4 * target.example(site.buffer.size)


def _elementwise(nest: Nest, axes: list[Var], large: Sequence[Load], target: Target) -> Part:
    """Lay out a nest that has no reductions.

    The innermost axis becomes the columns. The axes outside it join the columns as long as no index tells them apart,
    so the sum of two contiguous matrices is one long row.
    """
    columns = axes[-1:]
    turned = _turned_axis(axes, large)
    indices = [store.position for store in nest.stores]
    for value in walk(nest.values):
        indices += [value.position] if isinstance(value, Load) else value.indices
    for axis in reversed(axes[:-1]):
        size = volume(each.size for each in columns)
        ragged = turned is None and isinstance(size, int) and (size % 8 != 0 or size < 32)
        if axis is turned or not (ragged or all(_run_on(index, axis, columns[0]) for index in indices)):
            break
        columns.insert(0, axis)
    if turned is None and all(isinstance(axis.size, int) for axis in axes[1:]) and _has_gaps(columns, large):
        columns = axes  # In a tile of several rows, Triton would give neighbouring threads of such a load a row each.
    rows = [axis for axis in axes if axis not in columns and axis is not turned]
    if turned is not None:
        rows.append(turned)
    row, across = (Var(volume(axis.size for axis in group)) for group in (rows, columns))
    nest.rewrite(Rewrite(_flattened(rows, row) | _flattened(columns, across)))
    template = Elementwise(row, across, transposes=turned is not None, example=_volume(axes, target))
    return Part(template, nest.stores, nest.sources)


def _has_gaps(columns: Sequence[Var], large: Sequence[Load]) -> bool:
    """Whether a large load moves along the columns, but does not read neighbouring elements, as `x[:, ::2]` does."""
    for site in large:
        moving = [axis for axis in columns if axis in site.free]
        if moving and stride_along(site.position, columns[-1]) != 1:
            return True
    return False


def _turned_axis(axes: Sequence[Var], large: Sequence[Load]) -> Var | None:
    """The axis along which a large load runs in memory, if that is not the innermost one, as in a transpose."""
    if not axes:
        return None
    for site in large:
        if stride_along(site.position, axes[-1]) in (0, 1):
            continue
        for axis in axes:
            if stride_along(site.position, axis) == 1:
                return axis
    return None


def _run_on(index: Index, outer: Var, inner: Var) -> bool:
    """Whether, in `index`, a step of `outer` goes on where `inner` ends. Then one loop can replace the two."""
    divided = (atom.index.free for atom in index.terms if isinstance(atom, (Div, Mod)))
    if any(outer in free or inner in free for free in divided):
        return False
    return bool(index.terms.get(outer, 0) == plain(index.terms.get(inner, 0) * inner.size))
