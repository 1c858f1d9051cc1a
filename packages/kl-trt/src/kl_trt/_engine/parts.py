"""Gets a bundle's engines for one GPU: from the bundle, from the cache, or from the builder."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

from kl_core import WEIGHTS, BackendError, Bundle, Gpu, building, logger, read_checked
from kl_trt._api import APIS, Api
from kl_trt._engine.bindings import Bindings
from kl_trt._engine.builder import SETTINGS_VERSION, EngineSource
from kl_trt._engine.job import build_engine
from kl_trt._engine.plugins import PluginLibrary, load_plugins
from kl_trt._engine.store import cache_folder, keep, target_name
from kl_trt._runtime import api_of, log_of
from kl_trt._shapes.profile import EngineProfile

BACKEND = "tensorrt"


@dataclass(frozen=True)
class Graphs:
    """The paths in the bundle of two graphs for the same engine. At least one of them is there.

    In `with_cublas`, plugins compute the 16-bit matrix products. In `plain`, TensorRT does.
    """

    plain: str | None
    with_cublas: str | None

    def choose(self, plugins: PluginLibrary) -> str | None:
        """The graph to build from in this process. None if there is only one that needs cuBLAS, which is missing."""
        if self.with_cublas is not None and plugins.has_cublas():
            return self.with_cublas
        if self.with_cublas is not None and self.plain is not None:
            logger.warning("Without libcublasLt, this TensorRT computes float16 products in float32, which is slower.")
        return self.plain


@dataclass(frozen=True)
class Parts:
    """What a bundle holds for one plugin interface. `library` is a path in the bundle.

    - `portable`: the graphs whose engines any host can bind.
    - `own`: graphs for kernel-lens's runner alone, where it can do better. They take the inputs in memory order, may
      take the weights as inputs, and may leave the tensors that a run updates with the host.
    """

    portable: Graphs | None
    own: Graphs | None
    library: str | None
    namespace: str
    profile: EngineProfile

    def engine_file(self, trt: Any, gpu: Gpu, graph: str) -> str:
        """Where the bundle would hold an engine that was built from `graph`."""
        needs_cublas = any(graphs is not None and graph == graphs.with_cublas for graphs in (self.portable, self.own))
        is_own = self.own is not None and graph in (self.own.plain, self.own.with_cublas)
        suffix = "_cublas" if needs_cublas else ""
        extension = "runner_engine" if is_own else "engine"
        name = f"{target_name(trt, gpu)}{suffix}.{extension}"
        return f"{graph.rpartition('/')[0]}/{name}"

    def settings(self, api: Api) -> dict[str, str]:
        """These parts as settings for the manifest, with keys such as "v3.graph". `Parts.of` reads them back."""
        held = {"library": self.library, "namespace": self.namespace, "profile": self.profile.to_json()}
        for prefix, graphs in (("", self.portable), ("runner_", self.own)):
            if graphs is not None:
                held |= {f"{prefix}graph": graphs.plain, f"{prefix}cublas_graph": graphs.with_cublas}
        return {f"{api.name}.{name}": text for name, text in held.items() if text is not None}

    @staticmethod
    def of(bundle: Bundle, api: Api) -> Parts:
        settings = bundle.built(BACKEND).settings
        name = bundle.manifest.name
        held = {key.partition(".")[2]: text for key, text in settings.items() if key.startswith(f"{api.name}.")}
        if "refused" in held:
            raise BackendError(f"{name!r} does not run on the installed TensorRT. {held['refused']}", held["remedy"])
        if "profile" not in held:
            built = " and ".join(other.versions for other in APIS.values() if f"{other.name}.profile" in settings)
            raise BackendError(
                f"{name!r} has plugins for {built}, and this host needs those for {api.versions}.",
                f'Compile it again with plugin_api="{api.name}" or "auto" (--plugin-api).',
            )
        portable = _graphs_in(held, prefix="")
        own = _graphs_in(held, prefix="runner_")
        return Parts(portable, own, held.get("library"), held["namespace"], EngineProfile.from_json(held["profile"]))


def _graphs_in(settings: dict[str, str], prefix: str) -> Graphs | None:
    plain = settings.get(f"{prefix}graph")
    with_cublas = settings.get(f"{prefix}cublas_graph")
    return Graphs(plain, with_cublas) if plain or with_cublas else None


class Engines:
    """Finds or builds the engines of a bundle's `portable` graphs, or of its `own` ones. `gpu` must be current."""

    def __init__(self, trt: Any, bundle: Bundle, gpu: Gpu, *, own: bool = False) -> None:
        self._trt = trt
        self._bundle = bundle
        self._gpu = gpu
        self._log = log_of(trt)
        self.parts = parts = Parts.of(bundle, api_of(trt))
        graphs = parts.own if own else parts.portable
        name = bundle.manifest.name
        if graphs is None:
            raise BackendError(
                f"{name!r} has a TensorRT graph only for the Python runner.", "Run it through kl_trt.load."
            )
        library = bundle.file(parts.library) if parts.library else None
        self.plugins = load_plugins(trt, library, parts.namespace)
        if (graph := graphs.choose(self.plugins)) is None:
            raise BackendError(
                f"TensorRT {trt.__version__} has no bfloat16, so the products of {name!r} need libcublasLt.",
                "Install cuBLAS where the dynamic loader finds it, and unset KERNEL_LENS_TRT_CUBLAS.",
            )
        self._graph = graph
        self._plain = graphs.plain
        self.bindings = Bindings.of(bundle, graph)
        self._source = EngineSource(bundle.path, bundle.file(graph), bundle.manifest, library, parts.namespace, own)
        mark = self._log.mark()
        try:
            self._runtime = trt.Runtime(self._log.logger)
        except (TypeError, RuntimeError):  # The bindings' way to report a null runtime.
            raise BackendError(
                f"TensorRT {trt.__version__} could not start on {gpu.name}.{self._log.since(mark)}",
                "Install the TensorRT that fits this GPU and driver.",
            ) from None

    def get(self, profile: EngineProfile) -> Any:
        """The engine for `profile`: the bundle's own, or else one from the cache, or else a new one."""
        trt = self._trt
        bundle = self._bundle
        gpu = self._gpu
        shipped = self._shipped_engine()
        if profile == self.parts.profile and shipped is not None:
            engine = self._deserialize(bundle.file(shipped).read_bytes())
            if engine is not None:
                return engine
        file = cache_folder(trt, gpu) / f"{self._digest(profile)}.cached"
        with building(file):
            engine = self._deserialize(read_checked(file))
            if engine is not None:
                logger.info("Reusing the TensorRT engine %s", file)
                return engine
            label = bundle.manifest.label
            logger.warning(
                "Building the TensorRT engine of %s for %s (%s). It is then cached.", label, gpu.name, profile
            )
            built = build_engine(trt, gpu, self._source, profile)
            keep(file, built)
        mark = self._log.mark()
        engine = self._deserialize(built)
        if engine is None:
            raise BackendError(
                f"TensorRT cannot load the engine that it built for {label}.{self._log.since(mark)}",
                "Free GPU memory, and load the model again.",
            )
        return engine

    def _shipped_engine(self) -> str | None:
        """The file of an engine in the bundle for this TensorRT and GPU, or None.

        An engine of the plain graph serves too, if it is bound as the chosen graph's would be.
        """
        for graph in (self._graph, self._plain):
            if graph is not None and Bindings.of(self._bundle, graph) == self.bindings:
                name = self.parts.engine_file(self._trt, self._gpu, graph)
                if name in self._bundle.manifest.files:
                    return name
        return None

    def _deserialize(self, data: Any) -> Any:
        return None if data is None else self._runtime.deserialize_cuda_engine(data)

    def _digest(self, profile: EngineProfile) -> str:
        manifest = self._bundle.manifest
        files = [manifest.files.get(name) for name in (self._graph, WEIGHTS)]
        identity = (SETTINGS_VERSION, files, profile.to_json(), manifest.matmul_tf32, manifest.conv_tf32)
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
