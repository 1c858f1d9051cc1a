"""Gives numpy's arithmetic on dynamic sizes the types that it has in eager.

Left alone, numpy puts a symbolic size into an array of objects, where an item keeps the 1.5 that an array of integers
would truncate. So here numpy gets a size as a plain number, which fixes the size. The exception is common arithmetic
in int64 or float64, such as `np.prod(x.shape)` or `np.array(x.shape) // 2`, which stays symbolic.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from kl_trace._capture.shims.eager_types import IN_EAGER, as_numpy_scalar, eager_type
from kl_trace._capture.shims.text import may_be_a_key
from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._example.origin import is_users
from kl_trace._ir.tape import leaves, map_leaves
from kl_trace._sizes.symbols import SYMBOLIC

# The ufuncs that compute the same on Python's numbers as on arrays of the `_WIDE` types.
_ARITHMETIC = {
    *(np.add, np.subtract, np.multiply, np.divide, np.floor_divide, np.remainder, np.power),
    *(np.negative, np.absolute, np.maximum, np.minimum, np.ceil, np.floor),
}
_COMPARISONS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}
_WIDE = (np.dtype(np.int64), np.dtype(np.float64))
# The methods of an array that keep sizes symbolic.
_METHODS = ("copy", "cumprod", "cumsum", "max", "mean", "min", "prod", "sum")
_NUMBERS = (torch.SymInt, torch.SymFloat)


class SizeArray(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands for a numpy array of `dtype`. `items` is an array of objects, and some of those are symbolic."""

    def __init__(self, items: np.ndarray, dtype: np.dtype) -> None:
        self.items = items
        self.dtype = dtype
        self.shape = items.shape
        self.ndim = items.ndim
        self.size = items.size

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """A real array, which fixes the sizes.

        It is read-only unless numpy asks for a copy, since a change such as `sort()` would not reach `items`.
        """
        plain = np.array(map_leaves(self.items.tolist(), _NUMBERS, _plain), self.dtype)
        plain.flags.writeable = bool(copy)
        return plain

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _apply_ufunc(self, ufunc, method, *inputs, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _METHODS:
            return functools.partial(_follow, getattr(np.ndarray, name), self)
        return getattr(self.__array__(), name)

    def __getitem__(self, index: Any) -> Any:
        return _typed(self.items[map_leaves(index, _NUMBERS, _plain)], self.dtype)

    def __setitem__(self, index: Any, value: Any) -> None:
        items = _objects(value)
        if self.dtype.kind == "i":
            items = np.frompyfunc(math.trunc, 1, 1)(items, out=items)
        self.items[map_leaves(index, _NUMBERS, _plain)] = items[()]  # An array with no axes gives its one item.

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.__array__())

    def __int__(self) -> int:
        return int(self.__array__())

    def __float__(self) -> float:
        return float(self.__array__())

    def __copy__(self) -> SizeArray:
        return SizeArray(self.items.copy(), self.dtype)

    def __deepcopy__(self, memo: Any) -> SizeArray:
        return self.__copy__()

    def __repr__(self) -> str:
        return repr(self.__array__() if may_be_a_key(sys._getframe(1)) else self.items)

    def __str__(self) -> str:
        return str(self.__array__() if may_be_a_key(sys._getframe(1)) else self.items)

    def tolist(self) -> Any:
        return map_leaves(self.items.tolist(), object, lambda item: _as_python(item, self.dtype))


_TRACED = (SizeArray, *SYMBOLIC)


def patch_numpy(patches: Patches) -> None:
    """Catch the dynamic sizes that reach numpy."""
    for target in targets.NUMPY_FUNCTIONS:
        patches.wrap(target, _call_function)
    for target in targets.SIZE_ARRAYS:
        patches.set(target, lambda number, dtype=None, copy=None: np.asarray(_plain(number)))
    for target in targets.SIZE_UFUNCS:
        patches.set(target, _apply_ufunc)
    for target in targets.SIZE_OPERATORS:
        patches.wrap(target, _operate)


