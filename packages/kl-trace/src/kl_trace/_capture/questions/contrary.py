"""Gives the model's code wrong answers about layouts, in a trace that only shows whether they matter."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kl_trace._capture.questions.asked import Instruction


@dataclass
class Contrary:
    """The instructions in `askers` get wrong answers, and each test of one comes out the other way.

    Tests at the instructions in `truthful` come out right. `last` is the latest that did not.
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
        """A number that a cache has kept is an ordinary one from now on."""
        self.askers = frozenset()


def _arithmetic(apply: Callable[[Any, Any], Any]) -> Callable[[WrongNumber, Any], Any]:
    def method(number: WrongNumber, other: Any) -> Any:
        if type(other) not in (int, bool, WrongNumber):
            return NotImplemented
        truth = apply(number.truth, getattr(other, "truth", other))
        return WrongNumber(apply(int(number), int(other)), truth, number.contrary)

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
    """A stride or an offset that is not the `truth`. What is computed from it is one too."""

    truth: int
    contrary: Contrary

    def __new__(cls, value: int, truth: int, contrary: Contrary) -> WrongNumber:
        number = super().__new__(cls, value)
        number.truth = truth
        number.contrary = contrary
        return number

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __and__ = __rand__ = _arithmetic(operator.and_)
    __sub__, __floordiv__, __mod__ = map(_arithmetic, (operator.sub, operator.floordiv, operator.mod))
    __eq__, __lt__, __le__ = map(_test, (operator.eq, operator.lt, operator.le))
    __ne__, __gt__, __ge__ = map(_test, (operator.ne, operator.gt, operator.ge))
    __bool__ = _test(operator.ne)
    __hash__ = int.__hash__
