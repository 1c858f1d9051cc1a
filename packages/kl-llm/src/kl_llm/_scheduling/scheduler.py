"""Decides which requests take part in each step, and keeps the device a few steps ahead of the host."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kl_core import KernelLensError, RunError
from kl_llm._scheduling.engine import Choices, Engine
from kl_llm._scheduling.request import Logprob, Request

_PROMPT_TOKENS_BETWEEN_STEPS = 2048


@dataclass(frozen=True)
class Statistics:
    """What a language model is doing, and what it has done since it was loaded.

    `preemptions` counts the times that a request had to give its pages to older ones, and was resumed later.
    """

    running: int = 0
    waiting: int = 0
    cache_tokens: int = 0
    cache_tokens_in_use: int = 0
    prompt_tokens: int = 0
    reused_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0


class _Row(NamedTuple):
    """A request's part in a step: the number of its row, and the position of the token that the step reads."""

    number: int
    request: Request
    position: int


class _Step(NamedTuple):
    """A decoding step that is queued on the device. `receive` waits for its tokens."""

    receive: Callable[[], Choices]
    rows: list[_Row]


class Scheduler:
    """Serves requests in the order of their arrival. It belongs to one thread, but any may read `statistics`.

    A request waits until there are a row and pages for it. Its prompt is then read in chunks, between the steps of the
    running requests, and it joins them. If the pages run out, the newest request goes back to wait.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pages = engine.pages
        self._waiting: collections.deque[Request] = collections.deque()
        self._swept = 0  # How many were waiting when the cancelled ones were last taken out.
        self._reading: Request | None = None  # The one request whose prompt is in prefill.
        self._running: list[Request] = []  # The oldest comes first.
        self._queued: collections.deque[_Step] = collections.deque()
        self._counts = dict.fromkeys(("prompt_tokens", "reused_tokens", "generated_tokens", "preemptions"), 0)

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._reading or self._running or self._queued)

    @property
    def statistics(self) -> Statistics:
        pages = self._pages
        return Statistics(
            running=len(self._running) + (self._reading is not None),
            waiting=len(self._waiting),
            cache_tokens=pages.count * pages.size,
            cache_tokens_in_use=(pages.count - pages.free) * pages.size,
            **self._counts,
        )

    def add(self, requests: Iterable[Request]) -> None:
        self._waiting += requests
        if len(self._waiting) > 2 * self._swept:  # Cancelled requests must not pile up behind one that waits.
            self._waiting = collections.deque(request for request in self._waiting if not request.is_over)
            self._swept = len(self._waiting)

    def advance(self) -> None:
        """Take one step, if any request is ready for it. A request that fails ends with its error."""
        try:
            self._advance()
        except RunError:
            self._find_the_fault()

    def restart(self) -> None:
        """Empty the cache. Each request that is under way will read its tokens again, and then go on."""
        self._waiting.extendleft(reversed(self._under_way()))
        self._stop_all()

    def abort(self, error: Exception) -> None:
        """End every request with this error."""
        for request in (*self._under_way(), *self._waiting):
            request.end(error)
        self._waiting.clear()
        self._stop_all()

    def _advance(self) -> None:
        self._retire()
        self._read_prompts()
        if not self._engine.is_seated:
            self._receive(leaving=0)  # The device still has the prompts to read, so this wait costs it little.
            self._retire()
        self._add_pages()
        if self._running:
            self._step()
        self._receive(leaving=self._engine.device.depth - 1 if self._running else 0)

    def _retire(self) -> None:
        """Free the rows and the pages of the requests that have ended, or whose last step is queued."""
        for request in [one for one in self._running if one.is_over or one.position + 1 == one.full_length]:
            self._remove(request)
        if self._reading is not None and self._reading.is_over:
            self._remove(self._reading)

    def _remove(self, request: Request) -> None:
        if request is self._reading:
            self._reading = None
        else:
            self._running.remove(request)
            self._engine.leave(request)
        self._pages.release(request)

    def _read_prompts(self) -> None:
        engine = self._engine
        tokens = 0
        while tokens < _PROMPT_TOKENS_BETWEEN_STEPS or (self._reading and not engine.interleaves):
            if (request := self._reading or self._admit()) is None:
                return
            # A prompt's last token is the input of its first step.
            if count := engine.read(request, len(request.tokens) - 1 - request.position):
                request.position += count
                tokens += count
                continue
            self._pages.share(request)
            engine.join(request)
            self._running.append(request)
            self._reading = None

    def _admit(self) -> Request | None:
        """Start the prefill of the oldest waiting request, if a page then remains free for each running request."""
        while self._waiting and self._waiting[0].is_over:
            self._waiting.popleft()
        if not self._waiting or not self._engine.has_room_for(self._waiting[0]):
            return None
        if not self._pages.admit(self._waiting[0], spare=len(self._running)):
            return None
        self._reading = request = self._waiting.popleft()
        if request.reused is None:
            request.reused = request.position
            self._counts["prompt_tokens"] += request.prompt_length
            self._counts["reused_tokens"] += request.reused
        self._engine.begin(request)
        return request

    def _add_pages(self) -> None:
        """Give each running request a page for its next token. The cache has enough for any one request alone."""
        size = self._pages.size
        while needy := [one for one in self._running if one.position == len(one.pages) * size]:
            if len(needy) <= self._pages.free:
                for request in needy:
                    self._pages.add(request)
            elif self._queued:
                self._receive(leaving=0)
                self._retire()
            else:
                newest = self._reading or self._running[-1]
                self._remove(newest)
                self._waiting.appendleft(newest)
                self._counts["preemptions"] += 1

    def _step(self) -> None:
        engine = self._engine
        engine.decode()
        rows = [_Row(row, request, request.position) for row, request in enumerate(engine.rows) if request is not None]
        if any(request.wants_logits for request in self._running):
            logits = engine.logits()
            for row, request, _ in rows:
                if request.wants_logits:
                    request.logits = logits[row].astype(np.float32)
        if any(request.is_adjusted for request in self._running):
            # Penalties and grammars need all earlier tokens on the host. The device runs `decode` during this wait.
            self._receive(leaving=0)
        self._queued.append(_Step(engine.choose(), rows))
        for request in self._running:
            request.position += 1

    def _receive(self, *, leaving: int) -> None:
        """Hand out the tokens of the oldest steps, until only `leaving` steps are still queued."""
        while len(self._queued) > leaving:
            step = self._queued[0]
            tokens, ranks = step.receive()
            for row, request, position in step.rows:
                if request.is_over or position + 1 != len(request.tokens):
                    continue
                if tokens[row] < 0:
                    raise RunError(
                        "The model's logits are not finite, so no token can be chosen.",
                        "If the model overflows float16, compile it in bfloat16 or float32.",
                    )
                if (count := request.top_logprobs) is not None:
                    logprob, top_logprobs, top_tokens = (array[row].tolist() for array in ranks)
                    top = dict(zip(top_tokens[:count], top_logprobs, strict=False))
                    request.logprobs.append(Logprob(tokens[row], logprob, top))
                self._counts["generated_tokens"] += 1
                try:
                    request.add(tokens[row])
                except KernelLensError as error:  # The request's grammar has failed.
                    request.end(error)
            self._queued.popleft()

    def _under_way(self) -> list[Request]:
        stepped = [row.request for step in self._queued for row in step.rows]
        requests = dict.fromkeys([*stepped, *self._running, self._reading])
        return [request for request in requests if request is not None and not request.is_over]

    def _stop_all(self) -> None:
        """Drop the queued steps, the requests under way and all that the cache holds. It raises after a GPU fault."""
        self._queued.clear()
        for request in filter(None, [*self._running, self._reading]):
            self._remove(request)
        self._pages.forget()
        self._engine.reset()

    def _find_the_fault(self) -> None:
        """Find out which requests made a step fail, and end only those.

        A failed check does not say which row failed it, and a NaN may have come with a shared page. So each request
        that was under way runs alone for one token, on an empty cache. Those that succeed go back to the queue.
        """
        suspects = self._under_way()
        others = self._waiting
        try:
            self._stop_all()
            for request in suspects:
                self._waiting = collections.deque([request])
                length = len(request.tokens)
                try:
                    while len(request.tokens) == length and not request.is_over:
                        self._advance()
                        self._receive(leaving=0)
                except RunError as error:
                    request.end(error)
                self._stop_all()
        finally:
            self._waiting = others
            others.extendleft(reversed(suspects))
