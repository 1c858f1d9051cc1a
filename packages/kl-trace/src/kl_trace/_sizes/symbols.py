"""The sympy symbols that PyTorch computes with, and their translation to kl-core's expressions."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import sympy
import torch

from kl_core import FALSE, TRUE, Expr, TraceError, fold
from kl_trace._compat.torch_api import expression_of

Size = Any
"""An int, or a sympy expression."""

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_CHAINS = {"Add": "add", "Mul": "mul", "Max": "max", "Min": "min", "And": "and", "Or": "or"}
_DIRECT = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "floordiv"),
    **dict.fromkeys(("Mod", "PythonMod"), "mod"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "truediv"),
    **dict.fromkeys(("FloorToInt", "floor"), "floor"),
    **dict.fromkeys(("CeilToInt", "ceiling"), "ceil"),
    **{f"BitwiseFn_bitwise_{name}": f"bit_{name}" for name in ("and", "or", "xor")},
    "Equality": "eq",
    "Unequality": "ne",
    "StrictLessThan": "lt",
    "LessThan": "le",
    "Not": "not",
    "PowByNatural": "pow",
    "FloatPow": "float_pow",
    "ToFloat": "to_float",
    "TruncToInt": "trunc",
    "RoundToInt": "round",
    "OpaqueUnaryFn_sqrt": "sqrt",
    "OpaqueUnaryFn_log2": "log2",
    "Where": "select",
    "ITE": "select",
}
_MIRRORED = {"StrictGreaterThan": "lt", "GreaterThan": "le"}


def size_of(value: Any) -> Size:
    """The plain form of an int, a `SymInt` or a sympy expression."""
    if type(value) is int:
        return value
    if issubclass(type(value), SYMBOLIC):
        value = expression_of(value)
    return int(value) if isinstance(value, sympy.Integer) else value


def product(sizes: Any) -> Size:
    """The product of some sizes."""
    return size_of(math.prod(sizes))


def contiguous_strides(sizes: Sequence[Size]) -> tuple[Size, ...]:
    """The strides of a contiguous tensor with these sizes."""
    return tuple(product(sizes[axis + 1 :]) for axis in range(len(sizes)))


class Symbols:
    """The sympy symbols of one compile.

    Each symbol stands for an expression: a declared size, or something sympy has no word for. All traces of a model
    share one of these, so that their expressions can be compared. For the same reason it has the `memories` that their
    environments share.
    """

    def __init__(self) -> None:
        self._by_meaning: dict[Expr, sympy.Symbol] = {}
        self._translated: dict[Any, Expr] = {}
        self.memories: dict[Hashable, dict[Hashable, list[Any]]] = {}

    def symbol(self, meaning: Expr, *, positive: bool = True) -> sympy.Symbol:
        if meaning not in self._by_meaning:
            sign = {"positive" if positive else "nonnegative": True}
            made = sympy.Symbol(f"s{len(self._by_meaning)}", integer=True, **sign)
            self._by_meaning[meaning] = made
            self._translated[made] = meaning
        return self._by_meaning[meaning]

    def expr(self, value: Any) -> Expr:
        value = size_of(value)
        if isinstance(value, (int, float)):
            return Expr.of(value)
        if value not in self._translated:
            self._translated[value] = self._translate(value)
        return self._translated[value]

    def _translate(self, value: Any) -> Expr:
        kind = type(value).__name__
        if value is sympy.true or value is sympy.false:
            return TRUE if value else FALSE
        if value.is_Number:
            return Expr.of(float(value))
        if kind == "Piecewise":
            cases = [(self.expr(choice), self.expr(test)) for choice, test in value.args]
            result, _ = cases.pop()
            for choice, test in reversed(cases):
                result = Expr.call("select", test, choice, result)
            return result
        if kind in ("Add", "Mul") and (denominator := sympy.denom(sympy.together(value))) != 1:
            # sympy turns an exact division into a fraction.
            top = self.expr(sympy.expand(value * denominator))
            bottom = self.expr(denominator)
            return Expr.call("truediv" if top.is_float or bottom.is_float else "floordiv", top, bottom)
        args = [self.expr(arg) for arg in value.args]
        if kind in ("And", "Or"):
            return fold("and" if kind == "And" else "or", args)
        if kind in _CHAINS:
            ordered = sorted(args, key=lambda arg: not arg.symbols) if kind == "Add" else args
            return functools.reduce(functools.partial(_join, _CHAINS[kind]), ordered)
        if kind in _DIRECT:
            return Expr.call(_DIRECT[kind], *args)
        if kind in _MIRRORED:
            return Expr.call(_MIRRORED[kind], *reversed(args))
        if kind == "Pow":
            exact = not any(arg.is_float for arg in args) and not value.exp.is_negative
            return Expr.call("pow" if exact else "float_pow", *args)
        if kind == "Abs":
            return Expr.call("max", args[0], Expr.call("sub", 0, args[0]))
        if kind == "TruncToFloat":
            return Expr.call("to_float", Expr.call("trunc", *args))
        if kind == "Identity":
            return args[0]
        raise TraceError(
            f"The model applies {kind} to a dynamic size, which a plugin cannot compute.",
            "Compute that value in the kernel, or leave the axis out of dynamic_shapes.",
        )


def _join(op: str, left: Expr, right: Expr) -> Expr:
    """`op` on two operands. Adding a negative number is written as a subtraction: `n - 1`, and not `n + -1`."""
    if op == "add" and right.op == "int" and -(2**63) < right.integer({}) < 0:
        return Expr.call("sub", left, -right.integer({}))
    return Expr.call(op, left, right)
