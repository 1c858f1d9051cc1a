"""The least and the greatest value of a size or an index, and proofs of inequalities between sizes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import sympy

from kl_core import Expr, Symbol
from kl_trace._compat.torch_api import FloorDiv
from kl_trace._generate.index import Atom, Div, Index, Mod
from kl_trace._sizes.arithmetic import at_most, floor_div, plain, quotient
from kl_trace._sizes.symbols import Size, size_of

Interval = tuple[float, float]
"""Two whole numbers, or infinities where no bound is known."""

_UNBOUNDED: Interval = (-math.inf, math.inf)


@functools.lru_cache(1 << 14)
def interval(expr: Expr, symbols: Sequence[Symbol]) -> Interval:
    """Numbers between which `expr` lies, whatever values `symbols` take in their declared ranges."""
    if expr.op == "int":
        return expr.integer({}), expr.integer({})
    if expr.op == "symbol":
        return next(((symbol.low, symbol.high) for symbol in symbols if symbol.name == expr.value), _UNBOUNDED)
    if len(expr.args) != 2 or expr.is_float:
        return _UNBOUNDED
    left, right = (interval(operand, symbols) for operand in expr.args)
    if _UNBOUNDED in (left, right):
        return _UNBOUNDED
    match expr.op:
        case "add":
            corners = [a + b for a in left for b in right]
        case "sub":
            corners = [a - b for a in left for b in right]
        case "mul":
            corners = [a * b for a in left for b in right]
        case "min":
            corners = [min(a, b) for a in left for b in right]
        case "max":
            corners = [max(a, b) for a in left for b in right]
        case "floordiv" if right[0] > 0:
            corners = [a // b for a in left for b in right]
        case "mod" if right[0] > 0:
            corners = [0, right[1] - 1]
        case "pow" if left[0] > 0 and 0 <= right[0] <= right[1] < 64:
            corners = [a**b for a in left for b in right]
        case _:
            return _UNBOUNDED
    return min(corners), max(corners)


@functools.lru_cache(1 << 12)
def index_range(index: Index) -> tuple[Size, Size]:
    """Sizes between which `index` lies while each loop variable is in its range.

    Unlike `Index.bounds` it always has an answer, which may hold divisions, minima and maxima.
    """
    low = high = index.constant
    for atom, factor in index.terms.items():
        first, last = (end * factor for end in _atom_range(atom))
        if at_most(0, factor):
            low, high = low + first, high + last
        elif at_most(factor, 0):
            low, high = low + last, high + first
        else:
            low, high = low + sympy.Min(first, last), high + sympy.Max(first, last)
    return plain(low), plain(high)


def _atom_range(atom: Atom) -> tuple[Size, Size]:
    if not isinstance(atom, (Div, Mod)):
        return 0, atom.size - 1
    low, high = index_range(atom.index)
    # A negative dividend shows in the lower bound, so that an access which relies on one is never proved.
    least = 0 if at_most(0, low) else size_of(sympy.Min(low, 0))
    if isinstance(atom, Mod):
        return least, atom.divisor - 1
    if (count := quotient(plain(high + 1), atom.divisor)) is not None:
        return least, count - 1
    divisor = atom.divisor if at_most(1, atom.divisor) else size_of(sympy.Max(atom.divisor, 1))
    return least, floor_div(high, divisor)


@functools.lru_cache(1 << 14)
def is_never_negative(size: Size) -> bool:
    """Whether algebra shows that `size >= 0`. It knows that `n // 2` lies between `(n - 1) / 2` and `n / 2`."""
    if isinstance(size, int):
        return size >= 0
    if at_most(0, size):
        return True
    relaxed = sympy.expand(size)
    while divisions := [term for term in relaxed.as_coefficients_dict() if _is_division_by_number(term)]:
        outermost = max(divisions, key=sympy.count_ops)
        dividend, divisor = outermost.args
        weight = relaxed.as_coefficients_dict()[outermost]
        bound = dividend / divisor if weight < 0 else (dividend - divisor + 1) / divisor
        relaxed = sympy.expand(relaxed + weight * (bound - outermost))
    # A whole number that is above -1 is not negative.
    scale = math.lcm(*(int(sympy.denom(weight)) for weight in relaxed.as_coefficients_dict().values()))
    return at_most(1, plain((relaxed + 1) * scale))


def _is_division_by_number(term: Size) -> bool:
    return isinstance(term, FloorDiv) and term.args[1].is_Integer and bool(term.args[1] > 0)
