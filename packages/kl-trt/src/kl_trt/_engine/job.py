"""One build of an engine: what it needs to know, and where it runs."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kl_core import BuildError, Gpu, get_gpu, logger
from kl_trt._engine.builder import AVOID_ITS_LAYERS, EngineSource, serialized_engine
from kl_trt._engine.child import Crash, NoChild, in_child
from kl_trt._engine.store import timings_file
from kl_trt._runtime import import_runtime
from kl_trt._shapes.profile import EngineProfile

_PROGRESS_SECONDS = 15


def build_engine(trt: Any, gpu: Gpu, source: EngineSource, profile: EngineProfile) -> Any:
    """The serialised engine, as a buffer."""
    name = source.manifest.name
    work = functools.partial(_work, gpu.ordinal, source, profile, timings_file(trt, gpu))
    with _progress(name):
        try:
            return in_child(functools.partial(_start, gpu.ordinal), work)
        except NoChild as reason:
            logger.warning("TensorRT builds %r in this process, since no other can: %s", name, reason)
        except Crash as crash:
            raise BuildError(
                f"The builder of TensorRT {trt.__version__} ended with {crash} on {name!r} ({profile}).",
                "Free host memory, since the system may have ended it for that." if crash.killed else AVOID_ITS_LAYERS,
            ) from None
        return work()


def _start(ordinal: int) -> None:
    """Test that the child can build.

    It cannot on a GPU that admits only one process, or if TensorRT needs libraries that the parent loaded.
    """
    with get_gpu(ordinal).current():
        import_runtime()


def _work(ordinal: int, source: EngineSource, profile: EngineProfile, timings: Path) -> Any:
    with get_gpu(ordinal).current():
        return serialized_engine(import_runtime(), source, profile, timings)


@contextlib.contextmanager
def _progress(name: str) -> Iterator[None]:
    start = time.monotonic()
    done = threading.Event()

    def report() -> None:
        while not done.wait(_PROGRESS_SECONDS):
            logger.warning("TensorRT is still building %r (%.0f s).", name, time.monotonic() - start)

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()
    logger.info("TensorRT worked on %r for %.0f s.", name, time.monotonic() - start)
