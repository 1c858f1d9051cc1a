"""What a kernel's code depends on, read anew each time.

Triton hashes a kernel once, with the helpers and the globals that it has at that moment.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import types
import weakref
from collections.abc import Iterator
from typing import Any

from kl_trace._compat.triton_api import JITCallable, tl

_ABSENT = object()
_last_keys: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


@functools.lru_cache(4096)
def _dotted_names(source: str) -> list[tuple[str, ...]]:
    """Each name in the source, and each chain of attributes on one. `tl.load` gives `("tl", "load")` and `("tl",)`."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name):
            found.add((node.id, *attributes))
    return sorted(found)


def _is_tritons(value: Any) -> bool:
    name = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", "")
    return isinstance(name, str) and name.partition(".")[0] == "triton"


def _captured(function: JITCallable) -> Iterator[tuple[str, Any]]:
    """The values that the source of a `@triton.jit` function takes from outside."""
    python = function.fn
    cells = dict(zip(python.__code__.co_freevars, python.__closure__ or (), strict=True))
    for name, *attributes in _dotted_names(function.src):
        if name in function.signature.parameters:
            continue
        value = cells[name].cell_contents if name in cells else python.__globals__.get(name, _ABSENT)
        if name in python.__code__.co_varnames and not isinstance(value, (tl.constexpr, JITCallable)):
            continue  # A local variable, which hides whatever else the module calls so.
        if value is _ABSENT or (isinstance(value, types.ModuleType) and _is_tritons(value)):
            continue
        for attribute in attributes:
            value = getattr(value, attribute, None)
        yield ".".join([name, *attributes]), value
    for name, parameter in function.signature.parameters.items():
        if parameter.default is not parameter.empty:
            yield name, parameter.default


def _describe(value: Any, functions: list[Any]) -> Any:
    """Plain data for `value`. A function goes by its position in `functions`, which it joins."""
    if isinstance(value, tl.constexpr):
        return _describe(value.value, functions)
    if isinstance(value, JITCallable) and not _is_tritons(value):
        if not any(value is known for known in functions):
            functions.append(value)
        return "function", next(at for at, known in enumerate(functions) if known is value)
    if isinstance(value, (tuple, list)):
        return [_describe(item, functions) for item in value]
    if isinstance(value, dict):
        return [_describe(item, functions) for item in value.items()]
    if getattr(value, "__triton_aggregate__", False):
        return _describe(list(getattr(value, "hash_attrs", ())), functions)
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, (type, types.FunctionType, JITCallable)):
        return value.__module__, value.__name__
    kind: Any = type(value)
    return kind.__name__ if kind.__repr__ is object.__repr__ else repr(value)


def dependencies(kernel: JITCallable) -> tuple[str, list[Any]]:
    """A digest of the kernel's source with all that it captures, and the kernel with its helpers."""
    functions = [kernel]
    parts = []
    for function in functions:  # `_describe` appends the helpers that it meets.
        captured = [(name, _describe(value, functions)) for name, value in _captured(function)]
        parts.append((function.__module__, function.src, getattr(function, "noinline", None), captured))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24], functions


def content_key(kernel: JITCallable) -> str:
    """A digest of a kernel's source, with the helpers and the globals that it uses now."""
    return dependencies(kernel)[0]


def refresh(kernel: JITCallable) -> str:
    """Have Triton forget what it holds of an earlier form of `kernel`, and return the `content_key`.

    Otherwise an eager launch runs the old code, or stores the new code on disk under the old code's hash.
    """
    key, functions = dependencies(kernel)
    before = _last_keys.get(kernel.fn)
    if before != key and (before is not None or any(map(_saw_other_globals, functions))):
        for function in functions:
            function.hash = None
            function.used_global_vals = {}
            getattr(function, "device_caches", {}).clear()
    _last_keys[kernel.fn] = key
    return key


def _saw_other_globals(function: JITCallable) -> bool:
    """Whether a constexpr has changed since Triton hashed the function."""
    return any(
        isinstance(value, tl.constexpr) and repr(scope.get(name)) != repr(value)
        for (name, _), (value, scope) in function.used_global_vals.items()
    )
