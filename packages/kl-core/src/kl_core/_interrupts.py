"""Keeps Ctrl-C from leaving a model half changed.

Python raises `KeyboardInterrupt` between any two steps of the main thread, and in no other thread. There are two ways
to protect work from that, and each has a cost that rules it out somewhere:

- `uninterrupted` hands the work to another thread, and waits for it. It leaves the application's signal handler alone,
  and also protects against what any other handler raises, such as a timeout. So it serves all work that changes a
  runtime's state: a load, a plain run or a capture. But that work cannot use the caller's locks or thread-local state.
- `holding_ctrl_c` replaces the handler of SIGINT for the length of a block, and delivers the signal afterwards. It
  serves work that must stay on the caller's thread, such as patching a library or a run on `reference`. Long work can
  name the parts at which it is safe to stop, with `letting_through`.

Short work on the caller's thread, such as a replay, pays for neither. It uses `then_always` where one step must follow
another, as recording an event must follow a launch.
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
        self._lets_through = False  # A second Ctrl-C must not cut short the cleanup after the first.
        try:
            self._handler(number, frame)
        except BaseException as interrupt:
            self._interrupt = interrupt
            raise
        self._lets_through = True

    def letting_through(self, work: Callable[[], object]) -> None:
        """Call `work`, and let Ctrl-C end it. A Ctrl-C that was held until now is raised before `work` starts."""
        try:
            self._lets_through = True
            if self.is_pending:
                self.is_pending = False
                signal.raise_signal(signal.SIGINT)
            work()
        finally:
            self._lets_through = False
            # Raise the interrupt itself: numpy turns one that comes inside `__index__` into a TypeError.
            if self._interrupt is not None:
                raise self._interrupt from None


@contextlib.contextmanager
def holding_ctrl_c() -> Iterator[HeldCtrlC]:
    """Hold back a Ctrl-C until the outermost of these blocks ends. Off the main thread, there is none to hold."""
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
        self._claim = threading.Lock()
        self._ending = threading.Lock()  # Held until the worker is done with this job.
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
        """Cancel the call if it has not started, and otherwise wait for its end.

        Further interrupts are dropped, since the caller is about to raise one.
        """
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
