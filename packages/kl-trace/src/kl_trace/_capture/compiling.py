"""Decides what `torch.compiler.is_compiling()` answers in a trace, and makes `torch.cond` a plain branch.

Code asks in order to leave out what a tracer cannot follow. But some then skips its Triton kernels, or copies their
operands, for the sake of `torch.compile`. So the answer is True only as far as the launches stay eager's.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._origin import is_installed

OWN_CODE = ""
"""The asker that stands for all code outside installed packages. Each of those is an asker of its own."""

_FORWARDERS = (Patches.__module__, "torch.compiler", "typing_extensions", "warnings")


@dataclass
class Answers:
    """The model's own code hears True, and with `libraries` installed packages do too, but for those in `as_eager`.

    `heard` collects what each asker was told.
    """

    libraries: bool = False
    as_eager: frozenset[str] = frozenset()
    heard: dict[str, bool] = field(default_factory=dict)

    def install(self, patches: Patches) -> None:
        patches.reroute(targets.IS_COMPILING, self._answer)
        patches.reroute(targets.COND, _branch)

    def _answer(self) -> bool:
        asker = _asker(sys._getframe(1))
        self.heard[asker] = asker not in self.as_eager and (self.libraries or asker == OWN_CODE)
        return self.heard[asker]

    def without(self, asker: str) -> Answers:
        return Answers(self.libraries, self.as_eager | {asker})

    def alternatives(self) -> list[Answers]:
        """What to try after a trace with these answers has failed."""
        found = [self.without(OWN_CODE)] if self.heard.get(OWN_CODE) else []
        return found if all(self.heard.values()) else [*found, Answers(libraries=True)]


def _asker(frame: FrameType) -> str:
    while frame.f_back and (frame.f_globals.get("__name__") in _FORWARDERS or frame.f_code.co_name == "is_compiling"):
        frame = frame.f_back
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package if is_installed(frame) or package == "torch" else OWN_CODE


def _branch(pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], operands: Any = ()) -> Any:
    return true_fn(*operands) if pred else false_fn(*operands)
