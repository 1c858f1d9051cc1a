"""Finds TensorRT, and keeps its log."""

from __future__ import annotations

import collections
import ctypes
import importlib
import itertools
import re
import threading
from typing import Any

from kl_core import BackendError, Finding, arch_number, find_gpu, logger
from kl_trt._api import V2, V3, Api

_INSTALL = "Run `pip install tensorrt`, which needs access to NVIDIA's package index."
_OLDEST = (8, 6)
_FIRST_FOR_BLACKWELL = (10, 8)


def import_runtime() -> Any:
    """The module `tensorrt`."""
    try:
        return importlib.import_module("tensorrt")
    except (ImportError, OSError) as error:
        raise BackendError(f"TensorRT cannot be imported: {error}.", _INSTALL) from None


def check_runtime() -> Finding:
    """Whether this host has a TensorRT that is new enough."""
    try:
        trt = import_runtime()
    except BackendError as error:
        return Finding("TensorRT", False, error.cause, "run", error.remedy)
    version = str(getattr(trt, "__version__", "an unknown version"))
    recent = _release(version) >= _OLDEST
    detail = f"{version} at {trt.__path__[0]}"
    if not recent:
        detail += ", not 8.6 or newer"
    return Finding("TensorRT", recent, detail, "run", _INSTALL)


def check_gpu_code() -> list[Finding]:
    """A finding if TensorRT is known to be too old to have code for this GPU."""
    if (gpu := find_gpu()) is None or not check_runtime().ok:
        return []
    version = str(import_runtime().__version__)
    if arch_number(gpu.arch) < 100 or _release(version) >= _FIRST_FOR_BLACKWELL:
        return []
    detail = f"TensorRT {version} has no code for {gpu.arch}"
    return [Finding("TensorRT's code for this GPU", False, detail, "run", "Upgrade TensorRT to 10.8 or newer.")]


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def api_of(trt: Any) -> Api:
    """The plugin interface of this TensorRT."""
    return V3 if hasattr(trt, "IPluginV3") else V2


class Log:
    """The process's one TensorRT logger. It keeps recent errors, since TensorRT explains its failures only there."""

    def __init__(self, trt: Any) -> None:
        self._count = itertools.count()
        self._errors: collections.deque[tuple[int, str]] = collections.deque(maxlen=64)
        errors = self._errors
        count = self._count
        error = int(trt.ILogger.Severity.ERROR)
        warning = int(trt.ILogger.Severity.WARNING)

        def log(_: Any, severity: Any, message: str) -> None:
            if int(severity) <= error:
                errors.append((next(count), message.strip()))
            if int(severity) <= warning:
                logger.info("TensorRT: %s", message)

        self.logger = type("KernelLensLogger", (trt.ILogger,), {"log": log})()
        # TensorRT may still log while the interpreter shuts down, so this is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.logger))

    def mark(self) -> int:
        """The present place in the log, for `since`."""
        return next(self._count)

    def since(self, mark: int) -> str:
        """The errors after a `mark`, to end a message with."""
        found = dict.fromkeys(text for index, text in self._errors.copy() if index > mark)
        return "".join(f"\n  TensorRT: {text[:1000]}" for text in list(found)[:8])


_logs: dict[Any, Log] = {}
_lock = threading.Lock()


def log_of(trt: Any) -> Log:
    """The one logger that this process gives TensorRT."""
    with _lock:
        if trt not in _logs:
            _logs[trt] = Log(trt)
        return _logs[trt]
