"""Takes apart and rebuilds the containers that a model's arguments and results come in."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from kl_core import TraceError, Tree, class_name, fill_dataclass, pytree_node


@dataclass(frozen=True)
class Container:
    """A tuple, list, mapping, dataclass or pytree node, taken apart.

    `items` maps each key, or each position, to its item. `rebuild` makes a container of the same class that holds
    other items. `class_name` and `context` mean what they mean in `Tree`.
    """

    kind: Literal["tuple", "list", "namedtuple", "dict", "record"]
    items: dict[Any, Any]
    rebuild: Callable[[Sequence[Any]], Any]
    class_name: str = ""
    context: str | None = None


def container_of(value: Any) -> Container | None:
    """Take `value` apart. The result is None for a tensor, a constant, or an object of a class that we do not know."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _dataclass(value)
    plain = _plain(value)
    node = pytree_node(type(value))
    if node is None:
        return plain
    children, context = node.flatten_fn(value)
    keys = _attribute_names(node, value)
    registered = Container(
        kind="record" if keys else "tuple",
        items=dict(zip(keys or range(len(children)), children, strict=True)),
        rebuild=lambda items: node.unflatten_fn(list(items), context),
        class_name=class_name(type(value)),
        context=repr(context),
    )
    if plain is None:
        return registered
    # The class is both a registered pytree and a dict, tuple or list. Its registration counts only if it lists the
    # same items in the same order.
    if len(children) == len(plain.items) and all(map(operator.is_, children, plain.items.values())):
        return dataclasses.replace(registered, kind=plain.kind, items=plain.items)
    return plain


def other_attributes(value: Any) -> list[str]:
    """The names of the attributes that a dataclass instance has beside its fields."""
    known = {"__orig_class__", *(field.name for field in dataclasses.fields(value))}
    return [name for name in getattr(value, "__dict__", ()) if name not in known]


def _dataclass(value: Any) -> Container:
    kind = value.__class__
    fields = dataclasses.fields(value)
    items = dict(value) if isinstance(value, Mapping) else {field.name: getattr(value, field.name) for field in fields}
    return Container(
        kind="record",
        items=items,
        rebuild=lambda new: fill_dataclass(kind, dict(zip(items, new, strict=True))),
        class_name="" if other_attributes(value) else class_name(kind),
    )


def _plain(value: Any) -> Container | None:
    kind = type(value)
    if isinstance(value, Mapping) and all(type(key) in (str, int) for key in value):
        return Container("dict", dict(value), lambda items: dict(zip(value, items, strict=True)))
    if isinstance(value, tuple) and (fields := getattr(value, "_fields", getattr(value, "__match_args__", None))):
        items = dict(zip(fields, value, strict=True))
        return Container("namedtuple", items, getattr(kind, "_make", kind), class_name(kind))
    if isinstance(value, (tuple, list)):
        return Container("list" if isinstance(value, list) else "tuple", dict(enumerate(value)), kind)
    return None


def _attribute_names(node: Any, value: Any) -> list[str]:
    """The names that a registered pytree class gives its children. It is empty unless each has a name of its own."""
    entries = node.flatten_with_keys_fn(value)[0] if node.flatten_with_keys_fn else []
    names: list[Any] = [getattr(key, "name", getattr(key, "key", None)) for key, _ in entries]
    if all(type(name) is str for name in names) and len(set(names)) == len(names):
        return names
    return []


def tree_of(value: Any, label: str, leaf: Callable[[torch.Tensor, str], Tree]) -> Tree:
    """The structure of a nested value, as a bundle stores it.

    `leaf` is given each tensor in turn, with a label for it.
    """
    if isinstance(value, torch.Tensor):
        return leaf(value, label)
    if value is None or type(value) in (bool, int, float, str):
        return Tree("constant", value)
    if (container := container_of(value)) is None:
        raise TraceError(
            f"{label} is a {type(value).__name__}, which a compiled model can neither take nor return.",
            "Wrap the model so that it uses only tensors and plain constants, in tuples, lists, dicts, dataclasses "
            "and classes that are registered as pytrees.",
        )
    return Tree(
        container.kind,
        children=tuple(tree_of(item, f"{label}[{key!r}]", leaf) for key, item in container.items.items()),
        keys=() if container.kind in ("tuple", "list") else tuple(container.items),
        class_name=container.class_name,
        context=container.context,
    )
