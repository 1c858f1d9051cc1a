"""The module that `kernel_lens.jit` returns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from kl_core import LoadedModel
from kl_trace._example.entry import entry_of
from kl_trace._jit.dispatcher import Dispatcher


class JitModule:
    """A mixin that sends calls to a compiled model. A stand-in's bases are this class and then the original's."""

    __slots__ = ("_dispatcher",)
    _dispatcher: Dispatcher

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher(args, kwargs)  # The hooks are the original's too, so they are compiled with it.

    @property
    def compiled(self) -> LoadedModel | None:
        """The model that served the latest call, with the present weights. None if the next call must compile."""
        return self._dispatcher.compiled

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Copy or pickle a stand-in as its original module and options. The new stand-in compiles its own bundles."""
        return stand_in_for, (self._dispatcher.module, *self._dispatcher.arguments)


def stand_in_for(model: Any, compile: Callable[..., LoadedModel], options: Mapping[str, Any], most: int) -> Any:
    """A module whose calls are compiled, and that is otherwise `model` itself.

    It is an instance of the original's class, and the two have one `__dict__`. So they share attributes, weights, hooks
    and submodules, and a pipeline that checks the class, loads an adapter or saves the weights sees no difference.
    """
    module = model._dispatcher.module if isinstance(model, JitModule) else entry_of(model)
    kind = type(module)

    @functools.wraps(kind.forward)  # Libraries read its signature.
    def forward(self: JitModule, *args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)

    members = {"__module__": kind.__module__, "__doc__": kind.__doc__, "forward": forward}
    stand_in: Any = object.__new__(type(kind.__name__, (JitModule, kind), members))
    object.__setattr__(stand_in, "__dict__", vars(module))
    object.__setattr__(stand_in, "_dispatcher", Dispatcher(module, compile, options, most))
    return stand_in
