"""Calls that are rewritten in terms of other ATen operators while they are traced.

A rewrite gives `NotImplemented` for the arguments with which the operator's own translation is right.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kl_trace._compat.torch_api import OpOverload
from kl_trace._generate.rules.pooling import per_axis
from kl_trace._operators.compositions import failing_where, widened
from kl_trace._operators.scalar_operands import WITH_SCALARS, with_rounded_scalars
from kl_trace._sizes.symbols import SYMBOLIC

aten = torch.ops.aten

_COMPARED_BINS = 512  # More are counted by atomic sums.

Rewrite = Callable[..., Any]
REWRITES: dict[Any, Rewrite] = {}


def _rewrites(*overloads: Any) -> Callable[[Rewrite], Rewrite]:
    """Register the decorated function as the rewrite of these overloads. It gets the overload, then the arguments."""

    def register(rewrite: Rewrite) -> Rewrite:
        REWRITES.update({op: functools.partial(rewrite, op) for op in overloads})
        return rewrite

    return register


_rewrites(*WITH_SCALARS)(with_rounded_scalars)


@_rewrites(aten.scatter.src, aten.scatter_add.default, aten.scatter_reduce.two)
def _scatter(op: OpOverload, value: Tensor, dim: int, index: Tensor, source: Tensor, *how: str, **options: Any) -> Any:
    """Reduce a scatter to the forms that later stages know.

    In those, the source has the index's shape, and a `scatter_reduce` is an extreme or a product that includes `value`.
    """
    if 0 in (value.ndim, index.ndim, source.ndim):
        value_1d, index, source = torch.atleast_1d(value, index, source)
        return op(value_1d, dim, index, source, *how, **options).view(value.shape)
    if source.ndim == index.ndim and source.shape != index.shape:
        return op(value, dim, index, source[tuple(slice(size) for size in index.shape)], *how, **options)
    if not how:
        return NotImplemented
    include_self = options.get("include_self", True)
    if how == ("mean",):
        wide, terms = widened(value), widened(source)  # In bfloat16, a count would stop at 256.
        start = wide if include_self else torch.zeros_like(wide)
        total = start.scatter_add(dim, index, terms)
        count = torch.full_like(wide, 1 if include_self else 0).scatter_add(dim, index, torch.ones_like(terms))
        divide = torch.div if value.is_floating_point() else torch.floor_divide
        return torch.where(count != 0, divide(total, count + (count == 0)).to(value.dtype), value)
    if not include_self:
        cleared = value.scatter(dim, index, torch.full_like(source, _neutral(how[0], value.dtype)))
        return op(cleared, dim, index, source, *how)
    if how == ("sum",):
        return value.scatter_add(dim, index, source)
    return NotImplemented


def _neutral(how: str, dtype: torch.dtype) -> float:
    """The value that leaves the reduction `how` unchanged, such as 1 for "prod"."""
    if how in ("sum", "prod") or dtype == torch.bool:
        return how in ("prod", "amin")
    if dtype.is_floating_point:
        return math.inf if how == "amin" else -math.inf
    return torch.iinfo(dtype).max if how == "amin" else torch.iinfo(dtype).min


@_rewrites(aten.sort.default)
def _sort_a_mask(op: OpOverload, value: Tensor, *how: Any) -> Any:
    """ONNX sorts only numbers."""
    if value.dtype != torch.bool:
        return NotImplemented
    ordered, places = op(value.int(), *how)
    return ordered.bool(), places


@_rewrites(aten.cudnn_grid_sampler.default)
def _sample_as_cudnn(op: OpOverload, image: Tensor, grid: Tensor) -> Any:
    """On a GPU, `grid_sample` calls this if it is bilinear, pads with zeros and aligns the corners."""
    return aten.grid_sampler_2d(image, grid, interpolation_mode=0, padding_mode=0, align_corners=True)


@_rewrites(aten.convolution.default)
def _widely_padded_output(op: OpOverload, value: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """A dilated, transposed convolution may pad its output by a stride or more. ONNX Runtime's may not."""
    strides, pads, dilations, transposed, extras, groups = settings
    rank = value.ndim - 2
    if not transposed or all(map(operator.lt, per_axis(extras, rank), per_axis(strides, rank))):
        return NotImplemented
    wide = torch.promote_types(value.dtype, torch.float32)  # The sum is rounded once, with its bias.
    whole = op(value.to(wide), weight.to(wide), None, strides, [0] * rank, dilations, True, [0] * rank, groups)
    margins = reversed(list(zip(per_axis(pads, rank), per_axis(extras, rank), strict=True)))
    result = aten.constant_pad_nd(whole, [amount for pad, extra in margins for amount in (-pad, extra - pad)])
    if bias is not None:
        result = result + bias.view(-1, *[1] * rank)
    return result.to(value.dtype)


@_rewrites(aten._unsafe_index_put.default)
def _put_at_narrow_indices(
    op: OpOverload, value: Tensor, indices: Any, source: Tensor, accumulate: bool = False
) -> Any:
    """ONNX takes only int64, and `istft` adds its frames up at int32."""
    if all(index is None or index.dtype != torch.int32 for index in indices):
        return NotImplemented
    return aten.index_put(value, indices, source, accumulate)


@_rewrites(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _search_in_order(
    op: OpOverload, rows: Tensor, targets: Any, *, sorter: Tensor | None = None, **options: Any
) -> Any:
    if sorter is None:
        return NotImplemented
    return op(rows.gather(-1, sorter), targets, **options)


@_rewrites(aten.pow.Tensor_Scalar)
def _power_of_a_size(op: OpOverload, base: Tensor, exponent: Any) -> Any:
    """PyTorch would ask whether the exponent is one of those that it has a shortcut for."""
    if not isinstance(exponent, SYMBOLIC):
        return with_rounded_scalars(op, base, exponent)
    whole = isinstance(exponent, torch.SymInt) and not base.is_floating_point()
    number: Any = exponent
    dtype = base.dtype if whole else torch.promote_types(base.dtype, torch.float32)
    return base.pow(base.new_full((), number, dtype=dtype))


@_rewrites(aten.histc.default)
def _histc(op: OpOverload, x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """A histogram, with PyTorch's own arithmetic, so that a value at an edge falls into the same bin.

    If `min` equals `max`, the range is that of `x`.
    """
    if bins < 1 or not -math.inf < min <= max < math.inf:
        raise RuntimeError("histc takes at least one bin, and a finite range that ascends")
    values = widened(x.flatten()) if x.is_floating_point() else x.flatten().long()
    low, high = values.new_full((), min), values.new_full((), max)
    if min == max and x.numel():
        low, high = values.aminmax()
        low, high = torch.where(low == high, low - 1, low), torch.where(low == high, high + 1, high)
        values = values + failing_where(~(high - low).isfinite())
    places = ((values - low) * bins).div(high - low, rounding_mode=None if x.is_floating_point() else "trunc")
    places = torch.where((values >= low) & (values <= high), places.long().clamp(0, bins - 1), bins)
    if bins <= _COMPARED_BINS:
        return (places == torch.arange(bins, device=x.device)[:, None]).sum(1).to(x.dtype)
    return places.new_zeros(bins + 1).index_add(0, places, torch.ones_like(places))[:bins].to(x.dtype)
