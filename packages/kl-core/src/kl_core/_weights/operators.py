"""PyTorch's operators in numpy. Each has the name and the parameters of its ATen schema, with `x` for `self`.

Moves, conversions and integer arithmetic give PyTorch's bits. Floats narrower than float32 are computed in float32 and
rounded once, as in PyTorch. So only sums and functions such as `exp` may differ, by their rounding.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
Dims = int | Sequence[int] | None


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: function(x)


def _binary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, other: function(x, other)


def _times(factor: Any, x: Array) -> Any:
    return x if factor == 1 else x * x.dtype.type(factor)


def _divide(x: Array, other: Array, rounding_mode: str | None = None) -> Any:
    if rounding_mode is None:
        return x / other
    if rounding_mode == "floor":
        return x // other
    return np.trunc(x / other) if x.dtype.kind == "f" else (x - np.fmod(x, other)) // other


def _clamp(x: Array, min: Array | None = None, max: Array | None = None) -> Any:
    raised = x if min is None else np.maximum(x, min)
    return raised if max is None else np.minimum(raised, max)


def _addmm(x: Array, mat1: Array, mat2: Array, beta: Any, alpha: Any) -> Any:
    product = _times(alpha, mat1 @ mat2)
    return product if beta == 0 else product + _times(beta, x)


def _axes(x: Array, dim: Dims) -> tuple[int, ...] | None:
    """`dim` as numpy takes it. In PyTorch an empty list means all axes, and a scalar has the axis 0."""
    if dim is None or x.ndim == 0:
        return None
    return (dim,) if isinstance(dim, int) else tuple(dim) or None


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim=None, keepdim=False: function(x, _axes(x, dim), keepdims=keepdim)


def _exact(x: Array) -> Array:
    """Floats as float64, since numpy sums along an outer axis one element after another."""
    return x.astype(np.float64) if x.dtype.kind == "f" else x


def _mean(x: Array, dim: Dims = None, keepdim: bool = False) -> Any:
    return np.mean(_exact(x), _axes(x, dim), keepdims=keepdim)


def _variance(x: Array, dim: Dims = None, correction: Any = None, keepdim: bool = False) -> Any:
    return np.var(_exact(x), _axes(x, dim), ddof=1 if correction is None else correction, keepdims=keepdim)


def _norm(x: Array, ord: float, dim: Dims, keepdim: bool) -> Any:
    sizes = np.abs(_exact(x))
    axes = _axes(x, dim)
    if math.isinf(ord):
        return (np.max if ord > 0 else np.min)(sizes, axes, keepdims=keepdim)
    if ord == 0:
        return np.sum(sizes != 0, axes, keepdims=keepdim)
    return np.sum(sizes**ord, axes, keepdims=keepdim) ** (1 / ord)


def _not_negative(index: Array) -> Array:
    """numpy would count a negative index from the end, where these operators refuse it."""
    if (index < 0).any():
        raise IndexError(f"the index {index.min()} is negative")
    return index


def _key(indices: Sequence[Array | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def _gather(x: Array, dim: int, index: Array, sparse_grad: bool) -> Any:
    x = np.atleast_1d(x)
    places: list[Array] = list(np.indices(np.atleast_1d(index).shape, sparse=True))
    places[dim] = _not_negative(np.atleast_1d(index))
    return x[tuple(places)]


def _index_put(x: Array, indices: Sequence[Array | None], values: Array, accumulate: bool) -> Any:
    result = x.copy()
    if accumulate:
        np.add.at(result, _key(indices), values)
    else:
        result[_key(indices)] = values
    return result


def _pad(x: Array, pad: Sequence[int], value: Any) -> Any:
    """`pad` has a pair for each axis from the last one back. A negative number cuts."""
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    wide = np.pad(x, [(max(before, 0), max(after, 0)) for before, after in pairs], constant_values=value)
    cuts = zip(pairs, wide.shape, strict=True)
    return wide[tuple(slice(max(-before, 0), size + min(after, 0)) for (before, after), size in cuts)]


def _cat(tensors: Sequence[Array], dim: int) -> Any:
    return np.concatenate([tensor for tensor in tensors if tensor.shape != (0,)] or tensors, dim)


def _searchsorted(sorted_sequence: Array, x: Array, out_int32: bool, right: bool, side: str | None, sorter: Any) -> Any:
    to_right = right or side == "right"
    if sorter is not None:
        sorted_sequence = np.take_along_axis(sorted_sequence, sorter, -1)
    if sorted_sequence.ndim == 1:
        return np.searchsorted(sorted_sequence, x, "right" if to_right else "left")
    return np.sum((np.less_equal if to_right else np.less)(sorted_sequence[..., None, :], x[..., None]), -1)


_UNARY = "abs ceil cos exp exp2 expm1 floor log log10 log1p log2 sign sin sqrt tan tanh trunc bitwise_not".split()  # noqa: SIM905
_BINARY = "bitwise_and bitwise_or bitwise_xor floor_divide fmod maximum minimum remainder".split()  # noqa: SIM905
_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_COMPARISONS |= {"gt": np.greater, "ge": np.greater_equal}

PROMOTED = frozenset({"x", "other", "exponent", "min", "max", "mat1", "mat2", "tensors", "value", "values"})
"""The parameters of `PROMOTING` that are converted to the operator's common type."""

