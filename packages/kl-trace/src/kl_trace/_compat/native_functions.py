"""Finds the names that native functions go by. Such code cannot be rerouted, so each name is rebound instead."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable
from typing import Any

from kl_trace._compat.patches import PatchTarget


def names_of(functions: Iterable[Any], others: Iterable[Any]) -> list[tuple[PatchTarget, Any]]:
    """Each attribute of an imported module, or of `others`, that is one of `functions`, with that function."""
    wanted = set(map(id, functions))
    imported = [module for module in list(sys.modules.values()) if issubclass(type(module), types.ModuleType)]
    scopes = [(owner, object.__getattribute__(owner, "__dict__")) for owner in (*others, *imported)]  # Loads nothing.
    return [
        (PatchTarget(owner, name), value)
        for owner, scope in {id(scope): (owner, scope) for owner, scope in scopes}.values()
        if not wanted.isdisjoint(map(id, list(scope.values())))
        for name, value in list(scope.items())
        if id(value) in wanted
    ]
