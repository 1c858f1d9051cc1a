"""Removes from a tape the clones that keep their source's layout, to compare it with a tape that has none."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch

from kl_trace._ir.tape import Event, Operation, Ref, Tape, renamed
from kl_trace._sizes.symbols import product


def without_needless_copies(
    tape: Tape, results: Sequence[Ref], known: Mapping[Any, int], may_go: Callable[[int, Operation], bool]
) -> tuple[Tape, list[Ref]]:
    """The tape and its results without such clones, given that the symbols in `known` have those values.

    `may_go(position, clone)` says whether a clone may be left out, if its layout allows that.
    """

    def substituted(sizes: Sequence[Any]) -> list[Any]:
        return [sympy.sympify(size).xreplace(known) for size in sizes]

    def layout(ref: Ref) -> Any:
        volume = product(tape.storages[ref.storage].shape)
        axes = zip(substituted(ref.sizes), substituted(ref.strides), strict=True)
        return substituted((ref.offset, volume)), [(size, stride) for size, stride in axes if size != 1]

    sources: dict[int, int] = {}
    events: list[Event] = []
    for at, event in enumerate(tape.events):
        if isinstance(event, Operation) and event.op is torch.ops.aten.clone.default and may_go(at, event):
            source = event.args[0]
            (copy,) = event.outputs
            if copy is not None and layout(source) == layout(copy):
                sources[copy.storage] = sources.get(source.storage, source.storage)
                continue
        events.append(renamed(event, sources))
    return replace(tape, events=events), [renamed(ref, sources) for ref in results]
