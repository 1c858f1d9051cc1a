"""Serves a language model's answers, whole or token by token."""

from __future__ import annotations

import contextlib
import json
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from kl_core._errors import BackendError, InputError, KernelLensError
from kl_core._model import LoadedModel
from kl_core.triton_server._instance import Instance
from kl_core.triton_server._messages import array_of, carries_text, failure_of, response_of, server
from kl_core.triton_server._python_model import TOKENIZER_FILE

_PROMPTS = ("input_ids", "text_input", "messages")
_PIECES_BETWEEN_POLLS = 8


@dataclass(frozen=True)
class _Job:
    """One request for an answer.

    `options` are the keyword arguments of `generate`.
    """

    sender: Any
    prompt: Any
    options: dict[str, Any]
    streams: bool

    def can_join(self, other: _Job) -> bool:
        """Whether the two can share a batch. A seeded request cannot, since its draws depend on its place there."""
        is_seeded = "seed" in self.options and self.options.get("temperature") != 0  # The model may sample by default.
        return self.options == other.options and not (self.streams or other.streams or is_seeded)

    def finish(self, response: Any = None) -> None:
        self.sender.send(response, server.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


class ServedLanguageModel:
    """A language model in the server's Python backend. A subclass sets `generator` to `kl_llm.LLM`.

    A worker thread answers the requests, so that new ones can gather into a batch meanwhile.
    """

    generator: ClassVar[Callable[[LoadedModel, str | None], Any]]

    def initialize(self, arguments: Mapping[str, str]) -> None:
        self._instance = instance = Instance(arguments)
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
            if has_text:
                self._llm.generate("Read the tokenizer.", 0, temperature=0)
        self._jobs: queue.Queue[_Job | None] = queue.Queue(self._llm.config.max_batch)
        self._worker = threading.Thread(target=self._work, daemon=True)
        self._worker.start()

    def execute(self, requests: Sequence[Any]) -> None:
        """Queue the requests for the worker.

        This blocks while a whole batch is waiting here, so that further requests stay under the server's queue policy.
        """
        for request in requests:
            sender = request.get_response_sender()
            try:
                self._jobs.put(_read(request, sender))
            except Exception as error:
                sender.send(failure_of(error), server.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def finalize(self) -> None:
        self._jobs.put(None)
        self._worker.join()
        self._llm.close()

    def _work(self) -> None:
        with self._instance.on_device():
            while self._answer_waiting():
                pass

    def _answer_waiting(self) -> bool:
        """Answer the waiting jobs, up to a batch of them. The result is False once `finalize` has been called.

        No sender outlives this call, since the server cannot unload the model while one lives.
        """
        taken = [self._jobs.get()]
        while len(taken) < self._jobs.maxsize and not self._jobs.empty():
            taken.append(self._jobs.get())
        batches: list[list[_Job]] = []
        for job in filter(None, taken):
            for batch in batches:
                if job.can_join(batch[0]):
                    batch.append(job)
                    break
            else:
                batches.append([job])
        for batch in batches:
            try:
                self._answer(batch)
            except Exception as error:  # A response could not be sent. The thread must live for the others.
                server.Logger.log_error(f"A request was left unanswered: {error}")
        return None not in taken

    def _answer(self, batch: list[_Job]) -> None:
        answers = None
        if len(batch) > 1:
            # If the batch fails, each job runs alone below, which shows whether it is at fault.
            with contextlib.suppress(KernelLensError):
                answers = self._llm.generate([job.prompt for job in batch], **batch[0].options)
                server.Logger.log_verbose(f"{len(batch)} requests were answered in one batch.")
        for at, job in enumerate(batch):
            job.finish(self._answer_alone(job) if answers is None else _response(job, answers[at]))

    def _answer_alone(self, job: _Job) -> Any:
        """Answer one job. The result is its last response, or None if all have been sent."""
        pieces = []
        try:
            with contextlib.closing(self._llm.stream(job.prompt, **job.options)) as stream:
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
    if name not in ("text_input", "messages"):
        return array_of(tensor).item()
    try:
        text = tensor.as_numpy().item().decode()
        value = json.loads(text) if name == "messages" else text
    except ValueError as error:
        raise InputError(f"{name} cannot be read: {error}.", "Send UTF-8, which for messages is JSON.") from None
    if name == "messages" and not (isinstance(value, list) and value and all(isinstance(one, dict) for one in value)):
        raise InputError("messages is not a list of chat messages.", 'Send [{"role": "user", "content": "..."}].')
    return value
