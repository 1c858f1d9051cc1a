"""`jit`, and the backend of `torch.compile` that is built on it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from kernel_lens._compile import compile
from kl_core import UsageError

_FROM_THE_CALL = ("model", "inputs", "kwargs", "methods")


def jit(model: Any, *, max_compiles: int = 16, **options: Any) -> Any:
    """Return a drop-in replacement for a module or function, which is compiled at its first call.

    The replacement never answers from a stale bundle:

    - An input with a new size is compiled again, with that axis dynamic.
    - A new value of an argument that is not a tensor, such as `causal=False`, gets a bundle of its own.
    - Changed weights are loaded into the bundles.
    - A module that has changed in any other way is compiled again.

    `options` are passed to `compile`, but `optimize` is True by default, since the purpose is speed.
    A call that would exceed `max_compiles` compiles in all raises a `UsageError`.
    The replacement's attribute `compiled` is the `CompiledModel` of the latest call.
    """
    parameters = inspect.signature(compile).parameters
    known = [name for name in parameters if name not in _FROM_THE_CALL]
    if unknown := options.keys() - known:
        raise UsageError(f"jit has no option {min(unknown)}=.", f"Use max_compiles, or any of {', '.join(known)}.")
    if type(max_compiles) is not int or max_compiles < 1:
        raise UsageError(f"max_compiles={max_compiles!r:.40} is not valid.", "Give a whole number from 1.")
    from kl_trace import stand_in_for

    defaults = {
        "name": f"jit.{getattr(model, '__name__', type(model).__name__)}",
        "dynamic_max": parameters["dynamic_max"].default,
        "optimize": True,
    }
    return stand_in_for(model, compile, defaults | options, max_compiles)


def torch_compile_backend(
    graph: Any, example_inputs: Any, *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="kernel_lens", options=...)` calls. The `options` are those of `jit`."""
    from kl_trace import from_dynamo

    if mode is not None:
        raise UsageError(f"The backend kernel_lens has no mode {mode!r}.", "Leave mode= out.")
    return from_dynamo(graph, lambda module: jit(module, **options or {}))
