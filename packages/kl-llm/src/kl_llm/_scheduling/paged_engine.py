"""Runs a model whose cache is a pool of pages, which is allocated when the model is loaded."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from kl_core import DTYPES, KernelLensError, LoadedModel, Signature, UsageError, shape_at
from kl_llm._config import MOST_LOGPROBS, SCRAP_PAGE, SPARE_PAGES, Config
from kl_llm._options import Adjustments, Draw
from kl_llm._scheduling.device import Device
from kl_llm._scheduling.engine import Choices, Engine
from kl_llm._scheduling.pages import Pages
from kl_llm._scheduling.request import Request

_SHARE_OF_FREE_MEMORY = 0.8
_ROWS_ON_THE_HOST = 4  # Without a GPU, the cache has room for this many of the longest answers.
_FIRST_POOL = 3  # The position of the first pool among the inputs of `decode`.
_SAMPLED = "logits tokens positions forced seeds sampling"
_RANKS = "logprobs top_logprobs top_tokens"


def _signature(model: LoadedModel, method: str) -> Signature:
    return next(graph.signature for graph in model.manifest.graphs if graph.method == method)


def _with_a_graph(model: LoadedModel, method: str, name: str, sizes: list[int]) -> list[int]:
    """The `sizes` of the axis `name` for which `method` has a graph. A model's code may fail to trace at some."""
    signatures = [graph.signature for graph in model.manifest.portable_graphs if graph.method == method]

    def has_a_graph(size: int) -> bool:
        return any(not one.domain.violation(one.example | {name: size}) for one in signatures)

    return [size for size in sizes if has_a_graph(size)]


def _sampler_for(requests: list[Request]) -> str:
    """The name of the quickest sampling method that serves all of these requests."""
    if any(request.is_adjusted for request in requests):
        return "sample_adjusted"
    if any(request.sampling.filters for request in requests):
        return "sample"
    return "sample_unfiltered"


def pages_that_fit(model: LoadedModel, config: Config, device: Device, tokens: int | None) -> int:
    """How many pages the cache gets: enough for `tokens`, or by default for full rows, as far as memory allows."""
    signature = _signature(model, "decode")
    pools = signature.inputs[_FIRST_POOL:]
    in_a_row = math.ceil(config.max_length / config.page_size)
    if not pools:
        return config.max_batch * in_a_row
    most_slots = next(one.high for one in signature.domain.symbols if one.name == "slots")
    most = most_slots // config.page_size - SPARE_PAGES
    if tokens is not None:
        if type(tokens) is not int or not config.max_length <= tokens <= most * config.page_size:
            raise UsageError(
                f"cache_tokens={tokens!r:.60} is not valid.",
                f"Give a whole number from {config.max_length}, which is max_length, to {most * config.page_size}.",
            )
        return math.ceil(tokens / config.page_size)
    free = device.free_bytes()
    if free is None:
        return min(config.max_batch, _ROWS_ON_THE_HOST) * in_a_row
    page_bytes = config.page_size * sum(pool.shape[1].integer({}) * DTYPES[pool.dtype].itemsize for pool in pools)
    fitting = int(free * _SHARE_OF_FREE_MEMORY) // page_bytes
    return max(min(config.max_batch * in_a_row, fitting, most), in_a_row)


