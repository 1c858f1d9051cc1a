"""Gives the model's code wrong answers about layouts, in an extra trace that shows whether the answers matter."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kl_trace._capture.questions.asked import Instruction


@dataclass
class Contrary:
    """Decides which answers are wrong in such a trace.

    - `askers`: the instructions that get wrong answers. A test of such an answer, as in `if x.stride(0) == 1`, comes
      out the opposite way.
    - `truthful`: the instructions whose tests come out right all the same.
    - `last`: the latest test that came out wrong.
    """

    askers: frozenset[Instruction]
    truthful: set[Instruction] = field(default_factory=set)
    last: Instruction | None = None

    def outcome(self, truth: bool, test: Instruction) -> bool:
        if test in self.truthful or not self.askers:
            return truth
        self.last = test
        return not truth

    def number(self, truth: int) -> WrongNumber:
        return WrongNumber(2 * truth + 1, truth, self)

    def end(self) -> None:
        """End the trace. A `WrongNumber` that a cache has kept compares like an ordinary int from now on."""
        self.askers = frozenset()


def _arithmetic(name: str) -> Callable[..., Any]:
    """The method `name` of `int`, applied to the wrong numbers and to the true ones."""
    apply = getattr(int, name)

    def method(number: WrongNumber, *others: Any) -> Any:
        if any(type(other) not in (int, bool, WrongNumber) for other in others):
            return NotImplemented
        truth = apply(number.truth, *(getattr(other, "truth", other) for other in others))
        wrong = apply(int(number), *map(int, others))
        if isinstance(wrong, tuple):  # From `divmod`.
            return tuple(WrongNumber(*pair, number.contrary) for pair in zip(wrong, truth, strict=True))
        return WrongNumber(wrong, truth, number.contrary) if isinstance(wrong, int) else wrong

    return method


def _test(compare: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(number: WrongNumber, other: Any = 0) -> Any:
        if not number.contrary.askers or not isinstance(other, int):
            return compare(int(number), int(other) if type(other) is WrongNumber else other)
        caller = sys._getframe(1)
        truth = bool(compare(number.truth, getattr(other, "truth", other)))
        return number.contrary.outcome(truth, (caller.f_code, caller.f_lasti))

    return method


class WrongNumber(int):
    """A wrong stride or offset, which remembers the `truth`. Arithmetic on it gives another `WrongNumber`."""

    truth: int
    contrary: Contrary

    def __new__(cls, value: int, truth: int, contrary: Contrary) -> WrongNumber:
        number = super().__new__(cls, value)
        number.truth = truth
        number.contrary = contrary
        return number

    __eq__ = _test(operator.eq)
    __ne__ = _test(operator.ne)
    __lt__ = _test(operator.lt)
    __le__ = _test(operator.le)
    __gt__ = _test(operator.gt)
    __ge__ = _test(operator.ge)
    __bool__ = _test(operator.ne)
    __hash__ = int.__hash__


for _name in ("add", "sub", "mul", "floordiv", "mod", "divmod", "pow", "and", "or", "xor", "lshift", "rshift"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(WrongNumber, _method, _arithmetic(_method))
for _method in ("__neg__", "__pos__", "__abs__", "__invert__", "bit_length", "bit_count"):
    setattr(WrongNumber, _method, _arithmetic(_method))
