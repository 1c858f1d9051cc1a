"""Writes down all that a module's `forward` may depend on, apart from the values of its weights."""

from __future__ import annotations

import collections
import dis
import functools
import gc
import hashlib
import inspect
import itertools
import types
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from kl_core import plain_tensors, tensor_bytes
from kl_trace._capture.python_state import contents
from kl_trace._capture.python_state.snapshot import names_in
from kl_trace._compat.change_marks import BOOKKEEPING, GLOBAL_HOOKS, storage_address
from kl_trace._compat.subclasses import is_wrapper
from kl_trace._example.origin import is_installed_file, is_users_namespace

# A larger container or array is taken for data that the module only holds, and is not looked into.
MAX_ITEMS = 10_000
_VALUES = (str, bytes, int, float, complex, range, types.NoneType, np.generic, torch.dtype, torch.device, torch.Size)
_ALL_IN_PARTS = (*contents.CONTAINERS, tuple, frozenset, types.CellType, types.MethodType, functools.partial)


class Survey:
    """A description of the Python objects and the tensors that a module reaches.

    - `facts`: what each object is, under its label. Two surveys with equal facts compile alike.
    - `weights`: the tensors of the `state_dict`. `others` are all other tensors, whose values are among the facts.
    - `dicts`: the dicts that were looked into. `holders` are the other mutable objects among those, such as lists.
    - `globals`: each global that the user's own code names, as its namespace, its name and its value.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        listed = plain_tensors(module.state_dict(keep_vars=True))
        self.weights = {name: tensor for name, tensor in listed if torch.is_tensor(tensor) and _has_memory(tensor)}
        self.others: list[torch.Tensor] = []
        self.facts: list[tuple[str, Any]] = []
        self.dicts: list[dict[Any, Any]] = []
        self.holders: list[Any] = []
        self.globals: list[tuple[dict[str, Any], str, Any]] = []
        self._named = set(map(id, self.weights.values()))
        # Holding each object keeps its id from going to another.
        self._seen: dict[int, tuple[Any, str]] = {}
        self._storages: dict[int, str] = {}
        self._named_globals: set[tuple[int, str]] = set()
        self._names = {"forward", "__call__", "__getitem__", "__iter__", "__enter__", "__exit__"}
        # The members of classes that no code has named so far, by their names.
        self._waiting: dict[str, list[tuple[str, Any]]] = collections.defaultdict(list)
        self._queue: collections.deque[tuple[str, Any]] = collections.deque([("", module)])
        self._queue += (("a hook for all modules", hooks) for hooks in GLOBAL_HOOKS)
        while self._queue:
            label, value = self._queue.popleft()
            self.facts.append((label, self._describe(label, value)))

    def difference(self, earlier: Survey) -> str | None:
        """The label of the first thing that is not as in an earlier survey, or None."""
        for now, before in itertools.zip_longest(self.facts, earlier.facts):
            if now != before:
                return str((now or before)[0]).lstrip(".") or "the module"
        return None

    def _describe(self, label: str, value: Any) -> Any:
        """The fact for one object. Those that it leads to are queued."""
        kind = type(value)
        if issubclass(kind, _VALUES):
            return kind, repr(value)
        if id(value) in self._seen and kind is not tuple:  # Python may or may not share two equal tuples.
            return "the same as", self._seen[id(value)][1]
        self._seen[id(value)] = value, label
        if issubclass(kind, torch.Tensor):
            return self._tensor(label, value)
        if issubclass(kind, type):
            return self._class(value)
        if kind is types.FunctionType:
            return self._function(label, value)
        if issubclass(kind, torch.nn.Module):
            self._add_attributes(label, value)
            self._queue.append((kind.__name__, kind))
        elif _is_transparent(value):
            self._add_contents(label, value)
        else:
            return id(value)
        return kind

    def _add_attributes(self, label: str, owner: Any) -> None:
        """Queue an object's attributes. They are sorted, so that the order in which they were set does not count."""
        self.dicts.append(table := vars(owner))
        self._queue += ((_join(label, name), table[name]) for name in sorted(table.keys() - BOOKKEEPING))

    def _add_contents(self, label: str, value: Any) -> None:
        if (items := contents.read(value)) is not None:
            (self.dicts if isinstance(value, dict) else self.holders).append(value)
            self._queue += ((_join(label, key), item) for key, item in items)
        self._queue += ((_join(label, key), part) for key, part in contents.parts(value))
        self._queue.append((type(value).__name__, type(value)))

    def _tensor(self, label: str, tensor: torch.Tensor) -> Any:
        if is_wrapper(type(tensor)):
            self._add_attributes(label, tensor)
            return type(tensor), tensor.dtype, tensor.shape
        if not _has_memory(tensor):
            return id(tensor)
        sharer = self._storages.setdefault(storage_address(tensor), label)
        form = (type(tensor), tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.storage_offset())
        if id(tensor) in self._named:
            return sharer, form
        self.others.append(tensor)
        return sharer, form, hashlib.sha256(tensor_bytes(tensor).data).digest()

    def _class(self, kind: type) -> Any:
        """The fact for a class: its identity and those of its methods. A method is surveyed once some code names it."""
        if not contents.is_written_in_python(kind) or (contents.is_opaque(kind) and not hasattr(kind, "forward")):
            return id(kind)
        (table,) = gc.get_referents(vars(kind))
        self.dicts.append(table)
        self._queue += ((base.__name__, base) for base in kind.__bases__)
        methods = []
        for name, item in list(table.items()):
            if type(item) in (staticmethod, classmethod, property):
                item = item.fget if isinstance(item, property) else item.__func__
            if callable(item):
                methods.append((name, _Identity(item)))
            if type(item) is types.FunctionType or not (name.startswith("__") or callable(item)):
                self._waiting[name].append((f"{kind.__name__}.{name}", item))
        self._note_names(self._names.intersection(table))
        return id(kind), methods

    def _note_names(self, names: Iterable[str]) -> None:
        """Queue the class members with these names, since code that may run mentions them.

        For example, once `forward` mentions `self.scale`, the member `scale` of every surveyed class is surveyed too.
        """
        for name in sorted(names):
            self._names.add(name)
            for label, item in self._waiting.pop(name, ()):
                if type(item) is not types.FunctionType or _is_own(inspect.unwrap(item)):
                    self._queue.append((label, item))
                else:  # An installed package's method may call one of the user's.
                    self._note_names(names_in(getattr(inspect.unwrap(item), "__code__", item.__code__)))

    def _function(self, label: str, function: types.FunctionType) -> Any:
        self._queue += ((_join(label, key), part) for key, part in contents.parts(function))
        code = function.__code__
        self._note_names(names_in(code))
        places = [(function.__globals__, _globals_in(code))] if _is_own(function) else []
        for namespace, names in places:
            for name in sorted(names & namespace.keys()):
                value = namespace[name]
                if isinstance(value, types.ModuleType) and _is_own(value):  # As in `config.scale`.
                    if all(vars(value) is not other for other, _ in places[1:]):
                        places.append((vars(value), names_in(code)))
                elif (id(namespace), name) not in self._named_globals:
                    self._named_globals.add((id(namespace), name))
                    self.globals.append((namespace, name, value))
                    self._queue.append((f"the global {name}", value))
        return _Identity(code)


