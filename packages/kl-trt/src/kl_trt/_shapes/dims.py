"""An op's output dimensions in the few operations that TensorRT's `IExprBuilder` has."""

from __future__ import annotations

import contextlib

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
    """Translates expressions into those operations."""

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
        if op in ("pow", "next_power_of_2"):
            return self._power(expr)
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
            test, yes, no = args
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
        positive = self._add("kMax", self._add("kFloorDiv", top, bottom), self._constant(0))
        return self._add("kSum", positive, self._add("kMin", self._add("kCeilDiv", top, bottom), self._constant(0)))

    def _power(self, expr: Expr) -> int:
        """A power is a product, or else a sum with one step for each value that it can take."""
        last = expr.args[-1]
        if expr.op == "pow" and not last.symbols:
            total = self._constant(1)
            for _ in range(last.integer({})):
                total = self._add("kProd", total, self.term(expr.args[0]))
            return total
        if expr.op == "pow" and (expr.args[0].symbols or expr.args[0].integer({}) < 2):
            raise _Inexpressible(f"it has no {expr}")
        base = expr.args[0].integer({}) if expr.op == "pow" else 2
        operand = self.term(last)
        limit = _LARGEST_POWER
        domain = self._spec.domain
        with contextlib.suppress(ExpressionError):
            limit = min(limit, upper_bound(expr, domain).integer({s.name: s.high for s in domain.symbols}))
        total = self._constant(1) if expr.op == "pow" else self._add("kLess", self._constant(0), operand)
        exponent, power = 0, 1
        while power * base <= limit:
            past = self._add("kLess", self._constant(exponent if expr.op == "pow" else power), operand)
            total = self._add("kSum", total, self._add("kProd", past, self._constant(power * (base - 1))))
            exponent, power = exponent + 1, power * base
        return total


def _integer(expr: Expr) -> Expr:
    """The integer behind a float that only restates one."""
    if expr.op == "float" and float(expr.evaluate({})).is_integer():
        return Expr.of(expr.integer({}))
    return expr.args[0] if expr.op == "to_float" else expr
