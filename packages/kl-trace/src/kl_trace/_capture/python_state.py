"""Remembers the Python state that `forward` can reach, to see what it changes and to put that back."""

from __future__ import annotations

import collections
import functools
import gc
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from kl_trace._origin import user_frames
from kl_trace._sizes.symbols import SYMBOLIC

_CONTAINERS = (dict, list, set, collections.deque, types.CellType)
_MAX_ITEMS, _MODULE_DEPTH, _GLOBAL_DEPTH = 10_000, 4, 4
_OPAQUE = ("torch", "triton", "logging", "builtins", "threading", "_pytest", "sympy", "typing")


def _items(container: Any) -> list[tuple[Any, Any]]:
    if isinstance(container, types.CellType):
        try:
            return [(0, container.cell_contents)]
        except ValueError:
            return []
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def _put(container: Any, items: list[tuple[Any, Any]]) -> None:
    if isinstance(container, types.CellType):
        container.cell_contents = items[0][1] if items else None
    elif isinstance(container, dict):
        for key in container.keys() - dict(items).keys():
            del container[key]
        container.update(items)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(value for _, value in items)


def _inside(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, (*_CONTAINERS, tuple)):
        return _items(value) if isinstance(value, types.CellType) or len(value) <= _MAX_ITEMS else []
    if isinstance(value, types.FunctionType):
        return [*zip(value.__code__.co_freevars, value.__closure__ or (), strict=True), (None, vars(value))]
    if isinstance(value, types.MethodType):
        return [(None, value.__func__)]
    if isinstance(value, torch.nn.Module) or type(value).__module__.partition(".")[0] not in _OPAQUE:
        attributes = None if isinstance(value, (type, torch.Tensor)) else getattr(value, "__dict__", None)
        return [(None, attributes)] if isinstance(attributes, dict) else []
    return []


def _is_traced(value: Any, depth: int = 4) -> bool:
    if isinstance(value, (FakeTensor, *SYMBOLIC)):
        return True
    return depth > 0 and any(_is_traced(key, 1) or _is_traced(item, depth - 1) for key, item in _inside(value))


@dataclass(frozen=True)
class Change:
    label: str
    before: Any
    after: Any
    container: Any
    key: Any

    def undo(self) -> None:
        _put(self.container, list({**dict(_items(self.container)), self.key: self.before}.items()))


class Snapshot:
    """The module is always put back. Globals are only if a traced value got into them."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._saved: list[tuple[Any, list[tuple[Any, Any]], str, bool]] = []
        self._seen: dict[int, Any] = {}
        self.tensors: list[tuple[str, torch.Tensor]] = []
        parts = list(module.named_modules())
        self._seen.update({id(part): part for _, part in parts})
        for name, part in parts:
            self._walk(vars(part), name, _MODULE_DEPTH, owned=True)
        for _, part in parts:
            self._walk(type(part).forward, "", _GLOBAL_DEPTH, owned=False)
        self._outer = {id(frame) for frame in user_frames()}

    def watch_callers(self) -> None:
        """Also remember the globals of the code that is running now."""
        for frame in user_frames():
            if id(frame) in self._outer:
                return
            if id(frame.f_globals) not in self._seen:
                with torch._C.DisableTorchFunction():
                    self._walk(frame.f_globals, str(frame.f_globals.get("__name__")), _GLOBAL_DEPTH, owned=False)

    def _walk(self, value: Any, label: str, depth: int, *, owned: bool) -> None:
        if id(value) in self._seen or isinstance(value, (str, int, float, types.NoneType, types.ModuleType)):
            return
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            self.tensors += [] if isinstance(value, FakeTensor) else [(label, value)]
            return
        items = _inside(value)
        if isinstance(value, _CONTAINERS) and (isinstance(value, types.CellType) or len(value) <= _MAX_ITEMS):
            self._saved.append((value, items, label, owned))
        owned = owned and not isinstance(value, types.FunctionType)
        for key, item in items if depth else ():
            if not (isinstance(key, str) and key == "__builtins__"):
                self._walk(item, _join(label, key), depth - (key is not None), owned=owned)

    def changes(self) -> Iterator[Change]:
        for container, items, label, _ in self._saved:
            if _differs(container, items):
                before = dict(items)
                for key, value in _items(container):
                    if before.get(key) is not value and not isinstance(value, types.ModuleType):
                        yield Change(_join(label, key), before.get(key), value, container, key)

    def held(self) -> list[torch.Tensor]:
        """The tensors that the module had, once for each place in it."""
        values = (value for _, items, _, owned in self._saved if owned for _, value in items)
        return [value for value in values if isinstance(value, torch.Tensor)]

    def restore(self) -> None:
        for container, items, _, owned in self._saved:
            if _differs(container, items) and (owned or _is_traced(container)):
                _put(container, items)


def _differs(container: Any, items: list[tuple[Any, Any]]) -> bool:
    now = _items(container)
    return len(now) != len(items) or any(old is not new for (_, old), (_, new) in zip(items, now, strict=True))


def _join(label: str, key: Any) -> str:
    return (
        label if not isinstance(key, (str, int)) or key in ("_parameters", "_buffers") else f"{label}.{key}".lstrip(".")
    )


def clear_caches_holding(survivors: list[Any]) -> None:
    """Empty each `functools` cache that keeps one of these fake tensors, which eager code would get next."""
    if not survivors:
        return
    wanted = {id(survivor) for survivor in survivors}
    for cache in gc.get_objects():
        if type(cache) is functools._lru_cache_wrapper and cache.cache_info().currsize:
            if str(getattr(cache, "__module__", "")).partition(".")[0] in _OPAQUE:
                continue
            held = gc.get_referents(cache)
            for _ in range(3):
                if wanted.intersection(map(id, held)):
                    cache.cache_clear()
                    break
                held = [item for value in held if type(value) in (dict, tuple, list) for _, item in _items(value)]
