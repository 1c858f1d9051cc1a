"""Serves a language model's answers, whole or token by token."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from kl_core._errors import BackendError, InputError
from kl_core._model import LoadedModel
from kl_core.triton_server._instance import Instance
from kl_core.triton_server._messages import array_of, carries_text, failure_of, response_of, server
from kl_core.triton_server._python_model import TOKENIZER_FILE

_PROMPTS = ("input_ids", "text_input", "messages")
_IN_JSON = ("messages", "json_schema", "template_arguments")
_PIECES_BETWEEN_POLLS = 8


@dataclass(frozen=True)
class _Job:
    """One request for an answer. `options` are the keyword arguments of `stream`."""

    sender: Any
    prompt: Any
    options: dict[str, Any]
    streams: bool


class ServedLanguageModel:
    """A language model in the server's Python backend. A subclass sets `generator` to `kl_llm.LLM`.

    The model's scheduler forms the batches. Each request has a thread that passes its answer on.
    """

    generator: ClassVar[Callable[[LoadedModel, str | None], Any]]

    def initialize(self, arguments: Mapping[str, str]) -> None:
        instance = Instance(arguments)
        has_text = TOKENIZER_FILE in instance.bundle.manifest.files
        if has_text and not carries_text():
            raise BackendError(
                f"This server's Python backend cannot pass text under NumPy {np.__version__}.",
                "Use the server's release 24.11 or newer, install numpy<2 for it, or compile without a tokenizer.",
            )
        model = LoadedModel(instance.bundle)
        self._llm = type(self).generator(model, instance.backend)
        with instance.on_device():
            instance.load_graphs(model)
            self._llm.start()
        if has_text:
            self._llm.token_text(0)  # This reads the tokenizer.
        most = 2 * self._llm.config.max_batch  # So a row that comes free has a request waiting for it.
        self._room = threading.Semaphore(most)
        self._threads = ThreadPoolExecutor(most)

    def execute(self, requests: Sequence[Any]) -> None:
        """Start on the requests. This blocks while many are under way, so that the server's queue policy applies."""
        for request in requests:
            sender = request.get_response_sender()
            try:
                job = _read(request, sender)
            except Exception as error:
                sender.send(failure_of(error), server.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
                continue
            self._room.acquire()
            self._threads.submit(self._serve, job)

    def finalize(self) -> None:
        self._threads.shutdown()
        self._llm.close()

    def _serve(self, job: _Job) -> None:
        try:
            job.sender.send(self._answer(job), server.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        except Exception as error:
            server.Logger.log_error(f"A request was left unanswered: {error}")
        finally:
            self._room.release()

    def _answer(self, job: _Job) -> Any:
        """Answer one job. The result is its last response, or None if all have been sent."""
        pieces = []
        try:
            with self._llm.stream(job.prompt, **job.options) as stream:
                for count, piece in enumerate(stream):
                    if count % _PIECES_BETWEEN_POLLS == 0 and job.sender.is_cancelled():
                        server.Logger.log_verbose(f"A request was cancelled after {count} pieces of its answer.")
                        cancelled = server.TritonError("The request was cancelled.", server.TritonError.CANCELLED)
                        return server.InferenceResponse([], cancelled)
                    if job.streams:
                        job.sender.send(_response(job, piece if isinstance(piece, str) else [piece]))
                    else:
                        pieces.append(piece)
            return None if job.streams else _response(job, pieces)
        except Exception as error:
            return failure_of(error)


def _response(job: _Job, pieces: Any) -> Any:
    if isinstance(job.prompt, str) or isinstance(job.prompt[0], dict):
        return response_of({"text_output": "".join(pieces)})
    return response_of({"output_ids": np.array(pieces, np.int64)})


def _read(request: Any, sender: Any) -> _Job:
    # The server's route `generate` turns each key that is no input into a parameter.
    if unknown := [name for name in json.loads(request.parameters() or "{}") if not name.startswith("triton_")]:
        raise InputError(
            f"The model does not apply the parameter {unknown[0]!r:.60}.",
            "Its options are inputs, such as max_new_tokens. Its config lists them.",
        )
    given = {tensor.name(): _value(tensor) for tensor in request.inputs()}
    prompts = [given.pop(name) for name in _PROMPTS if name in given]
    if len(prompts) != 1:
        raise InputError(f"The request has {len(prompts)} prompts.", f"Send one of the inputs {list(_PROMPTS)}.")
    streams = given.pop("stream", False)
    return _Job(sender, prompts[0], given, streams)


def _value(tensor: Any) -> Any:
    name = tensor.name()
    if name in ("input_ids", "stop_tokens"):
        return array_of(tensor).tolist()
    if name not in ("text_input", "stop", *_IN_JSON):
        return array_of(tensor).item()
    try:
        texts = [item.decode() for item in tensor.as_numpy().flat]
        if name == "stop":
            return texts
        value = json.loads(texts[0]) if name in _IN_JSON else texts[0]
    except (ValueError, RecursionError) as error:
        remedy = "Send JSON in UTF-8." if name in _IN_JSON else "Send UTF-8."
        raise InputError(f"{name} cannot be read: {error}.", remedy) from None
    if name == "messages" and not (isinstance(value, list) and value and all(isinstance(one, dict) for one in value)):
        raise InputError("messages is not a list of chat messages.", 'Send [{"role": "user", "content": "..."}].')
    return value
