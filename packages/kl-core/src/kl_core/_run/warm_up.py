"""Reads the shapes that `warm_up` is given, and makes inputs for them."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kl_core._errors import UsageError
from kl_core._spec.domain import Shape, shape_at
from kl_core._spec.dtypes import DTYPES
from kl_core._spec.manifest import Manifest
from kl_core._spec.signature import Signature


def sizes_to_warm(signature: Signature, shapes: Iterable[Any]) -> list[dict[str, int]]:
    """The dynamic sizes of each call. A shape that the model does not take is an `InputError`."""
    dtypes = [info.dtype for info in signature.inputs]
    return [signature.solve(dtypes, input_shapes(signature, call)) for call in listed_calls(shapes)]


def listed_calls(shapes: Any) -> Iterable[Any]:
    """The argument of `warm_up` as a series of calls, also if it is only one."""
    return [shapes] if isinstance(shapes, Mapping) or not isinstance(shapes, Iterable) else shapes


def input_shapes(signature: Signature, call: Any) -> list[Shape]:
    """The shape of each input in one call of `warm_up`."""
    names = [symbol.name for symbol in signature.domain.symbols]
    count = len(signature.inputs)
    try:
        if isinstance(call, Mapping):
            if call.keys() == set(names):
                sizes = {name: operator.index(size) for name, size in call.items()}
                return [shape_at(info.shape, sizes) for info in signature.inputs]
        else:
            is_one_shape = hasattr(call, "shape") or all(
                hasattr(size, "__index__") and np.isscalar(size) for size in call
            )
            given = [call] if count == 1 and is_one_shape else call
            if len(given) == count:
                return [tuple(map(operator.index, getattr(shape, "shape", shape))) for shape in given]
    except TypeError:
        pass
    example = {name: signature.example[name] for name in names}
    raise UsageError(
        f"warm_up cannot read the shapes of a call from {call!r:.80}.",
        f"Give a list with an item for each call: its sizes by name, such as {example}, or a shape for each input, "
        f"such as {[shape_at(info.shape, example) for info in signature.inputs]}.",
    )


def blank_inputs(manifest: Manifest, shapes: Sequence[Shape]) -> Iterator[np.ndarray[Any, Any]]:
    """Inputs to warm up with: zeros, except that an integer input is filled with the least value in its example.

    The model is known to accept that value, and may refuse a 0.
    """
    for info, shape in zip(manifest.signature.inputs, shapes, strict=True):
        if info.name in manifest.integers:
            yield np.full(shape, manifest.integers[info.name][0], info.dtype)
        else:
            yield np.zeros(shape, f"u{DTYPES[info.dtype].itemsize}")
