"""A plugin library, loaded into this process's TensorRT."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from kl_core import BackendError
from kl_trt._runtime import log_of


class PluginLibrary:
    """A plugin library that is registered with TensorRT.

    A model that launches no kernel has no library. Its `path` is None, and the methods then do nothing.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self._library = None if path is None else ctypes.CDLL(str(path))
        if self._library is not None:
            self._library.kl_trt_take_failure.restype = ctypes.c_char_p

    def has_cublas(self) -> bool:
        return self._library is not None and bool(self._library.kl_trt_has_cublas())

    def take_failure(self) -> str:
        """Why a plugin failed on this thread since the last call, to end a message with."""
        text = None if self._library is None else self._library.kl_trt_take_failure()
        return f"\n  {text.decode(errors='replace')}" if text else ""

    @contextlib.contextmanager
    def holding(self, addresses: Sequence[int]) -> Iterator[ctypes.c_int]:
        """Give the plugins on this thread the graph inputs' addresses. Yields the count of their writes to those."""
        writes = ctypes.c_int()
        if self._library is None or not addresses:
            yield writes
            return
        table = (ctypes.c_uint64 * len(addresses))(*addresses)
        self._library.kl_trt_hold(table, len(table), ctypes.byref(writes))
        try:
            yield writes
        finally:
            self._library.kl_trt_hold(None, 0, None)

    @contextlib.contextmanager
    def dry_build(self) -> Iterator[None]:
        """Keep the builder from launching the kernels on its arbitrary data."""
        if self._library is None:
            yield
            return
        self._library.kl_trt_dry_build(1)
        try:
            yield
        finally:
            self._library.kl_trt_dry_build(-1)


_loaded: dict[str, PluginLibrary] = {}
_with_stock_plugins: set[Any] = set()
_lock = threading.Lock()


def load_plugins(trt: Any, path: Path | None, namespace: str) -> PluginLibrary:
    """Register a library with TensorRT for the rest of the process.

    A library whose namespace is registered already is a copy of an earlier one, which then serves both.
    """
    with _lock:
        # Some operators are parsed into NVIDIA's stock plugins, which no runtime and not every parser registers.
        if hasattr(trt, "init_libnvinfer_plugins") and trt not in _with_stock_plugins:
            trt.init_libnvinfer_plugins(log_of(trt).logger, "")
            _with_stock_plugins.add(trt)
        if path is None:
            return PluginLibrary()
        if namespace not in _loaded:
            log = log_of(trt)
            mark = log.mark()
            try:
                plugins = PluginLibrary(path)
            except OSError as error:
                raise BackendError(
                    f"The plugin library cannot be loaded: {error}.",
                    "Keep the bundle on a file system that allows executables, and compile it for this kind of CPU.",
                ) from None
            registry = trt.get_plugin_registry()
            if not _is_registered(registry, namespace):
                registry.load_library(str(path))
            if not _is_registered(registry, namespace):
                raise BackendError(
                    f"TensorRT {trt.__version__} did not register the plugins of {path}.{log.since(mark)}",
                    "Compile the model again on this host.",
                )
            _loaded[namespace] = plugins
        return _loaded[namespace]


def _is_registered(registry: Any, namespace: str) -> bool:
    creators = registry.all_creators if hasattr(registry, "all_creators") else registry.plugin_creator_list
    return any(getattr(creator, "plugin_namespace", None) == namespace for creator in creators or ())
