"""Computes, with real tensors, the parts of a tape that do not depend on the inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kl_trace._ir.tape import Operation, Ref, Scalar, Tape, Write, leaves, map_leaves


class Constants:
    """`memory` holds each storage whose contents are known. `number` gives a size its value."""

    def __init__(self, tape: Tape, number: Callable[[Any], Any]) -> None:
        self._tape, self._number = tape, number
        self.memory = {index: s.data for index, s in enumerate(tape.storages) if s.data is not None}

    def view(self, ref: Ref) -> torch.Tensor:
        memory = self.memory[ref.storage]
        sizes, strides = ([self._number(size) for size in part] for part in (ref.sizes, ref.strides))
        blank = torch.empty(0, dtype=ref.dtype, device=memory.device)
        return blank.set_(memory.untyped_storage(), self._number(ref.offset), sizes, strides)

    def apply(self, event: Operation | Write) -> None:
        """Everything that `event` reads is known, except that a target may be an untouched `empty`."""
        if isinstance(event, Write):
            target, source = event.target.storage, self.view(event.source)
            # Others may hold the old contents, and a constant's are the user's.
            self.memory[target] = self.memory[target].clone() if target in self.memory else self._new(target, source)
            self.view(event.target).copy_(source)
            return
        args, kwargs = map_leaves((event.args, event.kwargs), (Ref, Scalar), self._real)
        with torch._C._DisableAutocast():  # The casts that autocast made are on the tape already.
            results = event.op(*args, **kwargs)
        for ref, result in zip(filter(None, event.outputs), leaves(results, torch.Tensor), strict=True):
            self.memory[ref.storage] = self._new(ref.storage, result)
            self.view(ref).copy_(result)

    def _real(self, leaf: Ref | Scalar) -> Any:
        return self.view(leaf) if isinstance(leaf, Ref) else self._number(leaf.value)

    def _new(self, index: int, like: torch.Tensor) -> torch.Tensor:
        storage = self._tape.storages[index]
        return torch.zeros([self._number(size) for size in storage.shape], dtype=storage.dtype, device=like.device)