def _call_function(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if is_users(sys._getframe(2)) and leaves(args[:1], _TRACED):
        return _follow(function, *args, **options)
    return function(*args, **options)


def _apply_ufunc(_: Any, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    function = getattr(ufunc, method)
    if ufunc in _COMPARISONS and method == "__call__" and not options and _result_type(np.add, inputs, {}) in _WIDE:
        return ufunc(*map(_objects, inputs))
    fills_a_real_array = any(type(array) is not SizeArray for array in options.get("out", ()))
    if ufunc in _ARITHMETIC and method == "__call__" and not fills_a_real_array:
        return _follow(function, *inputs, **options)
    return _on_plain_numbers(function, inputs, options)


def _operate(operator: Callable[..., Any], *operands: Any) -> Any:
    """Apply an operator of symbolic numbers. In the model's code, a numpy scalar among them makes the result one."""
    result = operator(*operands)
    if not is_users(sys._getframe(2)) or not any(issubclass(eager_type(one), np.generic) for one in operands):
        return result
    if issubclass(eager_type(result), bool):
        return np.bool_(bool(result))
    if issubclass(eager_type(result), (int, float)):
        return _typed(result, np.dtype(eager_type(result)))
    return result


def _follow(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Call a numpy function on arrays of objects, and give its result the type that it has in eager."""
    dtype = _result_type(function, args, options)
    if dtype not in _WIDE or leaves(args, torch.SymBool):
        return _on_plain_numbers(function, args, options)
    operands = map(_operand, args)
    return _typed(function(*operands, **map_leaves(options, SizeArray, _operand)), dtype)


def _operand(value: Any) -> Any:
    """An argument in a form that numpy can take without fixing a size.

    A `SizeArray` gives its own items and no copy, since `np.asarray` and `out=` must share their memory.
    """
    if type(value) is SizeArray:
        return value.items
    return _objects(value) if leaves(value, _TRACED) else value


def _result_type(function: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> np.dtype:
    """The type that `function` gives in eager, which it shows on ones in place of the sizes."""

    def ones(value: Any) -> Any:
        return np.ones(value.shape, value.dtype) if type(value) is SizeArray else eager_type(value)(1)

    args, options = map_leaves((tuple(args), options), _TRACED, ones)
    with np.errstate(all="ignore"):
        return np.asarray(function(*args, **options)).dtype


def _on_plain_numbers(function: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> Any:
    args, options = map_leaves((tuple(args), options), _TRACED, _plain)
    return function(*args, **options)


def _plain(value: Any) -> Any:
    """What a symbolic number or a `SizeArray` is in eager. This fixes the sizes in it."""
    if type(value) is SizeArray:
        return value.__array__()
    return eager_type(value)(IN_EAGER[type(value)](value))


def _objects(value: Any) -> np.ndarray:
    """A new array of the Python and symbolic numbers in `value`. numpy's own conversion would fix the sizes."""
    nested = map_leaves(value, (np.ndarray, np.generic), lambda array: array.tolist())
    shape = np.shape(map_leaves(nested, SYMBOLIC, lambda _: 0))
    return np.fromiter(leaves(nested, object), object).reshape(shape)


def _typed(result: Any, dtype: np.dtype) -> Any:
    """What the model's code gets for an array of objects, or for one number, that has this type in eager."""
    if type(result) is np.ndarray:
        return SizeArray(result, dtype) if result.dtype == object else result
    number = _as_python(result, dtype)
    return as_numpy_scalar(number, dtype.type) if type(number) in _NUMBERS else dtype.type(number)


def _as_python(number: Any, dtype: np.dtype) -> Any:
    """An item of an array of this type as a Python number, or as the symbolic one that stands for it."""
    if type(number) not in _NUMBERS:
        return dtype.type(number).item()
    number = torch.sym_float(number) if dtype.kind == "f" else number
    return type(number)(number.node)  # A copy does not keep the type that `as_numpy_scalar` has noted.
