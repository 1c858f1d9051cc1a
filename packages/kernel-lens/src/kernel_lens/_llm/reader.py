"""Calls a model on rows that each have their own position, whatever memory holds their past."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernel_lens._llm.architecture import Architecture
from kernel_lens._llm.cache import CHUNKED, SLIDING, CacheLayout, Exchange, Length
from kernel_lens._llm.positions import fixed_rotary

STATED_LENGTH = 1


@dataclass(frozen=True)
class Reader:
    """The way in which a model gives its own logits with a cache of `max_length` positions for each row.

    Attributes:
        additive_mask: Whether the mask has numbers to add to the scores, and not bools.
        right_aligned: Whether attention gets each row's keys with the newest last. Models such as GPT-Neo take the last
            key that they are given for the newest.
        reads_chunks: Whether the model goes on from its recurrent state when it gets several tokens. Mamba 1 does not.
        length: What the model hears if it asks for the length of its cache. The probe shows that it changes nothing.
    """

    architecture: Architecture
    layout: CacheLayout
    max_length: int
    additive_mask: bool = False
    right_aligned: bool = False
    reads_chunks: bool = True
    length: Length = lambda: STATED_LENGTH

    def key_positions(self, positions: torch.Tensor) -> torch.Tensor:
        """The position of each key that attention gets, as (rows or 1, max_length). `positions` are the queries'."""
        keys = torch.arange(self.max_length, device=positions.device)[None]
        return (positions[:, -1:] + 1 + keys) % self.max_length if self.right_aligned else keys

    def logits(
        self, model: Any, ids: torch.Tensor, positions: torch.Tensor, states: Sequence[torch.Tensor], exchange: Exchange
    ) -> torch.Tensor:
        """Read `ids`, update the rows' recurrent `states`, and return the logits after each row's last token."""
        cache = self.layout.open(states, exchange, self.length)
        mask = self.layout.mask(lambda kind: self._mask(kind, positions))
        with fixed_rotary(model, self.architecture.text_config):
            logits, cache = self.architecture.call(model, ids, cache, positions, mask)
        for state, found in zip(states, self.layout.states_in(cache), strict=True):
            if found is not state:  # Otherwise the model has updated it in place.
                state.copy_(found)
        return logits

    def _mask(self, kind: str, positions: torch.Tensor) -> torch.Tensor:
        queries = positions[:, None, :, None]
        keys = self.key_positions(positions)[:, None, None, :]
        window = self.layout.window
        mask = keys <= queries
        if kind == SLIDING:
            mask = mask & (keys > queries - window)
        elif kind == CHUNKED:
            mask = mask & (keys >= queries // window * window)
        if not self.additive_mask:
            return mask
        dtype = self.architecture.dtype
        return torch.where(mask, 0.0, torch.finfo(dtype).min).to(dtype)
