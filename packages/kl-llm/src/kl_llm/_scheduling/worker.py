"""The thread that runs a model's scheduler, and the ways in which other threads reach it."""

from __future__ import annotations

import contextlib
import math
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from kl_core import CudaRunner, LoadedModel, RunError, UsageError, find_gpu, is_out_of_memory, logger
from kl_llm._config import Config
from kl_llm._scheduling.device import CudaDevice, Device, HostDevice
from kl_llm._scheduling.engine import Engine
from kl_llm._scheduling.paged_engine import PagedEngine, pages_that_fit
from kl_llm._scheduling.request import Request
from kl_llm._scheduling.scheduler import Scheduler, Statistics
from kl_llm._scheduling.stored_engine import StoredEngine

_Order = list[Request] | Callable[[], None] | None
"""New requests, work to do between two steps, or None to end."""


def closed_error() -> UsageError:
    """The error for a request to a model that is closed, or closes before the answer is finished."""
    return UsageError("The language model is closed.", "Load it again.")


class Worker:
    """Loads a model on the GPU that is current, and serves its requests on a thread of its own until `close`."""

    def __init__(
        self, model: LoadedModel, backend: str | None, config: Config, cache_tokens: int | None, *, reuses: bool
    ) -> None:
        on_gpu = isinstance(model.runner(backend, "decode").first_graph, CudaRunner)
        gpu = find_gpu() if on_gpu else None
        device = HostDevice() if gpu is None else CudaDevice(gpu)
        self.is_healthy = True
        self._orders: queue.SimpleQueue[_Order] = queue.SimpleQueue()
        self._scheduler: Scheduler | None = None
        self._started: Future[None] = Future()

        def open_engine() -> Engine:
            if not config.page_size:
                return StoredEngine(model, backend, config, device)
            return _paged_engine(model, backend, config, device, cache_tokens, reuses)

        self._thread = threading.Thread(target=self._run, args=(device, open_engine), name="kl-llm", daemon=True)
        self._thread.start()
        try:
            self._started.result()
        except BaseException:
            self.close()
            raise

    @property
    def statistics(self) -> Statistics:
        scheduler = self._scheduler
        return Statistics() if scheduler is None else scheduler.statistics

    def submit(self, requests: Sequence[Request]) -> None:
        self._orders.put(list(requests))

    def with_empty_cache(self, work: Callable[[], None]) -> Future[None]:
        """Do `work` between two steps. If it succeeds, the requests under way then read their tokens again."""
        done: Future[None] = Future()

        def order() -> None:
            assert self._scheduler is not None
            try:
                work()
                self._scheduler.restart()
            except Exception as error:
                done.set_exception(error)
            else:
                done.set_result(None)

        self._orders.put(order)
        return done

    def close(self) -> None:
        """End the requests that are unfinished, and free the cache."""
        self._orders.put(None)
        if self._thread is not threading.current_thread():  # The collector may run on any thread.
            self._thread.join()

    def _run(self, device: Device, open_engine: Callable[[], Engine]) -> None:
        with device.current(), contextlib.closing(device):
            try:
                self._scheduler = Scheduler(open_engine())
            except BaseException as error:
                self._started.set_exception(error)
                return
            self._started.set_result(None)
            while self._take_orders(self._scheduler):
                try:
                    self._scheduler.advance()
                except Exception as error:
                    logger.error("The language model failed, and its requests with it: %s", error)
                    self._abort(self._scheduler, error)
            self._abort(self._scheduler, closed_error())
            self._scheduler = None

    def _take_orders(self, scheduler: Scheduler) -> bool:
        """Carry out the orders that have come, and wait for one if there is nothing else to do. False means to end."""
        while scheduler.is_idle or not self.is_healthy or not self._orders.empty():
            order = self._orders.get()
            if order is None:
                return False
            if callable(order):
                order()
            elif self.is_healthy:
                scheduler.add(order)
            else:
                for request in order:
                    request.end(
                        RunError(
                            "The GPU has had a fault, which lasts for the process.",
                            "Restart the process. Its log has the first error.",
                        )
                    )
        return True

    def _abort(self, scheduler: Scheduler, error: Exception) -> None:
        try:
            scheduler.abort(error)
        except Exception:  # A fault on the GPU lasts for the process.
            self.is_healthy = False


def _paged_engine(
    model: LoadedModel, backend: str | None, config: Config, device: Device, cache_tokens: int | None, reuses: bool
) -> Engine:
    """Make the engine, and on a GPU capture its CUDA graphs.

    If memory runs out and the caller gave no `cache_tokens`, this tries again with half the cache.
    """
    for method in model.methods:  # The weights take their memory first.
        model.warm_up([], backend, method=method)
    pages = pages_that_fit(model, config, device, cache_tokens)
    for_one_answer = math.ceil(config.max_length / config.page_size)
    fewest = pages if cache_tokens else for_one_answer
    while True:
        try:
            engine = PagedEngine(model, backend, config, device, pages, reuses=reuses)
            if device.stream is not None:
                engine.warm_up()
            return engine
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            if pages == fewest:
                remedy = "Free GPU memory, or compile with a lower max_length or max_batch."
                if pages > for_one_answer:
                    remedy = "Give a lower cache_tokens (--cache-tokens), or leave it out to take what fits."
                raise UsageError(
                    f"A cache of {pages * config.page_size} tokens does not fit in memory beside the model.", remedy
                ) from None
        # Free this attempt's cache before the next one is allocated.
        engine = None  # type: ignore[assignment]
        pages = max(pages // 2, fewest)
