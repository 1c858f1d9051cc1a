"""Lets `int(n)`, `float(n)` and `len(x)` return a symbol, where the number depends on a value that the host has read.

Python forces each of them to return a plain number. So while a line runs on which an earlier trace met that, its
globals have a function of ours under the builtin's name.
"""

from __future__ import annotations

import builtins
import dis
import sys
from collections.abc import Callable, Set
from types import CodeType, FrameType
from typing import Any

import torch

from kl_trace._compat.patches import Patches

Site = tuple[CodeType, int]
"""A line of a function."""

_NAMES = ("int", "float", "len")


def calls_on(frame: FrameType) -> list[str]:
    """The name of each `int`, `float` or `len` that the frame's line calls.

    The list is empty if the line also uses one of them in another way, as `isinstance(n, int)` does.
    """
    loads = [
        step
        for step in dis.get_instructions(frame.f_code)
        if step.opname == "LOAD_GLOBAL" and step.argval in _NAMES and step.argval not in frame.f_globals
        if step.positions is not None and step.positions.lineno == frame.f_lineno
    ]
    # The lowest bit of the argument of `LOAD_GLOBAL` is set if the global is loaded to be called.
    are_called = all((step.arg or 0) & 1 for step in loads)
    return [step.argval for step in loads] if are_called else []


class Conversions:
    """Replaces `int`, `float` and `len` on the lines in `sites`, so that they keep a symbol.

    `is_read` says whether a symbolic number depends on a value that the host has read. Any other number becomes plain.
    """

    def __init__(self, sites: Set[Site], is_read: Callable[[Any], bool]) -> None:
        self._sites = sites
        self._is_read = is_read
        self._functions = {code for code, _ in sites}
        self._namespace: dict[str, Any] = {}
        self._calls: list[str] = []

    def install(self, patches: Patches) -> None:
        if self._sites:
            patches.callback(self._withdraw)
            patches.callback(sys.settrace, sys.gettrace())
            sys.settrace(self._on_call)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_globals is self._namespace:  # A function of the same file would see the replacements too.
            self._withdraw()
        return self._on_line if frame.f_code in self._functions else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._withdraw()
        if event == "line" and (frame.f_code, frame.f_lineno) in self._sites:
            self._namespace = frame.f_globals
            self._calls = calls_on(frame)
            self._namespace.update({name: self._stand_in(name) for name in self._calls})
        return self._on_line

    def _withdraw(self) -> None:
        for name in set(self._calls):
            del self._namespace[name]
        self._namespace = {}
        self._calls = []

    def _stand_in(self, name: str) -> Callable[..., Any]:
        def convert(*args: Any, **kwargs: Any) -> Any:
            if self._calls.count(name) == 1:  # A kernel that this line launches must see the builtin.
                del self._namespace[name]
            if name in self._calls:
                self._calls.remove(name)
            if len(args) != 1 or kwargs:
                return getattr(builtins, name)(*args, **kwargs)
            return self._length(args[0]) if name == "len" else self._number(name, args[0])

        return convert

    def _length(self, value: Any) -> Any:
        is_read = isinstance(value, torch.Tensor) and value.ndim and self._is_read(value.shape[0])
        return value.shape[0] if is_read else len(value)

    def _number(self, name: str, value: Any) -> Any:
        value = value.item() if isinstance(value, torch.Tensor) else value
        if not self._is_read(value) or isinstance(value, torch.SymBool):
            return int(value) if name == "int" else float(value)
        return torch.sym_int(value) if name == "int" else torch.sym_float(value)
