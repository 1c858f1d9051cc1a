"""Calls that onnxscript translates wrongly or not at all, in terms of other ATen operators.

A rewrite gives `NotImplemented` for the arguments with which the operator's own translation is right.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kl_trace._origin import refusal
from kl_trace._sizes.symbols import SYMBOLIC

aten = torch.ops.aten

Rewrite = Callable[..., Any]
REWRITES: dict[Any, Rewrite] = {}

_NARROW = (torch.bool, torch.int8, torch.uint8, torch.int16)


def _rewrites(*overloads: Any) -> Callable[[Rewrite], Rewrite]:
    """The rewrite gets the operator, and then its arguments."""

    def register(rewrite: Rewrite) -> Rewrite:
        REWRITES.update({op: functools.partial(rewrite, op) for op in overloads})
        return rewrite

    return register


def _operands(left: Any, right: Any) -> tuple[Tensor, Tensor, torch.dtype]:
    """Both as tensors of one type, in which no half precision is left, and the type of a result."""
    like = left if isinstance(left, Tensor) else right
    stand_ins = ({torch.SymInt: 1, torch.SymFloat: 1.0}.get(type(part), part) for part in (left, right))
    dtype = torch.result_type(*stand_ins)
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    left, right = (p.to(wide) if isinstance(p, Tensor) else like.new_full((), p, dtype=wide) for p in (left, right))
    return left, right, dtype


def _is_float(*values: Any) -> bool:
    return any(
        v.is_floating_point() if isinstance(v, Tensor) else isinstance(v, (float, torch.SymFloat)) for v in values
    )


def _overshoots(rest: Tensor, bottom: Tensor) -> Tensor:
    """Where rounding a quotient towards zero, which left `rest`, went up."""
    return (rest != 0) & ((rest < 0) != (bottom < 0))


@_rewrites(aten.div.Tensor_mode, aten.div.Scalar_mode)
def _rounded_division(op: Any, top: Any, bottom: Any, *, rounding_mode: str | None = None) -> Any:
    """Integers would go through float32, which holds 24 bits of them."""
    if rounding_mode is None or (rounding_mode == "trunc" and _is_float(top, bottom)):
        return NotImplemented
    top, bottom, dtype = _operands(top, bottom)
    return torch.floor_divide(top if rounding_mode == "floor" else top - torch.fmod(top, bottom), bottom).to(dtype)


@_rewrites(aten.floor_divide.default, aten.floor_divide.Scalar)
def _floor_divide(op: Any, top: Any, bottom: Any) -> Any:
    """A quotient just below a whole number would be rounded up to it before its floor is taken."""
    if not _is_float(top, bottom):
        return NotImplemented
    top, bottom, dtype = _operands(top, bottom)
    rest = torch.fmod(top, bottom)
    whole = ((top - rest) / bottom).round() - _overshoots(rest, bottom).to(rest.dtype)
    return torch.where(bottom == 0, top / bottom, whole).to(dtype)


@_rewrites(aten.remainder.Scalar, aten.remainder.Tensor, aten.remainder.Scalar_Tensor)
def _remainder(op: Any, top: Any, bottom: Any) -> Any:
    if not _is_float(top, bottom):
        return _with_a_size(op, top, bottom)
    top, bottom, dtype = _operands(top, bottom)
    rest = torch.fmod(top, bottom)
    return torch.where(_overshoots(rest, bottom), rest + bottom, rest).to(dtype)


@_rewrites(aten.fmod.Scalar, aten.pow.Tensor_Scalar)
def _with_a_size(op: Any, left: Any, right: Any) -> Any:
    if not isinstance(left, SYMBOLIC) and not isinstance(right, SYMBOLIC):
        return NotImplemented
    left, right, dtype = _operands(left, right)
    return op.overloadpacket(left, right).to(dtype)


@_rewrites(aten.round.default, aten.trunc.default)
def _round(op: Any, value: Tensor) -> Any:
    return NotImplemented if value.is_floating_point() else value.clone()


@_rewrites(aten.expm1.default)
def _expm1(op: Any, value: Tensor) -> Tensor:
    """Subtracting 1 would cancel the digits of a small result."""
    dtype = torch.result_type(value, 1.0)
    wide = value.to(torch.promote_types(dtype, torch.float32))
    return ((wide / 2).tanh() * (wide.exp() + 1)).to(dtype)


@_rewrites(aten.log1p.default)
def _log1p(op: Any, value: Tensor) -> Tensor:
    """Adding 1 would round a small argument's digits away, so a series serves there."""
    dtype = torch.result_type(value, 1.0)
    wide = value.to(torch.promote_types(dtype, torch.float32))
    ratio = wide / (wide + 2)
    square, series = ratio * ratio, torch.zeros_like(wide)
    for power in range(17 if wide.dtype == torch.float64 else 7, 0, -2):
        series = series * square + 2 / power
    return torch.where(wide.abs() < 0.2, series * ratio, (wide + 1).log()).to(dtype)


