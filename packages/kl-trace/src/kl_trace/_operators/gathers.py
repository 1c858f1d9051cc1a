"""Operators that read elements at the positions that a tensor gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kl_trace._capture.tensor_math import widened
from kl_trace._generate.index import Index
from kl_trace._generate.program import IndexedView, Indices, LoopProgram
from kl_trace._generate.values import TRUE, Value, where
from kl_trace._ir.indices import needs_check
from kl_trace._ir.operators import (
    Arguments,
    IndexUse,
    WhenEmpty,
    decomposes,
    demands,
    indices,
    rule,
    traces_function,
    when_empty,
)
from kl_trace._ir.tape import Ref
from kl_trace._operators.places import (
    Places,
    advanced,
    advanced_indices,
    along_axis,
    flat_index,
    for_each_element,
    index_along_dim,
    look_up,
    place_to_read,
    require_index_fits,
)

aten = torch.ops.aten


def _gather(p: LoopProgram, out: Ref, x: IndexedView, places: Places) -> None:
    def element(at: Indices) -> Value:
        indices, valid = places(at)
        return where(valid, x.at(indices, valid), float("nan") if x.dtype.is_floating_point else 0)

    p.assign(out, element)


@rule(aten.embedding.default)
def _embedding(p: LoopProgram, out: Ref, table: IndexedView, index: IndexedView, *_: Any) -> None:
    """The rule of `embedding`. Indices that are known to be in range make it a plain load, which a template can do."""
    is_proved = not needs_check(p.event)

    def places(at: Indices) -> tuple[list[Index], Value]:
        place, valid = look_up(index.at(at[:-1]), table.sizes[0], wraps=False)
        return [place, at[-1]], TRUE if is_proved else valid

    _gather(p, out, table, places)


@rule(aten.index_select.default)
def _index_select(p: LoopProgram, out: Ref, x: IndexedView, dim: int, index: IndexedView) -> None:
    _gather(p, out, x, along_axis(x, dim, index)[1])


@rule(aten.gather.default)
def _gather_along(p: LoopProgram, out: Ref, x: IndexedView, dim: int, index: IndexedView, sparse: bool) -> None:
    _gather(p, out, x, for_each_element(x, dim, index)[1])


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(p: LoopProgram, out: Ref, x: IndexedView, indices: Sequence[IndexedView | None]) -> None:
    _gather(p, out, x, advanced(p, x, indices, place_to_read)[1])


@decomposes(aten.take.default)
def _take(x: Tensor, index: Tensor) -> Tensor:
    return aten.index(x.flatten(), [index.flatten()]).view(index.shape)  # type: ignore[no-any-return]


@decomposes(aten.embedding_renorm.default)
def _embedding_renorm(table: Tensor, indices: Tensor, limit: float, power: float) -> Tensor:
    """Scale the chosen rows down to a norm of at most `limit`. An index that repeats writes the same row each time."""
    chosen = indices.flatten().long()
    rows = widened(table.index_select(0, chosen))
    norms = torch.linalg.vector_norm(rows, power, dim=1, keepdim=True)
    return table.index_put((chosen,), torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows).to(table.dtype))


@traces_function("one_hot")
def _one_hot(function: Callable[..., Tensor], tensor: Tensor, num_classes: int) -> Tensor:
    """`one_hot` as a lookup, whose indices are checked. On fake tensors it is a comparison, which accepts any class."""
    if tensor.dtype != torch.int64 or (isinstance(num_classes, int) and num_classes < 1):
        return function(tensor, num_classes)
    numbers = torch.arange(1, num_classes + 1, device=tensor.device)
    return (torch.nn.functional.embedding(tensor, numbers[:, None]) == numbers).long()


@indices(aten.embedding, aten.embedding_bag, aten._embedding_bag, aten._embedding_bag_forward_only)
def _rows_of_a_table(named: Arguments) -> list[IndexUse]:
    return [IndexUse("indices", named["indices"], named["weight"].sizes[0])]


@indices(aten.embedding_renorm)
def _rows_to_scale(named: Arguments) -> list[IndexUse]:
    return [IndexUse("indices", named["indices"], named["self"].sizes[0], wraps=True)]


indices(aten.index_select, aten.gather)(index_along_dim)
indices(aten.take)(flat_index)
indices(aten.index.Tensor)(advanced_indices)  # Those of `_unsafe_index` are PyTorch's own, and always in range.
demands(aten.gather)(require_index_fits)

when_empty(WhenEmpty.GIVES_EMPTY, aten.embedding, aten.index, aten._unsafe_index, aten.index_select)
