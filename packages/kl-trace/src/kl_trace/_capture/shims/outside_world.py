"""Refuses a model whose calls depend on the clock, on a random number from the host, or on a file that they write.

Reading the clock to print a duration is harmless, and so is reading a file that stays as it is.
"""

from __future__ import annotations

import datetime
import os
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, NoReturn

from kl_trace._compat.outside_world import CALENDARS, CLOCKS, OPENERS
from kl_trace._compat.patches import Patches
from kl_trace._compat.targets import HOST_DRAWS
from kl_trace._example.origin import is_users, refusal, user_frames

CALENDAR_METHODS = frozenset({"now", "today", "utcnow"})
_FLOAT_DRAWS = ("random", "uniform", "rand")
_thread = threading.local()


def _refuse_the_time() -> NoReturn:
    raise refusal(
        "depends on the time, and a graph would keep the time at which it was compiled",
        "Read the clock outside forward, and pass what follows from it as a tensor.",
    )


def _arithmetic(apply: Callable[..., Any]) -> Callable[..., Any]:
    def method(reading: Reading, *others: Any) -> Any:
        result = apply(reading, *others)
        if isinstance(result, tuple):  # From `divmod`.
            return tuple(map(Reading, result))
        return Reading(result) if type(result) is float else result

    return method


def _decision(decide: Callable[..., Any]) -> Callable[..., Any]:
    def method(reading: Reading, *others: Any) -> Any:
        if _model_is_asking(sys._getframe(1)):
            _refuse_the_time()
        return decide(reading, *others)

    return method


class Reading(float):
    """A time, or a number that is computed from one. In a trace, the model may print it, but not compare it."""

    def __round__(self, digits: Any = None) -> Any:
        return Reading(super().__round__(digits))


_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "divmod", "pow")
_ARITHMETIC = (*_BINARY, *(f"r{name}" for name in _BINARY), "neg", "pos", "abs")
_DECISIONS = ("eq", "ne", "lt", "le", "gt", "ge", "bool", "int", "floor", "ceil", "trunc")
_USES = (
    *_ARITHMETIC,
    *_DECISIONS,
    "float",
    "round",
    "hash",
    "repr",
    "format",
    "getattribute",
    "getitem",
    "len",
    "iter",
)
for _name in _ARITHMETIC:
    setattr(Reading, f"__{_name}__", _arithmetic(getattr(float, f"__{_name}__")))
for _name in _DECISIONS:
    setattr(Reading, f"__{_name}__", _decision(getattr(float, f"__{_name}__")))


def _model_is_asking(frame: types.FrameType) -> bool:
    """Whether `frame` runs the model's code in a trace.

    The top level of a module that `forward` imports does not count, since it runs once and not in each call.
    """
    if not getattr(_thread, "traces", False) or not is_users(frame):
        return False
    return all(outer.f_code.co_name != "<module>" or outer in _thread.outer for outer in user_frames())


class OutsideWorld:
    """Watches the clock, the random generators and the files during the calls of `forward` in one trace."""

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
        for target in HOST_DRAWS:
            patches.wrap(target, _draw)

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
    """As `patches.wrap`, but the patched function is a `staticmethod`.

    A class that is defined during the trace may keep it, as in `clock = time.time`, and it must not become a method.
    """
    patches.wrap(target, wrapper)
    patches.set(target, staticmethod(getattr(*target)))


def _read_clock(original: Callable[..., Any], *args: Any) -> Any:
    if _model_is_asking(sys._getframe(2)):
        return Reading(original(*args))
    return original(*args)


def _calendar(count: int) -> Callable[..., Any]:
    def read(original: Callable[..., Any], *args: Any) -> Any:
        is_now = len(args) == count or Reading in map(type, args)
        if is_now and _model_is_asking(sys._getframe(2)):
            _refuse_the_time()
        return original(*args)

    return read


def _draw(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Refuse a random number from the host. A float is refused only once it is used.

    Models with LayerDrop draw one for each layer, and look at it only in training.
    """
    if not is_users(sys._getframe(2)):
        return original(*args, **kwargs)
    error = refusal("draws a random number on the host", "Draw it with torch.rand, or pass it as a tensor input.")
    if original.__name__ not in _FLOAT_DRAWS:
        raise error

    def use(*_: Any) -> NoReturn:
        raise error

    return type("RandomNumber", (), {f"__{name}__": use for name in _USES})()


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
            if _model_is_asking(sys._getframe(1)):
                _refuse_the_time()
            return getattr(kind, name)(*args, **kwargs)

        return staticmethod(read)

    return _LikeItsBase(kind.__name__, (kind,), {name: guarded(name) for name in CALENDAR_METHODS & set(dir(kind))})


_CLASSES = {kind.__name__: _without_the_present(kind) for kind in (datetime.date, datetime.datetime)}
CALENDAR_STAND_INS: list[tuple[Any, Any]] = [
    *((getattr(datetime, name), stand_in) for name, stand_in in _CLASSES.items()),
    (datetime, types.SimpleNamespace(**vars(datetime) | _CLASSES)),
]
"""The objects of `datetime` that can read the clock, each with what the model's code gets in its place."""
