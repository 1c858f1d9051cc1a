"""Remembers the Python state that `forward` can reach, to see what it changes and to put that back."""

from __future__ import annotations

import collections
import enum
import functools
import gc
import operator
import os
import threading
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from kl_trace._capture.python_state import contents
from kl_trace._capture.python_state.contents import Items
from kl_trace._capture.shims.eager_types import EagerType
from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._compat.torch_api import FakeTensor, attribute_tables, without_function_modes
from kl_trace._example.origin import is_users_namespace, user_frames
from kl_trace._sizes.symbols import SYMBOLIC

# A global that the code names is watched whole. Any other is watched only to this depth, in containers of this size.
_NEARBY_DEPTH = 4
_NEARBY_ITEMS = 10_000
_MAX_LABEL = 1000
_ABSENT = object()
_PLAIN = (str, bytes, int, float, types.NoneType, types.ModuleType, *SYMBOLIC)
_EXACTLY_PLAIN = frozenset({*_PLAIN, bool}) - {types.ModuleType}
_KEY = operator.itemgetter(0)
_VALUE = operator.itemgetter(1)
_REPLACEABLE = (types.BuiltinFunctionType, types.GeneratorType, types.ModuleType, type)
# Methods that run though no code names them: `layer(x)` calls `__call__`, which calls `forward`.
_CALLED_UNNAMED = ("forward", "__call__", "__next__", "__iter__", "__getitem__", "__enter__", "__exit__")


class Reach(enum.IntEnum):
    """How `forward` gets to an object. A larger value is a closer tie to the model."""

    NEARBY = 0  # A global of a file whose code runs, but that code does not name it. It may be another thread's.
    NAMED = 1  # The code names it, as a global or in a closure.
    OWNED = 2  # The module holds it.


@dataclass
class _Saved:
    """The items that the object `holder` held when the snapshot was taken.

    - `names`: if `holder` has the globals of a Python module, those that the code names. Otherwise None.
    - `spare`: if `holder` is an iterator, a copy at the same position, where Python can make one.
    - `unsteady`: the keys that are put back even if the module does not own `holder`.
    """

    holder: Any
    items: Items
    label: str
    reach: Reach
    names: set[str] | None = None
    spare: Any = None
    unsteady: set[Any] = field(default_factory=set)

    def is_named(self, key: Any) -> bool:
        """Whether the code names this global. In any other holder, each key counts as named."""
        return self.names is None or key in self.names


@dataclass(frozen=True)
class Change:
    """One item of Python state that `forward` has changed.

    `container[key]` was `before`, and is `after`. If the item was added or removed, `resizes` is true, and the value
    that does not exist is None.
    """

    label: str
    before: Any
    after: Any
    container: Any
    key: Any
    reach: Reach
    resizes: bool

    def undo(self) -> None:
        _put_keys(self.container, {self.key: self.before})


@dataclass(frozen=True)
class Place:
    """Where the state holds an object that a trace may replace: `holder[key]` is `item`.

    The item is a native function, a class, a Python module or a generator, as after `self.clock = time.time`.
    """

    holder: Any
    key: Any
    item: Any
    label: str
    reach: Reach


