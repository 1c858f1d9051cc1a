"""Runs a stored language model of version 1, whose cache is state with a row of `max_length` for each request."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from kl_core import LoadedModel
from kl_llm._config import Config
from kl_llm._scheduling.device import Device
from kl_llm._scheduling.engine import Choices, Engine
from kl_llm._scheduling.pages import Pages
from kl_llm._scheduling.request import Request

_SHORTEST_CHUNK = 2


class StoredEngine(Engine):
    """The engine for a bundle of version 1.

    Such a model has the methods `clear(row)`, `prefill(tokens, row, start)` and `decode`, which also samples. A step
    runs all rows up to the last one in use, with the same sampling settings. It would overwrite the cache of a prompt
    that is half read, so no step runs between the chunks of a prompt.
    """

    interleaves = False

    def __init__(self, model: LoadedModel, backend: str | None, config: Config, device: Device) -> None:
        super().__init__(model, backend, config, device)
        self.pages = Pages(2 * config.max_batch, config.max_length, reuses=False)  # They only count the rows.
        decode = next(graph.signature for graph in model.manifest.graphs if graph.method == "decode")
        self._arrays["sampling"] = device.zeros((3,), "float32")
        self._arrays["logits"] = device.zeros((config.max_batch, config.vocabulary), decode.results[1].dtype)
        self._row = 0  # The row of the prompt that is in prefill.

    def has_room_for(self, request: Request) -> bool:
        samples_alike = all(row.sampling == request.sampling for row in filter(None, self.rows))
        return samples_alike and super().has_room_for(request)

    def begin(self, request: Request) -> None:
        self._row = [*self.rows, None].index(None)
        if self.config.needs_clearing:
            self._run("clear", [self._row])

    def read(self, request: Request, most: int) -> int:
        if most < _SHORTEST_CHUNK:
            return 0
        start = request.position
        count = min(most, self.config.prefill_chunk)
        self._run("prefill", request.tokens[start : start + count], [self._row], [start])
        return count

    def join(self, request: Request) -> None:
        self.rows[self._row : self._row + 1] = [request]
        self.is_seated = False

    def leave(self, request: Request) -> None:
        self.rows[self.rows.index(request)] = None
        while self.rows and self.rows[-1] is None:
            self.rows.pop()
        self.is_seated = False

    def decode(self) -> None:
        self._write_tokens(self.rows)
        if not self.is_seated:
            self._write("sampling", next(filter(None, self.rows)).sampling, np.float32)
        self.is_seated = True
        self._call("decode", len(self.rows))

    def choose(self) -> Callable[[], Choices]:
        return self._send("chosen")

    def reset(self) -> None:
        super().reset()
        self._model.reset_state()  # A mask does not hide a NaN in the cache from later prompts.

    def _arguments(self, method: str, size: int) -> tuple[tuple[Any, ...], list[Any] | None]:
        inputs = (*self._first_rows("tokens positions forced seeds", size), self._arrays["sampling"])
        return inputs, self._first_rows("chosen logits", size)

    def _run(self, method: str, *inputs: list[int]) -> None:
        arrays = tuple(np.array(values, np.int64) for values in inputs)
        self._model.run(arrays, self._backend, method=method, stream=self.device.stream)