PROMOTING: dict[str, Callable[..., Any]] = {
    **{name: _unary(getattr(np, name)) for name in _UNARY},
    **{name: _binary(getattr(np, name)) for name in _BINARY},
    **{name: _binary(function) for name, function in _COMPARISONS.items()},
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), _binary(np.left_shift)),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), _binary(np.right_shift)),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), _clamp),
    **dict.fromkeys(("mm", "bmm"), lambda x, mat2: x @ mat2),
    "add": lambda x, other, alpha=1: x + _times(alpha, other),
    "sub": lambda x, other, alpha=1: x - _times(alpha, other),
    "rsub": lambda x, other, alpha=1: other - _times(alpha, x),
    "mul": _binary(np.multiply),
    "div": _divide,
    "pow": lambda x, exponent: np.power(x, exponent),
    "neg": _unary(np.negative),
    "round": _unary(np.round),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": _unary(np.vectorize(math.erf, otypes=[np.float64])),
    "relu": lambda x: np.maximum(x, x.dtype.type(0)),
    "where": lambda condition, x, other: np.where(condition, x, other),
    "masked_fill": lambda x, mask, value: np.where(mask, value, x),
    "addmm": _addmm,
    "sum": lambda x, dim=None, keepdim=False: np.sum(_exact(x), _axes(x, dim), keepdims=keepdim),
    "mean": _mean,
    "cumsum": lambda x, dim: np.cumsum(_exact(np.atleast_1d(x)), dim),
    "var": _variance,
    "var_mean": lambda x, dim, correction, keepdim: (_variance(x, dim, correction, keepdim), _mean(x, dim, keepdim)),
    "std": lambda x, dim, correction, keepdim: np.sqrt(_variance(x, dim, correction, keepdim)),
    "linalg_vector_norm": _norm,
    "amax": _reduction(np.max),
    "amin": _reduction(np.min),
    "max": _unary(np.max),
    "min": _unary(np.min),
    "aminmax": lambda x, dim, keepdim: tuple(_reduction(end)(x, dim, keepdim) for end in (np.min, np.max)),
    "cat": _cat,
    "stack": lambda tensors, dim: np.stack(tensors, dim),
    "constant_pad_nd": _pad,
    "index_put": _index_put,
}
"""The operators whose operands are first converted to one type."""

TESTING: dict[str, Callable[..., Any]] = {
    **{name: _unary(getattr(np, name)) for name in ("isnan", "isinf", "signbit", "logical_not")},
    **{name: _binary(getattr(np, name)) for name in ("logical_and", "logical_or", "logical_xor")},
    "all": _reduction(np.all),
    "any": _reduction(np.any),
    "equal": _binary(np.array_equal),
    "searchsorted": _searchsorted,
}
"""The operators that look at their operands' values, and give another type."""

MOVING: dict[str, Callable[..., Any]] = {
    "copy": lambda x: x,
    "full": lambda fill_value: np.array(fill_value),
    "arange": lambda end, start=0, step=1: np.arange(start, end, step),
    "embedding": lambda weight, indices, padding_idx, scale_grad_by_freq, sparse: weight[_not_negative(indices)],
    "flip": lambda x, dims: np.flip(x, tuple(dims) if x.ndim else ()),
    "gather": _gather,
    "index": lambda x, indices: x[_key(indices)],
    "index_select": lambda x, dim, index: np.take(np.atleast_1d(x), _not_negative(np.atleast_1d(index)), dim),
    "repeat": lambda x, repeats: np.tile(x, repeats),
}
"""The operators that only move elements, whatever their type."""
