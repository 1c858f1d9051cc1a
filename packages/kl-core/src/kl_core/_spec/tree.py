"""The nesting of a model's arguments and results."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from kl_core._errors import InputError
from kl_core._spec.classes import as_dataclass, as_pytree, loaded_class, pytree_node

Plain = None | bool | int | float | str


class Record(dict[Any, Any]):
    """A dict whose items are attributes too. It stands for a returned object whose class is not loaded."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


@functools.cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return collections.namedtuple("Result", fields, rename=True)


@dataclass(frozen=True)
class Tree:
    """A container with `children` (and `keys`), or a leaf.

    There are three kinds of leaf:

    - "tensor": its `value` is its position among the inputs or the results.
    - "input": a result that is one of the caller's own tensors.
    - "constant": a `value` that was fixed when compiling.

    `class_name` names the class of a dataclass, a named tuple or a registered pytree, as "module:name". A pytree also
    has a `context`: the `repr` of what it holds beside its children. A result is `on_host` if a module on a GPU
    returned it on the CPU.
    """

    kind: Literal["tensor", "input", "constant", "tuple", "list", "namedtuple", "dict", "record"]
    value: Plain = None
    children: tuple[Tree, ...] = ()
    keys: tuple[str | int, ...] = ()
    class_name: str = ""
    context: str | None = None
    on_host: bool = False

    def __post_init__(self) -> None:
        keyed = self.kind in ("namedtuple", "dict", "record")
        if len(self.keys) != (len(self.children) if keyed else 0):
            raise ValueError(f"a {self.kind} has {len(self.keys)} keys for {len(self.children)} items")
        if self.kind in ("tensor", "input") and (type(self.value) is not int or self.value < 0):
            raise ValueError("a tensor leaf has no position")

    def positions(self, kind: str = "tensor") -> list[int]:
        """The values of the leaves of this kind, in order."""
        if self.kind == kind:
            return [int(self.value or 0)]
        return [position for child in self.children for position in child.positions(kind)]

    def host_positions(self) -> set[int]:
        """The positions of the results that are `on_host`."""
        own = self.positions() if self.on_host else ()
        return set(own).union(*(child.host_positions() for child in self.children))

    def build(self, tensors: Sequence[Any], inputs: Sequence[Any] = ()) -> Any:
        kind = self.kind
        if kind == "tensor":
            return tensors[self.value]  # type: ignore[index]
        if kind == "input":
            return inputs[self.value]  # type: ignore[index]
        if kind == "constant":
            return self.value
        return self.holding([child.build(tensors, inputs) for child in self.children])

    def holding(self, items: list[Any]) -> Any:
        """This container with these items, in the user's class if that is loaded."""
        kind = self.kind
        if self.class_name and (own := self._in_own_class(items)) is not None:
            return own
        if kind == "tuple":
            return tuple(items)
        if kind == "list":
            return items
        if kind == "namedtuple":
            return _named_tuple(tuple(map(str, self.keys)))(*items)
        mapping = dict if kind == "dict" else Record
        return mapping(zip(self.keys, items, strict=True))

    def _in_own_class(self, items: list[Any]) -> Any:
        own = loaded_class(self.class_name)
        if own is None:
            return None
        if self.context is not None:
            return as_pytree(own, items, self.context)
        if self.kind == "namedtuple":
            fits = issubclass(own, tuple) and getattr(own, "_fields", None) == self.keys
            return tuple.__new__(own, items) if fits else None
        return as_dataclass(own, dict(zip(self.keys, items, strict=True)))

    def _unpacked(self, given: Any, where: str) -> Any:
        """Turn an object of the user's class into a dict or a list. Anything else is left as it is."""
        if self.context is not None and (node := pytree_node(type(given))) is not None:
            children, context = node.flatten_fn(given)
            if repr(context) != self.context:
                raise InputError(
                    f"{where} held {self.context} when the model was compiled, but {context!r} came.",
                    "What a pytree holds beside its children is fixed. Pass that value, or compile again.",
                )
            given = list(children)
        elif dataclasses.is_dataclass(given) and not isinstance(given, (Mapping, type)):
            return {field.name: getattr(given, field.name) for field in dataclasses.fields(given)}
        if self.kind in ("dict", "record") and isinstance(given, (tuple, list)) and len(given) == len(self.keys):
            return dict(zip(self.keys, given, strict=True))
        return given

    def flatten(self, given: Any, where: str) -> list[Any]:
        """The tensors of `given`, which must be nested as this tree is and repeat its constants."""
        if self.kind == "tensor":
            return [given]
        if self.kind == "constant":
            if type(given) is not type(self.value) or repr(given) != repr(self.value):
                came = repr(given) if isinstance(given, Plain) else f"a {type(given).__name__}"
                raise InputError(
                    f"{where} was {self.value!r} when the model was compiled, but {came} came.",
                    "Arguments that are not tensors are fixed. Pass that value, or compile again.",
                )
            return []
        if self.class_name:
            given = self._unpacked(given, where)
        keys: Sequence[Any]
        if self.kind in ("dict", "record"):
            keys = self.keys
            if not isinstance(given, Mapping) or set(given) != set(keys):
                came = f"the keys {list(given)}" if isinstance(given, Mapping) else type(given).__name__
                raise _mismatch(where, f"the keys {list(keys)}", came)
        else:
            keys = range(len(self.children))
            if not isinstance(given, (tuple, list)) or len(given) != len(keys):
                came = str(len(given)) if isinstance(given, (tuple, list)) else type(given).__name__
                noun = "item" if len(keys) == 1 else "items"
                raise _mismatch(where, f"{len(keys)} {noun}", came)
        return [
            tensor
            for key, child in zip(keys, self.children, strict=True)
            for tensor in child.flatten(given[key], f"{where}[{key!r}]")
        ]


def _mismatch(where: str, expected: str, came: str) -> InputError:
    return InputError(
        f"{where}: expected {expected}, got {came}.",
        "Pass the arguments as they were nested in the example given to compile.",
    )
