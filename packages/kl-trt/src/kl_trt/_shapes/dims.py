"""An op's output dimensions in the few operations that TensorRT's `IExprBuilder` has."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from kl_core import Expr, ExpressionError, KernelSpec
from kl_trt._api import Api, Refusal
from kl_trt._shapes.bounds import upper_bound

MAX_TERMS = 1024

Term = tuple[str, int, int]

_DIRECT = {
    "add": "kSum",
    "sub": "kSub",
    "mul": "kProd",
    "floordiv": "kFloorDiv",
    "min": "kMin",
    "max": "kMax",
    "eq": "kEqual",
    "lt": "kLess",
}
_QUOTIENTS = {"floor": "kFloorDiv", "ceil": "kCeilDiv"}
# Powers are spelled out up to here. A plugin refuses an output whose shape came out wrong.
_LARGEST_POWER = 2**30


class _Inexpressible(Exception):
    """Raised for an expression that TensorRT's operations cannot compute."""


def output_terms(spec: KernelSpec, api: Api) -> tuple[list[Term], list[list[int]]]:
    """The rows of `kl::trt::Term`, and for each output the rows that are its dimensions."""
    lowering = _Lowering(spec, api)
    outputs = []
    for buffer in spec.outputs:
        try:
            outputs.append([lowering.term(dim) for dim in buffer.shape])
        except _Inexpressible as part:
            raise Refusal(
                f"Kernel {spec.name!r} writes {buffer.name!r}, whose shape {api.versions} cannot compute: {part}.",
                'Size it with +, -, *, //, %, min and max, fix the sizes that it depends on, or use backend "onnx".',
            ) from None
    return list(lowering.terms), outputs


class _Lowering:
    """Translates expressions into TensorRT's operations.

    `terms` numbers the rows that it has made, and each method returns the number of the row that has its result.
    """

    def __init__(self, spec: KernelSpec, api: Api) -> None:
        self.terms: dict[Term, int] = {}
        self._spec = spec
        self._api = api
        # Naming an input's own dimension lets TensorRT see that the two are equal.
        self._given: dict[Expr, Term] = {}
        for position, buffer in enumerate(spec.inputs):
            for axis, dim in enumerate(buffer.shape):
                self._given.setdefault(dim, ("kInputDim", position, axis))

    def _add(self, op: str, a: int, b: int = 0) -> int:
        if len(self.terms) == MAX_TERMS and (op, a, b) not in self.terms:
            raise _Inexpressible(f"it takes more than {MAX_TERMS} operations")
        return self.terms.setdefault((op, a, b), len(self.terms))

    def _constant(self, value: int) -> int:
        if abs(value) > self._api.largest_dim:
            raise _Inexpressible(f"{value} does not fit 32 bits")
        return self._add("kConstant", value)

    def _not(self, term: int) -> int:
        return self._add("kEqual", term, self._constant(0))

    def term(self, expr: Expr) -> int:
        op = expr.op
        if expr.is_float:
            raise _Inexpressible(f"{expr} is a float")
        if not expr.symbols:
            return self._constant(expr.integer({}))
        if expr in self._given:
            return self._add(*self._given[expr])
        if op == "symbol":
            return self._symbol(str(expr.value))
        if op in ("floor", "ceil", "trunc", "round"):
            return self._rounded(op, expr.args[0])
        if op == "pow":
            return self._power(expr)
        if op == "next_power_of_2":
            return self._next_power_of_2(expr)
        args = [self.term(arg) for arg in expr.args]
        if op in _DIRECT:
            return self._add(_DIRECT[op], *args)
        if op == "mod":
            return self._add("kSub", args[0], self._add("kProd", self._add("kFloorDiv", *args), args[1]))
        if op == "ne":
            return self._not(self._add("kEqual", *args))
        if op == "le":
            return self._not(self._add("kLess", args[1], args[0]))
        if op == "not":
            return self._not(args[0])
        if op in ("and", "or"):
            return self._not(self._add("kMax" if op == "and" else "kMin", *map(self._not, args)))
        if op == "select":
            test, yes, no = args  # The result is yes + (not test) * (no - yes).
            return self._add("kSum", yes, self._add("kProd", self._not(test), self._add("kSub", no, yes)))
        raise _Inexpressible(f"it has no {op}")

    def _symbol(self, name: str) -> int:
        source = next(source for source in self._spec.sources if source.symbol == name)
        term = self._add("kInputDim", self._spec.buffers[source.tensor].reads or 0, source.axis)
        if source.offset:
            term = self._add("kSub", term, self._constant(source.offset))
        return term if source.scale == 1 else self._add("kFloorDiv", term, self._constant(source.scale))

    def _rounded(self, op: str, operand: Expr) -> int:
        if operand.op != "truediv" or op == "round":
            return self.term(_integer(operand))
        top, bottom = (self.term(_integer(arg)) for arg in operand.args)
        if op in _QUOTIENTS:
            return self._add(_QUOTIENTS[op], top, bottom)
        # Truncation rounds a positive quotient down and a negative one up. At least one of these parts is 0.
        positive = self._add("kMax", self._add("kFloorDiv", top, bottom), self._constant(0))
        negative = self._add("kMin", self._add("kCeilDiv", top, bottom), self._constant(0))
        return self._add("kSum", positive, negative)

    def _power(self, expr: Expr) -> int:
        """A power with a constant exponent or a constant base. TensorRT has no such operation.

        `n ** 3` is a product. `3 ** n` is a sum with a step for each value that it can take:
        `1 + (0 < n) * 2 + (1 < n) * 6 + (2 < n) * 18 + ...`
        """
        base, exponent = expr.args
        if not exponent.symbols:
            total = self._constant(1)
            for _ in range(exponent.integer({})):
                total = self._add("kProd", total, self.term(base))
            return total
        if base.symbols or base.integer({}) < 2:
            raise _Inexpressible(f"it has no {expr}")
        factor = base.integer({})
        operand = self.term(exponent)
        total = self._constant(1)
        for count, power in enumerate(self._powers_below(expr, factor)):
            total = self._add_step(total, operand, threshold=count, height=power * factor - power)
        return total

    def _next_power_of_2(self, expr: Expr) -> int:
        """The next power of 2 of `n`, as a sum of steps: `(0 < n) + (1 < n) * 1 + (2 < n) * 2 + (4 < n) * 4 + ...`"""
        operand = self.term(expr.args[0])
        total = self._add("kLess", self._constant(0), operand)
        for power in self._powers_below(expr, 2):
            total = self._add_step(total, operand, threshold=power, height=power)
        return total

    def _add_step(self, total: int, operand: int, *, threshold: int, height: int) -> int:
        """`total + (threshold < operand) * height`. `total` and `operand` are rows, and the others are numbers."""
        is_past = self._add("kLess", self._constant(threshold), operand)
        return self._add("kSum", total, self._add("kProd", is_past, self._constant(height)))

    def _powers_below(self, expr: Expr, base: int) -> Iterator[int]:
        """Each power of `base`, from 1 on, whose next power is still a value that `expr` may take."""
        domain = self._spec.domain
        highest = {symbol.name: symbol.high for symbol in domain.symbols}
        limit = _LARGEST_POWER
        with contextlib.suppress(ExpressionError):
            limit = min(limit, upper_bound(expr, domain).integer(highest))
        power = 1
        while power * base <= limit:
            yield power
            power *= base


def _integer(expr: Expr) -> Expr:
    """The integer behind a float that only restates one."""
    if expr.op == "float" and float(expr.evaluate({})).is_integer():
        return Expr.of(expr.integer({}))
    return expr.args[0] if expr.op == "to_float" else expr
