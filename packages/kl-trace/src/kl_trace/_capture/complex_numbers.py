"""Operators on complex tensors, in terms of their real and imaginary parts.

The tape knows only real tensors. A complex one is a view of a storage of pairs, so its own views need nothing here.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kl_trace._compat.torch_api import OpOverload
from kl_trace._example.origin import refusal
from kl_trace._ir.operators import about, on_complex
from kl_trace._ir.tape import leaves, map_leaves

aten = torch.ops.aten

Pair = tuple[Tensor, Tensor]

# These operators treat the two parts alike and never mix them.
_PART_BY_PART = (
    *(aten.clone, aten.neg, aten.cat, aten.stack, aten.flip, aten.roll, aten.repeat, aten.tril, aten.triu),
    *(aten.index, aten.index_select, aten.gather, aten.index_put, aten.sum, aten.cumsum),
)


def involves_complex(args: Any, kwargs: Any) -> bool:
    """Whether any argument is a complex tensor, number or dtype."""
    found = leaves((args, kwargs), (Tensor, torch.dtype, complex))
    return any(isinstance(one, complex) or getattr(one, "dtype", one).is_complex for one in found)


def in_real_operators(op: OpOverload, dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Tensor:
    """Compute `op` on complex tensors with operators on real ones. `dtype` is that of the result."""
    formula = about(op).on_complex
    if formula is None:
        raise refusal(f"calls {op} on complex numbers", "Apply it to the parts that torch.view_as_real gives.")
    result = formula(dtype, *args, **kwargs)
    if isinstance(result, Tensor):
        return result.to(dtype)
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(*result), -1).to(dtype.to_real()).contiguous())


def parts(z: Any, dtype: torch.dtype | None = None) -> Any:
    """The real and the imaginary part of a tensor or a number. A tensor's get the precision of `dtype`, if given."""
    if not isinstance(z, Tensor):
        return (z.real, z.imag) if isinstance(z, complex) else (z, 0)
    if z.is_complex():
        real, imaginary = torch.view_as_real(z.conj() if z.is_conj() else z).unbind(-1)
        if z.is_conj():
            imaginary = -imaginary
        pair = real, imaginary
    else:
        pair = z, torch.zeros_like(z)
    return pair if dtype is None else tuple(part.to(dtype.to_real()) for part in pair)


def times(z: Any, w: Any, product: Callable[[Any, Any], Tensor] = lambda a, b: a * b) -> Pair:
    """The product of two complex numbers, each given by its parts. `product` multiplies two parts."""
    return product(z[0], w[0]) - product(z[1], w[1]), product(z[0], w[1]) + product(z[1], w[0])


def _part_by_part(op: Callable[..., Tensor]) -> Callable[..., Pair]:
    def apply(result: torch.dtype, first: Any, *args: Any, dtype: Any = None, **kwargs: Any) -> Pair:
        def on(which: int) -> Tensor:
            def part(z: Tensor) -> Tensor:
                return parts(z, result)[which]  # type: ignore[no-any-return]

            rest = map_leaves(args, Tensor, lambda z: part(z) if z.is_complex() else z)
            return op(map_leaves(first, Tensor, part), *rest, **kwargs)

        return on(0), on(1)

    return apply


for _operator in _PART_BY_PART:
    on_complex(_operator)(_part_by_part(_operator))


@on_complex(aten._to_copy)
def _converted(result: torch.dtype, z: Tensor, dtype: Any = None, **options: Any) -> Any:
    real, imaginary = (aten._to_copy(part, **options) for part in parts(z))
    if result == torch.bool:
        return (real != 0) | (imaginary != 0)
    return (real, imaginary) if result.is_complex else real


@on_complex(aten.add)
def _add(result: torch.dtype, z: Any, w: Any, alpha: Any = 1) -> Pair:
    """PyTorch multiplies by an `alpha` of 1 too, so an infinite part of `w` makes the other one NaN."""
    a, b = parts(z, result)
    c, d = times(parts(w, result), parts(alpha))
    return a + c, b + d


