"""The backend "onnx": ONNX Runtime's CUDA provider."""

from __future__ import annotations

import functools
import importlib.util
import os
from pathlib import Path

from kl_codegen import check_compiler
from kl_core import (
    GRAPH,
    BackendRecord,
    BuildRequest,
    Bundle,
    CudaRunner,
    Finding,
    LoadedModel,
    OnnxRuntimeExport,
    Runner,
    ServerModel,
    WeightUse,
    open_bundle,
)
from kl_ort._executor import SessionExecutor
from kl_ort._gpu_code import check_gpu_code
from kl_ort._graph_needs import graph_settings, may_use_cublas
from kl_ort._library import build_plugin, write_cpp_host
from kl_ort._runner_graph import write_runner_graph
from kl_ort._runtime import check_cuda
from kl_ort._weights import write_index
from kl_ort._workspace import write_finder


class OrtBackend:
    """The backend that runs a bundle on ONNX Runtime's CUDA provider."""

    name = "onnx"
    schema_version = 2
    automatic = True

    def check(self) -> list[Finding]:
        return [check_compiler(), *check_cuda()]

    def diagnose(self) -> list[Finding]:
        return check_gpu_code()

    def build(self, request: BuildRequest) -> BackendRecord:
        if request.graph_number == 0 and request.folder.name == self.name:
            write_cpp_host(request.folder)
        library = build_plugin(request.manifest.kernels, request.root, request.folder)
        settings = {}
        weights = None
        if importlib.util.find_spec("onnx_ir"):  # Without it the graph cannot be read, which only costs memory.
            import onnx_ir

            model = onnx_ir.load(request.root / GRAPH)
            graph = model.graph
            settings = graph_settings(graph)
            write_index(graph, request.folder)
            if not request.manifest.kernels and may_use_cublas(BackendRecord(settings=settings)):
                write_finder(request.folder)
            is_own = request.folder.name == self.name  # Another backend may have this one build its plugin.
            weights = write_runner_graph(request.root, request.folder, model) if is_own else WeightUse()
        return BackendRecord((library.relative_to(request.root).as_posix(),), settings, weights)

    def load(self, bundle: Bundle) -> Runner:
        record = bundle.built(self.name)
        library = next(map(bundle.file, record.libraries), None)
        open_executor = functools.partial(SessionExecutor, bundle, library, in_memory_order=True)
        return CudaRunner(bundle, open_executor, in_memory_order=True, weights=record.weights)

    def server_model(self, bundle: Bundle, served_from: Path) -> ServerModel:
        return OnnxRuntimeExport(self.name).server_model(bundle, served_from)


def load(name_or_path: str | os.PathLike[str]) -> LoadedModel:
    """Open a bundle to run it on ONNX Runtime. This needs no PyTorch, Triton or compiler."""
    return LoadedModel(open_bundle(name_or_path), OrtBackend())
