"""The module that is compiled: a language model with its cache, and the methods that `kl_llm` calls."""

from __future__ import annotations

from typing import Any

import torch
from transformers import Cache

from kernel_lens._llm.architecture import Architecture
from kernel_lens._llm.cache import (
    ATTENTION,
    RECURRENT,
    AttentionState,
    CacheSlots,
    NoState,
    RecurrentLayer,
    RecurrentState,
)
from kernel_lens._llm.sampler import choose


class Decoder(torch.nn.Module):
    """A language model with its cache and its sampler, as the module that is compiled.

    `example` is a cache that the model has filled for one row, and gives the states their shapes. No call is padded: a
    prompt is read alone, and each row of a step has its own position.

    With `right_aligned`, attention gets each row's keys with the newest last, at the cost of a copy.

    `seen` marks the tokens that each row has had. It is None unless there is a repetition penalty.
    """

    seen: torch.Tensor | None

    def __init__(
        self,
        model: Any,
        architecture: Architecture,
        example: Cache,
        *,
        vocabulary: int,
        max_batch: int,
        max_length: int,
        right_aligned: bool,
        repetition_penalty: float,
        min_p: float,
    ) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self._architecture = architecture
        self._max_length = max_length
        self._penalty = repetition_penalty
        self._right_aligned = right_aligned
        self._min_p = min_p
        self._states: list[AttentionState | RecurrentState | NoState] = []
        for kind, layer in zip(architecture.layer_types, example.layers, strict=True):
            if kind in ATTENTION:
                self._states.append(AttentionState(layer, max_batch, max_length))
            elif kind in RECURRENT:
                self._states.append(RecurrentState(layer, max_batch))
            else:
                self._states.append(NoState(layer))
        self.cache = torch.nn.ModuleList(self._states)
        seen = torch.zeros(max_batch, vocabulary, dtype=torch.int32, device=architecture.device)
        self.register_buffer("seen", seen if repetition_penalty != 1 else None)

    def unmasked_state(self) -> list[torch.Tensor]:
        """The state that no mask hides. A row's part of it must be cleared, or one prompt would affect the next."""
        found = [tensor for state in self._states if isinstance(state, RecurrentState) for tensor in state.buffers()]
        return found if self.seen is None else [*found, self.seen]

    def clear(self, row: torch.Tensor) -> None:
        for tensor in self.unmasked_state():
            tensor.index_fill_(0, row, 0)

    def prefill(self, tokens: torch.Tensor, row: torch.Tensor, start: torch.Tensor) -> None:
        """Read a chunk of one row's prompt, from the position `start` on."""
        positions = start + torch.arange(tokens.shape[0], device=tokens.device)
        self._run(tokens[None], self._slots(row, positions[None], is_leading=False))

    def decode(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        forced: torch.Tensor,
        seeds: torch.Tensor,
        sampling: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Take one step in the first rows. Returns the tokens that `choose` picks, and the model's logits."""
        logits = self.step(tokens, positions)
        if self.seen is not None:
            wide = logits.float()
            lowered = torch.where(wide < 0, wide * self._penalty, wide / self._penalty)
            scores = torch.where(self.seen[: tokens.shape[0]] != 0, lowered, wide)
        elif logits.dtype == torch.float64:
            scores = logits.float()
        else:
            scores = logits
        chosen = choose(scores, tokens, positions, forced, seeds, sampling, self._max_length - 1, self._min_p)
        return chosen, logits

    def step(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return self.extend(tokens[:, None], positions[:, None])

    def extend(self, ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Read tokens into the first rows, and return the logits of each row's next token."""
        rows = torch.arange(ids.shape[0], device=ids.device)
        return self._run(ids, self._slots(rows, positions, is_leading=True))

    def _slots(self, rows: torch.Tensor, positions: torch.Tensor, *, is_leading: bool) -> CacheSlots:
        key_order = None
        if self._right_aligned:
            key_order = (positions[:, -1:] + 1 + torch.arange(self._max_length, device=rows.device)) % self._max_length
        return CacheSlots(rows, positions, is_leading, key_order)

    def _run(self, ids: torch.Tensor, place: CacheSlots) -> torch.Tensor:
        if self.seen is not None:
            self.seen[place.rows[:, None], ids] = torch.ones_like(ids, dtype=self.seen.dtype)
        layers = [state.open(place) for state in self._states]
        cache = Cache(layers=list(layers))
        masks = self._masks(place)
        logits = self._architecture.last_logits(self.model, ids, cache, place.positions, masks)
        for layer in layers:
            if isinstance(layer, RecurrentLayer):
                layer.save()
        return logits

    def _masks(self, place: CacheSlots) -> Any:
        """The attention mask, or None if no layer attends. With several types of attention, a dict by type of layer."""
        architecture = self._architecture
        masks = dict.fromkeys(self._architecture.layer_types)
        queries = place.positions[:, None, :, None]
        if place.key_order is None:
            keys = torch.arange(self._max_length, device=queries.device)
        else:
            keys = place.key_order[:, None, None, :]
        for kind in architecture.attention_types:
            mask = keys <= queries
            if kind == "sliding_attention":
                mask = mask & (keys > queries - architecture.window)
            if architecture.additive_mask:
                mask = torch.where(mask, 0.0, torch.finfo(architecture.dtype).min).to(architecture.dtype)
            masks[kind] = mask
        if len(architecture.attention_types) > 1:
            return masks
        if architecture.attention_types:
            return masks[architecture.attention_types[0]]
        return None
