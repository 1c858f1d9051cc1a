"""Runs TensorRT's builder in a child process, since it can crash, and since it keeps much of the memory it takes."""

from __future__ import annotations

import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

from kl_core import BuildError, KernelLensError, is_out_of_memory, logger

_MAIN = "import sys; sys.path[:] = sys.argv[2:]; from kl_trt._engine.child import serve; serve(int(sys.argv[1]))"


class NoChild(Exception):
    """Raised when this host cannot do the work in another process."""


class Crash(Exception):
    """The child ended with no answer. The text says how."""

    def __init__(self, ending: str, *, killed: bool) -> None:
        super().__init__(ending)
        self.killed = killed


def in_child(start: Callable[[], object], work: Callable[[], Any]) -> bytes:
    """Call `work` in a child process, and return the buffer that it gives. Its log and its errors are passed on.

    The child calls `start` first. If that fails, the child cannot do the work, and this raises `NoChild`.
    """
    if not os.path.basename(sys.executable or "").startswith("python"):
        raise NoChild("Python is embedded in another program")
    ours, theirs = Pipe()
    with ours:
        with theirs:
            command = [sys.executable, "-c", _MAIN, str(theirs.fileno()), *map(str, sys.path)]
            try:
                child = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
            except OSError as error:
                raise NoChild(str(error)) from None
        try:
            return _answer(ours, child, start, work)
        finally:
            child.kill()
            child.wait()


def _answer(pipe: Connection[Any, Any], child: subprocess.Popen[bytes], *task: object) -> bytes:
    """Send the child its task, and pass on its messages until it gives a result, raises or dies."""
    started = False
    try:
        pipe.send(task)
        while True:
            kind, content = pipe.recv()
            if kind == "started":
                started = True
            elif kind == "log":
                logger.log(content[0], "%s", content[1])
            elif kind == "result":
                return pipe.recv_bytes()
            elif not started and not is_out_of_memory(content):
                raise NoChild(content.cause)
            else:
                raise content
    except (EOFError, OSError):
        status = child.wait()
    if status == -signal.SIGINT:
        raise BuildError("The build of a TensorRT engine was interrupted.", "Call the model again to build it.")
    ending = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
    if not started:
        raise NoChild(f"the child ended with {ending}")
    raise Crash(ending, killed=status == -signal.SIGKILL)


class _Relay(logging.Handler):
    """Sends the child's log to its parent."""

    def __init__(self, pipe: Connection[Any, Any]) -> None:
        super().__init__()
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        self._pipe.send(("log", (record.levelno, record.getMessage())))


def serve(descriptor: int) -> None:
    """The child's whole life: take one job from the pipe with this descriptor, and send back its result."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's handler would wait until the builder returns.
    pipe: Connection[Any, Any] = Connection(descriptor)
    logger.handlers = [_Relay(pipe)]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    start, work = pipe.recv()
    try:
        start()
        pipe.send(("started", None))
        result = work()
    except KernelLensError as error:
        logger.handlers = []
        pipe.send(("error", error))
    else:
        logger.handlers = []
        pipe.send(("result", None))
        pipe.send_bytes(memoryview(result))
