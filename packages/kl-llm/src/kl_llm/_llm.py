"""A compiled language model, as its user calls it."""

from __future__ import annotations

import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from kl_core import InputError, LoadedModel, UsageError, open_bundle, require_backend_name
from kl_llm._answers import Answer, AnswerReader, whole_answers
from kl_llm._config import TOKENIZER_FILE, WEIGHTS_PREFIX, Config
from kl_llm._options import Options
from kl_llm._requests import FORMS, Prompt, Requests, is_text, listed
from kl_llm._scheduling.request import Array
from kl_llm._scheduling.scheduler import Statistics
from kl_llm._scheduling.worker import Worker, closed_error
from kl_llm._stream import Item, Stream

GENAI = "onnxruntime-genai"


class LLM:
    """A compiled language model. It runs the bundle `model` on `backend`, or else on the first usable backend.

    Any number of threads may call it at once. Their requests share the model's steps.

    A prompt is a text, a list of chat messages, or a list of token ids. `options` are the fields of `Options`.

    Args:
        cache_tokens: How many tokens the cache holds, for all requests together. By default it has room for
            `max_batch` answers of `max_length`, or else takes 80% of the GPU's free memory.
        reuse_prefixes: Whether a prompt that starts like an earlier one takes that part from the cache. A caller can
            then tell what others have asked, so turn it off among callers who do not trust each other.
    """

    def __init__(
        self,
        model: LoadedModel,
        backend: str | None = None,
        *,
        cache_tokens: int | None = None,
        reuse_prefixes: bool = True,
    ) -> None:
        if backend is not None:
            require_backend_name(backend)
        self.model = model
        self.config = config = Config.of(model.bundle)
        if cache_tokens is not None and not config.page_size:
            raise UsageError(
                f"{model.name!r} was compiled by an earlier release, so its cache has a fixed size.",
                "Leave cache_tokens out, or compile it again.",
            )
        self._new_worker = functools.partial(Worker, model, backend, config, cache_tokens, reuses=reuse_prefixes)
        self._requests = Requests(model.bundle, config)
        self._worker: Worker | None = None
        self._is_closed = False
        self._lock = threading.RLock()

    def generate(self, prompts: Prompt | Sequence[Prompt], max_new_tokens: int | None = None, **options: Any) -> Any:
        """Generate the answer to one prompt, or a list of answers to a list of prompts.

        A text or a chat is answered with text, and a list of token ids with token ids. An answer ends at a stop token,
        or after `max_new_tokens`. Token ids include the stop token, and text does not.
        """
        found, is_batch = listed(prompts)
        answers = self._wait_for(self._requests.make(found, max_new_tokens, _plain_options(options, "complete")))
        results = [answer.text if is_text(one) else answer.tokens for one, answer in zip(found, answers, strict=True)]
        return results if is_batch else results[0]

    def stream(self, prompt: Prompt, max_new_tokens: int | None = None, **options: Any) -> Stream[Any]:
        """Stream the answer to one prompt, as pieces of text or as token ids. The arguments are as in `generate`."""
        found, is_batch = listed(prompt)
        if is_batch:
            raise InputError("stream takes one prompt, and got a list of them.", f"{FORMS} Use updates for several.")
        readers = self._requests.make(found, max_new_tokens, _plain_options(options, "updates"))
        if is_text(found[0]):
            return self._submit(readers, lambda part: [part.text] if part.text else [], watch=True)
        return self._submit(readers, lambda part: part.tokens, watch=True)

    def complete(
        self, prompts: Prompt | Sequence[Prompt], max_new_tokens: int | None = None, **options: Any
    ) -> list[Answer]:
        """Generate an `Answer` for each prompt, with its text, tokens, log probabilities, tool calls and finish reason.

        The result is always a flat list. With the option `n=2`, it has two answers to each prompt.
        """
        return self._wait_for(self._readers(prompts, max_new_tokens, options))

    def updates(
        self, prompts: Prompt | Sequence[Prompt], max_new_tokens: int | None = None, **options: Any
    ) -> Stream[Answer]:
        """Stream the answers that `complete` would return.

        Each item is an `Answer` with only what is new, and its `index` says which answer it continues.
        """
        return self._submit(self._readers(prompts, max_new_tokens, options), lambda part: [part], watch=True)

    def logits(self, prompts: Prompt | Sequence[Prompt]) -> Array:
        """The model's float32 logits for the token that follows a prompt. A list of prompts gets a row for each."""
        found, is_batch = listed(prompts)
        readers = self._requests.make(found, 1, Options(temperature=0))
        for reader in readers:
            reader.request.wants_logits = True
        self._wait_for(readers)
        rows = np.stack([cast(Array, reader.request.logits) for reader in readers])
        return rows if is_batch else rows[0]

    def token_text(self, token: int) -> str:
        """The text of one token alone, to show beside its log probability."""
        return self._requests.text.token_text(token)

    def start(self) -> None:
        """Load the model, allocate its cache and capture its CUDA graphs now, and not at the first request."""
        self._started()

    @property
    def statistics(self) -> Statistics:
        """The present number of requests and use of the cache, and the token counts since the model was loaded."""
        return Statistics() if self._worker is None else self._worker.statistics

    @property
    def is_healthy(self) -> bool:
        """False once the model is closed, or the GPU has had a fault that lasts for the process."""
        return not self._is_closed and (self._worker is None or self._worker.is_healthy)

    def load_weights(self, weights: Any) -> None:
        """Replace the model's weights between two decoding steps.

        `weights` is a `state_dict` of the model, a part of one, or the path of a `.safetensors` file.

        The cache is emptied. Answers that are under way keep their tokens so far, and go on with the new weights.
        """
        model = self.model

        def load() -> None:
            model.load_weights(weights, prefix=WEIGHTS_PREFIX)

        with self._lock:
            if self._worker is None:
                return load()
            done = self._worker.with_empty_cache(load)
        done.result()

    def export(self, dir: str | os.PathLike[str], format: str = "bundle", **options: Any) -> Path:
        """Copy the bundle to a folder that `kl_llm.load` opens. Other formats are as in `CompiledModel.export`."""
        if format == GENAI:
            raise UsageError(
                f"The export for {GENAI} compiles the PyTorch model again, and a loaded bundle does not have it.",
                "Export what compile_causal_lm returns.",
            )
        return self.model.export(dir, cast(Any, format), **options)

    def close(self) -> None:
        """Free the model's memory. An answer that is unfinished ends with an error."""
        with self._lock:
            self._is_closed = True
            if self._worker is not None:
                self._worker.close()
                self._worker = None
            self.model.close()

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LLM({self.model.name!r}, max_batch={self.config.max_batch}, max_length={self.config.max_length})"

    def _readers(self, prompts: Any, max_new_tokens: int | None, options: dict[str, Any]) -> list[AnswerReader]:
        has_text = TOKENIZER_FILE in self.model.manifest.files
        return self._requests.make(listed(prompts)[0], max_new_tokens, Options.of(options), decodes_ids=has_text)

    def _started(self) -> Worker:
        with self._lock:
            if self._is_closed:
                raise closed_error()
            if self._worker is None:
                self._worker = self._new_worker()
                weakref.finalize(self, self._worker.close)
            return self._worker

    def _submit(
        self, readers: list[AnswerReader], items_of: Callable[[Answer], Iterable[Item]], *, watch: bool
    ) -> Stream[Item]:
        stream = Stream(readers, items_of, self)
        for reader in readers:
            reader.request.is_watched |= watch
        with self._lock:
            self._started().submit([reader.request for reader in readers])
        return stream

    def _wait_for(self, readers: list[AnswerReader]) -> list[Answer]:
        with self._submit(readers, lambda part: [part], watch=False) as stream:
            return whole_answers(stream)


def _plain_options(given: dict[str, Any], richer: str) -> Options:
    """The checked options of `generate` or `stream`, which return only text or token ids.

    An option that needs an `Answer`, such as `logprobs`, is refused. The error points to the method named `richer`.
    """
    options = Options.of(given)
    for name in ("n", "logprobs", "tools"):
        if getattr(options, name) is not None:
            raise UsageError(f"This call gives only text or ids, so it cannot apply {name}=.", f"Call {richer}.")
    return options


def load(
    name_or_path: str | os.PathLike[str],
    backend: str | None = None,
    *,
    cache_tokens: int | None = None,
    reuse_prefixes: bool = True,
) -> LLM:
    """Open the language model that was compiled under this name, or exported to this folder.

    The other arguments are as in `LLM`.
    """
    model = LoadedModel(open_bundle(name_or_path))
    return LLM(model, backend, cache_tokens=cache_tokens, reuse_prefixes=reuse_prefixes)
