"""Runs a model with its own cache and with the paged one, at the real length, and compares their logits.

Reading `max_length` tokens could take minutes. So the last positions are tried after a made-up past, which both caches
are given. Its keys and values are zeros, except for a few large values: at the first position, and just inside and just
outside a sliding window. The logits then show whether the model sees each of those.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from kernel_lens._llm.architecture import Architecture, refusal
from kernel_lens._llm.cache import CHUNKED, FULL, SLIDING, CacheLayout, StandardCache
from kernel_lens._llm.decoder import PAGE_SIZE, Decoder
from kernel_lens._llm.own_cache import OwnCache
from kernel_lens._llm.positions import PositionGuard, require_fixed_rotary
from kernel_lens._llm.reader import STATED_LENGTH, Reader
from kl_core import FREE_MEMORY, KernelLensError, TraceError, UsageError, is_out_of_memory
from kl_llm import SPARE_PAGES
from kl_trace import running_on

_EARLY_TOKENS = 5
_LATE_TOKENS = 3
_CHUNK = 2
# The allowed difference, as a share of the logits' standard deviation, for dtypes of over 16 bits and for the others.
# The two runs use different kernels, and float32 ones may compute in TF32.
_WIDE_TOLERANCE = 0.01
_HALF_TOLERANCE = 0.125


@dataclass(frozen=True)
class _Trial:
    """Tokens that follow a made-up past of `start` positions, and the logits that the model itself gives after them."""

    tokens: torch.Tensor
    start: int
    logits: torch.Tensor

    @property
    def last_position(self) -> int:
        return self.start + len(self.tokens) - 1


class Probe:
    """A few short runs of a model with its own cache.

    They give the shapes of the states, and the logits that the paged cache must reproduce. With `batches`, it must do
    so for rows at different positions in one step.
    """

    def __init__(self, model: Any, architecture: Architecture, max_length: int, *, batches: bool) -> None:
        self._model = model
        self._architecture = architecture
        self._max_length = max_length
        self._rows = 2 if batches else 1
        self._known_trials: dict[int, list[_Trial]] = {}
        require_fixed_rotary(architecture.text_config, max_length)
        with self.running("its own cache"):
            self._embeddings = model.get_input_embeddings().weight.shape[0]
            logits, example = architecture.call(model, self._tokens(_CHUNK)[None], None)
            self._layout = self._layout_of(example)
            if self._layout.attention:
                with PositionGuard(architecture.text_config, max_length):
                    self._own_logits(self._tokens(1), self._layout.empty(), max_length - 1)
        self.vocabulary = logits.shape[1]
        self.logits_dtype = torch.float32 if logits.dtype == torch.float64 else logits.dtype
        if self.vocabulary > self._embeddings:
            raise refusal(f"it predicts {self.vocabulary} tokens, and has embeddings for {self._embeddings}")
        if any(state.shape[:1] != (1,) for state in self._layout.recurrent):
            raise refusal("a recurrent layer's state does not have the batch as its first axis")

    def reader(self) -> Reader:
        """The way to call the model that reproduces its logits. If none does, the model is refused."""
        layout = self._layout
        readers = [
            Reader(self._architecture, layout, self._max_length, additive_mask, right_aligned)
            for right_aligned in ((False, True) if layout.attention else (False,))
            for additive_mask in layout.mask_is_additive
        ]
        errors = []
        for reader in readers:
            try:
                reader = replace(reader, reads_chunks=self._keeps_state_in_chunks(reader))
                self._require_own_logits(reader)
                self._require_no_length(reader)
            except TraceError as error:
                errors.append(error)
            else:
                return reader
        if len(layout.mask_is_additive) > 1:
            raise TraceError(
                errors[0].cause,
                "Its attention function gets the keys of all positions, so it must apply its attention_mask. That is a "
                "tensor of (rows, 1, queries, keys).",
            ) from errors[0]
        raise errors[0]

    def _layout_of(self, example: Any) -> CacheLayout:
        """`example` is the cache that the model has made for itself."""
        if not isinstance(example, DynamicCache):
            _, longer = self._architecture.call(self._model, self._tokens(_EARLY_TOKENS)[None], None)
            return OwnCache({_CHUNK: example, _EARLY_TOKENS: longer})
        example = DynamicCache(config=self._architecture.config)  # Some models make one that has no types of layers.
        self._own_logits(self._tokens(_CHUNK), example)
        return StandardCache(self._architecture, example)

    def _tokens(self, count: int, attempt: int = 0) -> torch.Tensor:
        """`count` tokens that are spread over the vocabulary, and differ for each attempt."""
        places = torch.arange(1, count + 1, device=self._architecture.device)
        tokens: torch.Tensor = (places * self._embeddings // (count + 2) + attempt) % self._embeddings
        return tokens

    def _own_logits(self, tokens: torch.Tensor, cache: Any, start: int = 0) -> torch.Tensor:
        positions = torch.arange(start, start + len(tokens), device=tokens.device)[None] if start else None
        return self._architecture.call(self._model, tokens[None], cache, positions)[0][0].float()

    def _trials(self, attempt: int) -> list[_Trial]:
        """The runs to compare: at the last positions if the model has attention, at the first few, and of one token.

        A first token attends to a single key, so a model that hides some slots of the cache differs most there.
        """
        if attempt not in self._known_trials:
            with self.running("its own cache"):
                trials = [self._trial_at_the_end(self._tokens(_LATE_TOKENS, attempt))] if self._layout.attention else []
                for count in (min(_EARLY_TOKENS, self._max_length), 1):
                    trials.append(self._trial_from_the_start(self._tokens(count, attempt)))
            self._known_trials[attempt] = trials
        return self._known_trials[attempt]

    def _trial_from_the_start(self, tokens: torch.Tensor) -> _Trial:
        logits = self._own_logits(tokens, self._layout.empty())
        if not logits.isfinite().all():
            raise TraceError(
                "The model's logits are not finite.", "If it overflows float16, load it in bfloat16 (--dtype bfloat16)."
            )
        return _Trial(tokens, 0, logits)

    def _trial_at_the_end(self, tokens: torch.Tensor) -> _Trial:
        """Run `tokens` at the last positions, after a made-up past.

        The model's cache keeps all of that past, even in sliding layers, so that its own masks decide what it sees.
        """
        start = self._max_length - len(tokens)
        cache = self._layout.empty()
        for (index, mask), (keys, values) in zip(self._layout.attention_layers, self._made_up_past(start), strict=True):
            if mask != FULL:
                cache.layers[index] = DynamicLayer()  # type: ignore[no-untyped-call]
            cache.update(keys, values, index)
        return _Trial(tokens, start, self._own_logits(tokens, cache, start))

    def _made_up_past(self, length: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each attention layer's keys and values, for a past of `length` positions.

        The keys are zeros, so attention gives them all the same weight. A value that is multiplied by the number of
        keys then counts as much as a whole real past.
        """
        layout = self._layout
        for number, (_, mask) in enumerate(layout.attention_layers):
            real_keys, real_values = layout.attention[2 * number : 2 * number + 2]
            keys = real_keys.new_zeros(*real_keys.shape[:2], length, real_keys.shape[3])
            values = real_values.new_zeros(*real_values.shape[:2], length, real_values.shape[3])
            weights = {0: length}
            if mask in (SLIDING, CHUNKED):
                last = self._max_length - 1
                oldest_seen = last + 1 - layout.window if mask == SLIDING else last - last % layout.window
                weights |= dict.fromkeys((oldest_seen - 1, oldest_seen), layout.window)
            largest = torch.finfo(values.dtype).max
            for turn, (position, weight) in enumerate(weights.items()):
                if 0 <= position < length:
                    # Each value gets a direction of its own, so that none can stand in for another.
                    direction = real_values[:, :, -1].roll(turn, -1)
                    values[:, :, position] = (direction.double() * weight).clamp(-largest, largest)
            yield keys, values

    def _require_own_logits(self, reader: Reader) -> None:
        """A difference counts if other tokens show it too, since rounding alone can send a token to another expert."""
        first = self._differences(reader, attempt=0)
        second = self._differences(reader, attempt=1) if first else {}
        if (position := min(first.keys() & second.keys(), default=None)) is None:
            return
        error = refusal(
            f"with a paged cache of {self._max_length} tokens, its logits differ by {first[position]:.0%} at "
            f"position {position} from those with its own cache"
        )
        if position < _EARLY_TOKENS:
            raise error
        raise TraceError(error.cause, "Its first positions agree, so lower max_length to within its attention window.")

    def _differences(self, reader: Reader, attempt: int) -> dict[int, float]:
        """The positions at which a paged cache gives other logits, each with the difference as a share of their spread.

        If the model is to serve batches, the early and the late trial take their last step together.
        """
        dtype = self._architecture.dtype
        tolerance = _HALF_TOLERANCE if dtype.itemsize <= 2 else _WIDE_TOLERANCE
        all_trials = self._trials(attempt)
        differences = {}
        for first in range(0, len(all_trials), self._rows):
            trials = all_trials[first : first + self._rows]
            for trial, logits in zip(trials, self._paged_logits(reader, trials), strict=True):
                # A shift of all logits changes no token. Logits far from 0, as GPT-2's are, are rounded coarsely.
                difference = (logits - trial.logits).std()
                spread = trial.logits.std()
                rounding = torch.finfo(dtype).eps / 2 * trial.logits.abs().mean()
                if not difference <= tolerance * spread + rounding:
                    differences[trial.last_position] = float(difference / spread)
        return differences

    def _paged_logits(self, reader: Reader, trials: Sequence[_Trial]) -> torch.Tensor:
        """The logits of each trial with the paged cache. Each is read alone, and then gets its own row of one step."""
        device = self._architecture.device

        def vector(*values: int) -> torch.Tensor:
            return torch.tensor(values, device=device)

        rows = len(trials)
        chunk = _CHUNK if reader.reads_chunks else 1
        with self.running("a fixed cache"):
            decoder = Decoder(self._model, reader, rows)
            counts = [trial.last_position // PAGE_SIZE + 1 for trial in trials]
            firsts = [SPARE_PAGES + sum(counts[:row]) for row in range(rows)]
            pools = decoder.new_pools(sum(counts))
            numbers = torch.arange(math.ceil(self._max_length / PAGE_SIZE), dtype=torch.int32, device=device)
            pages = torch.stack([first + numbers % count for first, count in zip(firsts, counts, strict=True)])
            for row, trial in enumerate(trials):
                past = (tensor for pair in self._made_up_past(trial.start) for tensor in pair)
                for pool, tensor in zip(pools, past, strict=True):
                    pool[firsts[row] * PAGE_SIZE :][: trial.start] = tensor[0].transpose(0, 1).flatten(1)
                decoder.move(vector(rows + 1), vector(rows))
                for done in range(0, len(trial.tokens) - 1, chunk):
                    tokens = trial.tokens[:-1][done : done + chunk]
                    decoder.prefill(tokens, vector(trial.start + done), vector(len(tokens)), pages[row, None], pools)
                decoder.move(vector(rows), vector(row))
            tokens = torch.stack([trial.tokens[-1] for trial in trials])
            return decoder.decode(tokens, vector(*(trial.last_position for trial in trials)), pages, pools).float()

    def _require_no_length(self, reader: Reader) -> None:
        """Refuse a model whose logits depend on the one length that its cache states, since each row has its own."""
        asked = []

        def logits_at(length: int) -> torch.Tensor:
            def stated() -> int:
                asked.append(length)
                return length

            return self._paged_logits(replace(reader, length=stated), self._trials(0)[:1])

        usual = logits_at(STATED_LENGTH)
        if asked and not torch.equal(usual, logits_at(self._max_length - 1)):
            raise refusal("it asks its cache for one length, where each row has its own")

    def _keeps_state_in_chunks(self, reader: Reader) -> bool:
        """Whether a call on several tokens reads each kind of recurrent state that a step reads.

        The logits of a prompt alone may not show that: after a few tokens, the difference can look like rounding.
        """

        def logits(count: int, filled: torch.Size | None) -> torch.Tensor:
            states = [torch.full_like(like, like.shape == filled) for like in self._layout.recurrent]
            positions = torch.arange(count, device=self._architecture.device)[None]
            return reader.logits(self._model, self._tokens(count)[None], positions, states, exchange)

        def exchange(number: int, new: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.pad(new, (0, 0, 0, self._max_length - new.shape[2]))

        if not (shapes := {like.shape for like in self._layout.recurrent}):
            return True
        with self.running("a fixed cache"):
            logits(1, None)
            try:
                usual = logits(_CHUNK, None)
            except (ValueError, NotImplementedError):  # The model says itself that it takes one token at a time.
                return False
            ignored = [shape for shape in shapes if torch.equal(logits(_CHUNK, shape), usual)]
            return all(torch.equal(logits(1, shape), logits(1, None)) for shape in ignored)

    @contextlib.contextmanager
    def running(self, how: str) -> Iterator[None]:
        """Run the model inside the block. A failure is refused as one "with `how`"."""
        try:
            with running_on(self._architecture.device), torch.no_grad(), torch.compiler.set_stance("force_eager"):
                yield
        except KernelLensError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise UsageError(
                    f"With {how} and max_length={self._max_length}, the model does not fit in memory.",
                    f"Lower max_batch or max_length (--max-batch, --max-length). {FREE_MEMORY}",
                ) from None
            raise refusal(f"with {how}, it fails with {type(error).__name__}: {error}") from error
