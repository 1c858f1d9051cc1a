"""Finds the line of the user's code that something came from."""

from __future__ import annotations

import functools
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from types import FrameType

from kl_core import TraceError

_FRAMEWORKS = frozenset({"torch", "triton", "sympy", "numpy", "kl_trace", "kl_core", "kernel_lens", "einops"})
_STANDARD_LIBRARY = sysconfig.get_paths()["stdlib"]


@functools.cache
def _is_users(module: str, file: str) -> bool:
    standard = file.startswith("<frozen") or (file.startswith(_STANDARD_LIBRARY) and "-packages" not in file)
    return not standard and module.partition(".")[0] not in _FRAMEWORKS


def is_users(frame: FrameType) -> bool:
    return _is_users(str(frame.f_globals.get("__name__")), frame.f_code.co_filename)


def user_frames() -> Iterator[FrameType]:
    """The frames that belong to the model or its libraries, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if is_users(frame):
            yield frame
        frame = frame.f_back


def _place(frame: FrameType, line: int) -> str:
    """A bundle holds no absolute path, so a file goes by its place in its package."""
    depth = str(frame.f_globals.get("__name__")).count(".") + 1
    return f"{'/'.join(frame.f_code.co_filename.split(os.sep)[-depth:])}:{line}"


def origin() -> str:
    return next((_place(frame, frame.f_lineno) for frame in user_frames()), "an unknown line")


def origin_of(error: BaseException) -> str:
    places = [_place(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users(frame)]
    return places[-1] if places else "an unknown line"


def refusal(what: str, remedy: str) -> TraceError:
    """An error about what the user's current line does. `what` continues "The code at <line> ..."."""
    return TraceError(f"The code at {origin()} {what}.", remedy)
