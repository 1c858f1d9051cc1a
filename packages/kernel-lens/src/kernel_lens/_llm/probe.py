"""Runs a model with its own cache and with the fixed one, at the real length, and compares their logits.

Reading `max_length` tokens could take minutes. So the last positions are tried after a made-up past, which both caches
are given. Its keys and values are zeros, except for a few large values: at the first position, and just inside and just
outside a sliding window. The logits then show whether the model sees each of those.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from kernel_lens._llm.architecture import Architecture
from kernel_lens._llm.cache import ATTENTION, keys_and_values, refusal
from kernel_lens._llm.decoder import Decoder
from kernel_lens._llm.positions import PositionGuard, require_fixed_rotary
from kl_core import FREE_MEMORY, KernelLensError, TraceError, UsageError, is_out_of_memory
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

    They give the shapes of the states, and the logits that the fixed cache must reproduce.
    """

    def __init__(self, model: Any, architecture: Architecture, max_batch: int, max_length: int) -> None:
        self._model = model
        self._architecture = architecture
        self._max_batch = max_batch
        self._max_length = max_length
        require_fixed_rotary(architecture.text_config, max_length)
        with self._running("its own cache"):
            self._embeddings = model.get_input_embeddings().weight.shape[0]
            self._example = DynamicCache(config=architecture.config)
            logits = self._own_logits(self._tokens(_CHUNK), self._example)
            if architecture.attention_types:
                self._require_last_position()
        self.vocabulary = logits.shape[0]
        if self.vocabulary > self._embeddings:
            raise refusal(f"it predicts {self.vocabulary} tokens, and has embeddings for {self._embeddings}")

    def decoder(self, repetition_penalty: float = 1.0, min_p: float = 0.0) -> Decoder:
        """The model with a fixed cache that reproduces its logits. If no form of that cache does, it is refused."""
        right_aligned = False
        if differences := self._lasting_differences(right_aligned=False):
            right_aligned = True
            if not self._architecture.attention_types or self._lasting_differences(right_aligned=True):
                raise self._refusal(differences)
        with self._running("a fixed cache"):
            self._require_state_in_chunks(right_aligned)
            return self._decoder(self._max_batch, right_aligned, repetition_penalty, min_p)

    def _tokens(self, count: int, attempt: int = 0) -> torch.Tensor:
        """`count` tokens that are spread over the vocabulary, and differ for each attempt."""
        places = torch.arange(1, count + 1, device=self._architecture.device)
        tokens: torch.Tensor = (places * self._embeddings // (count + 2) + attempt) % self._embeddings
        return tokens

    def _own_logits(self, tokens: torch.Tensor, cache: Any, start: int = 0) -> torch.Tensor:
        positions = torch.arange(start, start + len(tokens), device=tokens.device)[None] if start else None
        return self._architecture.last_logits(self._model, tokens[None], cache, positions)[0].float()

    def _trials(self, attempt: int) -> list[_Trial]:
        """The runs to compare: at the last positions if the model has attention, at the first few, and of one token.

        A first token attends to a single key, so a model that hides some slots of the cache differs most there.
        """
        trials = []
        with self._running("its own cache"):
            if self._architecture.attention_types:
                trials.append(self._trial_at_the_end(self._tokens(_LATE_TOKENS, attempt)))
            for count in (min(_EARLY_TOKENS, self._max_length), 1):
                trials.append(self._trial_from_the_start(self._tokens(count, attempt)))
        return trials

    def _trial_from_the_start(self, tokens: torch.Tensor) -> _Trial:
        logits = self._own_logits(tokens, DynamicCache(config=self._architecture.config))
        if not logits.isfinite().all():
            raise TraceError("The model's logits are not finite.", "If it overflows float16, load it in bfloat16.")
        return _Trial(tokens, 0, logits)

    def _require_last_position(self) -> None:
        with PositionGuard(self._architecture.text_config, self._max_length):
            self._own_logits(self._tokens(1), DynamicCache(config=self._architecture.config), self._max_length - 1)

    def _trial_at_the_end(self, tokens: torch.Tensor) -> _Trial:
        """Run `tokens` at the last positions, after a made-up past.

        The model's cache keeps all of that past, even in sliding layers, so that its own masks decide what it sees.
        """
        start = self._max_length - len(tokens)
        cache = DynamicCache(config=self._architecture.config)
        for index, keys, values in self._made_up_past(start):
            cache.layers[index] = DynamicLayer()  # type: ignore[no-untyped-call]
            cache.update(keys, values, index)
        return _Trial(tokens, start, self._own_logits(tokens, cache, start))

    def _made_up_past(self, length: int) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """Each attention layer's index, keys and values, for a past of `length` positions.

        The keys are zeros, so attention gives them all the same weight. A value that is multiplied by the number of
        keys then counts as much as a whole real past.
        """
        architecture = self._architecture
        for index, (kind, example) in enumerate(zip(architecture.layer_types, self._example.layers, strict=True)):
            if kind not in ATTENTION:
                continue
            real_keys, real_values = keys_and_values(example)
            keys = real_keys.new_zeros(*real_keys.shape[:2], length, real_keys.shape[3])
            values = real_values.new_zeros(*real_values.shape[:2], length, real_values.shape[3])
            weights = {0: length}
            if kind == "sliding_attention":
                oldest_seen = self._max_length - architecture.window
                weights |= dict.fromkeys((oldest_seen - 1, oldest_seen), architecture.window)
            largest = torch.finfo(values.dtype).max
            for turn, (position, weight) in enumerate(weights.items()):
                if 0 <= position < length:
                    # Each value gets a direction of its own, so that none can stand in for another.
                    direction = real_values[:, :, -1].roll(turn, -1)
                    values[:, :, position] = (direction.double() * weight).clamp(-largest, largest)
            yield index, keys, values

    def _decoder(self, rows: int, right_aligned: bool, repetition_penalty: float = 1.0, min_p: float = 0.0) -> Decoder:
        return Decoder(
            self._model,
            self._architecture,
            self._example,
            vocabulary=self.vocabulary,
            max_batch=rows,
            max_length=self._max_length,
            right_aligned=right_aligned,
            repetition_penalty=repetition_penalty,
            min_p=min_p,
        )

    def _lasting_differences(self, *, right_aligned: bool) -> dict[int, float]:
        """The differences that a second set of tokens shows too.

        One set is not enough, since rounding alone can send a token to another expert.
        """
        first = self._differences(self._trials(attempt=0), right_aligned)
        second = self._differences(self._trials(attempt=1), right_aligned) if first else {}
        return {position: difference for position, difference in first.items() if position in second}

    def _differences(self, all_trials: Sequence[_Trial], right_aligned: bool) -> dict[int, float]:
        """The positions at which a fixed cache gives other logits, each with the difference as a share of their spread.

        If the model is to serve batches, the early and the late trial take their last step together.
        """
        tolerance = _HALF_TOLERANCE if self._architecture.dtype.itemsize <= 2 else _WIDE_TOLERANCE
        rows = min(self._max_batch, 2)
        differences = {}
        with self._running("a fixed cache"):
            decoder = self._decoder(rows, right_aligned)
            for first in range(0, len(all_trials), rows):
                trials = all_trials[first : first + rows]
                for trial, logits in zip(trials, self._fixed_logits(decoder, trials), strict=True):
                    # A shift of all logits changes no token. Logits far from 0, as GPT-2's are, are rounded coarsely.
                    difference = (logits - trial.logits).std()
                    spread = trial.logits.std()
                    rounding = torch.finfo(self._architecture.dtype).eps / 2 * trial.logits.abs().mean()
                    if not difference <= tolerance * spread + rounding:
                        differences[trial.last_position] = float(difference / spread)
        return differences

    def _fixed_logits(self, decoder: Decoder, trials: Sequence[_Trial]) -> torch.Tensor:
        """The logits of each trial with the fixed cache. Each gets its own row, as a prompt does in the token loop."""

        def vector(*values: int) -> torch.Tensor:
            return torch.tensor(values, device=self._architecture.device)

        for row, trial in enumerate(trials):
            decoder.clear(vector(row))
            if trial.start:
                for index, keys, values in self._made_up_past(trial.start):
                    decoder.cache[index].get_buffer("keys")[row, :, : trial.start] = keys[0]
                    decoder.cache[index].get_buffer("values")[row, :, : trial.start] = values[0]
            prompt = trial.tokens[:-1]
            for done in range(0, len(prompt), _CHUNK):
                decoder.prefill(prompt[done : done + _CHUNK], vector(row), vector(trial.start + done))
        tokens = torch.stack([trial.tokens[-1] for trial in trials])
        return decoder.step(tokens, vector(*(trial.last_position for trial in trials))).float()

    def _require_state_in_chunks(self, right_aligned: bool) -> None:
        """Refuse a model that starts a chunk from an empty recurrent state.

        Its logits alone may not show that: after a few tokens, the difference can look like rounding.
        """
        if all(kind in ATTENTION for kind in self._architecture.layer_types):
            return
        decoder = self._decoder(1, right_aligned)
        states = [tensor for name, tensor in decoder.cache.named_buffers() if "recurrent_states" in name]

        def reads_state(count: int) -> bool:
            ids = self._tokens(count)[None]
            positions = torch.arange(count, device=self._architecture.device)[None]
            logits = []
            for value in (0, 1):
                for tensor in decoder.cache.buffers():
                    tensor.zero_()
                for tensor in states:
                    tensor.fill_(value)
                logits.append(decoder.extend(ids, positions))
            return not torch.equal(*logits)

        if states and not reads_state(_CHUNK) and reads_state(1):
            raise refusal("it forgets its recurrent state when it reads several tokens at once")

    def _refusal(self, differences: dict[int, float]) -> TraceError:
        position = min(differences)
        error = refusal(
            f"with a fixed cache of {self._max_length} tokens, its logits differ from its own by "
            f"{differences[position]:.0%} at position {position}"
        )
        if position < _EARLY_TOKENS:
            return error
        return TraceError(error.cause, "Its first positions agree, so lower max_length to within its attention window.")

    @contextlib.contextmanager
    def _running(self, how: str) -> Iterator[None]:
        try:
            with running_on(self._architecture.device), torch.no_grad():
                yield
        except KernelLensError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise UsageError(
                    f"A cache of {self._max_batch} rows of {self._max_length} tokens does not fit in memory.",
                    f"Lower max_batch or max_length. {FREE_MEMORY}",
                ) from None
            raise refusal(f"with {how}, it fails with {type(error).__name__}: {error}") from error
