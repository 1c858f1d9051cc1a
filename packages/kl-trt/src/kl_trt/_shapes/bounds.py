"""Bounds on an expression over a range of sizes. A bound is itself an expression, of the range's highest sizes."""

from __future__ import annotations

import functools
import itertools

from kl_core import FALSE, TRUE, Domain, Expr

# These operations never fall when an operand rises.
_RISING = {"add", "min", "max", "next_power_of_2", "to_float", "sqrt", "log2", "floor", "ceil", "trunc", "round"}
_TRUTHS = {"eq", "ne", "lt", "le", "and", "or", "not"}
_ZERO = Expr.of(0)


def upper_bound(expr: Expr, domain: Domain) -> Expr:
    """An expression whose value at the sizes `s` is at least that of `expr` at any sizes from the lowest up to `s`.

    For example, if `n` starts at 1, the bound of `2 * n` is `2 * n`, and that of `20 - n` is 19.
    """
    return _bounds(expr, {symbol.name: symbol.low for symbol in domain.symbols})[1]


def _join(op: str, operands: list[Expr]) -> Expr:
    return functools.reduce(functools.partial(Expr.call, op), dict.fromkeys(operands))


def _bounds(expr: Expr, lows: dict[str, int]) -> tuple[Expr, Expr]:
    """The lower and the upper bound of `expr`, where each symbol runs from its value in `lows` up to itself."""
    if not expr.args:
        lowest = Expr.of(lows[str(expr.value)]) if expr.symbols else expr
        return lowest, expr
    if expr.op in _TRUTHS:
        return FALSE, TRUE
    operands = expr.args[1:] if expr.op == "select" else expr.args  # A select's test does not bound its result.
    ranges = [_bounds(operand, lows) for operand in operands]
    low = [least for least, _ in ranges]
    high = [most for _, most in ranges]
    if expr.op in _RISING:
        return Expr.call(expr.op, *low), Expr.call(expr.op, *high)
    if expr.op == "sub":
        return Expr.call("sub", low[0], high[1]), Expr.call("sub", high[0], low[1])
    if expr.op in ("floordiv", "truediv") and not expr.args[1].symbols and expr.args[1].evaluate({}) > 0:
        return Expr.call(expr.op, *low), Expr.call(expr.op, *high)
    if expr.op == "select":
        return _join("min", low), _join("max", high)
    if expr.op == "mod":  # A remainder lies between 0 and the divisor.
        return _join("min", [low[1], _ZERO]), _join("max", [high[1], _ZERO])
    if expr.op.startswith("bit_"):  # The result has no more bits than its widest operand.
        widest = _join("max", [*high, *(Expr.call("sub", 0, end) for end in low)])
        reach = Expr.call("next_power_of_2", Expr.call("add", widest, 1))
        return Expr.call("sub", 0, reach), reach
    # Products, quotients and powers are monotonic in each operand, so their extremes lie at corners.
    corners = [Expr.call(expr.op, *corner) for corner in itertools.product(*ranges)]
    if expr.op == "mul" and not any(end.symbols or end.evaluate({}) < 0 for end in low):
        return corners[0], corners[-1]
    return _join("min", corners), _join("max", corners)