@_rewrites(aten.atan2.default)
def _atan2(op: Any, y: Tensor, x: Tensor) -> Tensor:
    """Right on the axes too, where the sign of a zero picks the side."""
    dtype = torch.promote_types(torch.result_type(y, x), torch.result_type(y, 1.0))
    y, x = (part.to(torch.promote_types(dtype, torch.float32)) for part in (y, x))
    below, left = ((part < 0) | (part.reciprocal() < 0) for part in (y, x))
    angle = torch.where(y.abs() == x.abs(), y.sign() * x.sign(), y / x).atan()
    return torch.where(left, torch.where(below, angle - math.pi, angle + math.pi), angle).to(dtype)


@_rewrites(aten.amax.default, aten.amin.default)
def _extreme_along(op: Any, value: Tensor, dim: Any = (), keepdim: bool = False) -> Any:
    if not value.ndim:
        return value.clone()
    if value.dtype in _NARROW:
        return op(value.int(), dim, keepdim).to(value.dtype)
    return NotImplemented if dim else op(value, list(range(value.ndim)), keepdim)


@_rewrites(aten.max.default, aten.min.default)
def _extreme(op: Any, value: Tensor) -> Any:
    return op(value.int()).to(value.dtype) if value.dtype in _NARROW else NotImplemented


@_rewrites(aten.argmax.default, aten.argmin.default)
def _place_of_extreme(op: Any, value: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return op(value.reshape(-1), 0).view([1] * value.ndim) if dim is None and keepdim else NotImplemented


@_rewrites(aten.baddbmm.default)
def _baddbmm(op: Any, bias: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """With a `beta` of 0 the bias is not read, so a NaN in it does not spread."""
    return op(bias.new_zeros(()), left, right, alpha=alpha) if beta == 0 else NotImplemented


@_rewrites(aten.avg_pool2d.default, aten.avg_pool3d.default)
def _avg_pool(
    op: Any,
    value: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if divisor_override is None:
        return NotImplemented
    if ceil_mode:
        raise refusal("pools with both ceil_mode and divisor_override", "Pad the input, and leave ceil_mode out.")
    rank = 2 if op is aten.avg_pool2d.default else 3
    window = math.prod(kernel_size) ** (rank // len(kernel_size))
    return op(value, kernel_size, stride, padding) * (window / divisor_override)


@_rewrites(aten.scatter.src, aten.scatter_add.default, aten.scatter_reduce.two)
def _scatter(op: Any, value: Tensor, dim: int, index: Tensor, source: Tensor, *how: str, **options: Any) -> Any:
    """ONNX has no mean, and takes no source that is larger than the index."""
    if source.ndim == index.ndim and source.shape != index.shape:
        return op(value, dim, index, source[tuple(slice(size) for size in index.shape)], *how, **options)
    if how != ("mean",):
        return NotImplemented
    own = int(options.get("include_self", True))
    total = (value if own else torch.zeros_like(value)).scatter_add(dim, index, source)
    count = torch.full_like(value, own).scatter_add(dim, index, torch.ones_like(source))
    divide = torch.div if value.is_floating_point() else torch.floor_divide
    return torch.where(count > 0, divide(total, count + (count == 0)), value)


@_rewrites(aten.scatter.value)
def _scatter_a_number(op: Any, value: Tensor, dim: int, index: Tensor, number: Any) -> Any:
    if value.dtype != torch.bfloat16 and not isinstance(number, SYMBOLIC):
        return NotImplemented
    return value.scatter(dim, index, value.new_full(index.shape, number))


@_rewrites(aten.index_put.default)
def _fill_behind_slices(op: Any, value: Tensor, indices: Any, source: Tensor, accumulate: bool = False) -> Any:
    """`value[:, mask] = number`."""
    *before, mask = indices
    if accumulate or source.ndim or not before or any(index is not None for index in before):
        return NotImplemented
    if mask is None or mask.dtype != torch.bool:
        return NotImplemented
    return value.masked_fill(mask[(..., *[None] * (value.ndim - len(before) - mask.ndim))], source)


@_rewrites(aten.roll.default)
def _roll(op: Any, value: Tensor, shifts: Any, dims: Any = ()) -> Any:
    if not any(isinstance(shift, SYMBOLIC) for shift in shifts):
        return NotImplemented
    if not dims:
        return op(value.reshape(-1), shifts, [0]).view(value.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = value.shape[dim]
        value = value.index_select(dim, (torch.arange(size, device=value.device) - shift) % size)
    return value
