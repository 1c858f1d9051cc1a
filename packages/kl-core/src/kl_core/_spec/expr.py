"""The expression tree behind grids, scalars, offsets, shapes and guards.

Integers follow Python (floor division, a remainder with the divisor's sign) within 64 signed bits.
Floats are doubles. Truth values are the integers 0 and 1.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from kl_core._errors import ExpressionError

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def _next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length() if n > 0 else 0


def _power(base: int, exponent: int) -> int:
    if exponent < 0 or (abs(base) > 1 and exponent > 63):
        raise OverflowError("the power is not a 64-bit integer")
    return int(base**exponent)


@dataclass(frozen=True)
class Operator:
    """An operator of expressions: how it is computed and printed.

    `result` is "int", "float", or "same": a float if any operand is one.
    """

    arity: int
    result: Literal["int", "float", "same"]
    apply: Callable[..., Any]
    takes_floats: bool = True
    infix: str | None = None
    precedence: int = 9


OPERATORS: dict[str, Operator] = {
    "add": Operator(2, "same", operator.add, infix="+", precedence=5),
    "sub": Operator(2, "same", operator.sub, infix="-", precedence=5),
    "mul": Operator(2, "same", operator.mul, infix="*", precedence=6),
    "floordiv": Operator(2, "int", operator.floordiv, takes_floats=False, infix="//", precedence=6),
    "mod": Operator(2, "int", operator.mod, takes_floats=False, infix="%", precedence=6),
    "min": Operator(2, "same", min),
    "max": Operator(2, "same", max),
    "pow": Operator(2, "int", _power, takes_floats=False),
    "next_power_of_2": Operator(1, "int", _next_power_of_2, takes_floats=False),
    "bit_and": Operator(2, "int", operator.and_, takes_floats=False),
    "bit_or": Operator(2, "int", operator.or_, takes_floats=False),
    "bit_xor": Operator(2, "int", operator.xor, takes_floats=False),
    "eq": Operator(2, "int", operator.eq, infix="==", precedence=3),
    "ne": Operator(2, "int", operator.ne, infix="!=", precedence=3),
    "lt": Operator(2, "int", operator.lt, infix="<", precedence=3),
    "le": Operator(2, "int", operator.le, infix="<=", precedence=3),
    "and": Operator(2, "int", lambda a, b: bool(a and b), takes_floats=False, infix="and", precedence=2),
    "or": Operator(2, "int", lambda a, b: bool(a or b), takes_floats=False, infix="or", precedence=1),
    "not": Operator(1, "int", operator.not_, takes_floats=False),
    "select": Operator(3, "same", lambda test, a, b: a if test else b),
    "to_float": Operator(1, "float", float),
    "truediv": Operator(2, "float", lambda a, b: float(a) / float(b), infix="/", precedence=6),
    "float_pow": Operator(2, "float", math.pow),
    "sqrt": Operator(1, "float", math.sqrt),
    "log2": Operator(1, "float", lambda a: math.log2(float(a))),
    "floor": Operator(1, "int", math.floor),
    "ceil": Operator(1, "int", math.ceil),
    "trunc": Operator(1, "int", math.trunc),
    "round": Operator(1, "int", round),
}


@dataclass(frozen=True)
class Expr:
    """A leaf ("int", "float" or "symbol", with `value`), or one of `OPERATORS` on `args`.

    A float leaf holds its `repr`, so that NaN and the two zeros compare as data.
    """

    op: str
    args: tuple[Expr, ...] = ()
    value: int | str | None = None

    def __post_init__(self) -> None:
        if self.op == "int":
            valid = type(self.value) is int and INT64_MIN <= self.value <= INT64_MAX
        elif self.op in ("float", "symbol"):
            valid = isinstance(self.value, str)
        else:
            known = OPERATORS.get(self.op)
            valid = known is not None and len(self.args) == known.arity
            if known is not None and not known.takes_floats:
                valid = valid and not any(arg.is_float for arg in self.args)
        if not valid:
            operands = ", ".join(map(str, self.args)) or self.value
            raise ExpressionError(f"{self.op}({operands}) is not an expression over 64-bit numbers.")

    @staticmethod
    def of(value: Expr | int | float | str) -> Expr:
        """A constant for a number, a symbol for a name."""
        if isinstance(value, Expr):
            return value
        if isinstance(value, str):
            return Expr("symbol", value=value)
        if isinstance(value, float):
            return Expr("float", value=repr(float(value)))
        return Expr("int", value=int(value))

    @staticmethod
    def call(op: str, *operands: Expr | int | float | str) -> Expr:
        """`op` on the operands, with constants and neutral elements folded."""
        made = Expr(op, tuple(map(Expr.of, operands)))
        if not made.symbols:
            return Expr.of(made.evaluate({}))
        neutral = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1}.get(op)
        if neutral is not None and not made.is_float:
            left, right = made.args
            if right == Expr.of(neutral):
                return left
            if left == Expr.of(neutral) and op in ("add", "mul"):
                return right
        return made

    @cached_property
    def is_float(self) -> bool:
        if not self.args:
            return self.op == "float"
        result = OPERATORS[self.op].result
        operands = self.args[1:] if self.op == "select" else self.args
        return result == "float" or (result == "same" and any(arg.is_float for arg in operands))

    @cached_property
    def symbols(self) -> frozenset[str]:
        if self.op == "symbol":
            return frozenset({str(self.value)})
        return frozenset().union(*(arg.symbols for arg in self.args))

    def evaluate(self, sizes: Mapping[str, int]) -> int | float:
        """The value at `sizes`. `and`, `or` and `select` skip the operand that they do not need."""
        if self.op == "int":
            return self.value  # type: ignore[return-value]
        if self.op == "float":
            return float(str(self.value))
        if self.op == "symbol":
            if self.value not in sizes:
                raise ExpressionError(f"The size {self.value!r} has no value.")
            return sizes[str(self.value)]
        if self.op == "select":
            test, if_true, if_false = self.args
            chosen = if_true if test.evaluate(sizes) else if_false
            value = chosen.evaluate(sizes)
            return float(value) if self.is_float else value
        if self.op in ("and", "or"):
            decide = all if self.op == "and" else any
            return int(decide(arg.evaluate(sizes) for arg in self.args))
        operands = [arg.evaluate(sizes) for arg in self.args]
        try:
            if any(arg.is_float for arg in self.args):
                operands = [float(operand) for operand in operands]
            value = OPERATORS[self.op].apply(*operands)
            if self.is_float:
                return float(value)
            if not INT64_MIN <= value <= INT64_MAX:
                raise OverflowError("it does not fit 64 bits")
        except (ArithmeticError, ValueError) as error:
            raise ExpressionError(
                f"{self} has no value at {dict(sizes)}: {error}.",
                "Use other sizes, or leave these out of the range in dynamic_shapes.",
            ) from None
        return int(value)

    def integer(self, sizes: Mapping[str, int]) -> int:
        """`evaluate`, for an expression that is no float."""
        return int(self.evaluate(sizes))

    def __str__(self) -> str:
        return self._format(0)

    def _format(self, outer: int) -> str:
        """The text of the expression, in parentheses if it binds less tightly than the precedence `outer`."""
        if not self.args:
            return str(self.value)
        known = OPERATORS[self.op]
        if known.infix is None:
            return f"{self.op}({', '.join(map(str, self.args))})"
        left, right = self.args
        tighter = known.precedence + 1
        left_bound = tighter if known.precedence == OPERATORS["eq"].precedence else known.precedence
        text = f"{left._format(left_bound)} {known.infix} {right._format(tighter)}"
        return f"({text})" if known.precedence < outer else text


TRUE, FALSE = Expr.of(1), Expr.of(0)


def fold(op: Literal["and", "or", "add", "mul", "max"], operands: list[Expr]) -> Expr:
    """The operands joined by `op`, as a balanced tree. Truth values are simplified."""
    if op in ("and", "or"):
        neutral, absorbing = (TRUE, FALSE) if op == "and" else (FALSE, TRUE)
        if absorbing in operands:
            return absorbing
        operands = [operand for operand in dict.fromkeys(operands) if operand != neutral]
    if not operands:
        return Expr.of(1 if op in ("and", "mul") else 0)
    if len(operands) == 1:
        return operands[0]
    half = (len(operands) + 1) // 2
    return Expr.call(op, fold(op, operands[:half]), fold(op, operands[half:]))
