"""Calls the user's functions in place of operators and of libraries' functions, while a model is compiled."""

from __future__ import annotations

import contextlib
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, resolve_name

from kl_core import UsageError, logger
from kl_trace._compat.native_functions import names_of
from kl_trace._compat.patches import Patches
from kl_trace._compat.torch_api import OpOverload, operator_behind
from kl_trace._compat.triton_api import KernelInterface

_FORM = "Write replacements={library.function: yours}, with the functions themselves. A method goes as Class.method."


@dataclass
class _Replacement:
    """One function of the user's, which runs in place of the one called `name`."""

    name: str
    function: Callable[..., Any]
    was_called: bool = False
    is_running: bool = False

    def call(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call the user's function. If that calls the function that it replaces, it gets `original`."""
        if self.is_running:
            return original(*args, **kwargs)
        self.was_called = self.is_running = True
        try:
            return self.function(*args, **kwargs)
        finally:
            self.is_running = False


class _Operators(TorchFunctionMode):
    """The function mode that calls replacements in place of PyTorch's functions and operators."""

    def __init__(self, replacements: Mapping[Any, _Replacement]) -> None:
        super().__init__()
        self._replacements = replacements

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = self._replacements.get(func) or self._replacements.get(getattr(func, "overloadpacket", None))
        if found is None or found.is_running:
            return func(*args, **(kwargs or {}))
        with self:
            return found.call(func, *args, **(kwargs or {}))


class Replacements:
    """The argument `replacements` of `compile`, checked.

    `given` maps each function to the one that is compiled in its place.
    """

    def __init__(self, given: Any = None) -> None:
        if given is not None and not isinstance(given, Mapping):
            raise UsageError(f"replacements is a {type(given).__name__}.", _FORM)
        self._operators: dict[Any, _Replacement] = {}
        self._functions: dict[Any, _Replacement] = {}
        for key, function in (given or {}).items():
            key = _callee(key)
            operator = resolve_name(key)
            name = operator or f"{getattr(key, '__module__', None)}.{getattr(key, '__qualname__', type(key).__name__)}"
            if not callable(function) or isinstance(function, KernelInterface):
                raise UsageError(f"The replacement for {name} is {function!r:.60}, which cannot be called.", _FORM)
            table = self._operators if operator else self._functions
            table[key] = _Replacement(name, function)

    @property
    def names(self) -> list[str]:
        return sorted(one.name for one in (*self._operators.values(), *self._functions.values()))

    @contextlib.contextmanager
    def of_functions(self, model: torch.nn.Module) -> Iterator[None]:
        """Replace the functions that are not PyTorch's, in this thread.

        Enter this once around all traces. A trace would take a patch made inside it for a change of Python state.
        """
        with Patches() as patches:
            for function, replacement in self._functions.items():
                if inspect.isfunction(function):
                    patches.wrap_function(function, replacement.call)
                else:
                    for target, _ in names_of([function], model.modules()):
                        patches.wrap(target, replacement.call)
            yield
        for one in (*self._operators.values(), *self._functions.values()):
            if not one.was_called:
                logger.warning("The model never called %s, so its replacement is not used.", one.name)

    def of_operators(self) -> contextlib.AbstractContextManager[Any]:
        """Replace PyTorch's functions and operators.

        Enter this around one call of the model only, since the tracer itself needs the originals.
        """
        return _Operators(self._operators) if self._operators else contextlib.nullcontext()


def _callee(key: Any) -> Any:
    """The object by which we recognise a call of `key`. An operator with one overload may be called by either name."""
    key = operator_behind(key)
    if isinstance(key, OpOverload) and len(key.overloadpacket.overloads()) == 1:
        return key.overloadpacket
    is_function = callable(key) and not isinstance(key, (type, types.MethodType, torch.nn.Module, KernelInterface))
    if not is_function:
        raise UsageError(f"replacements has the key {key!r:.60}, which is no function or operator.", _FORM)
    return key
