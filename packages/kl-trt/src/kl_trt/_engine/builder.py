"""Builds an engine from a bundle's TensorRT graph."""

from __future__ import annotations

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kl_core import GRAPH, BuildError, Manifest, Shape, TensorInfo, is_out_of_memory, read_checked, shape_at
from kl_trt._api import V3
from kl_trt._engine.bindings import Bindings
from kl_trt._engine.plugins import load_plugins
from kl_trt._engine.precision import keep_precision
from kl_trt._engine.store import keep
from kl_trt._runtime import api_of, log_of
from kl_trt._shapes.forms import engine_signature
from kl_trt._shapes.profile import EngineProfile

SETTINGS_VERSION = 2
"""Part of a cached engine's key. It goes up whenever the builder is set up differently."""

AVOID_ITS_LAYERS = (
    'Upgrade TensorRT, or use the backend "onnx". If the model has no generated kernels yet, compile with '
    "optimize=True (--optimize), which leaves TensorRT few operators of its own."
)

_NO_ROOM = re.compile("OutOfMemory|insufficient (memory|workspace)", re.IGNORECASE)
_EXTERNAL_TACTICS = ("CUBLAS", "CUBLAS_LT", "CUDNN")
# The preview feature that each interface needs. Sharing a profile lets each shape have a context of its own, which
# later versions allow with no flag.
_PREVIEWS = {"v2": "PROFILE_SHARING_0806", "v3": "ALIASED_PLUGIN_IO_10_03"}


@dataclass(frozen=True)
class EngineSource:
    """What an engine is built from. `root` is the bundle's folder, which holds the weights."""

    root: Path
    graph: Path
    manifest: Manifest
    library: Path | None
    namespace: str
    in_memory_order: bool = False


def serialized_engine(trt: Any, source: EngineSource, profile: EngineProfile, timings: Path) -> Any:
    """The serialised engine for the current GPU, as a buffer. `timings` is the timing cache's file."""
    log = log_of(trt)
    name = source.manifest.name
    plugins = load_plugins(trt, source.library, source.namespace)
    mark = log.mark()

    def failure(step: str, remedy: str) -> BuildError:
        details = f"{plugins.take_failure()}{log.since(mark)}"
        return BuildError(f"TensorRT {trt.__version__} could not {step} for {name!r} ({profile}).{details}", remedy)

    try:
        builder = trt.Builder(log.logger)
    except (TypeError, RuntimeError):  # The bindings' way to report a null builder.
        raise failure("start", "Install the TensorRT that fits this GPU and driver.") from None
    flags = trt.NetworkDefinitionCreationFlag.__members__
    strongly_typed = api_of(trt) is V3
    wanted = "STRONGLY_TYPED" if strongly_typed else "EXPLICIT_BATCH"
    network = builder.create_network(1 << int(flags[wanted]) if wanted in flags else 0)
    parser = trt.OnnxParser(network, log.logger)
    if not parser.parse(source.graph.read_bytes(), str(source.root / GRAPH)):
        errors = " ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise failure(f"parse the graph ({errors})", AVOID_ITS_LAYERS)
    config = builder.create_builder_config()
    exact_in_tf32 = () if strongly_typed else keep_precision(trt, network, config)
    _configure(trt, network, config, source.manifest, exact_in_tf32)
    signature = source.manifest.signature.in_memory_order() if source.in_memory_order else source.manifest.signature
    inputs = engine_signature(signature, api_of(trt), Bindings.beside(source.graph).held).inputs
    if profile.low and config.add_optimization_profile(_shapes(builder, inputs, profile)) < 0:
        raise failure("use the range of shapes", "Narrow the ranges in dynamic_shapes.")
    cache = _timing_cache(config, timings)
    with plugins.dry_build():
        engine = builder.build_serialized_network(network, config)
    if engine is None:
        error = failure("build an engine", AVOID_ITS_LAYERS)
        if is_out_of_memory(error) or _NO_ROOM.search(error.cause):
            error = BuildError(error.cause, "Free GPU memory, or narrow dynamic_shapes.")
        raise error
    if cache is not None and (timed := cache.serialize()) is not None:
        keep(timings, timed)
    return engine


def _configure(trt: Any, network: Any, config: Any, manifest: Manifest, exact_in_tf32: Container[str]) -> None:
    sources = trt.TacticSource.__members__
    if external := sum(1 << int(sources[name]) for name in _EXTERNAL_TACTICS if name in sources):
        config.set_tactic_sources(config.get_tactic_sources() & ~external)
    previews = trt.PreviewFeature.__members__
    if (preview := _PREVIEWS[api_of(trt).name]) in previews:
        config.set_preview_feature(previews[preview], True)
    config.max_aux_streams = 0
    # One switch governs products and convolutions, so TF32 is used only if PyTorch allowed it for each kind that the
    # model has.
    kinds = {
        layer.type.name
        for layer in map(network.get_layer, range(network.num_layers))
        if layer.name not in exact_in_tf32
    }
    has_matmul = not kinds.isdisjoint({"MATRIX_MULTIPLY", "EINSUM"})
    has_conv = not kinds.isdisjoint({"CONVOLUTION", "DECONVOLUTION"})
    if (has_matmul and not manifest.matmul_tf32) or (has_conv and not manifest.conv_tf32):
        config.clear_flag(trt.BuilderFlag.TF32)


def shape_range(tensor: TensorInfo, profile: EngineProfile) -> tuple[Shape, Shape, Shape]:
    """The least, the best and the largest shape that an engine for `profile` takes for an input."""
    corners = [shape_at(tensor.shape, sizes) for sizes in (profile.low, profile.best, profile.high)]
    return tuple(map(min, *corners)), corners[1], tuple(map(max, *corners))


def _shapes(builder: Any, inputs: Sequence[TensorInfo], profile: EngineProfile) -> Any:
    """TensorRT's optimisation profile for `profile`."""
    shapes = builder.create_optimization_profile()
    for tensor in inputs:
        if any(dim.symbols for dim in tensor.shape):
            shapes.set_shape(tensor.name, *shape_range(tensor, profile))
    return shapes


def _timing_cache(config: Any, file: Path) -> Any:
    """The stored timings, or else an empty cache. TensorRT refuses those of another GPU or version."""
    for data in dict.fromkeys((read_checked(file) or b"", b"")):
        cache = config.create_timing_cache(data)
        if cache is not None and config.set_timing_cache(cache, False):
            return cache
    return None