class PagedEngine(Engine):
    """Runs the methods that the manual lists under "The methods of a language model".

    The requests fill the first rows, and padding fills a step up to the next size that was compiled. Recurrent state
    has a row for each row of a step, one more for the prompt that is being read, and a last one that stays zero.
    """

    def __init__(
        self, model: LoadedModel, backend: str | None, config: Config, device: Device, pages: int, *, reuses: bool
    ) -> None:
        super().__init__(model, backend, config, device)
        self._batch_sizes = _with_a_graph(model, "decode", "batch", config.batch_sizes)
        self._chunk_sizes = _with_a_graph(model, "prefill", "length", config.chunk_sizes)
        rows = config.max_batch
        decode = _signature(model, "decode")
        slots = {"slots": (SPARE_PAGES + pages) * config.page_size}
        self._pools = [device.zeros(shape_at(one.shape, slots), one.dtype) for one in decode.inputs[_FIRST_POOL:]]
        # A model with recurrent layers gets no prefix caching, since the pages do not hold their state.
        self.pages = Pages(pages, config.page_size, reuses=reuses and not config.needs_clearing)
        self._table = np.full((rows, math.ceil(config.max_length / config.page_size)), SCRAP_PAGE, np.int32)
        self._listed = [0] * rows  # How many of each row's pages the table has.
        self._history = np.full((rows, config.max_length), -1, np.int32)
        self._remembered = [0] * rows  # How many of each row's tokens the history has.
        self._allowed = np.full((rows, math.ceil(config.vocabulary / 32)), -1, np.int32)
        self._size = 1
        self._sampler = "sample"  # The quickest method that can choose for all rows.
        ranked = (rows, min(MOST_LOGPROBS, config.vocabulary))
        arrays = {
            "chunk": ((config.prefill_chunk,), "int64"),
            "chunk_pages": ((1, self._table.shape[1]), "int32"),
            **dict.fromkeys(("start", "count", "source", "target"), ((1,), "int64")),
            "pages": (self._table.shape, "int32"),
            "logits": ((rows, config.vocabulary), decode.results[0].dtype),
            "sampling": ((rows, len(Draw())), "float32"),
            "adjustments": ((rows, len(Adjustments())), "float32"),
            "history": (self._history.shape, "int32"),
            "prompt_lengths": ((rows,), "int32"),
            "allowed": (self._allowed.shape, "int32"),
            "logprobs": ((rows,), "float32"),
            "top_logprobs": (ranked, "float32"),
            "top_tokens": (ranked, "int64"),
        }
        self._arrays |= {name: device.zeros(*described) for name, described in arrays.items()}

    def begin(self, request: Request) -> None:
        self._move(self.config.max_batch + 1, self.config.max_batch)
        pages = np.full(self._table.shape[1], SCRAP_PAGE)
        pages[: len(request.pages)] = request.pages
        self._write("chunk_pages", pages, np.int32)

    def read(self, request: Request, most: int) -> int:
        sizes = self._chunk_sizes
        if self.config.pads_prompts and most > 1:
            count = min(most, sizes[-1])
        else:
            count = max((size for size in sizes if size <= most), default=0)
        if count:
            size = sizes[bisect.bisect_left(sizes, count)]
            self._write("chunk", request.tokens[request.position : request.position + count] + [0] * (size - count))
            self._write("start", [request.position])
            self._write("count", [count])
            self._call("prefill", size)
        return count

    def join(self, request: Request) -> None:
        self._move(self.config.max_batch, len(self.rows))
        self.rows.append(request)
        self._clear(len(self.rows) - 1)

    def leave(self, request: Request) -> None:
        """The last request takes the row, so that the rows in use stay the first ones."""
        row = self.rows.index(request)
        last = self.rows.pop()
        self._clear(len(self.rows))
        if last is not request:
            self.rows[row] = last
            self._clear(row)
            self._move(len(self.rows), row)

    def decode(self) -> None:
        sizes = self._batch_sizes
        self._size = size = sizes[bisect.bisect_left(sizes, len(self.rows))]
        rows = [*self.rows, *[None] * (size - len(self.rows))]
        self._write_tokens(rows)
        has_new_pages = self._list_pages()
        if has_new_pages or not self.is_seated:
            self._write("pages", self._table[:size], np.int32)
        if not self.is_seated:
            self._write("sampling", [Draw() if row is None else row.sampling for row in rows], np.float32)
            self._sampler = _sampler_for(list(filter(None, rows)))
        if self._sampler == "sample_adjusted" and not self.is_seated:
            self._write("adjustments", [Adjustments() if row is None else row.adjustments for row in rows], np.float32)
            self._write("prompt_lengths", [0 if row is None else row.prompt_length for row in rows], np.int32)
        self.is_seated = True
        self._call("decode", size)

    def choose(self) -> Callable[[], Choices]:
        if self._sampler == "sample_adjusted":
            self._write_adjustments()
        self._call(self._sampler, self._size)
        if all(row.top_logprobs is None for row in filter(None, self.rows)):
            return self._send("chosen")
        self._call("rank", self._size)
        return self._send(f"chosen {_RANKS}")

    def warm_up(self) -> None:
        """Capture a CUDA graph for each method at each size, with only padding as input.

        The largest sizes come first, since a call with a larger size than before drops that method's CUDA graphs.
        """
        self._write("pages", self._table, np.int32)
        self._write("chunk_pages", self._table[0], np.int32)
        self._write("history", self._history, np.int32)
        methods = ("decode", "sample", "sample_unfiltered", "sample_adjusted", "rank")
        calls = [(method, size) for size in reversed(self._batch_sizes) for method in methods]
        calls += [("prefill", size) for size in reversed(self._chunk_sizes)]
        if self.config.needs_clearing:
            calls.append(("move", 1))
        for _ in range(3):  # A plain run, a capture, and a replay.
            self._write("positions", [0] * self.config.max_batch)
            for method, size in calls:
                self._write("count", [size])
                self._call(method, size)
        self.reset()

    def _arguments(self, method: str, size: int) -> tuple[tuple[Any, ...], list[Any] | None]:
        def rows(names: str) -> list[Any]:
            return self._first_rows(names, size)

        if method == "move":
            return (*rows("source target"),), None
        if method == "prefill":
            return (*rows("chunk start count chunk_pages"), self._pools), None
        if method == "decode":
            return (*rows("tokens positions pages"), self._pools), rows("logits")
        if method == "rank":
            return (*rows("logits tokens"),), rows(_RANKS)
        if method in ("sample", "sample_unfiltered"):
            return (*rows(_SAMPLED),), rows("chosen")
        return (*rows(f"{_SAMPLED} adjustments history prompt_lengths allowed"),), rows("chosen")

    def _move(self, source: int, target: int) -> None:
        """Copy one row of the recurrent state to another."""
        if self.config.needs_clearing:
            self._write("source", [source])
            self._write("target", [target])
            self._call("move")

    def _clear(self, row: int) -> None:
        """Forget what the host's tables say of a row, whose request has changed."""
        self._table[row, : self._listed[row]] = SCRAP_PAGE
        self._history[row, : self._remembered[row]] = -1
        self._allowed[row] = -1
        self._listed[row] = self._remembered[row] = 0
        self.is_seated = False

    def _list_pages(self) -> bool:
        """Bring the table up to date, and return whether that changed it."""
        changed = False
        for row, request in enumerate(self.rows):
            if request is not None and (count := len(request.pages)) != self._listed[row]:
                self._table[row, self._listed[row] : count] = request.pages[self._listed[row] :]
                self._listed[row] = count
                changed = True
        return changed

    def _write_adjustments(self) -> None:
        """Write each row's tokens so far, and those that its grammar allows next."""
        for row, request in enumerate(self.rows):
            if request is None or not request.is_adjusted or request.is_over:
                continue
            self._history[row, self._remembered[row] : len(request.tokens)] = request.tokens[self._remembered[row] :]
            self._remembered[row] = len(request.tokens)
            if request.grammar is not None:
                try:
                    request.grammar.allow(self._allowed, row)
                except KernelLensError as error:
                    request.end(error)
        self._write("history", self._history[: self._size], np.int32)
        self._write("allowed", self._allowed[: self._size], np.int32)
