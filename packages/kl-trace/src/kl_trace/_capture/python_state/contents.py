"""Reads what a Python object holds as a list of items, and writes such a list back."""

from __future__ import annotations

import array
import collections
import contextlib
import ctypes
import functools
import gc
import io
import itertools
import mmap
import os
import pickle
import random
import types
import warnings
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np
import torch

Items = list[tuple[Any, Any]]

CONTAINERS = (dict, list, set, collections.deque)
# ctypes has no public name for the base of its types.
_FIXED_BUFFERS = (memoryview, mmap.mmap, ctypes.c_int.__mro__[-2])
_BUFFERS = (np.ndarray, bytearray, array.array, *_FIXED_BUFFERS)
_RANDOM = (random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator)
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_OPAQUE = ("torch", "triton", "logging", "builtins", "threading", "_pytest", "sympy", "typing", "kl_trace", "helion")
# Bits of `type.__flags__`.
_HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8


def is_opaque(owner: Any) -> bool:
    """Whether a class or a function belongs to a library whose own state is not the model's."""
    return str(getattr(owner, "__module__", "")).partition(".")[0] in _OPAQUE


def is_written_in_python(kind: type) -> bool:
    """Whether a class was defined in Python, and not by native code."""
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def is_native_iterator(value: Any) -> bool:
    """Whether `value` is an iterator of native code, such as `iter([1, 2])` or a generator, and no file.

    An iterator that is written in Python needs no special care: it keeps its position in attributes.
    """
    kind = type(value)
    return hasattr(kind, "__next__") and not is_written_in_python(kind) and not isinstance(value, io.IOBase)


@functools.lru_cache(4096)
def _slots(kind: type) -> dict[str, Any]:
    """The descriptor of each of a class's `__slots__`, by name, inherited ones included."""
    classes = [base for base in kind.__mro__ if "__slots__" in vars(base) and not is_opaque(base)]
    members = (item for base in classes for item in vars(base).items())
    return {name: member for name, member in members if isinstance(member, types.MemberDescriptorType)}


def read(value: Any) -> Items | None:
    """The items of `value` that can change, or None if it has none. The objects that it refers to are not entered.

    A dict gives its items, and a list its elements by index. State that is no Python object, such as an array's memory
    or a random generator's state, is one item: its bytes, under the key None.
    """
    kind: Any = type(value)
    if issubclass(kind, CONTAINERS):
        # Read through the base class. A subclass may do work when it is read, as a mapping of lazy imports does.
        if issubclass(kind, dict):
            return _dict_items(value)
        base: Any = next(base for base in CONTAINERS if issubclass(kind, base))
        return list(enumerate(base.__iter__(value)))
    if kind is types.CellType:
        with contextlib.suppress(ValueError):
            return [(None, value.cell_contents)]
        return []
    if issubclass(kind, type):
        return [item for item in vars(value).items() if not item[0].startswith("__")]
    if issubclass(kind, _BUFFERS):
        return _read_buffer(value)
    if value is os.environ:
        return list(value.items())
    if issubclass(kind, io.IOBase):
        return _read_position(value)
    if issubclass(kind, _RANDOM):
        if isinstance(value, random.SystemRandom):
            return None
        return [(None, pickle.dumps(_random_state(value)))]
    if is_native_iterator(value):
        return [(None, repr(_position(value)).encode())]
    found = []
    for name, member in _slots(kind).items():
        with contextlib.suppress(AttributeError):
            found.append((name, member.__get__(value)))
    return found if _slots(kind) else None


def write(value: Any, items: Items) -> None:
    """Make `read(value)` give `items` again. Iterators stay as they are."""
    if isinstance(value, CONTAINERS) or value is os.environ:
        _write_container(value, items)
    elif isinstance(value, types.CellType):
        if items:
            value.cell_contents = items[0][1]
        else:
            del value.cell_contents
    elif isinstance(value, np.ndarray):
        _write_array(value, items)
    elif isinstance(value, _FIXED_BUFFERS):
        memoryview(value).cast("B")[:] = items[0][1]  # type: ignore[arg-type]
    elif isinstance(value, io.IOBase):
        if items and not value.closed:
            value.seek(items[0][1])
    elif isinstance(value, bytearray):
        value[:] = items[0][1]
    elif isinstance(value, array.array):
        value[:] = array.array(value.typecode, items[0][1])
    elif isinstance(value, _RANDOM):
        _set_random_state(value, pickle.loads(items[0][1]))
    elif not is_native_iterator(value):
        _write_attributes(value, dict(items))


def parts(value: Any) -> Items:
    """The objects that `value` refers to for all its life, such as a tuple's elements or an instance's `__dict__`.

    A part under the key None counts as `value` itself: it adds nothing to a label, or to the depth of a search.
    """
    kind = type(value)
    if issubclass(kind, (tuple, frozenset)):
        return list(enumerate(value))
    if kind is types.FunctionType:
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return [*cells, (None, vars(value)), (None, value.__defaults__), (None, value.__kwdefaults__)]
    if issubclass(kind, _METHODS):
        return [(None, getattr(value, "__func__", None)), (None, value.__self__)]
    if kind is functools.partial:
        return [(None, value.func), (None, value.args), (None, value.keywords)]
    if kind is functools._lru_cache_wrapper:
        return [] if is_opaque(value) else [(None, vars(value)), *enumerate(_cached_results(value))]
    if is_native_iterator(value):
        # An iterator's own lists and dicts belong to its position, as the list of saved items in a `cycle` does.
        return [(None, part) for part in gc.get_referents(value) if type(part) not in (dict, list)]
    if issubclass(kind, torch.nn.Module) or not (is_opaque(kind) or issubclass(kind, (type, torch.Tensor))):
        with contextlib.suppress(AttributeError):
            # `getattr` would go on to run a `__getattr__`.
            attributes = kind.__getattribute__(value, "__dict__")  # type: ignore[call-arg]
            return [(None, attributes)] if isinstance(attributes, dict) else []
    return []


