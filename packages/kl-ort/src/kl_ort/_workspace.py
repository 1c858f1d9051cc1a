"""Gives a session's cuBLAS a workspace of its own, as PyTorch does.

With none, cuBLAS allocates inside a captured CUDA graph, and such a graph can be neither moved nor nested.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kl_core import ONNX_DOMAIN, Bundle, cuda_call, cuda_driver
from kl_ort._runtime import loaded_library

_BYTES = 32 << 20
_FINDER = "onnx/find_cublas.pb"
_one_at_a_time = threading.Lock()


def write_finder(folder: Path) -> None:
    """Write the node that shows the plugin its session's cuBLAS, for a graph in which no launch does that."""
    import onnx_ir as ir

    output = ir.val("FindCublas.0.0", ir.DataType.UINT8, ir.Shape([0]))
    node = ir.node("FindCublas", [], domain=ONNX_DOMAIN, outputs=[output], name="FindCublas.0")
    graph = ir.Graph([], [], nodes=[node], opset_imports={ONNX_DOMAIN: 1})
    (folder / Path(_FINDER).name).write_bytes(ir.to_proto(ir.Model(graph, ir_version=9)).SerializeToString())


def finder_of(bundle: Bundle) -> bytes:
    """What to append to the graph's file, if anything. Protobuf merges messages that follow each other."""
    return bundle.file(_FINDER).read_bytes() if _FINDER in bundle.manifest.files else b""


class Workspace:
    """The cuBLAS workspace of all sessions on one stream. The GPU's context is current in all calls."""

    def __init__(self, stream: int) -> None:
        self._stream = stream
        self._address = 0
        self._set: Any = None

    def run(self, session_run: Callable[[], None], library: Path, known: threading.local) -> None:
        """Call `session_run` with the workspace attached to its cuBLAS handle.

        `library` is the session's plugin, and `known` holds the handle that each thread has in that session.

        ONNX Runtime takes the workspace away when a new thread first runs, and may give that thread another handle.
        So each thread's first run shows its handle to the plugin, and each later one starts by attaching again.
        """
        if hasattr(known, "handle"):
            if known.handle:
                self._set(known.handle, self._address, _BYTES)
            session_run()
            return
        find = ctypes.CDLL(str(library)).kl_ort_find_cublas
        find.argtypes = [ctypes.c_void_p]
        find.restype = ctypes.c_void_p
        with _one_at_a_time:
            find(self._stream)
            try:
                session_run()
            finally:
                handle = find(None)
        if handle and not self._address and (cublas := loaded_library("cublas")) is not None:
            self._set = cublas.cublasSetWorkspace_v2
            self._set.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t]
            self._address = int(cuda_call("cuMemAlloc", _BYTES))
        known.handle = handle if self._address else None

    def close(self) -> None:
        if self._address:
            cuda_driver().cuMemFree(self._address)
        self._address = 0
