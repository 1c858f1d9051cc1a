"""A model's state as its users see it: tensors by name."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from kl_core._arrays.device_array import DeviceArray
from kl_core._arrays.views import is_torch, view_of
from kl_core._errors import InputError, UsageError
from kl_core._spec.domain import format_shape, shape_at
from kl_core._spec.dtypes import DTYPES
from kl_core._spec.manifest import RANDOM_STATE
from kl_core._spec.signature import Signature
from kl_core._store.bundle import Bundle, state_file

Bytes = np.ndarray[Any, Any]
Write = tuple[int, int, Bytes]
"""A state's number, an offset in bytes, and the bytes that go there."""

_SEED_BYTES = 8


def first_value(bundle: Bundle, index: int, start: int = 0, count: int = -1) -> Bytes:
    """The bytes that the bundle has for state number `index`, or `count` of them from `start` on."""
    if state_file(index) not in bundle.manifest.files:  # A state that starts as zeros is not stored.
        return np.zeros(bundle.manifest.signature.states[index].nbytes - start if count < 0 else count, np.uint8)
    return np.fromfile(bundle.file(state_file(index)), np.uint8, count, offset=start)


def starting_value(bundle: Bundle, index: int, seed: int) -> Bytes:
    """The bytes of that state in a model that has just been loaded, and whose random numbers have this seed."""
    if bundle.manifest.signature.states[index].label == RANDOM_STATE:
        return seeded(seed)
    return first_value(bundle, index)


def seeded(seed: int) -> Bytes:
    """The bytes of `RANDOM_STATE` before any number is drawn."""
    return np.array([seed, 0], np.uint64).view(np.uint8)


def state_numbers(signature: Signature, names: Iterable[str] | None = None) -> dict[str, int]:
    """The number of each state by its name: for all states, or only for these `names`.

    A state's name is its path in the module. If several states have one path, each goes by its name in the graph.
    """
    labels = [info.label for info in signature.states]
    known = {}
    for number, info in enumerate(signature.states):
        has_own_path = labels.count(info.label) == 1
        known[info.label if has_own_path else info.name] = number
    if names is None:
        return known
    wanted = [names] if isinstance(names, str) else list(names)
    for name in wanted:
        if name not in known:
            shown = ", ".join(map(repr, list(known)[:8]))
            if len(known) > 8:
                shown += ", ..."
            raise UsageError(f"The model has no state {name!r}.", f"Name any of these: {shown or 'it has none'}.")
    return {name: known[name] for name in wanted}


def typed(signature: Signature, index: int, data: Bytes) -> np.ndarray[Any, Any]:
    """The bytes of state number `index`, as an array of its type and shape."""
    info = signature.states[index]
    return data.view(DTYPES[info.dtype].numpy()).reshape(shape_at(info.shape, {}))


def writes_to_set(signature: Signature, state: Mapping[str, Any]) -> list[Write]:
    """The writes that give the model this state. Every array is checked first, so a mistake changes nothing."""
    if not isinstance(state, Mapping):
        raise UsageError(f"Expected arrays by name, got a {type(state).__name__}.", "Pass what get_state() gave.")
    writes = []
    for name, index in state_numbers(signature, state).items():
        array = state[name]
        info = signature.states[index]
        if is_torch(array):
            array = array.detach().cpu()
        elif isinstance(array, DeviceArray):
            array = array.numpy()
        view = view_of(array, name)
        shape = shape_at(info.shape, {})
        if (view.dtype, view.shape, view.device) != (info.dtype, shape, None):
            place = "" if view.device is None else " on a GPU"
            raise InputError(
                f"State {name!r}: expected {info.dtype} {format_shape(shape)}, "
                f"got {view.dtype} {format_shape(view.shape)}{place}.",
                "Pass a numpy array, a torch tensor or a DeviceArray like the one that get_state() gives.",
            )
        writes.append((index, 0, np.ascontiguousarray(view.raw()).reshape(-1).view(np.uint8)))
    return writes


def writes_to_reset(bundle: Bundle, row: int | None, names: Iterable[str] | None) -> Iterator[Write]:
    """The writes that put these states back to their first values, wholly or in one `row`. The seed stays."""
    signature = bundle.manifest.signature
    numbers = state_numbers(signature, names)
    if row is None:
        starts = {index: _SEED_BYTES if name == RANDOM_STATE else 0 for name, index in numbers.items()}
        return ((index, start, first_value(bundle, index, start)) for index, start in starts.items())
    numbers.pop(RANDOM_STATE, None)
    shapes = {name: shape_at(signature.states[index].shape, {}) for name, index in numbers.items()}
    # All states must have the same first dimension, so this must come to one key. A scalar's key is ().
    by_rows = {shape[:1]: name for name, shape in shapes.items()}
    if len(by_rows) != 1 or () in by_rows:
        found = " and ".join(f"{name!r} is {format_shape(shapes[name])}" for name in list(by_rows.values())[:3])
        raise UsageError(
            f"A row needs states whose first axis is the batch, and {found or 'there are none'}.",
            "List those that have a row for each sequence with names=.",
        )
    ((rows,),) = by_rows
    if not hasattr(row, "__index__") or not 0 <= operator.index(row) < rows:
        raise UsageError(f"row={row!r} is not one of the state's {rows} rows.", f"Give 0 to {rows - 1}.")
    lengths = {index: signature.states[index].nbytes // rows for index in numbers.values()}
    return ((index, row * size, first_value(bundle, index, row * size, size)) for index, size in lengths.items())
