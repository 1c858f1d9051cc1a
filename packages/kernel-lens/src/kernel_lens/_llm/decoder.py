"""The module that is compiled: a language model with a paged cache, and the methods that `kl_llm` calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernel_lens._llm.reader import Reader
from kernel_lens._llm.sampler import adjust, choose
from kl_llm import MOST_LOGPROBS, SCRAP_PAGE, SPARE_PAGES, ZERO_PAGE

PAGE_SIZE = 16


class Decoder(torch.nn.Module):
    """A language model with its cache and its sampler, as the module that is compiled.

    Keys and values are inputs, so that the host decides their size. A layer has two `pools` of (slots, heads * size),
    and a slot holds one token. `pages` lists, for each row, the runs of `PAGE_SIZE` slots that hold its positions.

    Recurrent state belongs to the module. It has a row for each row of a step, then one for the prompt that is being
    read, and then one that stays zero.
    """

    def __init__(self, model: Any, reader: Reader, max_batch: int) -> None:
        super().__init__()
        self.model = model
        self.training = model.training
        self.reader = reader
        self._max_batch = max_batch
        self.recurrent = torch.nn.Module()
        for number, like in enumerate(reader.layout.recurrent):
            self.recurrent.register_buffer(str(number), like.new_zeros(max_batch + 2, *like.shape[1:]))

    def new_pools(self, pages: int) -> list[Tensor]:
        """A cache with this many pages for rows to use."""
        slots = (SPARE_PAGES + pages) * PAGE_SIZE
        return [like.new_zeros(slots, like.shape[1] * like.shape[3]) for like in self.reader.layout.attention]

    def prefill(self, tokens: Tensor, start: Tensor, count: Tensor, pages: Tensor, pools: list[Tensor]) -> None:
        """Read a chunk of one prompt, from the position `start` on. Its tokens after the first `count` are padding."""
        positions = start[None] + torch.arange(tokens.shape[0], device=tokens.device)
        states = [state[self._max_batch : self._max_batch + 1] for state in self.recurrent.buffers()]
        self._read(tokens[None], positions, (start + count - 1)[None], pages, pools, states)

    def decode(self, tokens: Tensor, positions: Tensor, pages: Tensor, pools: list[Tensor]) -> Tensor:
        """Read one token in each of the first rows, and return the logits of the next."""
        states = [state[: tokens.shape[0]] for state in self.recurrent.buffers()]
        logits = self._read(tokens[:, None], positions[:, None], positions[:, None], pages, pools, states)
        return logits.float() if logits.dtype == torch.float64 else logits

    def move(self, source: Tensor, target: Tensor) -> None:
        """Copy one row of the recurrent state to another."""
        for state in self.recurrent.buffers():
            state.index_copy_(0, target, state.index_select(0, source))

    def sample(
        self, logits: Tensor, tokens: Tensor, positions: Tensor, forced: Tensor, seeds: Tensor, sampling: Tensor
    ) -> Tensor:
        """Choose each row's next token, and make it the input of the next step. `choose` has the details."""
        return choose(logits, tokens, positions, forced, seeds, sampling, self.reader.max_length - 1)

    def sample_unfiltered(
        self, logits: Tensor, tokens: Tensor, positions: Tensor, forced: Tensor, seeds: Tensor, sampling: Tensor
    ) -> Tensor:
        """As `sample`, for a step in which no row has top-k or top-p."""
        return choose(logits, tokens, positions, forced, seeds, sampling, self.reader.max_length - 1, filters=False)

    def sample_adjusted(
        self,
        logits: Tensor,
        tokens: Tensor,
        positions: Tensor,
        forced: Tensor,
        seeds: Tensor,
        sampling: Tensor,
        adjustments: Tensor,
        history: Tensor,
        prompt_lengths: Tensor,
        allowed: Tensor,
    ) -> Tensor:
        """As `sample`, with penalties, a grammar and min-p. `adjust` has the details."""
        scores = adjust(logits, adjustments, history, prompt_lengths, allowed)
        return choose(scores, tokens, positions, forced, seeds, sampling, self.reader.max_length - 1, adjustments)

    def rank(self, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The log probability of each row's token, those of its likeliest tokens, and those tokens."""
        logprobs = logits.float().log_softmax(1)
        top, top_tokens = logprobs.topk(min(MOST_LOGPROBS, logits.shape[1]))
        return logprobs.gather(1, tokens[:, None].clamp(0, logits.shape[1] - 1))[:, 0], top, top_tokens

    def _read(
        self, ids: Tensor, positions: Tensor, last: Tensor, pages: Tensor, pools: list[Tensor], states: Sequence[Tensor]
    ) -> Tensor:
        """Run the model on `ids`, write their keys and values to the cache, and return the logits.

        `last` is the position of each row's last real token. Past it, attention reads the page of zeros. The row's own
        page may hold another request's NaN there, which a mask would not hide.
        """
        reader = self.reader
        is_real = positions <= last
        positions = positions.clamp(0, reader.max_length - 1)

        def slots_of(places: Tensor, is_used: Tensor, spare_page: int) -> Tensor:
            places = places.expand(pages.shape[0], -1)
            slots = pages.gather(1, places // PAGE_SIZE) * PAGE_SIZE + (places % PAGE_SIZE).int()
            # The clamp changes nothing. It shows the compiler that the slots need no check.
            return torch.where(is_used, slots, spare_page * PAGE_SIZE).clamp(0, pools[0].shape[0] - 1)

        if pools:
            keys = reader.key_positions(positions)
            read = slots_of(keys, keys <= last, ZERO_PAGE)
            written = slots_of(positions, is_real, SCRAP_PAGE).flatten().long()

        def exchange(number: int, new: Tensor) -> Tensor:
            _, heads, _, size = new.shape
            pool = pools[number]
            pool.index_copy_(0, written, new.transpose(1, 2).reshape(-1, heads * size).to(pool.dtype))
            return torch.unflatten(torch.nn.functional.embedding(read, pool), 2, (heads, size)).transpose(1, 2)

        return reader.logits(self.model, ids, positions, states, exchange)
