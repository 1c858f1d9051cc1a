"""Arithmetic on sizes that is right for all values of their symbols.

Results are expanded, so that equal sizes compare equal: `2 * (n + 1)` becomes `2 * n + 2`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import sympy

from kl_trace._compat.torch_api import FloorDiv
from kl_trace._sizes.symbols import Size, size_of


@functools.lru_cache(1 << 14, typed=True)
def _expanded(size: Size) -> Size:
    return size_of(sympy.expand(size))


def plain(size: Size) -> Size:
    """A size in its expanded form, and as an `int` if it is constant."""
    return size if type(size) is int else _expanded(size)


@functools.lru_cache(1 << 14, typed=True)
def multiply_add(first: Size, second: Size, addend: Size = 0) -> Size:
    """`first * second + addend`. Each layer of a model computes the same sizes, and sympy is slow to do so."""
    return plain(first * second + addend)


def volume(sizes: Iterable[Size]) -> Size:
    """The number of elements of a tensor with these sizes."""
    return functools.reduce(multiply_add, sizes, 1)


@functools.lru_cache(1 << 14)
def floor_div(top: Size, bottom: Size) -> Size:
    """`top // bottom`, with no rounding where the quotient is always whole."""
    if isinstance(top, int) and isinstance(bottom, int):
        return top // bottom
    exact = quotient(top, bottom)
    return size_of(FloorDiv(top, bottom)) if exact is None else exact


def ceil_div(top: Size, bottom: Size) -> Size:
    """`top / bottom`, rounded up."""
    exact = quotient(top, bottom)
    return floor_div(plain(top + bottom - 1), bottom) if exact is None else exact


def next_power_of_2(number: int) -> int:
    """The least power of 2 that is at least `number`."""
    return 1 << max(number - 1, 0).bit_length()


def power_of_2_factor(number: int) -> int:
    """The greatest power of 2 that divides `number`: 16 for 48."""
    return number & -number


@functools.lru_cache(1 << 14)
def known_factor(size: Size) -> int:
    """A whole number that always divides `size`."""
    if isinstance(size, int):
        return abs(size)
    coefficients = sympy.sympify(plain(size)).as_coefficients_dict().values()
    return math.gcd(*map(int, coefficients)) if all(each.is_Integer for each in coefficients) else 1


@functools.lru_cache(1 << 14)
def quotient(top: Size, bottom: Size) -> Size | None:
    """`top / bottom`, if that is always whole."""
    if top == 0 or bottom == 1:
        return top
    if isinstance(top, int):
        return top // bottom if isinstance(bottom, int) and bottom and top % bottom == 0 else None
    if isinstance(bottom, int):
        return plain(top / bottom) if bottom and known_factor(top) % bottom == 0 else None
    if not bottom.free_symbols <= top.free_symbols:
        return None
    exact = plain(sympy.cancel(top / bottom) if bottom.is_Add else top / bottom)
    return exact if all(sympy.denom(term) == 1 for term in sympy.Add.make_args(exact)) else None


@functools.lru_cache(1 << 14)
def at_most(first: Size, second: Size) -> bool:
    """Whether `first <= second` can be proved."""
    gap = plain(second - first)
    return gap >= 0 if isinstance(gap, int) else _never_negative(gap)


@functools.lru_cache(1 << 14)
def _never_negative(size: Size) -> bool:
    """Whether `size` has no negative coefficient, once each unknown is counted up from its least value.

    For a positive `n`, `2 * n - 1` becomes `2 * m + 1` with `m >= 0`, so it is never negative.
    """
    least = {symbol: int(bool(symbol.is_positive)) for symbol in size.free_symbols}
    for call in size.atoms(sympy.core.function.Application):
        if not (call.is_nonnegative or all(at_most(0, size_of(operand)) for operand in call.args)):
            return False
        least[call] = int(bool(call.is_positive))
    shifted = sympy.expand(size.xreplace({unknown: sympy.Dummy() + low for unknown, low in least.items()}))
    return all(coefficient >= 0 for coefficient in shifted.as_coefficients_dict().values())
