"""Gives containers the user's own classes, where the process has them loaded.

A bundle holds only a class's name. Nothing is imported for it, and no constructor runs.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any


def class_name(kind: type) -> str:
    """A class as a bundle names it: `module:qualified.name`."""
    return f"{kind.__module__}:{kind.__qualname__}"


def loaded_class(name: str) -> type | None:
    """The class of that name, if this process has imported it."""
    module, _, path = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in path.split("."):
        if not isinstance(found, (type, types.ModuleType)):
            return None
        found = vars(found).get(part)  # getattr could make a lazy module import something.
    return found if isinstance(found, type) else None


def pytree_node(kind: type | None) -> Any:
    """How a class is registered with PyTorch's pytrees, or None. Python's own containers do not count."""
    pytree = sys.modules.get("torch.utils._pytree")
    return None if pytree is None or kind in pytree.BUILTIN_TYPES else pytree.SUPPORTED_NODES.get(kind)


def as_pytree(kind: type, children: Sequence[Any], context: str) -> Any:
    """An instance of a registered pytree class, or None if it is not registered here or `context` is no literal."""
    node = pytree_node(kind)
    try:
        literal = ast.literal_eval(context)
    except (ValueError, SyntaxError, TypeError):
        return None
    return None if node is None else node.unflatten_fn(children, literal)


def as_dataclass(kind: type, items: Mapping[Any, Any]) -> Any:
    """An instance of the dataclass `kind` with these fields, or None if the class has other fields.

    The instance can be indexed like a dict too: `result["logits"]` is `result.logits`.
    """
    if not dataclasses.is_dataclass(kind):
        return None
    names = {field.name for field in dataclasses.fields(kind)}
    if issubclass(kind, dict):  # Such a class may keep only the fields that are set as its items.
        fits = items.keys() <= names and all(hasattr(kind, name) for name in names - items.keys())
        return fill_dataclass(kind, items) if fits else None
    if items.keys() != names:
        return None
    keyed = _keyed_subclass(kind)
    return None if keyed is None else fill_dataclass(keyed, items)


def fill_dataclass(kind: type, items: Mapping[Any, Any]) -> Any:
    """An instance with these fields. They have been through `__post_init__` already, so it does not run."""
    made = dict.__new__(kind) if issubclass(kind, dict) else object.__new__(kind)
    for name, value in items.items():
        object.__setattr__(made, name, value)
        if isinstance(made, dict):
            made[name] = value
    return made


def _field_names(instance: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(instance)]


def _fields_of(instance: Any) -> dict[str, Any]:
    return {name: getattr(instance, name) for name in _field_names(instance)}


_KEY_ACCESS: dict[str, Any] = {
    "__getitem__": lambda self, key: _fields_of(self)[key],
    "__iter__": lambda self: iter(_field_names(self)),
    "__len__": lambda self: len(_field_names(self)),
    "keys": lambda self: _fields_of(self).keys(),
    "values": lambda self: _fields_of(self).values(),
    "items": lambda self: _fields_of(self).items(),
    "get": lambda self, key, default=None: _fields_of(self).get(key, default),
}


@functools.cache
def _keyed_subclass(kind: type) -> type | None:
    """A subclass of `kind` that can be indexed like a dict, and that compares, prints and pickles as `kind` does.

    The result is None if `kind` would notice the subclass, through `__init_subclass__`.
    """
    if any("__init_subclass__" in vars(base) for base in kind.__mro__ if base.__module__ not in ("builtins", "typing")):
        return None
    taken = {*dir(kind), *_field_names(kind)}
    members = {name: member for name, member in _KEY_ACCESS.items() if name not in taken} | {
        "__slots__": (),
        "__module__": kind.__module__,
        "__class__": property(lambda self: kind),
        "__reduce_ex__": lambda self, protocol: (_rebuild, (kind, _fields_of(self))),
    }
    keyed = type(kind.__name__, (kind,), members)
    if (node := pytree_node(kind)) is not None:
        sys.modules["torch.utils._pytree"].register_pytree_node(
            keyed, node.flatten_fn, node.unflatten_fn, flatten_with_keys_fn=node.flatten_with_keys_fn
        )
    return keyed


def _rebuild(kind: type, items: Mapping[Any, Any]) -> Any:
    return as_dataclass(kind, items)
