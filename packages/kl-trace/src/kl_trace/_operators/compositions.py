"""Operators that have neither a rule nor an ONNX form, composed of others that have.

Unlike a rewrite, a composition takes all calls of its operator, and its results are laid out afterwards.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kl_trace._compat.torch_api import OpOverload, decomposition_table

aten = torch.ops.aten

Composition = Callable[..., Any]
COMPOSITIONS: dict[Any, Composition] = {}


def composes(*overloads: Any) -> Callable[[Composition], Composition]:
    """Register the decorated function as the composition of these overloads."""

    def register(composition: Composition) -> Composition:
        COMPOSITIONS.update(dict.fromkeys(overloads, composition))
        return composition

    return register


def decomposition_of(op: OpOverload) -> Composition | None:
    """PyTorch's decomposition of an operator, corrected where it differs from the operator's own kernels."""
    steps: Composition | None = decomposition_table.get(op)
    if steps is not None and op.overloadpacket in (aten.native_batch_norm, aten._native_batch_norm_legit):
        return functools.partial(_batch_norm, steps)
    return steps


def _batch_norm(steps: Composition, x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The batch's mean keeps an infinity. The decomposition takes it from `var_mean`, which makes that NaN."""
    result, mean, spread = steps(x, *arguments)
    training, _, _ = arguments[-3:]
    if training:
        mean = widened(x).mean([0, *range(2, x.ndim)]).to(mean.dtype)
    return result, mean, spread


def widened(x: Tensor) -> Tensor:
    """`x` in at least float32, if it holds floats."""
    return x.to(torch.promote_types(x.dtype, torch.float32)) if x.is_floating_point() else x


def failing_where(excess: Tensor) -> Tensor:
    """A vector of one 0. Unless `excess` is 0 too, a run reports an index out of range."""
    index = excess.long()[None]
    return torch.zeros_like(index).index_select(0, index)


