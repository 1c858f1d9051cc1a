"""Keeps Ctrl-C from leaving a model half changed.

Python raises `KeyboardInterrupt` between any two steps of the main thread, and in no other thread. So work that
changes a runtime's state, such as a load, a plain run or a capture, is handed to a thread of its own. What stays on
the caller's thread is short, and uses `then_always` where one step must follow another. Work that must stay on
the caller's thread, such as patching a library, is done inside `holding_ctrl_c`.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import queue
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any


def then_always(work: Callable[[], object], after: Callable[[], object]) -> None:
    """Like `try` and `finally`, but an interrupt cannot cut `after` short. Calling `after` twice must be harmless."""
    try:
        work()
        after()
    except BaseException:
        after()
        raise


def uninterrupted(work: Callable[[], object]) -> None:
    """Call `work`, and hold back an interrupt until it has ended. An early interrupt may keep it from starting.

    It may run on another thread. So it must take no lock that the caller holds, and make its own CUDA context current.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    jobs = _start_worker() if on_main_thread and not sys.is_finalizing() else None
    if jobs is None:
        work()
        return
    job = _Job(work)
    try:
        jobs.put(job)
        job.wait()
    except BaseException:
        job.cancel_or_outlast()
        raise
    job.raise_error()


class HeldCtrlC:
    """The handler of SIGINT inside `holding_ctrl_c`. `handler` is the one that it replaces."""

    def __init__(self, handler: Any) -> None:
        self._handler = handler
        self._lets_through = False
        self._interrupt: BaseException | None = None
        self.is_pending = False

    def __call__(self, number: int, frame: types.FrameType | None) -> None:
        if not self._lets_through:
            self.is_pending = True
            return
        self._lets_through = False  # A second one must not cut short the cleanup after the first.
        try:
            self._handler(number, frame)
        except BaseException as interrupt:
            self._interrupt = interrupt
            raise
        self._lets_through = True

    def letting_through(self, work: Callable[[], object]) -> None:
        """Call `work`, which Ctrl-C may end. So may one that was held until now."""
        try:
            self._lets_through = True
            if self.is_pending:
                self.is_pending = False
                signal.raise_signal(signal.SIGINT)
            work()
        finally:
            self._lets_through = False
            if self._interrupt is not None:  # numpy turns one that comes inside `__index__` into a TypeError.
                raise self._interrupt from None


@contextlib.contextmanager
def holding_ctrl_c() -> Iterator[HeldCtrlC]:
    """Hold a Ctrl-C until the outermost of these blocks ends. Only the main thread gets one."""
    handler = signal.getsignal(signal.SIGINT)
    held = HeldCtrlC(handler)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield held
        return
    if isinstance(handler, HeldCtrlC):
        yield handler
        return
    try:
        signal.signal(signal.SIGINT, held)
        yield held
    finally:
        signal.signal(signal.SIGINT, handler)
        if held.is_pending:
            signal.raise_signal(signal.SIGINT)


class _Job:
    """One call that the main thread has handed over. The worker holds `_claim` while it runs the call."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work: Callable[[], object] | None = functools.partial(contextvars.copy_context().run, work)
        self._errors: list[BaseException] = []
        self._claim, self._ending = threading.Lock(), threading.Lock()
        self._ending.acquire()

    def run(self) -> None:
        with self._claim:
            try:
                if self._work is not None:
                    self._work()
            except BaseException as error:
                self._errors.append(error)
            self._work = None
        self._ending.release()

    def wait(self) -> None:
        self._ending.acquire()

    def cancel_or_outlast(self) -> None:
        """Further interrupts are dropped, since the caller is about to raise one."""
        while self._work is not None:
            try:
                with self._claim:
                    self._work = None
            except KeyboardInterrupt:
                continue

    def raise_error(self) -> None:
        if self._errors:
            raise self._errors.pop()


@functools.cache
def _start_worker() -> queue.SimpleQueue[_Job] | None:
    """The worker's queue, or None if no thread can be started, as in a handler of `atexit`."""
    jobs: queue.SimpleQueue[_Job] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            jobs.get().run()

    try:
        threading.Thread(target=serve, name="kernel-lens runs", daemon=True).start()
    except RuntimeError:
        return None
    return jobs


os.register_at_fork(after_in_child=_start_worker.cache_clear)
