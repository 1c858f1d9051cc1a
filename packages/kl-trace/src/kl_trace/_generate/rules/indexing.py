"""Operators that move elements: joins, pads, gathers and scatters.

An index that PyTorch would reject touches no memory. A float that it reads is NaN, and `checks` reports it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kl_trace._compat.torch_api import PythonMod
from kl_trace._generate.casts import convert
from kl_trace._generate.index import ZERO, Index, Lookup, flatten, of, unflatten
from kl_trace._generate.ops import Fold
from kl_trace._generate.program import IndexedView, Indices, LoopProgram, Unsupported
from kl_trace._generate.rules.registry import rule
from kl_trace._generate.sizes import plain, volume
from kl_trace._generate.values import TRUE, Value, all_of, index_value, inside, scalar, where
from kl_trace._ir.tape import Operation, Ref
from kl_trace._sizes.symbols import Size, size_of

aten = torch.ops.aten

Places = Callable[[Indices], tuple[list[Index], Value]]
"""A function from a position among the indices to the place in the tensor that it names, and whether that exists."""

_JOINED = 8  # The most pieces of a concatenation that one expression chooses among.
_ATOMIC = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)


def _with(items: Sequence[Any], axis: int, item: Any) -> list[Any]:
    """A copy of `items` that has `item` at `axis`."""
    return [*items[:axis], item, *items[axis + 1 :]]


@rule(aten.cat.default)
def _cat(p: LoopProgram, out: Ref, pieces: list[IndexedView], dim: int) -> None:
    axis = dim % len(out.sizes)
    pieces = [piece for piece in pieces if 0 not in piece.sizes]

    def joined(some: Sequence[IndexedView], at: Indices) -> Value:
        starts = itertools.accumulate((piece.sizes[axis] for piece in some), initial=0)
        value = None
        for piece, start in zip(some, starts, strict=False):
            here = inside(at[axis] - start, piece.sizes[axis])
            part = convert(piece.at(_with(at, axis, at[axis] - start), here), out.dtype)
            value = part if value is None else where(here, part, value)
        assert value is not None
        return value

    if len(pieces) <= _JOINED:
        p.assign(out, functools.partial(joined, pieces))
        return

    def placed(some: Sequence[IndexedView], start: Size, at: Indices) -> tuple[Indices, Value, Value]:
        return _with(at, axis, at[axis] + start), joined(some, at), TRUE

    result = p.view(out)
    start = 0
    for first in range(0, len(pieces), _JOINED):
        some = pieces[first : first + _JOINED]
        length = plain(sum(piece.sizes[axis] for piece in some))
        p.update(result, _with(out.sizes, axis, length), functools.partial(placed, some, start))
        start += length


@rule(aten.constant_pad_nd.default)
def _pad(p: LoopProgram, out: Ref, x: IndexedView, pads: Sequence[Size], number: Any) -> None:
    before = [*[0] * (x.rank - len(pads) // 2), *reversed(pads[::2])]

    def element(at: Indices) -> Value:
        shifted = [index - pad for index, pad in zip(at, before, strict=True)]
        here = all_of(map(inside, shifted, x.sizes))
        return where(here, x.at(shifted, here), scalar(number, x.dtype))

    p.assign(out, element)


@rule(aten.flip.default)
def _flip(p: LoopProgram, out: Ref, x: IndexedView, dims: Sequence[int]) -> None:
    flipped = {dim % max(x.rank, 1) for dim in dims}

    def element(at: Indices) -> Value:
        mirrored = [index * -1 + (x.sizes[axis] - 1) if axis in flipped else index for axis, index in enumerate(at)]
        return x.at(mirrored)

    p.assign(out, element)


@rule(aten.roll.default)
def _roll(p: LoopProgram, out: Ref, x: IndexedView, shifts: Sequence[Size], dims: Sequence[int] | None) -> None:
    def back(index: Index, shift: Size, size: Size) -> Index:
        moved: Index = (index + size_of(PythonMod(-shift, size))) % size
        return moved

    def element(at: Indices) -> Value:
        if not dims:
            return x.at(unflatten(back(flatten(at, x.sizes), shifts[0], volume(x.sizes)), x.sizes))
        if x.rank:
            for shift, dim in zip(shifts, dims, strict=True):
                axis = dim % x.rank
                at = _with(at, axis, back(at[axis], shift, x.sizes[axis]))
        return x.at(at)

    p.assign(out, element)


@rule(aten.tril.default, aten.triu.default)
def _triangle(p: LoopProgram, out: Ref, x: IndexedView, diagonal: Size) -> None:
    def element(at: Indices) -> Value:
        above = index_value(at[-1] - at[-2])
        limit = scalar(diagonal, torch.int64)
        return where(above <= limit if p.operator == "tril" else above >= limit, x.at(at), 0)

    p.assign(out, element)


def _look_up(value: Value, size: Size, *, wraps: bool) -> tuple[Index, Value]:
    """A value as an index into an axis of `size`, and whether it is in range. If it `wraps`, -1 is the last."""
    value = value.to(torch.int64)
    limit = scalar(size, torch.int64)
    if wraps:
        value = where(value < 0, value + limit, value)
    index = ZERO if size == 1 else of(Lookup(value, size))
    return index, (value >= 0) & (value < limit)


def _along(x: IndexedView, dim: int, index: IndexedView, *, wraps: bool = False) -> tuple[Sequence[Size], Places]:
    """The sizes and the places of `index_select`, whose index stands for one axis."""
    axis = dim % max(x.rank, 1)

    def places(at: Indices) -> tuple[list[Index], Value]:
        position = index.at([at[axis] if x.rank else ZERO][: index.rank])
        place, valid = _look_up(position, x.sizes[axis] if x.rank else 1, wraps=wraps)
        return _with(at, axis, place)[: x.rank], valid

    length = index.sizes[0] if index.rank else 1
    return _with(x.sizes, axis, length)[: x.rank], places


def _for_each(x: IndexedView, dim: int, index: IndexedView) -> tuple[Sequence[Size], Places]:
    """The sizes and the places of `gather`, where each element has an index of its own."""
    if x.rank != index.rank or not x.rank:
        raise Unsupported

    def places(at: Indices) -> tuple[list[Index], Value]:
        place, valid = _look_up(index.at(at), x.sizes[dim], wraps=False)
        return _with(at, dim % x.rank, place), valid

    return index.sizes, places


def _advanced(p: LoopProgram, x: IndexedView, indices: Sequence[IndexedView | None]) -> tuple[Sequence[Size], Places]:
    """The sizes and the places of advanced indexing, such as `x[a, :, b]`.

    The broadcast of the indices replaces the indexed axes: in their place if they are neighbours, and else in front.
    """
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise Unsupported
    columns = itertools.zip_longest(*(reversed(index.sizes) for index in given.values()), fillvalue=1)
    common = [next((size for size in sizes if not p.target.same(size, 1)), 1) for sizes in columns][::-1]
    others = [axis for axis in range(x.rank) if axis not in given]
    are_neighbours = max(given) - min(given) < len(given)
    first = min(given) if are_neighbours else 0

    def places(at: Indices) -> tuple[list[Index], Value]:
        inner = at[first : first + len(common)]
        found = {
            axis: _look_up(p.read(index, inner, common), x.sizes[axis], wraps=True) for axis, index in given.items()
        }
        placed = dict(zip(others, (*at[:first], *at[first + len(common) :]), strict=True))
        placed |= {axis: place for axis, (place, _) in found.items()}
        return [placed[axis] for axis in range(x.rank)], all_of(valid for _, valid in found.values())

    kept = [x.sizes[axis] for axis in others]
    return [*kept[:first], *common, *kept[first:]], places


def _gather(p: LoopProgram, out: Ref, x: IndexedView, places: Places) -> None:
    def element(at: Indices) -> Value:
        indices, valid = places(at)
        return where(valid, x.at(indices, valid), float("nan") if x.dtype.is_floating_point else 0)

    p.assign(out, element)


@rule(aten.embedding.default)
def _embedding(p: LoopProgram, out: Ref, table: IndexedView, index: IndexedView, *_: Any) -> None:
    def places(at: Indices) -> tuple[list[Index], Value]:
        place, valid = _look_up(index.at(at[:-1]), table.sizes[0], wraps=False)
        return [place, at[-1]], valid

    _gather(p, out, table, places)


@rule(aten.index_select.default)
def _index_select(p: LoopProgram, out: Ref, x: IndexedView, dim: int, index: IndexedView) -> None:
    _gather(p, out, x, _along(x, dim, index)[1])


@rule(aten.gather.default)
def _gather_along(p: LoopProgram, out: Ref, x: IndexedView, dim: int, index: IndexedView, sparse: bool) -> None:
    _gather(p, out, x, _for_each(x, dim, index)[1])


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(p: LoopProgram, out: Ref, x: IndexedView, indices: Sequence[IndexedView | None]) -> None:
    _gather(p, out, x, _advanced(p, x, indices)[1])


def is_scatter(event: Operation) -> bool:
    """Whether the rule of this operator can change its first argument in place."""
    if event.op not in _SCATTERS:
        return False
    named = event.arguments
    name = event.op.overloadpacket.__name__
    target = named["self"]
    indices = [index for index in named.get("indices") or [named["index"]] if index]
    adds = name.endswith("add") or named.get("accumulate")
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices) or (adds and target.dtype not in _ATOMIC):
        return False
    if name.startswith("scatter") and len(indices[0].sizes) != len(target.sizes):
        return False
    return bool(target.sizes) and not (target.dtype.is_floating_point and target.dtype.itemsize == 1)


def _scatter(
    p: LoopProgram,
    out: Ref,
    x: IndexedView,
    locate: Callable[[IndexedView], tuple[Sequence[Size], Places]],
    source: Any,
    adds: bool,
    alpha: Any = 1,
) -> None:
    """The rule of every scatter. Where the result is the argument itself, only the scattered elements are written."""
    assert isinstance(p.event, Operation)
    if not is_scatter(p.event):
        raise Unsupported
    if out != x.ref:
        p.assign(out, x.at)
    target = p.view(out)
    sizes, places = locate(target)

    def element(at: Indices) -> tuple[Indices, Value, Value]:
        indices, valid = places(at)
        if not isinstance(source, IndexedView):
            return indices, scalar(source, x.dtype), valid
        value = source.at(at) if p.operator.startswith("scatter") else p.read(source, at, sizes)
        if alpha != 1:
            value = value.widened() * scalar(alpha, value.widened().dtype)
        return indices, convert(value, x.dtype), valid

    p.update(target, sizes, element, atomic=Fold.SUM if adds else None)


@rule(aten.index_put.default)
def _index_put(
    p: LoopProgram, out: Ref, x: IndexedView, indices: Sequence[IndexedView | None], source: IndexedView, adds: bool
) -> None:
    _scatter(p, out, x, lambda target: _advanced(p, target, indices), source, adds)


@rule(aten.index_copy.default, aten.index_add.default)
def _index_write(
    p: LoopProgram, out: Ref, x: IndexedView, dim: int, index: IndexedView, source: IndexedView, alpha: Any = 1
) -> None:
    _scatter(p, out, x, lambda target: _along(target, dim, index), source, p.operator == "index_add", alpha)


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(p: LoopProgram, out: Ref, x: IndexedView, dim: int, index: IndexedView, value: Any) -> None:
    _scatter(p, out, x, lambda target: _along(target, dim, index, wraps=True), value, False)


@rule(aten.scatter.src, aten.scatter.value, aten.scatter_add.default)
def _scatter_each(p: LoopProgram, out: Ref, x: IndexedView, dim: int, index: IndexedView, source: Any) -> None:
    _scatter(p, out, x, lambda target: _for_each(target, dim, index), source, p.operator == "scatter_add")


_SCATTERS = {
    *(aten.index_put.default, aten.index_copy.default, aten.index_add.default),
    *(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor),
    *(aten.scatter.src, aten.scatter.value, aten.scatter_add.default),
}
