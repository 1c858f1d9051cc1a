"""Replaces attributes of other libraries for a while."""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from kl_core import holding_ctrl_c

_ABSENT = object()


class PatchTarget(NamedTuple):
    """An attribute that can be patched."""

    owner: Any
    name: str


WORLD = threading.RLock()
"""The lock that a thread holds while it traces or interprets, since both patch Triton for the whole process."""

_OBSERVING = threading.Lock()
# For each observed attribute, by its owner and name: the original function, and its observers.
_observed: dict[tuple[Any, str], tuple[Any, list[Callable[..., None]]]] = {}


def _restore(target: PatchTarget, before: Any) -> None:
    if before is not _ABSENT:
        setattr(target.owner, target.name, before)
    elif target.name in vars(target.owner):
        delattr(target.owner, target.name)


def _stop_observing(owner: Any, name: str, observer: Callable[..., None]) -> None:
    with _OBSERVING:
        original, observers = _observed[owner, name]
        observers.remove(observer)
        if not observers:
            setattr(owner, name, original)
            del _observed[owner, name]


@functools.cache
def _rerouting_code(cells: int) -> types.CodeType:
    """Code that passes every call on to its `_route` argument.

    The code takes the place of another function's code. So it names no global, and it has as many free variables as
    that function has `cells`. The branch that is never taken is what mentions them.
    """
    names = "".join(f"_{number}, " for number in range(cells))
    source = f"lambda {names}: lambda *args, _route, **kwargs: _route(*args, **kwargs) if True else ({names})"
    code: types.CodeType = eval(compile(source, "<frozen reroute>", "eval"))(*range(cells)).__code__
    return code


class Patches(contextlib.ExitStack):
    """A stack of patches. Leaving it undoes them all."""

    def __exit__(self, *error: Any) -> bool | None:
        with holding_ctrl_c():
            return super().__exit__(*error)

    def set(self, target: PatchTarget, value: Any) -> None:
        """Give the attribute this value, for every thread."""
        owner, name = target
        before = vars(owner).get(name, _ABSENT)
        # The undo is registered first, since a Ctrl-C may come between these two lines.
        self.callback(_restore, target, before)
        setattr(owner, name, value)

    def observe(self, target: PatchTarget, observer: Callable[..., None]) -> None:
        """Show `observer` the arguments of each call, in any thread. Threads may stop observing in any order."""
        owner, name = target
        with _OBSERVING:
            if (owner, name) not in _observed:
                original = vars(owner)[name]
                observers: list[Callable[..., None]] = []

                @functools.wraps(original)
                def patched(*args: Any, **kwargs: Any) -> Any:
                    for each in tuple(observers):
                        each(*args, **kwargs)
                    return original(*args, **kwargs)

                _observed[owner, name] = original, observers
                setattr(owner, name, patched)
            _observed[owner, name][1].append(observer)
        self.callback(_stop_observing, owner, name, observer)

    def set_class_property(self, owner: type, getter: Callable[[Any], type]) -> None:
        """Make `instance.__class__` give `getter(instance)`, for each instance of `owner`.

        The property goes straight into the dict of `owner`, since `setattr` would change the class of `owner` itself.
        """
        (attributes,) = gc.get_referents(vars(owner))

        def announce() -> None:
            """Make Python drop what it has cached about the class, as any assignment to the class does."""
            owner.__doc__ = owner.__doc__

        if "__class__" not in attributes:
            attributes["__class__"] = property(getter, vars(object)["__class__"].__set__)
            announce()
            # Python's caches borrow the property, so it must outlive them.
            self.callback(lambda kept: announce(), attributes["__class__"])
            self.callback(attributes.pop, "__class__")

    def reroute(self, function: Any, replacement: Callable[..., Any]) -> None:
        """Send this thread's calls of a Python function to `replacement`, under whatever name it was imported."""
        self.wrap_function(function, lambda _, /, *args, **kwargs: replacement(*args, **kwargs))

    def wrap_function(self, function: Any, wrapper: Callable[..., Any]) -> None:
        """As `reroute`, but the calls go to `wrapper(original, ...)`."""
        code = function.__code__
        cells = function.__closure__
        original = types.FunctionType(code, function.__globals__, None, function.__defaults__, cells)
        original.__kwdefaults__ = function.__kwdefaults__
        thread = threading.get_ident()

        def route(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if threading.get_ident() == thread else original(*args, **kwargs)

        self.callback(setattr, function, "__kwdefaults__", original.__kwdefaults__)
        function.__kwdefaults__ = {**(original.__kwdefaults__ or {}), "_route": route}
        self.callback(setattr, function, "__code__", original.__code__)
        function.__code__ = _rerouting_code(len(cells or ()))

    def wrap(self, target: PatchTarget, wrapper: Callable[..., Any]) -> None:
        """Send this thread's calls of the attribute to `wrapper(original, ...)`.

        Other threads call the original. So does code that keeps the patched function after the patch is undone.
        """
        original = getattr(target.owner, target.name)
        thread = [threading.get_ident()]

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() in thread:
                return wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        self.set(target, patched)
        self.callback(thread.clear)
