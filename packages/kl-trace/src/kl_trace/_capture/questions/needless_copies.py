"""Takes the clones that lie as their sources do off a tape, so that it can be compared with one that has none."""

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
    """The tape and its results, wherever the symbols in `known` have those values.

    `may_go` says whether the clone at a position may be left out, if its layout allows that.
    """

    def layout(ref: Ref) -> Any:
        volume = product(tape.storages[ref.storage].shape)
        sizes, strides, whole = (
            [sympy.sympify(size).xreplace(known) for size in part]
            for part in (ref.sizes, ref.strides, (ref.offset, volume))
        )
        return whole, [axis for axis in zip(sizes, strides, strict=True) if axis[0] != 1]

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
