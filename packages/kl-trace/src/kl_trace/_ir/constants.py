"""Computes the operators of a tape with real tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kl_trace._compat.torch_api import without_autocast
from kl_trace._ir.tape import Operation, Ref, Scalar, Tape, Write, leaves, map_leaves


def view_of(memory: torch.Tensor, ref: Ref, number: Callable[[Any], Any]) -> torch.Tensor:
    """The real tensor that `ref` describes in `memory`. `number` gives a size its value."""
    sizes = [number(size) for size in ref.sizes]
    strides = [number(stride) for stride in ref.strides]
    blank = torch.empty(0, dtype=ref.dtype, device=memory.device)
    return blank.set_(memory.untyped_storage(), number(ref.offset), sizes, strides)


class Constants:
    """Runs a tape's events on real tensors.

    `memory` holds each storage whose contents are known. `number` gives a size its value.
    """

    def __init__(self, tape: Tape, number: Callable[[Any], Any]) -> None:
        self._tape = tape
        self._number = number
        self.memory = {index: s.data for index, s in enumerate(tape.storages) if s.data is not None}

    def view(self, ref: Ref) -> torch.Tensor:
        return view_of(self.memory[ref.storage], ref, self._number)

    def allocate(self, index: int, otherwise: torch.device | None = None) -> None:
        """Give storage number `index` zeros: on its own device if it has one, and else on `otherwise`."""
        storage = self._tape.storages[index]
        shape = [self._number(size) for size in storage.shape]
        self.memory[index] = torch.zeros(shape, dtype=storage.dtype, device=storage.device or otherwise)

    def apply(self, event: Operation | Write) -> None:
        """Run `event`. All that it reads must be in `memory`, except that a target may be an untouched `empty`."""
        if isinstance(event, Write):
            self._write(event.target, self.view(event.source))
            return
        args, kwargs = map_leaves((event.args, event.kwargs), (Ref, Scalar), self._real)
        with without_autocast():  # The casts that autocast made are on the tape already.
            results = event.op(*args, **kwargs)
        for ref, result in zip(filter(None, event.outputs), leaves(results, torch.Tensor), strict=True):
            self._write(ref, result)

    def _write(self, target: Ref, value: torch.Tensor) -> None:
        if target.storage in self.memory:  # Others may hold the old contents, and a constant's are the user's.
            self.memory[target.storage] = self.memory[target.storage].clone()
        else:
            self.allocate(target.storage, value.device)
        if value.numel():
            self.view(target).copy_(value)

    def _real(self, leaf: Ref | Scalar) -> Any:
        return self.view(leaf) if isinstance(leaf, Ref) else self._number(leaf.value)