class Snapshot:
    """The Python state that a module's `forward` can reach, as it was at one time.

    `restore` always puts the module back. It puts other state back only if a traced value got into it, or if it was
    marked as unsteady. The search for the state also collects:

    - `code`: the code objects that `forward` may run, each with its globals.
    - `functions`: the functions that are known to have such code.
    - `names`: the globals and attributes that this code mentions.
    - `places`: where the state holds an object that a trace may replace.
    - `tensors` and `fakes`: the real tensors, with their labels, and the fake ones.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._saved: dict[int, _Saved] = {}
        self._seen: dict[int, tuple[Any, Reach]] = {}
        self._queue: collections.deque[tuple[Any, str, int, Reach]] = collections.deque()
        self.names = set(_CALLED_UNNAMED)
        self._methods: dict[str, list[Any]] = collections.defaultdict(list)
        self._foreign: set[tuple[int, Any]] = set()
        self._ran: dict[int, tuple[types.CodeType, dict[str, Any]]] = {}
        self.code: list[tuple[types.CodeType, dict[str, Any]]] = []
        self.functions: list[types.FunctionType] = []
        self.places: list[Place] = []
        self.tensors: list[tuple[str, torch.Tensor]] = []
        self.fakes: list[FakeTensor] = []
        self._queue += ((part, name, 0, Reach.OWNED) for name, part in module.named_modules())
        self._walk()
        self._outer = {id(frame) for frame in user_frames()}

    def again(self) -> Snapshot:
        """A new snapshot of the same state as it is now, with the objects that have joined it since."""
        later = Snapshot(self._module)
        later._foreign = self._foreign
        for code, namespace in self._ran.values():
            later._add_code(code, namespace)
        later._walk()
        return later

    def watch_callers(self) -> list[types.FrameType]:
        """Add the globals of the running code to the snapshot, and return the frames whose code it had not seen."""
        new = []
        for frame in user_frames():
            if id(frame) in self._outer:
                break
            if id(frame.f_code) not in self._ran:
                new.append(frame)
                self._ran[id(frame.f_code)] = frame.f_code, frame.f_globals
                with without_function_modes():
                    self._add_code(frame.f_code, frame.f_globals)
                    self._walk()
                    self._queue.append((frame.f_globals, _name_of(frame.f_globals), 0, Reach.NEARBY))
                    self._walk()
        return new

    def watch_other_threads(self, patches: Patches) -> None:
        """Note the attributes of modules that other threads assign. They are no change of the model's, and stay."""
        ours = threading.get_ident()

        def note(module: torch.nn.Module, name: str, value: Any) -> None:
            if threading.get_ident() != ours and id(module) in self._seen:
                self._foreign.update((id(table), name) for table in attribute_tables(module))

        patches.observe(targets.SET_MODULE_ATTRIBUTE, note)

    def _walk(self) -> None:
        """Save each object in the queue, and those that it leads to. One is visited again only by a closer `Reach`."""
        while self._queue:
            value, label, depth, reach = self._queue.popleft()
            known = self._seen.get(id(value))
            if issubclass(type(value), _PLAIN) or (known is not None and known[1] >= reach):
                continue
            self._seen[id(value)] = value, reach
            if issubclass(type(value), torch.Tensor):
                if known is None and isinstance(value, FakeTensor):
                    self.fakes.append(value)
                elif known is None:
                    self.tensors.append((label, value))
                if reach > Reach.NEARBY and not isinstance(value, FakeTensor):
                    self._queue.append((vars(value), label, depth, reach))
            elif issubclass(type(value), type):
                self._add_class(value, reach)
            else:
                self._add_object(value, label, depth, reach)

    def _save(self, holder: Any, label: str, reach: Reach) -> Items:
        if id(holder) not in self._saved:
            if (items := _read(holder)) is None:
                return []
            spare = contents.spare_iterator(holder) if contents.is_native_iterator(holder) else None
            self._saved[id(holder)] = _Saved(holder, items, label, reach, spare=spare)
        saved = self._saved[id(holder)]
        saved.reach = max(saved.reach, reach)
        return saved.items

    def _add_object(self, value: Any, label: str, depth: int, reach: Reach) -> None:
        if reach is Reach.NEARBY and _is_large(value):
            return
        can_hold_a_tensor = issubclass(type(value), (*contents.CONTAINERS, types.CellType))
        items = self._save(value, label, reach) if reach > Reach.NEARBY or can_hold_a_tensor else []
        if type(value) is types.FunctionType:
            reach = min(reach, Reach.NAMED)
            if reach is Reach.NAMED and is_users_namespace(value.__globals__, value.__code__.co_filename):
                self.functions.append(value)
                self._add_code(value.__code__, value.__globals__)
        elif reach > Reach.NEARBY:
            self._queue.append((type(value), "", depth, reach))
        items = [item for item in items if type(item[1]) not in _EXACTLY_PLAIN]
        if reach > Reach.NEARBY and can_hold_a_tensor:
            self.places += [
                Place(value, key, item, _join(label, key), reach) for key, item in items if type(item) in _REPLACEABLE
            ]
        may_descend = reach > Reach.NEARBY or depth < _NEARBY_DEPTH
        for key, item in (*items, *contents.parts(value)):
            if key is None:
                self._queue.appendleft((item, label, depth, reach))
            elif may_descend and not (isinstance(key, str) and key == "__builtins__"):
                self._queue.append((item, _join(label, key), depth + 1, reach))

    def _add_class(self, kind: type, reach: Reach) -> None:
        """Watch a class of the user's, and those of its methods and attributes that some code names.

        The others wait in `_methods` until code names them. All instances share what a class holds, so that is `NAMED`
        and never `OWNED`.
        """
        if reach is Reach.NEARBY or contents.is_opaque(kind) or not contents.is_written_in_python(kind):
            return
        self._save(kind, kind.__name__, reach)
        self._queue += ((base, "", 0, reach) for base in kind.__bases__)
        for name, item in list(vars(kind).items()):
            if type(item) in (staticmethod, classmethod, property):
                item = item.fget if isinstance(item, property) else item.__func__
            entry = item, f"{kind.__name__}.{name}", 0, Reach.NAMED
            if name in self.names:
                self._queue.append(entry)
            else:
                self._methods[name].append(entry)

    def _add_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Watch the globals that the user's `code` names, also those of the user's modules, as in `config.scale`."""
        if not is_users_namespace(namespace, code.co_filename):
            return
        self.code.append((code, namespace))
        names = names_in(code)
        for name in names - self.names:
            self._queue += self._methods.pop(name, ())
        self.names |= names
        if "environ" in names:
            self._save(os.environ, "os.environ", Reach.NAMED)
        namespaces = [namespace]
        for scope in namespaces:
            self._save(scope, _name_of(scope), Reach.NAMED)
            saved = self._saved[id(scope)]
            saved.names = (saved.names or set()) | names
            for name in sorted(names & scope.keys()):
                value = scope[name]
                if type(value) in _REPLACEABLE:
                    self.places.append(Place(scope, name, value, name, Reach.NAMED))
                if not issubclass(type(value), types.ModuleType):
                    self._queue.append((value, f"{_name_of(scope)}.{name}", 0, Reach.NAMED))
                elif _is_users_module(value) and all(vars(value) is not other for other in namespaces):
                    namespaces.append(vars(value))

    def saved_items(self, holder: Any) -> Items | None:
        """What `holder` had when the snapshot was taken, or has now if the snapshot does not know it."""
        return self._saved[id(holder)].items if id(holder) in self._saved else _read(holder)

    def changes(self) -> Iterator[Change]:
        for saved in list(self._saved.values()):
            yield from self._changes_of(saved)

    def _changes_of(self, saved: _Saved) -> Iterator[Change]:
        items = _read(saved.holder) or []
        if _same_items(saved.items, items):
            return
        before = dict(saved.items)
        after = dict(items)
        for key in {**after, **before}:
            old = before.get(key)
            new = after.get(key)
            resizes = (key in before) != (key in after)
            if _same(old, new) and not resizes:
                continue
            if isinstance(new, types.ModuleType) or (id(saved.holder), key) in self._foreign:
                continue
            reach = saved.reach if saved.is_named(key) else Reach.NEARBY
            yield Change(_join(saved.label, key), old, new, saved.holder, key, reach, resizes)

    def mark_unsteady(self, changes: Iterable[Change]) -> None:
        """Have `restore` undo these changes, even where they lie outside the module."""
        for change in changes:
            if id(change.container) in self._saved:
                self._saved[id(change.container)].unsteady.add(change.key)

    def reaches(self, kinds: tuple[type, ...]) -> bool:
        return any(issubclass(type(value), kinds) for value, _ in self._seen.values())

    def held(self) -> list[torch.Tensor]:
        """The tensors that the module had, once for each place in it."""
        owned = (saved for saved in self._saved.values() if saved.reach is Reach.OWNED)
        return [value for saved in owned for _, value in saved.items if isinstance(value, torch.Tensor)]

    def restore(self) -> None:
        undo = [(saved, keys) for saved in self._saved.values() if (keys := self._keys_to_undo(saved))]
        for saved, keys in undo:
            if isinstance(saved.holder, dict) and (saved.names is not None or self._has_foreign(saved.holder)):
                before = dict(saved.items)
                _put_keys(saved.holder, {key: before.get(key, _ABSENT) for key in keys})
            else:
                contents.write(saved.holder, saved.items)
        for saved, _ in undo:
            if saved.spare is not None:
                self._restore_iterator(saved)

    def _has_foreign(self, holder: Any) -> bool:
        return any(owner == id(holder) for owner, _ in tuple(self._foreign))

    def _keys_to_undo(self, saved: _Saved) -> list[Any]:
        changes = list(self._changes_of(saved))
        if not changes or saved.reach is Reach.OWNED:
            return [change.key for change in changes]
        # A traced value is undone with its neighbours: a cached tensor must not go while its cached length stays.
        if saved.names is None:
            traced = _holds_traced([saved.holder])
        else:
            named = [saved.holder[name] for name in saved.names & saved.holder.keys()]
            traced = _holds_traced([*named, *(change.after for change in changes)])
        return [
            change.key
            for change in changes
            if change.key in saved.unsteady
            or (traced and (saved.is_named(change.key) or _holds_traced([change.after])))
        ]

    def _restore_iterator(self, saved: _Saved) -> None:
        """Put an iterator back where it was. If it cannot be rewound, its holders get a copy that has not moved."""
        contents.rewind(saved.holder, saved.spare)
        if _read(saved.holder) != saved.items:
            for other in self._saved.values():
                if places := {key: saved.spare for key, item in other.items if item is saved.holder}:
                    _put_keys(other.holder, places)


def _read(holder: Any) -> Items | None:
    """As `contents.read`, but without the `EagerType` that a trace puts among the globals of the model's code."""
    items = contents.read(holder)
    if items and type(holder) is dict and holder.get("type") is EagerType:
        return [item for item in items if item[1] is not EagerType]
    return items


