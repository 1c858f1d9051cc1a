"""Collects what a trace refuses into one error, and says where in the model each thing is."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType

import torch

from kl_core import KernelLensError, TraceError
from kl_trace._example.example import Example
from kl_trace._example.origin import is_installed, is_users, place_of
from kl_trace._sizes.shape_env import Guard, SizeEnv

_MAX_LISTED = 20

Stack = Sequence[tuple[FrameType, int]]
"""Frames with their lines, innermost first."""


@dataclass
class _Blocker:
    """One reason to refuse the model.

    - `own_line`: if the refused line is in an installed library, the user's line that leads there.
    - `function`: in that case, the library's function that the user could replace.
    - `submodules`: the submodules that run the refused line, as an ordered set.
    """

    error: KernelLensError
    own_line: str | None
    function: str | None
    submodules: dict[str, None] = field(default_factory=dict)

    @property
    def cause(self) -> str:
        sentences = [self.error.cause]
        if self.submodules:
            first, *others = self.submodules
            more = f" and {len(others)} more" if others else ""
            sentences.append(f"That is in the submodule {first}{more}.")
        if self.own_line is not None:
            sentences.append(f"Your code leads there from {self.own_line}.")
        if len(sentences) > 1 and not sentences[0].endswith((".", "?", "!")):  # It may end in PyTorch's own words.
            sentences[0] += "."
        return " ".join(sentences)

    @property
    def remedy(self) -> str:
        if self.function is None or "replacements={" in self.error.remedy:
            return self.error.remedy
        return f"{self.error.remedy} To leave the library as it is, pass replacements={{{self.function}: yours}}."


class Blockers:
    """The reasons for which one trace refuses the model. A line that is refused in many layers counts once.

    `guards` are what the trace had assumed of the sizes when it met the first reason. Any sizes that meet them lead
    there too.
    """

    def __init__(self, module: torch.nn.Module, env: SizeEnv) -> None:
        self._module = module
        self._env = env
        self.guards: list[Guard] = []
        self._found: dict[str, _Blocker] = {}

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, error: TraceError) -> None:
        """Note that the running code is refused. The trace goes on, to look for more reasons."""
        self._add(error, list(traceback.walk_stack(sys._getframe())))

    def ended_by(self, error: KernelLensError, raised: BaseException) -> KernelLensError:
        """The error for a trace that could not go on. `raised` has the traceback."""
        self._add(error, list(traceback.walk_tb(raised.__traceback__))[::-1])
        together = self.error("Tracing stopped at the last one, so the next compile may list more.")
        together.__cause__ = error.__cause__
        return together

    def error(self, closing: str = "The rest of the model was traced.") -> KernelLensError:
        """One error for all the reasons. If there are several, it lists them, and its remedy ends with `closing`."""
        blockers = list(self._found.values())
        first, *others = blockers
        if not others:
            cause = first.cause
            remedy = first.remedy
            first.error.cause = cause
            first.error.remedy = remedy
            first.error.args = cause, remedy
            return first.error
        lines = [f"{at}. {one.cause}\n   Fix: {one.remedy}" for at, one in enumerate(blockers[:_MAX_LISTED], 1)]
        shown = f" These are the first {_MAX_LISTED}." if len(blockers) > _MAX_LISTED else ""
        heading = f"The model is refused in {len(blockers)} places.{shown}"
        return TraceError("\n".join([heading, *lines]), f"Mend each of them. {closing}")

    def _add(self, error: KernelLensError, stack: Stack) -> None:
        if not self._found:
            self.guards = list(self._env.assumed.values())
        entry = next((at for at, (frame, _) in enumerate(stack) if frame.f_code is Example.call.__code__), 0)
        stack = stack[:entry]
        users = [(frame, line) for frame, line in stack if is_users(frame)]
        own_line = function = None
        if users and is_installed(users[0][0]):
            own_line = next((place_of(frame, line) for frame, line in users if not is_installed(frame)), None)
            names = (_importable_name(frame) for frame, _ in users if is_installed(frame))
            function = next((name for name in names if name), None)
        blocker = self._found.setdefault(error.cause, _Blocker(error, own_line, function))
        paths = {id(part): path for path, part in self._module.named_modules()}
        owners = (frame.f_locals.get("self") for frame, _ in stack)
        owner = next((owner for owner in owners if id(owner) in paths), None)
        if path := paths.get(id(owner)):
            blocker.submodules[f"{path!r} ({type(owner).__name__})"] = None


def _importable_name(frame: FrameType) -> str | None:
    """The full name of the frame's function, or None if no import reaches it, as for a lambda or a local one."""
    name = frame.f_code.co_qualname
    return None if "<" in name else f"{frame.f_globals.get('__name__')}.{name}"