class _Identity:
    """A fact that equals another only if both are about one object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


@functools.lru_cache(8192)
def _globals_in(code: types.CodeType) -> frozenset[str]:
    """The globals that `code` and its inner functions load."""
    own = frozenset(step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    return own.union(*(_globals_in(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)))


def _has_memory(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_meta and not torch.nn.parameter.is_lazy(tensor)


def _is_own(code: Any) -> bool:
    """Whether a function or a Python module is the user's own, and not an installed package's."""
    namespace = vars(code) if isinstance(code, types.ModuleType) else getattr(code, "__globals__", None)
    if namespace is None:
        return False
    file = namespace.get("__file__") or ""
    is_built_in = not file and getattr(namespace.get("__spec__"), "origin", None) in ("built-in", "frozen")
    return not is_built_in and is_users_namespace(namespace, file) and not is_installed_file(file)


def _is_transparent(value: Any) -> bool:
    """Whether an object's items and parts say all about it. Any other object is known only by its identity."""
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return bool(value.size <= MAX_ITEMS and value.flags.writeable)
    if issubclass(kind, _ALL_IN_PARTS):
        sized: Any = next((base for base in (*contents.CONTAINERS, tuple, frozenset) if issubclass(kind, base)), None)
        return sized is None or sized.__len__(value) <= MAX_ITEMS
    if kind is types.SimpleNamespace:
        return True
    return all(map(contents.is_written_in_python, kind.__mro__[:-1])) and not contents.is_opaque(kind)


def _join(label: str, key: Any) -> str:
    """The label of an object's item, as a user would write it."""
    if key is None or (isinstance(key, str) and key in ("_parameters", "_buffers", "_modules")):
        return label
    return f"{label}.{key if isinstance(key, (*_VALUES, tuple)) else id(key)!s}"
