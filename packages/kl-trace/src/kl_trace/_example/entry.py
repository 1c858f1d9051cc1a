"""Makes a module of whatever is compiled: a function, a bound method, or a method that is named."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kl_core import FORWARD, UsageError


class Entry(torch.nn.Module):
    """A module whose `forward` is `function`.

    `owner` is the module that `function` is a method of, if any. The entry lists the owner's submodules and weights
    as its own, so that they keep their names.
    """

    def __init__(self, function: Callable[..., Any], owner: torch.nn.Module | None) -> None:
        super().__init__()
        vars(self).update(forward=function, owner=owner)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        if self.owner is not None:
            yield from self.owner.named_modules(*args, **kwargs)  # type: ignore[union-attr]
        yield "", self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return {} if self.owner is None else self.owner.state_dict(*args, **kwargs)  # type: ignore[union-attr]


def entry_of(model: Any, method: str = FORWARD) -> torch.nn.Module:
    """A module whose `forward` is that method of `model`, which may also be a function or an exported program."""
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if isinstance(model, torch.nn.Module):
        if method == FORWARD:
            return model
        if not callable(function := getattr(model, method, None)):
            raise UsageError(
                f"The {type(model).__name__} has no method {method!r}.", "Use the name of a method or a submodule."
            )
        return Entry(function.forward if isinstance(function, torch.nn.Module) else function, model)
    if method != FORWARD:
        raise UsageError(f"Methods belong to a torch.nn.Module, and this is a {type(model).__name__}.", "Pass one.")
    if not (inspect.isroutine(model) or isinstance(model, functools.partial)):
        raise UsageError(
            f"Expected a torch.nn.Module, a function or a bound method, got a {type(model).__name__}.",
            "Wrap it in a module.",
        )
    try:
        inspect.signature(model)
    except ValueError:  # PyTorch's own functions have no signature.
        return Entry(lambda *inputs, **options: model(*inputs, **options), None)
    owner = getattr(model, "__self__", None)
    return Entry(model, owner if isinstance(owner, torch.nn.Module) else None)