def _put_keys(holder: Any, values: dict[Any, Any]) -> None:
    """Give these keys of `holder` their `values`, and leave its other items alone. `_ABSENT` removes a dict's key."""
    if not isinstance(holder, dict):
        items = dict(_read(holder) or ())
        items.update(values)
        contents.write(holder, list(items.items()))
        return
    for key, value in values.items():
        if value is _ABSENT:
            holder.pop(key, None)
        else:
            holder[key] = value


def _same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and type(old) in (bytes, int, str) and old == new)


def _same_items(old: Items, new: Items) -> bool:
    """Whether two lists have the same keys and values. The test by identity nearly always suffices, and is fast."""
    return len(old) == len(new) and all(
        all(map(operator.is_, map(part, old), map(part, new))) or all(map(_same, map(part, old), map(part, new)))
        for part in (_KEY, _VALUE)
    )


def _is_large(value: Any) -> bool:
    bases = [base for base in (*contents.CONTAINERS, tuple, frozenset) if issubclass(type(value), base)]
    return bool(bases) and bases[0].__len__(value) > _NEARBY_ITEMS


def _holds_traced(values: list[Any]) -> bool:
    """Whether a fake tensor or a symbolic size is among `values`, or anywhere inside them."""
    waiting = list(values)
    seen = dict[int, Any]()
    while waiting:
        value = waiting.pop()
        if issubclass(type(value), (FakeTensor, *SYMBOLIC)):
            return True
        if id(value) in seen or issubclass(type(value), _PLAIN):
            continue
        seen[id(value)] = value
        for key, item in (*(_read(value) or ()), *contents.parts(value)):
            waiting.append(key)
            if not isinstance(item, type):
                waiting.append(item)
    return False


