"""A compiled language model, as its user calls it."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from kl_core import CudaRunner, InputError, LoadedModel, UsageError, find_gpu, open_bundle, require_backend_name
from kl_llm._config import Config
from kl_llm._loop import TokenLoop
from kl_llm._queue import Array, CudaQueue, HostQueue
from kl_llm._request import Request, make_request
from kl_llm._text import Text
from kl_llm._turns import Turns

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

GENAI = "onnxruntime-genai"
_FORMS = "A prompt is a text, a list of token ids, or a list of chat messages."


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _is_batch(prompts: Any) -> bool:
    """Whether `prompts` is a list of prompts, and not one prompt that is a list of ids or of messages."""
    if not isinstance(prompts, (list, tuple)) or not prompts:
        return False
    return isinstance(_plain(prompts[0]), (str, list, tuple))


def _is_text(prompt: Any) -> bool:
    """Whether a prompt is a text or a list of chat messages, and not token ids."""
    return isinstance(prompt, str) or (bool(prompt) and isinstance(prompt[0], Mapping))


def _listed(prompts: Any) -> list[Any]:
    listed = [_plain(prompt) for prompt in prompts] if _is_batch(prompts) else [prompts]
    for prompt in listed:
        if not isinstance(prompt, (str, list, tuple)):
            raise InputError(f"Expected a prompt, got a {type(prompt).__name__}.", _FORMS)
    return listed


class LLM:
    """A compiled language model. It runs the bundle `model` on `backend`, or else on the first usable backend.

    Threads that call it at once take turns.

    A prompt is a text, a list of chat messages, or a list of token ids. Ids are answered in ids, and the rest in text.
    """

    def __init__(self, model: LoadedModel, backend: str | None = None) -> None:
        if backend is not None:
            require_backend_name(backend)
        self.model = model
        self.config = Config.of(model.bundle)
        self._backend = backend
        self._turns = Turns()
        self._loop: TokenLoop | None = None

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        max_new_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_tokens: Sequence[int] | None = None,
    ) -> Any:
        """The answer to one prompt, or a list of the answers to several.

        The options default to the model's generation config, and a `temperature` of 0 is greedy.
        An answer ends with a stop token, which ids include and text does not, or after `max_new_tokens`.
        """
        prompts = _plain(prompts)
        listed = _listed(prompts)
        request = make_request(
            self.config, self._encode(listed), max_new_tokens, temperature, top_k, top_p, seed, stop_tokens
        )
        answers: list[Any] = [[] for _ in listed]
        with self._turn() as loop:
            for first in range(0, len(listed), self.config.max_batch):
                for index, token in loop.tokens(request.rows[first : first + self.config.max_batch], request):
                    answers[first + index].append(token)
        for index, prompt in enumerate(listed):
            if _is_text(prompt):
                answers[index] = "".join(self._pieces(request, index, answers[index]))
        return answers if _is_batch(prompts) else answers[0]

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int | None = None,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop_tokens: Sequence[int] | None = None,
    ) -> Generator[Any, None, None]:
        """As `generate` for one prompt, but it yields ids or pieces of text as they come.

        Other threads wait for the model until the stream has ended or is closed.
        """
        prompt = _plain(prompt)
        if _is_batch(prompt):
            raise InputError("stream takes one prompt, and got a list of them.", f"{_FORMS} Use generate for several.")
        request = make_request(
            self.config, self._encode(_listed(prompt)), max_new_tokens, temperature, top_k, top_p, seed, stop_tokens
        )
        return self._stream(request, as_text=_is_text(prompt))

    def logits(self, prompts: Prompt | Sequence[Prompt]) -> Array:
        """The model's float32 logits for the token after a prompt, or a row of them for each of several."""
        prompts = _plain(prompts)
        request = make_request(self.config, self._encode(_listed(prompts)), max_new_tokens=1, temperature=0)
        size = self.config.max_batch
        with self._turn() as loop:
            parts = [loop.logits(request.rows[at : at + size], request) for at in range(0, len(request.rows), size)]
        return np.concatenate(parts) if _is_batch(prompts) else np.asarray(parts[0][0])

    def export(self, dir: str | os.PathLike[str], format: str = "bundle", **options: Any) -> Path:
        """Copy the bundle to a folder, which `kl_llm.load` opens. Other formats and options are the model's."""
        if format == GENAI:
            raise UsageError(
                f"The export for {GENAI} compiles the PyTorch model again, and a loaded bundle does not have it.",
                "Export what compile_causal_lm returns.",
            )
        return self.model.export(dir, cast(Any, format), **options)

    def close(self) -> None:
        """Wait for this thread's turn, and free the model's memory."""
        with self._turns.take():
            self.model.close()
            if self._loop is not None:
                self._loop.close()
                self._loop = None

    def __enter__(self) -> LLM:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"LLM({self.model.name!r}, max_batch={self.config.max_batch}, max_length={self.config.max_length})"

    @functools.cached_property
    def _text(self) -> Text:
        return Text(self.model.bundle, self.config)

    def _encode(self, prompts: Sequence[Any]) -> list[Sequence[Any]]:
        return [self._text.encode(prompt) if _is_text(prompt) else prompt for prompt in prompts]

    def _pieces(self, request: Request, index: int, tokens: Iterable[int]) -> Iterator[str]:
        shown = (token for token in tokens if token not in request.stop_tokens)
        return self._text.pieces(request.rows[index].prompt, shown)

    def _stream(self, request: Request, *, as_text: bool) -> Generator[Any, None, None]:
        with self._turn() as loop:
            tokens = (token for _, token in loop.tokens(request.rows, request))
            pieces = self._pieces(request, 0, tokens) if as_text else tokens
            for piece in pieces:
                yield piece
                self._turns.resume()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[TokenLoop]:
        with self._turns.take():
            if self._loop is None:
                runner = self.model.runner(self._backend, "decode")
                first_graph = getattr(runner, "runners", [runner])[0]
                gpu = find_gpu() if isinstance(first_graph, CudaRunner) else None
                queue = HostQueue() if gpu is None else CudaQueue(gpu, self.config.max_batch)
                self._loop = TokenLoop(self.model, self._backend, self.config, queue)
            yield self._loop


def load(name_or_path: str | os.PathLike[str], backend: str | None = None) -> LLM:
    """The language model that was compiled under this name, or exported to this folder."""
    return LLM(LoadedModel(open_bundle(name_or_path)), backend)
