"""Finds the indices that are always in range, so that they need neither a check nor a guard."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from kl_trace._ir.constants import view_of
from kl_trace._ir.indices import unproved_indices
from kl_trace._ir.operators import IndexUse
from kl_trace._ir.tape import Event, Operation, Ref, Scalar, Tape, writes
from kl_trace._sizes.symbols import Size, product, size_of

AtMost = Callable[[Size, Size], bool]
"""Whether the first size is at most the second, at all supported sizes."""

Range = tuple[Size, Size]

# Ranges are followed through this many operators, and only within 32 bits, where no arithmetic wraps around.
_DEPTH = 24
_LIMIT = 2**31 - 1
_INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)
_COPIES = {"clone", "_to_copy", "lift_fresh_copy", "flip", "roll", "repeat"}
_GATHERS = {"index", "index_select", "gather"}
_WITH_POSITIONS = {"max", "min", "sort", "topk"}


def prove_indices(tape: Tape, at_most: AtMost) -> Tape:
    """The tape, with the indices that are always in range listed in their operator's `proved`.

    Requires: each operator's outputs are new storages. It proves more after `fold_constants`, as it reads constants.
    Ensures: nothing but `proved` changes.
    """
    ranges = _Ranges(tape, at_most)
    events: list[Event] = []
    for event in tape.events:
        if isinstance(event, Operation) and (uses := unproved_indices(event)):
            event = replace(event, proved=event.proved | {(use.argument, use.item) for use in uses if ranges.fit(use)})
        events.append(event)
    return replace(tape, events=events)


class _Ranges:
    """The least and the greatest value of the integer tensors that are constant, or written once."""

    def __init__(self, tape: Tape, at_most: AtMost) -> None:
        self._storages = tape.storages
        self._at_most = at_most
        self._writers: dict[int, list[Event]] = collections.defaultdict(list)
        for event in tape.events:
            for storage in writes(event):
                self._writers[storage].append(event)
        self._known: dict[Ref, Range | None] = {}

    def fit(self, use: IndexUse) -> bool:
        found = self._of(use.ref, _DEPTH)
        return found is not None and self._at_most(use.least, found[0]) and self._at_most(found[1], use.size - 1)

    def _of(self, operand: Any, depth: int) -> Range | None:
        if not isinstance(operand, Ref):
            number = operand.value if isinstance(operand, Scalar) else operand
            is_whole = type(number) is int or (isinstance(operand, Scalar) and number.is_integer)
            return self._narrow((number, number)) if is_whole else None
        if operand not in self._known:
            self._known[operand] = self._in_type(self._narrow(self._of_tensor(operand, depth)), operand.dtype)
        return self._known[operand]

    def _in_type(self, found: Range | None, dtype: torch.dtype) -> Range | None:
        """A small type wraps around, and bounds its values by itself."""
        if dtype not in _INTEGERS or dtype.itemsize > 2:
            return found
        limits = torch.iinfo(dtype)
        fits = found is not None and self._at_most(limits.min, found[0]) and self._at_most(found[1], limits.max)
        return found if fits else (limits.min, limits.max)

    def _narrow(self, found: Range | None) -> Range | None:
        if found is None or not (self._at_most(-_LIMIT, found[0]) and self._at_most(found[1], _LIMIT)):
            return None
        return size_of(found[0]), size_of(found[1])

    def _of_tensor(self, ref: Ref, depth: int) -> Range | None:
        storage = self._storages[ref.storage]
        writers = self._writers[ref.storage]
        if ref.dtype != storage.dtype or 0 in ref.sizes:
            return None
        if ref.dtype == torch.bool:
            return 0, 1
        if ref.dtype not in _INTEGERS:
            return None
        if storage.data is not None and not writers:
            data = view_of(storage.data, ref, int) if ref.is_static else storage.data
            return int(data.min()), int(data.max())
        if depth == 0 or storage.kind != "computed" or len(writers) != 1 or not isinstance(writers[0], Operation):
            return None
        return self._of_result(writers[0], ref.storage, depth - 1) if writers[0].op.namespace == "aten" else None

    def _of_result(self, event: Operation, storage: int, depth: int) -> Range | None:
        """The range of the output of `event` that lies in `storage`, or None if it is not known."""
        name = event.op.overloadpacket.__name__
        named = event.arguments
        last = event.outputs[-1]

        def of(argument: str) -> Range | None:
            found = self._of(named.get(argument), depth)
            return found if last is None else self._in_type(found, last.dtype)

        is_second = len(event.outputs) == 2 and last is not None and last.storage == storage
        if name in ("argmax", "argmin") or (name in _WITH_POSITIONS and is_second):
            sizes = named["self"].sizes or (1,)
            return 0, (product(sizes) if named["dim"] is None else sizes[named["dim"]]) - 1
        if name == "arange" and last is not None:
            start = self._of(named.get("start", 0), depth)
            step = named.get("step", 1)
            if start is None or type(step) is not int:
                return None
            end = start[0] + (last.sizes[0] - 1) * step
            return (start[0], end) if step > 0 else (end, start[0])
        if name == "full":
            return of("fill_value")
        if name in _COPIES:
            return of("self")
        if name in _GATHERS:  # An index out of range reads 0.
            return self._around([of("self"), (0, 0)])
        if name == "cat":
            return self._around([self._of(piece, depth) for piece in named["tensors"]])
        if name == "where":
            return self._around([of("self"), of("other")])
        if name in ("clamp", "clamp_min", "clamp_max"):
            limits = [None if named.get(key) is None else of(key) for key in ("min", "max")]
            if named.get("min") is not None and named.get("max") is not None:
                return self._around(limits)
            floor, ceiling = limits
            found = self._around([of("self"), floor or ceiling])
            if found is None:
                return None
            low = floor[0] if floor else found[0]
            high = ceiling[1] if ceiling else found[1]
            return low, high
        if name in ("bitwise_and", "__and__"):
            masks = [found for found in (of("self"), of("other")) if found and self._at_most(0, found[0])]
            return (0, masks[-1][1]) if masks else None
        if name in ("bitwise_right_shift", "__rshift__", "floor_divide") and type(named["other"]) is int:
            found = of("self") if of("other") == (named["other"], named["other"]) else None
            divisor = named["other"] if name == "floor_divide" else 2 ** min(named["other"], 32)
            is_plain = found is not None and named["other"] > 0 and self._at_most(0, found[0])
            return (0, found[1] // divisor) if found and is_plain else None
        if name == "remainder":
            divisor = of("other")
            return (0, divisor[1] - 1) if divisor is not None and self._at_most(1, divisor[0]) else None
        if name in ("add", "sub", "rsub", "mul") and named.get("alpha", 1) == 1:
            left, right = of("self"), of("other")
            return None if left is None or right is None else self._arithmetic(name, left, right)
        return None

    def _arithmetic(self, name: str, left: Range, right: Range) -> Range | None:
        if name == "mul":
            return self._around([(a * b, a * b) for a in left for b in right])
        if name == "add":
            return left[0] + right[0], left[1] + right[1]
        if name == "rsub":
            left, right = right, left
        return left[0] - right[1], left[1] - right[0]

    def _around(self, ranges: Sequence[Range | None]) -> Range | None:
        """A range that holds them all, if the same ends are the outermost at all sizes."""
        known = [each for each in ranges if each is not None]
        if len(known) != len(ranges):
            return None
        lows, highs = (dict.fromkeys(ends) for ends in zip(*known, strict=True))
        low = next((end for end in lows if all(self._at_most(end, other) for other in lows)), None)
        high = next((end for end in highs if all(self._at_most(other, end) for other in highs)), None)
        return None if low is None or high is None else (low, high)