def _pick_in_order(x: Tensor, dim: int, keepdim: bool, rank: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """Pick one element of each line along `dim` by its place in sorted order, and give its value and its position.

    `rank` gets `x` with that axis last, and says which place to take in each line.
    """
    lines = torch.atleast_1d(x).movedim(dim, -1)
    place = rank(lines).clamp(0, lines.shape[-1] - 1)
    value, position = (part.gather(-1, place).movedim(-1, dim) for part in lines.sort(stable=True))
    return (value, position) if keepdim and x.ndim else (value.squeeze(dim), position.squeeze(dim))


def _numbers_in(lines: Tensor) -> Tensor:
    return (~lines.isnan()).sum(-1, keepdim=True)


@composes(aten.kthvalue.default)
def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _pick_in_order(x, dim, keepdim, lambda lines: torch.full_like(lines[..., :1], k - 1, dtype=torch.int64))


@composes(aten.median.dim)
def _median(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The median of each line. That of a line with NaNs is its first NaN."""

    def rank(lines: Tensor) -> Tensor:
        numbers = _numbers_in(lines)
        return torch.where(numbers == lines.shape[-1], (numbers - 1) // 2, numbers)

    return _pick_in_order(x, dim, keepdim, rank)


@composes(aten.nanmedian.dim)
def _nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _pick_in_order(x, dim, keepdim, lambda lines: (_numbers_in(lines) - 1) // 2)


COMPOSITIONS[aten.median.default] = lambda x: _median(x.flatten(), 0)[0]
COMPOSITIONS[aten.nanmedian.default] = lambda x: _nanmedian(x.flatten(), 0)[0]


@composes(aten.isin.Tensor_Tensor)
def _isin(x: Tensor, members: Tensor, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    found = (x[..., None] == members.flatten()).any(-1)
    return ~found if invert else found


@composes(aten.nonzero_static.default)
def _nonzero_static(x: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    if not x.ndim or not x.numel():
        return x.new_full((size, x.ndim), fill_value, dtype=torch.int64)
    places = torch.searchsorted((x != 0).flatten().cumsum(0), torch.arange(size, device=x.device), right=True)
    indices = [places // math.prod(x.shape[axis + 1 :]) % x.shape[axis] for axis in range(x.ndim)]
    return torch.where((places < x.numel())[:, None], torch.stack(indices, 1), fill_value)


@composes(aten.repeat_interleave.Tensor)
def _repeat_interleave(repeats: Tensor, *, output_size: int) -> Tensor:
    """Repeats that are negative or miss `output_size` show as an index out of range."""
    excess = (repeats.sum() - output_size).abs() + (repeats < 0).sum()
    steps = torch.arange(output_size, device=repeats.device) + failing_where(excess)
    return torch.searchsorted(repeats.cumsum(0), steps, right=True).to(repeats.dtype)


@composes(aten.mode.default)
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    """The least of the most frequent values, at its last position."""

    def rank(lines: Tensor) -> Tensor:
        ordered = lines.sort(stable=True).values
        places = torch.arange(lines.shape[-1], device=x.device)
        starts = torch.where(ordered != ordered.roll(1, -1), places, 0).cummax(-1).values
        return (places - starts).argmax(-1, keepdim=True)

    return _pick_in_order(x, dim, keepdim, rank)


@composes(aten.index_reduce.default)
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, *, include_self: bool = True) -> Tensor:
    lines, parts = (torch.atleast_1d(tensor).movedim(dim, -1) for tensor in (x, source))
    reduced: Tensor = lines.scatter_reduce(-1, index.long().expand_as(parts), parts, how, include_self=include_self)
    return reduced.movedim(-1, dim).reshape(x.shape)


@composes(aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter_with_reduce(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str) -> Tensor:
    if not isinstance(source, Tensor):
        source = x.new_full(index.shape, source)
    return x.scatter_reduce(dim, index, source, {"add": "sum", "multiply": "prod"}[reduce])


@composes(aten.take.default)
def _take(x: Tensor, index: Tensor) -> Tensor:
    return aten.index(x.flatten(), [index.flatten()]).view(index.shape)  # type: ignore[no-any-return]


@composes(aten.put.default)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).view(x.shape)


@composes(aten.masked_scatter.default)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """A source that is too short shows as an index out of range."""
    x, mask = torch.broadcast_tensors(x, mask)
    ranks = torch.where(mask, mask.flatten().cumsum(0).view(mask.shape), 0)
    return torch.where(mask, _take(torch.cat([source.new_zeros(1), source.flatten()]), ranks), x)


@composes(aten.embedding_renorm.default)
def _embedding_renorm(table: Tensor, indices: Tensor, limit: float, power: float) -> Tensor:
    """An index that repeats writes the same row each time."""
    chosen = indices.flatten().long()
    rows = widened(table.index_select(0, chosen))
    norms = torch.linalg.vector_norm(rows, power, dim=1, keepdim=True)
    return table.index_put((chosen,), torch.where(norms > limit, rows * (limit / (norms + 1e-7)), rows).to(table.dtype))


@composes(aten.diagonal_scatter.default)
def _diagonal_scatter(x: Tensor, source: Tensor, *which: int) -> Tensor:
    result = x.clone()
    result.diagonal(*which).copy_(source)
    return result


@composes(aten._cdist_forward.default)
def _distances(first: Tensor, second: Tensor, power: float, mode: int | None) -> Tensor:
    differences = widened(first).unsqueeze(-2) - widened(second).unsqueeze(-3)
    if power == math.inf:  # PyTorch's maximum passes over a NaN here.
        differences = differences.masked_fill(differences.isnan(), 0)
    return torch.linalg.vector_norm(differences, power, dim=-1).to(first.dtype)  # type: ignore[no-any-return]


@composes(aten._trilinear.default)
def _trilinear(*arguments: Any) -> Tensor:
    """The product behind `F.bilinear`. Its arguments are three factors, the new axes of each, and the axes to sum."""
    factors: Sequence[Tensor] = arguments[:3]
    product = None
    for factor, axes in zip(factors, arguments[3:6], strict=True):
        for axis in sorted(axes):
            factor = factor.unsqueeze(axis)
        product = widened(factor) if product is None else product * widened(factor)
    assert product is not None
    return product.sum(arguments[6]).to(factors[0].dtype)
