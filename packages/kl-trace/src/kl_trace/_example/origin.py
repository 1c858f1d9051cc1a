"""Finds the line of the user's code that something came from."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import sysconfig
import threading
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, TypeVar

from kl_core import TraceError

_FRAMEWORKS = frozenset({"torch", "triton", "sympy", "numpy", "kl_trace", "kl_core", "kernel_lens", "einops", "helion"})
_PASS_ON = frozenset(
    {
        "torch._ops",
        "torch._prims_common",
        "torch._tensor",
        "torch.overrides",
        "weakref",
        "kl_trace._capture.questions.addresses",
    }
)
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"]
_Error = TypeVar("_Error", bound=BaseException)
_thread = threading.local()


def _is_standard(file: str) -> bool:
    return file.startswith("<frozen") or (file.startswith(_STANDARD_LIBRARY) and "-packages" not in file)


@functools.cache
def _is_users(module: str, file: str) -> bool:
    return not _is_standard(file) and module.partition(".")[0] not in _FRAMEWORKS


def is_users(frame: FrameType) -> bool:
    """Whether a frame runs the code of the model or its libraries, and not ours, a framework's or Python's."""
    return _is_users(str(frame.f_globals.get("__name__")), frame.f_code.co_filename)


def is_installed(frame: FrameType) -> bool:
    """Whether a frame runs the code of an installed package, which the user cannot easily edit."""
    return is_installed_file(frame.f_code.co_filename)


def is_installed_file(file: str) -> bool:
    """As `is_installed`, for the code in `file`."""
    return not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))


def asker_behind(frame: FrameType | None, *, through_utilities: bool = False) -> FrameType | None:
    """The user's frame on whose behalf `frame` asks a question about a tensor, or None if a framework asks for itself.

    The search goes up the stack, past `__torch_function__` hooks and the modules that only pass a call on. With
    `through_utilities`, it goes past the standard library and numpy too.
    """
    while frame is not None:
        if frame.f_code.co_name != "__torch_function__":
            if is_users(frame):
                return frame
            passes_on = frame.f_globals.get("__name__") in _PASS_ON
            if not passes_on and not (through_utilities and is_utility(frame)):
                return None
        frame = frame.f_back
    return None


def is_utility(frame: FrameType) -> bool:
    """Whether a frame runs the code of the standard library or of numpy."""
    return _is_standard(frame.f_code.co_filename) or str(frame.f_globals.get("__name__")).startswith("numpy.")


def is_users_namespace(namespace: dict[str, Any], file: str) -> bool:
    """As `is_users`, for the code in `file` that has these globals."""
    return _is_users(str(namespace.get("__name__")), file)


def user_frames() -> Iterator[FrameType]:
    """The frames that belong to the model or its libraries, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_users(frame):
            yield frame
        frame = frame.f_back


def place_of(frame: FrameType, line: int) -> str:
    """A line as `package/file.py:12`. The path starts at the package, since a bundle holds no absolute path."""
    depth = str(frame.f_globals.get("__name__")).count(".") + 1
    return f"{'/'.join(frame.f_code.co_filename.split(os.sep)[-depth:])}:{line}"


@functools.lru_cache(8192)
def extent_of(code: CodeType, offset: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The line and column at which the source of an instruction starts, and those at which it ends."""
    line, end_line, column, end_column = next(itertools.islice(code.co_positions(), offset // 2, None))
    return (line or 0, column or 0), (end_line or 0, end_column or 0)


def origin() -> str:
    """The user's line that is running now, as `file:line`."""
    pinned: str | None = getattr(_thread, "origin", None)
    return pinned or next((place_of(frame, frame.f_lineno) for frame in user_frames()), "an unknown line")


@contextlib.contextmanager
def pinned_origin(place: str) -> Iterator[None]:
    """Inside the block, `origin` gives `place`. That is for work on behalf of a line that has run already."""
    outer = getattr(_thread, "origin", None)
    _thread.origin = place
    try:
        yield
    finally:
        _thread.origin = outer


def origin_of(error: BaseException) -> str:
    """The user's innermost line in the traceback of `error`."""
    places = [place_of(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users(frame)]
    return places[-1] if places else "an unknown line"


def refusal(what: str, remedy: str) -> TraceError:
    """An error about what the user's current line does. `what` continues "The code at <line> ..."."""
    return trace_only(TraceError(f"The code at {origin()} {what}.", remedy))


def trace_only(error: _Error) -> _Error:
    """Mark an error that eager PyTorch would not raise, so that the model's `except` cannot get rid of it."""
    getattr(_thread, "errors", []).append(error)
    return error


@contextlib.contextmanager
def raising_what_is_caught() -> Iterator[None]:
    """Raise again, at the end of the block, a `trace_only` error that the model's code has caught.

    A model that goes on after such an error takes a path that it would not take in eager PyTorch.
    """
    errors: list[BaseException] = []
    outer = getattr(_thread, "errors", [])
    _thread.errors = errors
    try:
        yield
    finally:
        _thread.errors = outer
    for error in errors:
        if any(is_users(frame) for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise error
