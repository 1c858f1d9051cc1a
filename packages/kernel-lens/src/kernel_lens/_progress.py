"""One line on a terminal that says what a long compile is doing."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from kl_core import logger

if TYPE_CHECKING:
    from rich.console import Console

DELAY_SECONDS = 2.0
_REFRESH_SECONDS = 0.25
_ERASE = "\r\x1b[2K"
_SHOWING = threading.Lock()


class _StatusLine(logging.Filter):
    """Takes the steps out of the log and shows the latest. Rich's `Live` would replace the process's streams."""

    def __init__(self, console: Console, level: int) -> None:
        super().__init__()
        self._console = console
        self._level = level
        self._step = "Compiling"
        self._start = time.monotonic()
        self._shown = False
        self._lock = threading.Lock()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._keep_drawing, name="kernel-lens progress", daemon=True)

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno >= self._level:
            self._erase()
            return True
        self._step = record.getMessage()
        return False

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._done.set()
        self._thread.join()
        self._erase()

    def _keep_drawing(self) -> None:
        pause = DELAY_SECONDS
        while not self._done.wait(pause):
            step = "".join(character if character.isprintable() else " " for character in self._step)
            line = self._console.render_str(
                f"[kernel-lens] {time.monotonic() - self._start:.0f} s: {step}", markup=False, emoji=False
            )
            line.truncate(self._console.width - 1)
            with self._lock:
                print(_ERASE + line.plain, end="", file=self._console.file, flush=True)
                self._shown = True
            pause = _REFRESH_SECONDS

    def _erase(self) -> None:
        with self._lock:
            if self._shown:
                print(_ERASE, end="", file=self._console.file, flush=True)
                self._shown = False


@contextlib.contextmanager
def progress_on_terminal() -> Iterator[None]:
    """Does nothing if stderr is no terminal, if the steps are logged anyway, or if another compile has the line."""
    with contextlib.ExitStack() as stack:
        is_terminal = getattr(sys.stderr, "isatty", bool)()
        if is_terminal and not logger.isEnabledFor(logging.INFO) and _SHOWING.acquire(blocking=False):
            stack.callback(_SHOWING.release)
            from rich.console import Console

            console = Console(file=sys.stderr)
            if not console.is_dumb_terminal:
                line = _StatusLine(console, logger.getEffectiveLevel())
                logger.addFilter(line)
                stack.callback(logger.removeFilter, line)
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.INFO)
                line.start()
                stack.callback(line.stop)
        yield
