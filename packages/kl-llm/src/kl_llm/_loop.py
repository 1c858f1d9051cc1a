"""The token loop. Each step leaves its successor's inputs on the device, so the host only queues steps and reads."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from kl_core import Bound, LoadedModel, RunError
from kl_llm._config import SHORTEST_CHUNK, Config
from kl_llm._queue import Array, Queue
from kl_llm._request import Request, Row


def chunks(length: int, longest: int) -> Iterator[tuple[int, int]]:
    """Splits a length into ranges that `prefill` takes."""
    start = 0
    while start < length:
        stop = min(start + longest, length)
        if stop < length:
            stop = min(stop, length - SHORTEST_CHUNK)
        yield start, stop
        start = stop


def _prefilled(row: Row) -> int:
    """How many of the prompt's tokens go through `prefill`.

    That is all but the last, which is the first step's input. If they are too few for a chunk, steps feed them too.
    """
    if len(row.prompt) > SHORTEST_CHUNK:
        return len(row.prompt) - 1
    return 0


def _steps_in_prompt(row: Row) -> int:
    """How many steps only feed the prompt, and so give no token of the answer."""
    return len(row.prompt) - 1 - _prefilled(row)


def _integers(values: Any) -> Array:
    return np.array(values, np.int64)


class TokenLoop:
    """Runs a compiled language model's methods to make tokens.

    It serves one batch at a time, in the first rows of the model's state.
    """

    def __init__(self, model: LoadedModel, backend: str | None, config: Config, queue: Queue) -> None:
        self._model = model
        self._backend = backend
        self._config = config
        self._queue = queue
        self._steps: dict[int, tuple[list[Any], Bound]] = {}

    def tokens(self, rows: Sequence[Row], request: Request) -> Iterator[tuple[int, int]]:
        """Yield each new token as a pair: the index of its row, and the token."""
        queue = self._queue
        skipped = [_steps_in_prompt(row) for row in rows]
        # For each row that is still running, the number of steps after which it has used up its budget.
        ends = {index: skipped[index] + row.budget for index, row in enumerate(rows) if row.budget}
        if not ends:
            return
        step = self._start(rows, request)
        queued = done = 0
        while ends:
            while queued < min(done + queue.depth, max(ends.values())):
                queue.send(step()[0])
                queued += 1
            chosen = queue.receive()
            done += 1
            for index in [index for index in ends if done > skipped[index]]:
                token = chosen[index]
                if token < 0:
                    self._fail(step)
                if token in request.stop_tokens or done == ends[index]:
                    del ends[index]
                yield index, token
        self._check(step)

    def logits(self, rows: Sequence[Row], request: Request) -> Array:
        """The logits of the token after each prompt."""
        step = self._start(rows, request)
        found = np.empty((len(rows), self._config.vocabulary), np.float32)
        skipped = _integers([_steps_in_prompt(row) for row in rows])
        for done in range(skipped.max() + 1):
            chosen, logits = map(self._queue.read, step())
            ready = skipped == done
            if (chosen[ready] < 0).any():
                self._fail(step)
            found[ready] = logits[ready]
        self._check(step)
        return found

    def close(self) -> None:
        self._steps.clear()
        self._queue.close()

    def _start(self, rows: Sequence[Row], request: Request) -> Bound:
        """Fill the cache from the prompts, and give the bound call that makes each row's next token."""
        self._queue.discard()
        if len(rows) in self._steps:
            with contextlib.suppress(RunError):  # What failed in an abandoned answer is no fault of this one.
                self._check(self._steps[len(rows)][1])
        for index, row in enumerate(rows):
            if self._config.needs_clearing:
                self._run("clear", [index])
            for start, stop in chunks(_prefilled(row), self._config.prefill_chunk):
                self._run("prefill", row.prompt[start:stop], [index], [start])
        inputs = [
            _integers([row.prompt[_prefilled(row)] for row in rows]),
            _integers([_prefilled(row) for row in rows]),
            _integers([row.prompt[-1] if _steps_in_prompt(row) else -1 for row in rows]),
            _integers([row.seed for row in rows]),
            np.array(request.sampling, np.float32),
        ]
        if len(rows) not in self._steps:
            arrays = [self._queue.allocate(values) for values in inputs]
            bound = self._model.bind(tuple(arrays), self._backend, method="decode", stream=self._queue.stream)
            self._steps[len(rows)] = arrays, bound
        arrays, step = self._steps[len(rows)]
        for array, values in zip(arrays, inputs, strict=True):
            self._queue.write(array, values)
        return step

    def _run(self, method: str, *inputs: Sequence[int]) -> None:
        self._model.run(tuple(map(_integers, inputs)), self._backend, method=method, stream=self._queue.stream)

    def _check(self, step: Bound) -> None:
        """Wait for all queued steps, and raise if one met a bad index or failed an assertion."""
        try:
            step.check()
        except RunError:
            self._model.reset_state()
            raise

    def _fail(self, step: Bound) -> NoReturn:
        self._check(step)
        self._model.reset_state()  # A mask does not hide a NaN in the cache from later prompts.
        raise RunError(
            f"The logits of {self._model.name!r} are not finite, so no token can be chosen.",
            "If the model overflows float16, compile it in bfloat16 or float32.",
        )
