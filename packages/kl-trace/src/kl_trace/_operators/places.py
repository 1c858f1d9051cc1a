"""Where gathers read and scatters write, and which of their arguments are indices.

An index that PyTorch would reject touches no memory. A float that it reads is NaN, and a check reports it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kl_trace._compat.size_checks import require
from kl_trace._generate.index import ZERO, Index, Lookup, flatten, of
from kl_trace._generate.program import IndexedView, Indices, LoopProgram, Unsupported
from kl_trace._generate.values import TRUE, Value, all_of, scalar, where
from kl_trace._ir.operators import Arguments, IndexUse
from kl_trace._operators.arguments import replaced
from kl_trace._sizes.symbols import Size, product

Places = Callable[[Indices], tuple[list[Index], Value]]
"""A function from a position among the indices to the place in the tensor that it names, and whether that exists."""

MASKS = (torch.bool, torch.uint8)


def look_up(value: Value, size: Size, *, wraps: bool) -> tuple[Index, Value]:
    """A value as an index into an axis of `size`, and whether it is in range. If it `wraps`, -1 is the last."""
    value = value.to(torch.int64)
    limit = scalar(size, torch.int64)
    if wraps:
        value = where(value < 0, value + limit, value)
    index = ZERO if size == 1 else of(Lookup(value, size))
    return index, (value >= 0) & (value < limit)


def _place_from(index: IndexedView, at: Indices, size: Size) -> tuple[Index, Value]:
    return look_up(index.at(at), size, wraps=True)


def place_to_read(index: IndexedView, at: Indices, size: Size) -> tuple[Index, Value]:
    """Like `look_up`, for the element of `index` at `at`. A table of constants that are in range needs no test.

    One that counts up from 0 and repeats each number, as in nearest resizing by a whole factor, is not even read.
    Scatters must not use this: fusion learns from a store's mask that the store may write one element twice.
    """
    table = index.tensor()
    if table is None or not table.numel() or not isinstance(size, int) or table.min() < 0 or table.max() >= size:
        return _place_from(index, at, size)
    repeats = max(int((table == 0).sum()), 1)
    if torch.equal(table.flatten().long(), torch.arange(table.numel(), device=table.device) // repeats):
        return flatten(at, index.sizes) // repeats, TRUE
    return of(Lookup(index.at(at), size)), TRUE


def along_axis(x: IndexedView, dim: int, index: IndexedView, *, wraps: bool = False) -> tuple[Sequence[Size], Places]:
    """The sizes and the places of `index_select`, whose index stands for one axis."""
    axis = dim % max(x.rank, 1)

    def places(at: Indices) -> tuple[list[Index], Value]:
        position = index.at([at[axis] if x.rank else ZERO][: index.rank])
        place, valid = look_up(position, x.sizes[axis] if x.rank else 1, wraps=wraps)
        return replaced(at, axis, place)[: x.rank], valid

    length = index.sizes[0] if index.rank else 1
    return replaced(x.sizes, axis, length)[: x.rank], places


def for_each_element(x: IndexedView, dim: int, index: IndexedView) -> tuple[Sequence[Size], Places]:
    """The sizes and the places of `gather`, where each element has an index of its own."""
    if x.rank != index.rank or not x.rank:
        raise Unsupported

    def places(at: Indices) -> tuple[list[Index], Value]:
        place, valid = look_up(index.at(at), x.sizes[dim], wraps=False)
        return replaced(at, dim % x.rank, place), valid

    return index.sizes, places


def advanced(
    p: LoopProgram,
    x: IndexedView,
    indices: Sequence[IndexedView | None],
    place_from: Callable[[IndexedView, Indices, Size], tuple[Index, Value]] = _place_from,
) -> tuple[Sequence[Size], Places]:
    """The sizes and the places of advanced indexing, such as `x[a, :, b]`.

    The broadcast of the indices replaces the indexed axes: in their place if they are neighbours, and else in front.
    """
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in MASKS for index in given.values()):
        raise Unsupported
    columns = itertools.zip_longest(*(reversed(index.sizes) for index in given.values()), fillvalue=1)
    common = [next((size for size in sizes if not p.target.same(size, 1)), 1) for sizes in columns][::-1]
    others = [axis for axis in range(x.rank) if axis not in given]
    are_neighbours = max(given) - min(given) < len(given)
    first = min(given) if are_neighbours else 0

    def places(at: Indices) -> tuple[list[Index], Value]:
        inner = at[first : first + len(common)]
        found = {
            axis: place_from(index, p.broadcast(index, inner, common), x.sizes[axis]) for axis, index in given.items()
        }
        placed = dict(zip(others, (*at[:first], *at[first + len(common) :]), strict=True))
        placed |= {axis: place for axis, (place, _) in found.items()}
        return [placed[axis] for axis in range(x.rank)], all_of(valid for _, valid in found.values())

    kept = [x.sizes[axis] for axis in others]
    return [*kept[:first], *common, *kept[first:]], places


def index_along_dim(named: Arguments, *, wraps: bool = False) -> list[IndexUse]:
    """The `index` of an operator that takes a `dim`, as `gather` does."""
    size = (named["self"].sizes or (1,))[named["dim"]]
    return [IndexUse("index", named["index"], size, wraps=wraps)]


def flat_index(named: Arguments) -> list[IndexUse]:
    """The `index` of `take` and `put`, which counts all elements."""
    return [IndexUse("index", named["index"], product(named["self"].sizes), wraps=True)]


def advanced_indices(named: Arguments) -> list[IndexUse]:
    """The integer tensors in `x[a, b]`. A mask among them is no index, and stands for as many axes as it has."""
    axis = 0
    uses = []
    for item, index in enumerate(named["indices"]):
        is_mask = index is not None and index.dtype in MASKS
        if index is not None and not is_mask:
            uses.append(IndexUse("indices", index, named["self"].sizes[axis], wraps=True, item=item))
        axis += len(index.sizes) if is_mask else 1
    return uses


def require_index_fits(named: Arguments) -> None:
    """What `gather` and `scatter` demand: that the index is no larger than their other operands."""
    target, index, source = named["self"], named["index"], named.get("src")
    if index.ndim != target.ndim or any(isinstance(size, int) and size == 0 for size in index.shape):
        return
    for axis, size in enumerate(index.shape):
        if axis != named["dim"] % index.ndim:
            require(size <= target.shape[axis], lambda: f"an index of {index.shape} exceeds a tensor of {target.shape}")
        if isinstance(source, Tensor) and source.ndim == index.ndim:
            require(size <= source.shape[axis], lambda: f"an index of {index.shape} exceeds a source of {source.shape}")