@functools.lru_cache(8192)
def names_in(code: types.CodeType) -> frozenset[str]:
    """The globals and attributes that `code` and its inner functions mention, also as strings for `getattr`."""
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    strings = (constant for constant in code.co_consts if isinstance(constant, str) and constant.isidentifier())
    return frozenset(code.co_names).union(strings, *inner)


def _is_users_module(module: types.ModuleType) -> bool:
    file = vars(module).get("__file__")
    return isinstance(file, str) and is_users_namespace(vars(module), file)


def _name_of(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__"))


def _join(label: str, key: Any) -> str:
    """The label of the item `key` in the object `label`, as a user would write it: `layer.weight`."""
    if not isinstance(key, (str, int)) or key in ("_parameters", "_buffers", "_modules"):
        return label
    if len(label) >= _MAX_LABEL:
        return label
    return f"{label}.{key}".lstrip(".")


def clear_caches_holding(survivors: list[Any]) -> None:
    """Empty each `functools` cache that keeps one of these fake tensors, which eager code would get next."""
    if not survivors:
        return
    wanted = {id(survivor) for survivor in survivors}
    for cache in gc.get_objects():
        if type(cache) is functools._lru_cache_wrapper and cache.cache_info().currsize:
            if contents.is_opaque(cache):
                continue
            held = gc.get_referents(cache)
            for _ in range(3):
                if wanted.intersection(map(id, held)):
                    cache.cache_clear()
                    break
                held = gc.get_referents(*(value for value in held if type(value) in (dict, tuple, list)))
