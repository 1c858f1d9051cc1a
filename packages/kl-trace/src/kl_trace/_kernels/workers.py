"""Compiles generated kernels in other processes.

Triton holds Python's lock for a large part of a compile, so threads alone keep only a few cores busy. A worker does
nothing but fill Triton's cache, where this process then finds the result. If a worker fails, only time is lost.
"""

from __future__ import annotations

import contextlib
import copy
import os
import pickle
import queue
import subprocess
import sys
from typing import Any

from kl_core import UsageError, logger
from kl_trace._compat import compile_worker
from kl_trace._compat.triton_api import TRITON_FILE, compile_source, knobs, triton_key
from kl_trace._kernels.binding import Binding
from kl_trace._kernels.source import generated_source

_VARIABLE = "KERNEL_LENS_WORKERS"
_LEAST_CORES = 4  # Threads keep fewer cores busy enough.
_MOST_WORKERS = 16  # Each takes about 200 MB.


class _NotCached(BaseException):
    """Stops Triton's compiler at the point where it would start on a kernel that its cache lacks."""


def worker_count() -> int:
    """How many workers a compile may start: `KERNEL_LENS_WORKERS`, or else one for each core."""
    text = os.environ.get(_VARIABLE)
    if text and not (text.isdecimal() and len(text) <= 3):
        raise UsageError(f"{_VARIABLE} is {text!r}.", "Set it to a number of processes below 1,000, or to 0 for none.")
    if not knobs.propagate_env:  # A worker would not inherit Triton's settings.
        return 0
    if text:
        return int(text)
    cores = len(os.sched_getaffinity(0))
    return min(cores, _MOST_WORKERS) if cores >= _LEAST_CORES else 0


class Workers:
    """Up to `count` processes, each of which starts when it is first needed. Several threads may use them at once."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._started: list[subprocess.Popen[bytes]] = []
        # None stands for a worker that has not started. The one that has worked last is taken first.
        self._idle: queue.LifoQueue[subprocess.Popen[bytes] | None] = queue.LifoQueue()
        for _ in range(count):
            self._idle.put(None)

    def close(self) -> None:
        self.count = 0
        for process in self._started:
            with contextlib.suppress(OSError), process:  # Leaving the block closes the pipes, and waits.
                process.kill()

    def compile(self, binding: Binding) -> Any:
        """What Triton's compiler gives for a binding."""
        target = binding.arch.target
        text = generated_source(binding.call.kernel)
        if self.count and text:
            try:
                return compile_source(_only_from_cache(binding.source), target=target, options=binding.options)
            except _NotCached:
                source = binding.source
                specialisation = source.signature, source.constants, source.attrs
                self._hand_over((source.fn.__module__, text, specialisation, source.hash(), target, binding.options))
        return compile_source(binding.source, target=target, options=binding.options)

    def _hand_over(self, job: Any) -> None:
        """Wait until a worker has done this job. Once one has failed, no more jobs are handed over."""
        process = self._idle.get()
        try:
            process = process or self._start()
            _send(process, job)
            assert process.stdout is not None
            if not process.stdout.read(1):
                raise ChildProcessError("it has ended")
        except OSError as error:
            logger.info("A process for Triton's compiler has failed, so threads go on alone: %s", error)
            self.count = 0
        finally:
            self._idle.put(process)

    def _start(self) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            [sys.executable, "-P", compile_worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for this process, which then ends the workers.
        )
        self._started.append(process)
        _send(process, (sys.path, TRITON_FILE, triton_key()))
        return process


def _send(process: subprocess.Popen[bytes], message: Any) -> None:
    assert process.stdin is not None
    process.stdin.write(pickle.dumps(message))
    process.stdin.flush()


def _only_from_cache(source: Any) -> Any:
    """A copy of a kernel's source that raises `_NotCached` in place of being compiled."""

    def stop(*_: Any) -> None:
        raise _NotCached

    probe = copy.copy(source)
    probe.make_ir = stop
    return probe
