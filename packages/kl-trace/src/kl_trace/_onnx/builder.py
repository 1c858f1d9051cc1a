"""Adds the nodes that involve sizes: reshapes, slices, fills, and the arithmetic on dynamic sizes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import torch

from kl_core import Expr, ExpressionError, Symbol, TraceError
from kl_trace._onnx.graph import Dims, GraphBuilder, GraphValue, first_input
from kl_trace._onnx.weights.provenance import Provenance
from kl_trace._sizes.symbols import Size, Symbols, product

_INTEGER = {"add": "Add", "sub": "Sub", "mul": "Mul", "min": "Min", "max": "Max"}
_FLOAT = {**_INTEGER, "truediv": "Div", "float_pow": "Pow", "sqrt": "Sqrt"}
_MAX_TABLE = 1 << 16


class Builder(GraphBuilder):
    """A graph under construction that knows the dynamic sizes.

    `holds(condition)` says whether a condition is true at all supported sizes, and makes sure that it stays so.

    `float64_origins` has the user's lines whose float arithmetic on sizes brings float64 into the graph, which may
    otherwise have none.
    """

    def __init__(self, symbols: Symbols, holds: Callable[[Expr], bool], provenance: Provenance) -> None:
        super().__init__(provenance)
        self.expr = symbols.expr
        self.holds = holds
        self._sources: dict[str, tuple[Symbol, GraphValue, int, int, int]] = {}
        self._tables: dict[tuple[Expr, torch.dtype], GraphValue] = {}
        self.float64_origins: list[str] = []

    def read_size_from(self, symbol: Symbol, tensor: GraphValue, axis: int, scale: int, offset: int) -> None:
        self._sources[symbol.name] = (symbol, tensor, axis, scale, offset)

    def same(self, first: Size, second: Size) -> bool:
        return bool(first == second) or self.holds(Expr.call("eq", self.expr(first), self.expr(second)))

    def reshape(self, value: GraphValue, shape: Dims) -> GraphValue:
        if value.sizes != shape and (earlier := value.made_by("Reshape")):
            value = first_input(earlier)
        if value.sizes == shape:
            return value
        dynamic = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
        if value.data is not None and not dynamic:
            return self.constant(value.data.reshape(shape))
        if not self.holds(Expr.call("lt", 0, self.expr(product(shape)))):
            return self.op("Reshape", value, self.sizes(shape), shape=shape, allowzero=1)
        target = list(shape)
        if dynamic:
            target[dynamic[0]] = -1  # Reshape infers this size.
        return self.op("Reshape", value, self.sizes(target), shape=shape)

    def expand(self, value: GraphValue, shape: Dims) -> GraphValue:
        if value.sizes is not None and len(value.sizes) == len(shape) and all(map(self.same, value.sizes, shape)):
            return value
        return self.op("Expand", value, self.sizes(shape), shape=shape)

    def fill(self, number: Any, dtype: torch.dtype, shape: Dims) -> GraphValue:
        return self.expand(self.scalar(number, dtype), shape)

    def slice(self, value: GraphValue, axis: int, start: Size, length: Size) -> GraphValue:
        if start == 0 and self.same(length, value.dims[axis]):
            return value
        if value.data is not None and isinstance(start, int) and isinstance(length, int):
            return self.constant(value.data.narrow(axis, start, length))
        shape = (*value.dims[:axis], length, *value.dims[axis + 1 :])
        return self.op(
            "Slice", value, self.sizes([start]), self.sizes([start + length]), self.sizes([axis]), shape=shape
        )

    def concat(self, parts: Sequence[GraphValue], axis: int, shape: Dims) -> GraphValue:
        parts = [part for part in parts if part.sizes is None or 0 not in part.sizes] or parts[:1]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, shape=shape, axis=axis)

    def select(self, test: GraphValue, yes: GraphValue, no: GraphValue, shape: Dims | None = None) -> GraphValue:
        return self.op("Where", test, yes, no, dtype=yes.torch_dtype, shape=shape)

    def arange(self, start: Size, length: Size, step: Size = 1) -> GraphValue:
        bounds = (self.reshape(self.sizes([size]), ()) for size in (start, start + length * step, step))
        return self.op("Range", *bounds, shape=(length,))

    def scalar(self, number: Any, dtype: torch.dtype) -> GraphValue:
        """A tensor with no axes, for use as data. `number` may be a sympy expression."""
        if isinstance(number, (bool, int, float)):
            exact = torch.full((), number, dtype=torch.float64 if isinstance(number, float) else None)
            return self.constant(exact.to(dtype))
        expr = self.expr(number)
        if not expr.is_float:
            return self.cast(self._integer(expr), dtype)
        if not expr.symbols:
            return self.scalar(expr.evaluate({}), dtype)
        if (symbol := self._tabled_by(expr)) is not None:
            return self.cast(self._from_table(expr, symbol, torch.promote_types(dtype, torch.float32)), dtype)
        if dtype != torch.float64:
            if self._rounds_once(expr):
                return self.cast(self._float(expr, torch.float32), dtype)
            self.float64_origins.append(self.origin)
        return self.cast(self._float(expr, torch.float64), dtype)

    def _integer(self, expr: Expr) -> GraphValue:
        """An integer expression as a tensor with no axes.

        Runtimes keep sizes on the host. A Range of one element makes the number on the GPU, with no copy from there.
        """
        start, end, step = (self.reshape(self._size(e), ()) for e in (expr, Expr.call("add", expr, 1), Expr.of(1)))
        return self.reshape(self.op("Range", start, end, step, shape=(1,)), ())

    def _tabled_by(self, expr: Expr) -> Symbol | None:
        """The only symbol of `expr`, if it has few enough values to put all results in a table. Otherwise None."""
        symbol = self._sources[min(expr.symbols)][0]
        return symbol if len(expr.symbols) == 1 and symbol.high - symbol.low <= _MAX_TABLE else None

    def _from_table(self, expr: Expr, symbol: Symbol, dtype: torch.dtype) -> GraphValue:
        """Look `expr` up in a table of Python's own results, so that the graph needs no float64."""
        if (expr, dtype) not in self._tables:
            numbers = [_float_at(expr, symbol, size) for size in range(symbol.low, symbol.high + 1)]
            self._tables[expr, dtype] = self.constant(numbers, dtype)
        row = self._integer(Expr.call("sub", symbol.name, symbol.low))
        return self.op("Gather", self._tables[expr, dtype], row, shape=())

    def _rounds_once(self, expr: Expr) -> bool:
        """Whether `expr` is a quotient or a root of integers that float32 holds. Then float32 gives Python's result."""
        if expr.op not in ("to_float", "truediv", "sqrt"):
            return False
        operands = [operand.args[0] if operand.op == "to_float" else operand for operand in expr.args]
        if any(operand.is_float for operand in operands):
            return False
        magnitudes = (Expr.call("max", operand, Expr.call("sub", 0, operand)) for operand in operands)
        return all(self.holds(Expr.call("le", magnitude, 2**24)) for magnitude in magnitudes)

    def _float(self, expr: Expr, dtype: torch.dtype) -> GraphValue:
        if not expr.symbols:
            return self.constant(expr.evaluate({}), dtype)
        if not expr.is_float:
            return self.cast(self._integer(expr), dtype)
        operands = [self._float(operand, dtype) for operand in expr.args]
        if expr.op == "to_float":
            return operands[0]
        if expr.op not in _FLOAT:
            raise self._unsupported(expr)
        return self.op(_FLOAT[expr.op], *operands, shape=())

    def sizes(self, sizes: Sequence[Size]) -> GraphValue:
        """A list of sizes, as the int64 vector that ONNX operators take."""
        exprs = [self.expr(size) for size in sizes]
        if not any(expr.symbols for expr in exprs):
            return self.constant([expr.integer({}) for expr in exprs], torch.int64)
        return self.concat([self._size(expr) for expr in exprs], 0, (len(sizes),))

    def _size(self, expr: Expr) -> GraphValue:
        """One size, as an int64 vector of one element."""
        call = Expr.call
        node = functools.partial(self.op, shape=(1,))
        if not expr.symbols:
            return self.constant([expr.integer({})], torch.int64)
        if expr.op == "symbol":
            _, tensor, axis, scale, offset = self._sources[str(expr.value)]
            size = node("Shape", tensor, dtype=torch.int64, start=axis, end=axis + 1)
            if offset:
                size = node("Sub", size, self.sizes([offset]))
            if scale != 1:
                size = node("Div", size, self.sizes([scale]))
            return size
        if expr.op in _INTEGER:
            return node(_INTEGER[expr.op], *map(self._size, expr.args))
        if expr.op == "mod":
            dividend, divisor = expr.args
            multiple = call("mul", call("floordiv", dividend, divisor), divisor)
            return self._size(call("sub", dividend, multiple))
        if expr.op == "floordiv":
            top, bottom = map(self._size, expr.args)
            if not self.holds(call("and", call("le", 0, expr.args[0]), call("lt", 0, expr.args[1]))):
                top = node("Sub", top, node("Mod", top, bottom))
            return node("Div", top, bottom)
        if expr.op in ("floor", "ceil") and expr.args[0].op == "truediv":
            whole, part = expr.args[0].args
            if not (whole.is_float or part.is_float) and self.holds(call("lt", 0, part)):
                rounded = call("add", whole, call("sub", part, 1)) if expr.op == "ceil" else whole
                return self._size(call("floordiv", rounded, part))
        if expr.op == "next_power_of_2" and self.holds(call("lt", 0, expr.args[0])):
            below = call("sub", expr.args[0], 1)
            power = Expr.of(1)
            for bit in range(62):
                if self.holds(call("lt", below, 2**bit)):
                    break
                reaches_bit = call("min", call("floordiv", below, 2**bit), 1)  # 1 if below >= 2**bit, and else 0.
                power = call("max", power, call("mul", reaches_bit, 2 ** (bit + 1)))
            return self._size(power)
        if (quotient := _in_integers(expr)) is not None and self.holds(call("eq", expr, quotient)):
            return self._size(quotient)
        # ONNX Runtime reads a long table on the GPU and waits for the result, which stops replay.
        if (symbol := self._tabled_by(expr)) is None:
            raise self._unsupported(expr)
        table = [expr.integer({symbol.name: size}) for size in range(symbol.low, symbol.high + 1)]
        return node("Gather", self.constant(table, torch.int64), self._size(call("sub", symbol.name, symbol.low)))

    def _unsupported(self, expr: Expr) -> TraceError:
        return TraceError(
            f"The code at {self.origin} gives a PyTorch operator {expr}, which the graph cannot compute.",
            "Compute that size with +, -, *, //, %, min and max, or leave the axis out of dynamic_shapes.",
        )


def _float_at(expr: Expr, symbol: Symbol, size: int) -> float:
    try:
        return float(expr.evaluate({symbol.name: size}))
    except ExpressionError:  # Eager fails at this size too.
        return math.nan


def _in_integers(expr: Expr) -> Expr | None:
    """Rewrite a size times a float, rounded down, in integers: `floor(n * 0.75)` becomes `n * 3 // 4`.

    The float's rounding can make the two differ, so the caller must check that they agree.
    """
    if expr.op not in ("floor", "trunc") or expr.args[0].op != "mul":
        return None
    for factor, scaled in itertools.permutations(expr.args[0].args):
        size = scaled.args[0] if scaled.op == "to_float" else scaled
        if not factor.symbols and not size.is_float:
            ratio = Fraction(factor.evaluate({})).limit_denominator(1024)
            return Expr.call("floordiv", Expr.call("mul", size, ratio.numerator), ratio.denominator)
    return None
