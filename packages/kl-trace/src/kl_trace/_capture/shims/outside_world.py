"""Refuses a model whose calls depend on the clock, or on a file that they write.

Reading the clock to print a duration is harmless, and so is reading a file that stays as it is.
"""

from __future__ import annotations

import datetime
import os
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from kl_trace._compat.outside_world import CALENDARS, CLOCKS, OPENERS
from kl_trace._compat.patches import Patches
from kl_trace._example.origin import is_users, refusal, user_frames

CALENDAR_METHODS = frozenset({"now", "today", "utcnow"})
_thread = threading.local()


def _refuse_the_time() -> Any:
    raise refusal(
        "depends on the time, and a graph would keep the time at which it was compiled",
        "Read the clock outside forward, and pass what follows from it as a tensor.",
    )


def _arithmetic(apply: Callable[..., Any]) -> Callable[..., Any]:
    def method(reading: Reading, *others: Any) -> Any:
        result = apply(reading, *others)
        return Reading(result) if type(result) is float else result

    return method


def _decision(decide: Callable[..., Any]) -> Callable[..., Any]:
    def method(reading: Reading, *others: Any) -> Any:
        return _refuse_the_time() if _model_is_asking(sys._getframe(1)) else decide(reading, *others)

    return method


class Reading(float):
    """A time, or a number that is computed from one. In a trace, nothing may be decided by it."""

    def __round__(self, digits: Any = None) -> Any:
        return Reading(super().__round__(digits))


for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "floordiv", "mod", "neg", "abs"):
    setattr(Reading, f"__{_name}__", _arithmetic(getattr(float, f"__{_name}__")))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "bool", "int", "floor", "ceil", "trunc"):
    setattr(Reading, f"__{_name}__", _decision(getattr(float, f"__{_name}__")))


def _model_is_asking(frame: types.FrameType) -> bool:
    """A module that `forward` imports does its work once, and not in each call."""
    if not getattr(_thread, "traces", False) or not is_users(frame):
        return False
    return all(outer.f_code.co_name != "<module>" or outer in _thread.outer for outer in user_frames())


class OutsideWorld:
    """Watches the clock and the files during the calls of `forward` in one trace."""

    def __init__(self) -> None:
        self._read: set[str] = set()

    def install(self, patches: Patches) -> None:
        patches.callback(vars(_thread).update, {"traces": False, **vars(_thread)})
        _thread.traces = True
        _thread.outer = list(user_frames())
        for target in CLOCKS:
            _wrap(patches, target, _read_clock)
        for target, count in CALENDARS.items():
            _wrap(patches, target, _calendar(count))
        for target in OPENERS:
            _wrap(patches, target, self._open)

    def _open(self, original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        caller: Any = sys._getframe(2)
        while str(caller.f_globals.get("__name__")).startswith(("pathlib", "numpy.")):
            caller = caller.f_back
        if isinstance(file, (str, os.PathLike)) and _model_is_asking(caller):
            path = os.path.abspath(file)
            if "r" in mode or "+" in mode:
                self._read.add(path)
            if path in self._read and not set(mode).isdisjoint("wax+"):
                raise refusal(
                    f"writes the file {os.path.basename(path)!r}, which the model also reads, so its calls depend on "
                    "each other",
                    "Keep that state in a buffer of fixed shape (register_buffer), or pass it as an input.",
                )
        return original(file, mode, *args, **kwargs)


def _wrap(patches: Patches, target: Any, wrapper: Callable[..., Any]) -> None:
    """A class that is defined meanwhile may keep the function, which must then not become its method."""
    patches.wrap(target, wrapper)
    patches.set(target, staticmethod(getattr(*target)))


def _read_clock(original: Callable[..., Any], *args: Any) -> Any:
    return Reading(original(*args)) if _model_is_asking(sys._getframe(2)) else original(*args)


def _calendar(count: int) -> Callable[..., Any]:
    def read(original: Callable[..., Any], *args: Any) -> Any:
        is_now = len(args) == count or Reading in map(type, args)
        return _refuse_the_time() if is_now and _model_is_asking(sys._getframe(2)) else original(*args)

    return read


class _LikeItsBase(type):
    """The metaclass of a class whose instances are those of its base."""

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.__bases__[0])


def _without_the_present(kind: type) -> type:
    """A subclass of a `datetime` class that refuses to tell the model the time.

    The class itself cannot be patched, so this replaces it among the globals of the model's code.
    """

    def guarded(name: str) -> Any:
        def read(*args: Any, **kwargs: Any) -> Any:
            return _refuse_the_time() if _model_is_asking(sys._getframe(1)) else getattr(kind, name)(*args, **kwargs)

        return staticmethod(read)

    return _LikeItsBase(kind.__name__, (kind,), {name: guarded(name) for name in CALENDAR_METHODS & set(dir(kind))})


_CLASSES = {kind.__name__: _without_the_present(kind) for kind in (datetime.date, datetime.datetime)}
CALENDAR_STAND_INS: list[tuple[Any, Any]] = [
    *((getattr(datetime, name), stand_in) for name, stand_in in _CLASSES.items()),
    (datetime, types.SimpleNamespace(**vars(datetime) | _CLASSES)),
]
"""The objects of `datetime` that can read the clock, each with what the model's code gets in its place."""
