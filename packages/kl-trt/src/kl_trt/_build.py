"""Writes a bundle's files for one plugin interface. Only `build` imports this module, since the passes need onnx-ir."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from pathlib import Path

from kl_core import FORWARD, MEMORY_GRAPH, BuildError, BuildRequest, find_gpu, logger
from kl_trt._api import V2, Api, Refusal
from kl_trt._engine.bindings import Bindings
from kl_trt._engine.builder import EngineSource
from kl_trt._engine.job import build_engine
from kl_trt._engine.parts import Graphs, Parts
from kl_trt._engine.plugins import PluginLibrary
from kl_trt._library import build_plugin, plugin_source
from kl_trt._passes.graph import Graph, Options, tensorrt_graph
from kl_trt._passes.ports import Layers
from kl_trt._runtime import import_runtime
from kl_trt._shapes.profile import known_tensors, main_profile

DEFAULT_TENSOR_MIB = 1024

# The interfaces for which the host holds updated tensors. With V2 it binds an update to its target's address.
_HOLDING = ("v3",)


@dataclass(frozen=True)
class Built:
    """What was written for one plugin interface.

    `library` is the plugin's copy in the cache. A builder loads that copy, since the bundle's folder is about to move.
    """

    parts: Parts
    library: Path | None


def build_parts(request: BuildRequest, api: Api) -> Built:
    """Write the graphs and the plugin library for one interface."""
    manifest = request.manifest
    root = request.root
    layers = Layers()
    shares_weights = request.graph_count > 1
    own = _own_graphs(request, api, layers)
    portable: dict[bool, Graph] = {}
    # A host that knows nothing of the manifest can run only a first graph that is the whole of `forward`.
    is_whole_forward = manifest.method == FORWARD and manifest.stage is None and request.graph_number == 0
    if not shares_weights or is_whole_forward:
        try:
            portable = _graphs(request, api, Options(), layers)
        except Refusal as error:
            if not own:
                raise
            logger.warning("%s So on those versions, %r runs only from Python.", error.cause, manifest.name)
    domain = manifest.signature.domain
    tensors = known_tensors(manifest)
    tensors += [tensor for graph in (*portable.values(), *own.values()) for tensor in graph.tensors]
    profile = main_profile(domain, manifest.signature.example, list(dict.fromkeys(tensors)), _tensor_limit())
    if not all(map(profile.covers, domain.corners())):
        logger.info("The first engine of %r covers %s. Other sizes get one on first use.", manifest.name, profile)
    _, namespace = plugin_source(layers.all, api)
    cached = None
    library_file = None
    if layers.all:
        cached, library = build_plugin(layers.all, api, root, request.folder)
        library_file = library.relative_to(root).as_posix()
    portable_files = _store(request, api, namespace, "model", portable)
    own_files = _store(request, api, namespace, "runner", own)
    return Built(Parts(portable_files, own_files, library_file, namespace, profile), cached)


def store_engines(request: BuildRequest, built: Built) -> None:
    """Build the engines for this host's TensorRT and GPU, and put them into the bundle."""
    trt = import_runtime()
    gpu = find_gpu()
    root = request.root
    parts = built.parts
    for graphs in (parts.portable, parts.own):
        if gpu is None or graphs is None or (graph := graphs.choose(PluginLibrary(built.library))) is None:
            continue
        logger.info("Building the TensorRT engine for %s on %s (%s)", request.manifest.label, gpu.name, parts.profile)
        source = EngineSource(root, root / graph, request.manifest, built.library, parts.namespace, graphs is parts.own)
        (root / parts.engine_file(trt, gpu, graph)).write_bytes(build_engine(trt, gpu, source, parts.profile))


def _own_graphs(request: BuildRequest, api: Api, layers: Layers) -> dict[bool, Graph]:
    """The graphs for the runner alone, as `_graphs` gives them. There are none if they would be no better."""
    shares_weights = request.graph_count > 1
    holds = api.name in _HOLDING and any(update.in_place for update in request.manifest.signature.updates)
    options = Options(in_memory_order=True, weights_as_inputs=shares_weights, holds_updates=holds)
    if shares_weights or (request.root / MEMORY_GRAPH).exists():
        return _graphs(request, api, options, layers)
    # With the weights as inputs, the further engine does not hold them once more.
    graphs = _graphs(request, api, replace(options, weights_as_inputs=True), layers) if holds else {}
    return {key: graph for key, graph in graphs.items() if graph.bindings.held}


def _graphs(request: BuildRequest, api: Api, options: Options, layers: Layers) -> dict[bool, Graph]:
    """The graph that calls cuBLAS under the key True, and the plain one under False.

    Either may be missing. If TensorRT can run neither, this raises the plain graph's refusal.
    """
    root = request.root
    manifest = request.manifest
    found = {}
    # A model that launches no kernel has no plugin library.
    may_call = api is V2 and bool(manifest.kernels)
    if may_call and (graph := tensorrt_graph(root, manifest, api, replace(options, with_cublas=True), layers)):
        found[True] = graph
    try:
        if graph := tensorrt_graph(root, manifest, api, options, layers):
            found[False] = graph
    except Refusal:
        if not found:
            raise
    return found


def _store(request: BuildRequest, api: Api, namespace: str, stem: str, graphs: dict[bool, Graph]) -> Graphs | None:
    """Write the result of `_graphs` into the bundle, with any bindings. Returns the files' names, or None if none."""
    request.folder.mkdir(parents=True, exist_ok=True)
    names = {}
    for with_cublas, graph in graphs.items():
        suffix = "_cublas" if with_cublas else ""
        file = request.folder / f"{stem}_{api.name}{suffix}.onnx"
        file.write_bytes(graph.serialized(api, namespace))
        name = file.relative_to(request.root).as_posix()
        names[with_cublas] = name
        if graph.bindings != Bindings():
            (request.root / Bindings.file_of(name)).write_text(graph.bindings.to_json())
    return Graphs(names.get(False), names.get(True)) if names else None


def _tensor_limit() -> int:
    """The most bytes that one tensor may have at the first engine's largest sizes."""
    text = os.environ.get("KERNEL_LENS_TRT_TENSOR_MIB") or str(DEFAULT_TENSOR_MIB)
    if not text.isdecimal():
        raise BuildError(f"KERNEL_LENS_TRT_TENSOR_MIB is {text!r}.", "Set it to a whole number of MiB.")
    return int(text) << 20
