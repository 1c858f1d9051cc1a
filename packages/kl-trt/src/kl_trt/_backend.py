"""The backend "tensorrt"."""

from __future__ import annotations

import functools
import importlib.util
import os

from kl_codegen import check_compiler
from kl_core import (
    BackendRecord,
    BuildError,
    BuildRequest,
    Bundle,
    CudaRunner,
    Finding,
    LoadedModel,
    Runner,
    check_driver,
    find_gpu,
    logger,
    open_bundle,
    require,
)
from kl_trt._api import APIS, Api, Refusal
from kl_trt._engine.builder import Source
from kl_trt._engine.job import build_engine
from kl_trt._engine.parts import BACKEND, Parts
from kl_trt._engine.plugins import Plugins
from kl_trt._executor import EngineExecutor
from kl_trt._library import build_plugin, plugin_source
from kl_trt._runtime import api_of, check_runtime, import_runtime
from kl_trt._shapes.profile import known_tensors, main_profile

DEFAULT_TENSOR_MIB = 1024


class TrtBackend:
    name = BACKEND
    schema_version = 2
    automatic = True

    def check(self) -> list[Finding]:
        return [check_compiler(), _check_onnx_ir(), check_runtime(), check_driver()]

    def build(self, request: BuildRequest) -> BackendRecord:
        require([_check_onnx_ir()], "build")
        installed = api_of(import_runtime()) if request.for_this_host and check_runtime().ok else None
        chosen = APIS.get(request.plugin_api, installed)
        built: dict[str, Parts] = {}
        settings: dict[str, str] = {}
        for api in [chosen] if chosen else APIS.values():
            try:
                built[api.name] = _build_parts(request, api)
                settings |= built[api.name].settings(api)
            except Refusal as error:
                if not built:
                    raise
                logger.info("%s %r gets no plugins for those versions.", error.cause, request.manifest.name)
                settings |= {f"{api.name}.refused": error.cause, f"{api.name}.remedy": error.remedy}
        if installed is not None and installed.name in built:
            _store_engine(request, built[installed.name])
        elif installed is not None:
            logger.warning("plugin_api=%r does not fit the TensorRT that is installed here.", request.plugin_api)
        return BackendRecord(tuple(parts.library for parts in built.values() if parts.library), settings)

    def load(self, bundle: Bundle) -> Runner:
        Parts.of(bundle, api_of(import_runtime()))
        return CudaRunner(bundle, functools.partial(EngineExecutor, bundle))


def load(name_or_path: str | os.PathLike[str]) -> LoadedModel:
    """Open a bundle to run it on TensorRT. This needs no PyTorch, Triton, ONNX or compiler."""
    return LoadedModel(open_bundle(name_or_path), TrtBackend())


def _check_onnx_ir() -> Finding:
    found = importlib.util.find_spec("onnx_ir") is not None
    return Finding("onnx-ir", found, "installed" if found else "not installed", "build", "Run `pip install onnx-ir`.")


def _tensor_limit() -> int:
    text = os.environ.get("KERNEL_LENS_TRT_TENSOR_MIB") or str(DEFAULT_TENSOR_MIB)
    if not text.isdecimal():
        raise BuildError(f"KERNEL_LENS_TRT_TENSOR_MIB is {text!r}.", "Set it to a whole number of MiB.")
    return int(text) << 20


def _build_parts(request: BuildRequest, api: Api) -> Parts:
    from kl_trt._passes.graph import tensorrt_graphs
    from kl_trt._passes.types import require_interface_types

    manifest, root = request.manifest, request.root
    require_interface_types(manifest, api)
    _, namespace = plugin_source(manifest.kernels, api)
    graphs = tensorrt_graphs(root, manifest, api, namespace)
    domain, tensors = manifest.signature.domain, [*known_tensors(manifest), *graphs.tensors]
    profile = main_profile(domain, manifest.signature.example, tensors, _tensor_limit())
    if not all(map(profile.covers, domain.corners())):
        logger.info("The first engine of %r covers %s. Other sizes get one on first use.", manifest.name, profile)
    graph = _store_graph(request, api.name, graphs.plain)
    with_cublas = _store_graph(request, f"{api.name}_cublas", graphs.with_cublas) if graphs.with_cublas else None
    library = build_plugin(manifest.kernels, api, root, request.folder) if manifest.kernels else None
    return Parts(graph, library.relative_to(root).as_posix() if library else None, namespace, profile, with_cublas)


def _store_graph(request: BuildRequest, kind: str, data: bytes) -> str:
    file = request.folder / f"model_{kind}.onnx"
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(data)
    return file.relative_to(request.root).as_posix()


def _store_engine(request: BuildRequest, parts: Parts) -> None:
    trt, gpu, root = import_runtime(), find_gpu(), request.root
    if gpu is None:
        return
    # The bundle's folder is about to move, so the builder loads the cache's copy of the library.
    library = build_plugin(request.manifest.kernels, api_of(trt), root) if parts.library else None
    logger.info("Building the TensorRT engine for %s (%s)", gpu.name, parts.profile)
    graph = parts.graph_for(Plugins(library))
    source = Source(root, root / graph, request.manifest, library, parts.namespace)
    engine = build_engine(trt, gpu, source, parts.profile)
    (root / parts.engine_file(trt, gpu, graph)).write_bytes(engine)
