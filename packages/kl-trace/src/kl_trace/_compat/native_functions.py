"""Finds the names that native functions are bound to.

`Patches.reroute` swaps a function's bytecode, and a native function has none. So each of its names is rebound instead.
"""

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
    scopes = {}
    for owner in (*others, *imported):
        scope = object.__getattribute__(owner, "__dict__")  # `vars` would make a lazy module load.
        scopes[id(scope)] = owner, scope
    found = []
    for owner, scope in scopes.values():
        if wanted.isdisjoint(map(id, list(scope.values()))):  # A fast way past the many modules that have none.
            continue
        for name, value in list(scope.items()):
            if id(value) in wanted:
                found.append((PatchTarget(owner, name), value))
    return found
