"""Tells whether two runs of `forward` make the same graph."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kl_trace._ir.tape import KernelLaunch, Ref, Scalar, Storage, Tape, Write, is_assertion, map_leaves
from kl_trace._sizes.symbols import product


def fingerprints(
    tape: Tape, runs: Sequence[tuple[int, Sequence[Ref]]], known: Mapping[Any, int] | None = None
) -> Iterator[str]:
    """A digest of the graph that each run makes. A run is given by where its events end, and by its results.

    It covers which memory each launch gets, but not how the launch is made. `known` gives symbols a value.
    """

    @functools.cache
    def text(size: Any) -> str:
        return str(size.xreplace(known) if known and hasattr(size, "xreplace") else size)

    def layout(ref: Ref) -> Any:
        axes = [(text(size), text(stride)) for size, stride in zip(ref.sizes, ref.strides, strict=True)]
        return ref.dtype, text(ref.offset), [axis if axis[0] != "1" else "1" for axis in axes]

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, Ref):
            return contents[leaf.storage], touches.get(leaf.storage), layout(leaf)
        return text(leaf.value) if isinstance(leaf, Scalar) else str(leaf)

    initial = [_digest(s.kind, s.dtype, s.label, text(product(s.shape)), _identity(s)) for s in tape.storages]
    contents = list(initial)
    start = 0
    for end, results in runs:
        # State starts each run as a value of its own, whatever the run before left in it.
        for at, storage in enumerate(tape.storages):
            if storage.kind == "constant":
                contents[at] = initial[at]
        touches: dict[int, str] = {}
        effects: list[Any] = []
        for event in tape.events[start:end]:
            if isinstance(event, KernelLaunch):
                effects.append([(contents[s], touches.get(s)) for s in event.storages])
                touches.update({s: f"{len(effects)}.{at}" for at, s in enumerate(event.storages)})
            elif isinstance(event, Write):
                contents[event.target.storage] = _digest(describe(event.target), describe(event.source))
                if tape.storages[event.target.storage].kind in ("input", "constant"):
                    effects.append(contents[event.target.storage])
            else:
                made = _digest(event.op, map_leaves((event.args, event.kwargs), (Ref, Scalar, int), describe))
                if is_assertion(event):
                    effects.append(made)
                for at, ref in enumerate(filter(None, event.outputs)):
                    contents[ref.storage] = _digest(contents[ref.storage], made, at, layout(ref))
        start = end
        yield _digest(effects, [describe(ref) for ref in results])


def _identity(storage: Storage) -> Any:
    """A tensor that `forward` made from Python numbers is new in each run, so its values identify it."""
    if storage.data is None:
        return None
    return storage.data.data_ptr() if storage.label else storage.data.tolist()


def _digest(*parts: Any) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()
