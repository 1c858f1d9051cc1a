"""The states of a bundle, as a comparison needs them: their first contents, and the parts that a run has changed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from kl_core import Bundle, state_file

# Changes are noted for blocks of at most this many bytes.
_BLOCK = 128


class FirstStates:
    """The contents that each state of a bundle starts with."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle

    def fill(self, index: int, memory: torch.Tensor) -> torch.Tensor:
        """Copy the first contents of state number `index` into the bytes `memory`, and return those."""
        if state_file(index) not in self._bundle.manifest.files:
            return memory.zero_()
        return memory.copy_(torch.from_numpy(np.fromfile(self._bundle.file(state_file(index)), np.uint8)))


class ChangedStates:
    """The parts of the states that the module or the bundle changes in one call. Elsewhere the two agree anyway.

    One step of a language model writes a few rows of its cache. Comparing those alone takes little memory, and the
    untouched rest cannot crowd them out of a sample. `blocks` counts what is known to change so far.
    """

    def __init__(self, bundle: Bundle, first: FirstStates, device: torch.device) -> None:
        # What one graph leaves in the state may show only in another. With one graph, a second call shows it.
        self._infos = bundle.manifest.signature.states if bundle.shared is not None else ()
        self._first = first
        self._device = device
        self._changed: dict[int, torch.Tensor] = {}

    @property
    def blocks(self) -> int:
        return sum(int(changed.sum()) for changed in self._changed.values())

    def values(self, read: Callable[[int], Any], *, note_changes: bool) -> dict[Any, torch.Tensor]:
        """The changed parts of each state, whose bytes `read` gives.

        With `note_changes`, the blocks that now differ from their first contents are first added to those parts.
        """
        values = {}
        for index, info in enumerate(self._infos):
            now = torch.as_tensor(read(index)).to(self._device)
            block = math.gcd(len(now), _BLOCK)
            if note_changes:
                changed = (now != self._first.fill(index, torch.empty_like(now))).view(-1, block).any(1)
                self._changed[index] = changed | self._changed.get(index, False)
            part = now.view(-1, block)[self._changed[index]].flatten()
            label = f"the state {info.label!r} (number {index}, where it changes)"
            values[label] = part.view(getattr(torch, info.dtype))
        return values