@on_complex(aten.div)
def _divide(result: torch.dtype, z: Any, w: Any, rounding_mode: None = None) -> Pair:
    """Smith's method, as in PyTorch: all is divided by the divisor's larger part, so that no square overflows."""
    a, b = parts(z, result)
    c, d = parts(w, result)
    c, d = (part if isinstance(part, Tensor) else a.new_full((), part) for part in (c, d))
    is_mostly_real = c.abs() >= d.abs()
    larger = torch.where(is_mostly_real, c, d)
    smaller = torch.where(is_mostly_real, d, c)
    ratio = smaller / larger
    scale = (larger + smaller * ratio).reciprocal()
    real = torch.where(is_mostly_real, a + b * ratio, a * ratio + b) * scale
    imaginary = torch.where(is_mostly_real, b - a * ratio, b * ratio - a) * scale
    is_zero = (c == 0) & (d == 0)
    return torch.where(is_zero, a / c.abs(), real), torch.where(is_zero, b / c.abs(), imaginary)


@on_complex(aten.exp)
def _exp(result: torch.dtype, z: Tensor) -> Pair:
    """The exponential, with the special cases of C's `cexp`."""
    exponent, angle = parts(z)
    radius = exponent.exp()
    if z.is_cuda:
        real, imaginary = _polar(result, radius, angle)
    else:  # On the CPU, a part can be finite though the radius overflows.
        root = (exponent * 0.5).exp()
        real, imaginary = (part * root for part in _polar(result, root, angle))
    real = torch.where(exponent.isinf() & ~angle.isfinite(), radius, real)
    return real, torch.where((angle == 0) | (exponent == -math.inf), 0.0, imaginary)


@on_complex(aten.mean)
def _mean(result: torch.dtype, z: Tensor, *args: Any, **kwargs: Any) -> Pair:
    """The CPU divides the sum by a complex number, so there an infinite part makes the other one NaN."""
    mean: Pair = _part_by_part(aten.mean)(result, z, *args, **kwargs)
    return mean if z.is_cuda else times(mean, (1, 0))


@on_complex(aten.polar)
def _polar(result: torch.dtype, radius: Tensor, angle: Tensor) -> Pair:
    return radius * angle.cos(), radius * angle.sin()


@on_complex(aten.constant_pad_nd)
def _pad(result: torch.dtype, z: Tensor, pads: Any, value: Any = 0) -> Any:
    return tuple(aten.constant_pad_nd(part, pads, fill) for part, fill in zip(parts(z), parts(value), strict=True))


@on_complex(aten.where)
def _where(result: torch.dtype, condition: Tensor, z: Tensor, w: Tensor) -> Any:
    return tuple(torch.where(condition, *both) for both in zip(parts(z, result), parts(w, result), strict=True))


@on_complex(aten.pow)
def _square(result: torch.dtype, z: Any, exponent: Any) -> Pair:
    if isinstance(exponent, Tensor) or exponent != 2:
        raise refusal("takes a power of complex numbers other than the square", "Multiply, or use torch.polar.")
    return times(parts(z), parts(z))


_SHORT_FORMULAS: dict[Any, Callable[..., Any]] = {
    aten.complex: lambda result, real, imaginary: (real, imaginary),
    aten.sub: lambda result, z, w, alpha=1: _add(result, z, w, -alpha),
    aten.rsub: lambda result, z, w, alpha=1: _add(result, w, z, -alpha),
    aten.mul: lambda result, z, w: times(parts(z, result), parts(w, result)),
    aten.reciprocal: lambda result, z: _divide(result, 1, z),
    aten.abs: lambda result, z: torch.hypot(*parts(z)),
    aten.angle: lambda result, z: torch.atan2(*parts(z)[::-1]),
    aten._conj_physical: lambda result, z: parts(z.conj()),
    aten.mm: lambda result, z, w: times(parts(z), parts(w), torch.mm),
    aten.bmm: lambda result, z, w: times(parts(z), parts(w), torch.bmm),
}
for _operator, _formula in _SHORT_FORMULAS.items():
    on_complex(_operator)(_formula)