def _cached_results(cache: Any) -> list[Any]:
    """What an `lru_cache` holds. With a `maxsize` it refers to its results directly, and without one through a dict."""
    held = [part for part in gc.get_referents(cache) if part is not vars(cache)]
    if cache.cache_info().maxsize is None:
        return [result for part in held if type(part) is dict for result in part.values()]
    return [part for part in held if not _is_table_of_links(part)]


def _is_table_of_links(part: Any) -> bool:
    return type(part) is dict and all(type(link).__name__ == "_lru_list_elem" for link in part.values())


def _dict_items(value: Any) -> Items:
    """The items of a dict, in order. An `OrderedDict` keeps an order of its own, which only its iterator knows."""
    if issubclass(type(value), collections.OrderedDict):
        return [(key, dict.get(value, key)) for key in list(collections.OrderedDict.__iter__(value))]
    return list(dict.items(value))


def _write_container(container: Any, items: Items) -> None:
    if isinstance(container, MutableMapping):
        wanted = dict(items)
        for key in container.keys() - wanted.keys():
            del container[key]
        for key, item in items:
            if key not in container or container[key] is not item:
                container[key] = item
        if isinstance(container, collections.OrderedDict):
            for key in wanted:
                container.move_to_end(key)
    elif isinstance(container, set):
        container.clear()
        container.update(value for _, value in items)
    else:
        container.clear()
        container.extend(value for _, value in items)


def _write_attributes(value: Any, wanted: dict[str, Any]) -> None:
    """Set the attributes of a class, or the slots of an instance, to `wanted`, and delete the others."""
    base: Any = type if isinstance(value, type) else object
    now = dict(read(value) or ())
    for name in now.keys() - wanted.keys():
        base.__delattr__(value, name)
    for name, item in wanted.items():
        if name not in now or now[name] is not item:
            base.__setattr__(value, name, item)


def _read_buffer(value: Any) -> Items | None:
    """The contents of an array or a buffer. Read-only memory gives None, since it may be a mapped file of any size."""
    if isinstance(value, np.ndarray):
        if not value.flags.writeable:
            return None
        if value.dtype.hasobject:
            return list(enumerate(value.flat))
        return [(None, np.asarray(value).tobytes())]
    with contextlib.suppress(ValueError), memoryview(value) as memory:  # A closed buffer raises a `ValueError`.
        return None if memory.readonly else [(None, memory.tobytes())]
    return None


def _write_array(value: Any, items: Items) -> None:
    if value.dtype.hasobject:
        for at, item in items:
            value[np.unravel_index(at, value.shape)] = item
    elif value.flags.writeable and value.nbytes == len(items[0][1]):
        value[...] = np.frombuffer(items[0][1], value.dtype).reshape(value.shape)


def _read_position(file: Any) -> Items | None:
    """The position of an open file, or None. It can affect the next call only if the file can be read."""
    with contextlib.suppress(OSError, ValueError):
        if file.readable() and file.seekable():
            return [(None, file.tell())]
    return None


def _random_state(source: Any) -> Any:
    if isinstance(source, random.Random):
        return source.getstate()
    if isinstance(source, np.random.RandomState):
        return source.get_state(legacy=False)
    return getattr(source, "bit_generator", source).state


def _set_random_state(source: Any, state: Any) -> None:
    if isinstance(source, random.Random):
        source.setstate(state)
    elif isinstance(source, np.random.RandomState):
        source.set_state(state)
    else:
        getattr(source, "bit_generator", source).state = state


def _reduced(iterator: Any) -> tuple[Any, ...] | None:
    """The iterator's `__reduce__()`, which tells pickle how to make it again, or None if it has none.

    Generators have none, nor have the iterators of `itertools` from Python 3.14 on.
    """
    with warnings.catch_warnings(), contextlib.suppress(TypeError):
        warnings.simplefilter("ignore", DeprecationWarning)
        return tuple(iterator.__reduce__())
    return None


def _position(value: Any, depth: int = 8) -> Any:
    """Plain data that changes when an iterator advances."""
    if value is None or type(value) in (bool, int, float, str, range, itertools.count):
        return repr(value)
    if type(value) is list:
        return len(value)
    if depth and type(value) is tuple:
        return [_position(item, depth - 1) for item in value]
    if depth and is_native_iterator(value):
        line = getattr(getattr(value, "gi_frame", None), "f_lasti", None)
        return line, _position(_reduced(value) or tuple(gc.get_referents(value)), depth - 1)
    return type(value).__name__


def spare_iterator(iterator: Any) -> Iterator[Any] | None:
    """An independent iterator at the same position, if Python can make one."""

    def copy(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(copy, value))
        if not is_native_iterator(value):
            return list(value) if type(value) is list else value
        if (reduced := _reduced(value)) is None:
            raise TypeError(type(value))
        made = reduced[0](*copy(reduced[1]))
        if len(reduced) > 2 and reduced[2] is not None:
            made.__setstate__(copy(reduced[2]))
        return made

    with warnings.catch_warnings(), contextlib.suppress(TypeError):
        warnings.simplefilter("ignore", DeprecationWarning)
        return copy(iterator)  # type: ignore[no-any-return]
    return None


def rewind(iterator: Any, spare: Any) -> None:
    """Move an iterator over a sequence back to where `spare` is. No other kind can go back."""
    reduced = _reduced(spare)
    if reduced is not None and len(reduced) > 2 and type(reduced[2]) is int:
        iterator.__setstate__(reduced[2])
