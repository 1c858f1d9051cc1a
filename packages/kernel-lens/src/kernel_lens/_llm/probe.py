"""Runs the model on a few tokens with its own cache. That gives the states' shapes, and logits to hold ours to."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers import DynamicCache

from kernel_lens._llm.architecture import Architecture
from kernel_lens._llm.cache import refusal
from kernel_lens._llm.decoder import Decoder
from kl_core import FREE_MEMORY, KernelLensError, TraceError, is_out_of_memory
from kl_trace import running_on

_LENGTH, _CHUNK = 5, 2
# Of the logits' spread. The two runs use other kernels, and float32 ones may compute in TF32.
_WIDE_TOLERANCE, _HALF_TOLERANCE = 0.01, 0.125


class Probe:
    """One short run of a model with its own cache."""

    def __init__(self, model: Any, architecture: Architecture) -> None:
        self._model, self._architecture = model, architecture
        self.cache = DynamicCache(config=architecture.config)
        with self._running("its own cache"):
            count = model.get_input_embeddings().weight.shape[0]
            self._tokens = torch.arange(1, _LENGTH + 1, device=architecture.device) * count // (_LENGTH + 2)
            self._logits = architecture.last_logits(model, self._tokens[None], self.cache)[0].float()
        self.vocabulary = self._logits.shape[0]
        if self.vocabulary > count:
            raise refusal(f"it predicts {self.vocabulary} tokens, and has embeddings for {count}")
        if not self._logits.isfinite().all():
            raise TraceError("The model's logits are not finite.", "If it overflows float16, load it in bfloat16.")

    def decoder(self, max_batch: int, max_length: int, repetition_penalty: float) -> Decoder:
        return Decoder(
            self._model,
            self._architecture,
            self.cache,
            vocabulary=self.vocabulary,
            max_batch=max_batch,
            max_length=max_length,
            repetition_penalty=repetition_penalty,
        )

    def require_same_logits(self) -> None:
        """Two chunks and a step, in a cache with room to spare, must give what the model's one call gave."""
        decoder, tokens = self.decoder(1, 4 * _LENGTH, 1.0), self._tokens
        with self._running("a fixed cache"):
            places = torch.arange(_LENGTH, device=tokens.device)
            for start in range(0, _LENGTH - 1, _CHUNK):
                decoder.prefill(tokens[start : start + _CHUNK], places[:1], places[start : start + 1])
            logits = decoder.step(tokens[-1:], places[-1:])[0].float()
        spread = (self._logits - self._logits.mean()).norm()
        tolerance = _HALF_TOLERANCE if self._architecture.dtype.itemsize <= 2 else _WIDE_TOLERANCE
        if not (difference := (logits - self._logits).norm()) <= tolerance * spread:
            raise refusal(f"with a fixed cache, its logits differ from its own by {difference / spread:.0%}")

    @contextlib.contextmanager
    def _running(self, how: str) -> Iterator[None]:
        try:
            with running_on(self._architecture.device), torch.no_grad():
                yield
        except KernelLensError:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise TraceError("The model ran out of memory on a few tokens.", FREE_MEMORY) from error
            raise refusal(f"with {how}, it fails with {type(error).__name__}: {error}") from error
