"""Says where a trace holds for a dynamic size of 0.

Operators are traced as if no size were 0. That is right for one whose results are then empty too, and for a few others,
as long as the runtime takes empty tensors for it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import sympy
import torch

from kl_core import Expr, TraceError
from kl_trace._ir.operators import WhenEmpty, about
from kl_trace._ir.tape import Event, KernelLaunch, Operation, Ref, Scalar, Tape, leaves
from kl_trace._sizes.arithmetic import quotient, volume
from kl_trace._sizes.shape_env import Guard, SizeEnv
from kl_trace._sizes.symbols import Size

_DIVIDING_OPERATORS = {"div", "floor_divide", "fmod", "remainder"}
_DIVISIONS = ("FloorDiv", "CleanDiv", "Mod", "PythonMod", "IntTrueDiv", "FloatTrueDiv")


def guard_empty_sizes(env: SizeEnv, tape: Tape, results: list[Ref]) -> None:
    """Have the trace assume that no size is 0 where that would make a difference."""
    if not env.may_be_zero:
        return
    needs = [(need, event.origin) for event in tape.events for need in _of_event(env, tape, event)]
    needs += [(need, "the end of forward") for ref in results for need in _of_view(env, tape, ref)]
    guards: dict[Expr, Guard] = {}
    for need, origin in needs:
        holds = env.symbols.expr(need)
        if holds.symbols and not holds.evaluate(env.point):
            fails = Expr.call("not", holds)
            env.assumed[fails] = Guard(fails, origin, branch=False)
            raise TraceError(f"The code at {origin} needs {holds}.", "Use sizes above 0.")
        if holds.symbols:
            guards.setdefault(holds, Guard(holds, origin, branch=False))
    env.assumed = guards | env.assumed  # These come first, since the others may divide by a size.


def _of_event(env: SizeEnv, tape: Tape, event: Event) -> Iterator[Any]:
    """The conditions under which an event is right though a size may be 0."""
    if isinstance(event, KernelLaunch):
        return
    given: Any = (event.args, event.kwargs) if isinstance(event, Operation) else event.source
    operands = leaves(given, Ref)
    results = leaves(event.outputs if isinstance(event, Operation) else event.target, Ref)
    for scalar in leaves(given, Scalar):
        yield from _divisors_are_not_zero(env, scalar.value)
    for ref in (*operands, *results):
        yield from _of_view(env, tape, ref)
    if isinstance(event, Operation):
        name = event.op.overloadpacket.__name__
        behaviour = about(event.op).when_empty
        if behaviour is WhenEmpty.RIGHT:
            return
        if name in _DIVIDING_OPERATORS and not results[0].dtype.is_floating_point:
            yield from (sympy.Ne(by.value, 0) for by in leaves(event.args[1], Scalar) if env.follows_empty(by.value))
        if isinstance(beta := event.kwargs.get("beta"), Scalar) and env.follows_empty(beta.value):
            yield sympy.Ne(beta.value, 0)  # At 0, `addmm` ignores even a NaN in its first operand.
        if behaviour is WhenEmpty.UNKNOWN and torch.Tag.pointwise not in event.op.tags:
            sizes = (size for ref in (*operands, *results) for size in ref.sizes)
            yield from (sympy.Ne(size, 0) for size in sizes if env.follows_empty(size))
    for result in results:
        yield from _empty_together(env, [size for ref in operands for size in ref.sizes], result)


def _of_view(env: SizeEnv, tape: Tape, ref: Ref) -> Iterator[Any]:
    for size in (*ref.sizes, *ref.strides, ref.offset):
        yield from _divisors_are_not_zero(env, size)
    yield from (sympy.Ge(size, 0) for size in ref.sizes if env.follows_empty(size))
    yield from _empty_together(env, list(tape.storages[ref.storage].shape), ref)


def _empty_together(env: SizeEnv, sizes: list[Size], result: Ref) -> Iterator[Any]:
    """The conditions under which `result` has no elements whenever one of `sizes` is 0."""
    count = volume(result.sizes)
    for size in dict.fromkeys(sizes):
        if env.follows_empty(size) and size not in result.sizes and quotient(count, size) is None:
            if env.follows_empty(count):
                yield sympy.Or(sympy.Ne(size, 0), sympy.Eq(count, 0))
            else:
                yield sympy.Ne(size, 0)


def _divisors_are_not_zero(env: SizeEnv, value: Any) -> Iterator[Any]:
    if not env.follows_empty(value):
        return
    for part in sympy.postorder_traversal(value):
        if type(part).__name__ in _DIVISIONS and env.follows_empty(part.args[1]):
            yield sympy.Ne(part.args[1], 0)
