"""Hands a call's answers to its reader as they grow, on any thread or in `asyncio`."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Generic, TypeVar

from kl_llm._answers import Answer, AnswerReader
from kl_llm._scheduling.request import Request

Item = TypeVar("Item")


class _Bell:
    """Wakes whoever waits for a stream. Ringing it never blocks, so no reader can hold up the scheduler.

    `news` has the numbers of the answers that may have grown since they were read.
    """

    def __init__(self, count: int) -> None:
        self.news = set(range(count))
        self._rung: Future[None] | None = None

    def listen(self) -> Future[None]:
        """A future that is done at the next ring."""
        rung = self._rung
        if rung is None or rung.done():
            rung = Future()
            rung.set_running_or_notify_cancel()  # Now a waiter that gives up cannot cancel it for the next one.
            self._rung = rung
        return rung

    def ring(self, number: int) -> None:
        self.news.add(number)
        if (rung := self._rung) is not None and not rung.done():
            with contextlib.suppress(InvalidStateError):  # Another thread has just rung.
                rung.set_result(None)


def _cancel(requests: Iterable[Request], bell: _Bell) -> None:
    for request in requests:
        request.is_cancelled = True
    bell.ring(0)


class Stream(Generic[Item]):
    """The iterator that `LLM.stream` and `LLM.updates` return. It works with both `for` and `async for`.

    The model keeps generating while nobody reads.

    `close()`, the end of a `with` block, or dropping the stream cancels what is unfinished. So does an error in any of
    its answers, which the iterator then raises.
    """

    def __init__(
        self, readers: Sequence[AnswerReader], items_of: Callable[[Answer], Iterable[Item]], owner: object
    ) -> None:
        self._readers = dict(enumerate(readers))  # Those that have not ended.
        self._items_of = items_of
        self._owner = owner  # The model stays loaded while its stream lives.
        self._items: collections.deque[Item] = collections.deque()
        self._lock = threading.Lock()
        self._bell = _Bell(len(readers))
        requests = [reader.request for reader in readers]
        for number, request in enumerate(requests):
            request.notify = functools.partial(self._bell.ring, number)
        self._cancel = weakref.finalize(self, _cancel, requests, self._bell)

    @property
    def is_ready(self) -> bool:
        """Whether a further item was collected along with the last one, so that reading it will not block."""
        return bool(self._items)

    async def until_finished(self, seconds: float) -> None:
        """Wait until an answer ends, but for at most `seconds`.

        New tokens do not wake the caller in that time, so a server can send several of them in one event.
        """
        requests = [reader.request for reader in self._readers.values()]
        for request in requests:
            request.is_watched = False
        try:
            rung = self._bell.listen()
            if all(request.outcome is None for request in requests):
                waiting = asyncio.wrap_future(rung)
                await asyncio.wait([waiting], timeout=seconds)
                waiting.cancel()
        finally:
            for request in requests:
                request.is_watched = True
            self._bell.news.update(self._readers)

    def close(self) -> None:
        """Cancel the answers that are unfinished, and drop the items that have not been read."""
        self._readers = {}
        self._items.clear()
        self._cancel()

    def __iter__(self) -> Stream[Item]:
        return self

    def __next__(self) -> Item:
        while isinstance(found := self._take(), Future):
            found.result()
        if not found:
            raise StopIteration
        return found[0]

    def __aiter__(self) -> Stream[Item]:
        return self

    async def __anext__(self) -> Item:
        while isinstance(found := self._take(), Future):
            await asyncio.wrap_future(found)
        if not found:
            raise StopAsyncIteration
        return found[0]

    def __enter__(self) -> Stream[Item]:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _take(self) -> list[Item] | Future[None]:
        """Return `[item]` if an item is ready, `[]` if the stream has ended, or else a future to wait for."""
        with self._lock:
            if not self._items:
                self._collect()
            if not self._items and self._readers:
                rung = self._bell.listen()
                self._collect()  # This sees what came before `listen`.
                if not self._items and self._readers:
                    return rung
            return [self._items.popleft()] if self._items else []

    def _collect(self) -> None:
        readers, news = self._readers, self._bell.news
        for number in sorted(news.pop() for _ in range(len(news))):
            try:
                part = readers[number].read() if number in readers else None
            except BaseException:
                self.close()
                raise
            if part is not None:
                self._items += self._items_of(part)
                if part.finish_reason is not None:
                    del readers[number]
