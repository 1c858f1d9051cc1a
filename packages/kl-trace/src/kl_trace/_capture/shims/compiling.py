"""Decides what `torch.compiler.is_compiling()` answers in a trace, and makes `torch.cond` a plain branch.

Code asks in order to leave out what a tracer cannot follow. But on hearing True, some code skips its Triton kernels, or
computes something else. So the answer is False, as in eager, unless only True lets the model be traced or spares it a
read on the host.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._example.origin import is_installed

OWN_CODE = ""
"""The asker that stands for all code outside installed packages. Each installed package is an asker of its own."""

_FORWARDERS = (Patches.__module__, "torch.compiler", "typing_extensions", "warnings")


@dataclass
class Answers:
    """What `is_compiling()` answers to each asker in one trace. By default, that is False.

    - `compiling`: the askers that hear True.
    - `to_all`: whether all askers hear True.
    - `as_eager`: the askers that hear False, whatever those two say.
    - `heard`: what each asker has been told so far.
    """

    compiling: frozenset[str] = frozenset()
    to_all: bool = False
    as_eager: frozenset[str] = frozenset()
    heard: dict[str, bool] = field(default_factory=dict)

    def install(self, patches: Patches) -> None:
        patches.reroute(targets.IS_COMPILING, self._answer)
        patches.reroute(targets.COND, _branch)

    def to_own_code(self) -> bool:
        return self._answer_to(OWN_CODE)

    def _answer(self) -> bool:
        return self._answer_to(_asker(sys._getframe(1)))

    def _answer_to(self, asker: str) -> bool:
        self.heard[asker] = asker not in self.as_eager and (self.to_all or asker in self.compiling)
        return self.heard[asker]

    def without(self, asker: str) -> Answers:
        """The same answers, except that `asker` hears False."""
        return Answers(self.compiling, self.to_all, self.as_eager | {asker})

    def alternatives(self) -> list[Answers]:
        """What to try after a trace with these answers has failed, or has stopped to read a value on the host."""
        as_eager = {asker for asker, answer in self.heard.items() if not answer}
        found = []
        if OWN_CODE in as_eager:
            found.append(Answers(frozenset([OWN_CODE])))
        if as_eager - {OWN_CODE}:
            found.append(Answers(to_all=True, as_eager=frozenset([OWN_CODE])))
        if OWN_CODE in as_eager or (as_eager and OWN_CODE in self.heard):
            found.append(Answers(to_all=True))
        return found


def _asker(frame: FrameType) -> str:
    """The installed package whose code asks, or `OWN_CODE`. Frames that only pass the question on are skipped."""
    while frame.f_back and (frame.f_globals.get("__name__") in _FORWARDERS or frame.f_code.co_name == "is_compiling"):
        frame = frame.f_back
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package if is_installed(frame) or package == "torch" else OWN_CODE


def _branch(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()) -> Any:
    return true_fn(*operands) if pred else false_fn(*operands)
