"""Answers the model's code where it names a tracer's type, such as `FakeTensor`, or calls an int's method on a size."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch

from kl_trace._capture.python_state.snapshot import names_in
from kl_trace._capture.shims.compiling import Answers
from kl_trace._capture.shims.eager_types import IN_EAGER, eager_type
from kl_trace._compat.outside_world import IS_FAKE, SIZE_ATTRIBUTES
from kl_trace._compat.patches import Patches
from kl_trace._example.origin import asker_behind, is_installed_file

_NAMES = frozenset(kind.__name__ for kind in IN_EAGER)


class TracerTypes:
    """Answers `isinstance(x, FakeTensor)` and `is_fake(x)` in the user's own code.

    Both ask what `torch.compiler.is_compiling()` asks, so they get the same `answers`. Installed packages get the
    truth: they ask in order to leave out what cannot be traced.
    """

    def __init__(self, patches: Patches, answers: Answers) -> None:
        self._patches = patches
        self._answers = answers
        self._served = 0
        self._hides_fakes = False
        patches.set(SIZE_ATTRIBUTES, _attribute_of_an_int)

    def serve(self, code: Sequence[tuple[CodeType, dict[str, Any]]]) -> None:
        """Hide fake tensors from each of the user's functions in `code`. `code` only grows between calls."""
        for function, namespace in code[self._served :]:
            if is_installed_file(function.co_filename):
                continue
            if not _NAMES.isdisjoint(names_in(function)) and "isinstance" not in namespace:
                namespace["isinstance"] = self._isinstance
                self._patches.callback(namespace.pop, "isinstance", None)
            if "is_fake" in names_in(function) and not self._hides_fakes:
                self._hides_fakes = True
                self._patches.wrap_function(IS_FAKE, self._is_fake)
        self._served = len(code)

    def _isinstance(self, value: Any, kinds: Any) -> bool:
        if type(value) not in IN_EAGER:
            return isinstance(value, kinds)
        eager = eager_type(value)
        if not isinstance(value, kinds):
            return issubclass(eager, kinds)
        if issubclass(eager, kinds):
            return True
        # Only the tracer's type matches, so the code is asking whether it is traced.
        return self._answers.to_own_code()

    def _is_fake(self, original: Callable[[Any], bool], value: Any) -> bool:
        asker = asker_behind(sys._getframe(3))
        is_own = asker is not None and not is_installed_file(asker.f_code.co_filename)
        return original(value) and (not is_own or self._answers.to_own_code())


def _attribute_of_an_int(size: torch.SymInt, name: str) -> Any:
    """An attribute of `int` that a symbolic size lacks, such as `to_bytes`. The size becomes a plain number for it."""
    if name.startswith("_") or not hasattr(int, name) or asker_behind(sys._getframe(1)) is None:
        raise AttributeError(f"'SymInt' object has no attribute {name!r}")
    return getattr(int(size), name)
