"""Gets a bundle's engines for one GPU: from the bundle, from the cache, or from the builder."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

from kl_core import WEIGHTS, BackendError, Bundle, Gpu, logger
from kl_trt._api import APIS, Api
from kl_trt._engine.builder import SETTINGS_VERSION, Source
from kl_trt._engine.job import build_engine
from kl_trt._engine.plugins import Plugins, load_plugins
from kl_trt._engine.store import building, cache_folder, read_checked, target_name, write_checked
from kl_trt._runtime import api_of, log_of
from kl_trt._shapes.profile import Profile

BACKEND = "tensorrt"


@dataclass(frozen=True)
class Parts:
    """What a bundle holds for one plugin interface. The files are paths in the bundle."""

    graph: str
    library: str | None
    namespace: str
    profile: Profile
    cublas_graph: str | None = None

    def graph_for(self, plugins: Plugins) -> str:
        """The graph to build from in this process."""
        if self.cublas_graph is None:
            return self.graph
        if plugins.has_cublas():
            return self.cublas_graph
        logger.warning("Without libcublasLt, this TensorRT computes float16 products in float32, which is slower.")
        return self.graph

    def engine_file(self, trt: Any, gpu: Gpu, graph: str) -> str:
        """Where the bundle would hold an engine that was built from `graph`."""
        return f"{graph.rpartition('/')[0]}/{target_name(trt, gpu)}{'_cublas' * (graph == self.cublas_graph)}.engine"

    def settings(self, api: Api) -> dict[str, str]:
        held = {"graph": self.graph, "library": self.library, "namespace": self.namespace}
        held |= {"profile": self.profile.to_json(), "cublas_graph": self.cublas_graph}
        return {f"{api.name}.{name}": text for name, text in held.items() if text is not None}

    @staticmethod
    def of(bundle: Bundle, api: Api) -> Parts:
        settings, name = bundle.built(BACKEND).settings, bundle.manifest.name
        held = {key.partition(".")[2]: text for key, text in settings.items() if key.startswith(f"{api.name}.")}
        if "refused" in held:
            raise BackendError(f"{name!r} does not run on the installed TensorRT. {held['refused']}", held["remedy"])
        if "graph" not in held:
            built = " and ".join(other.versions for other in APIS.values() if f"{other.name}.graph" in settings)
            raise BackendError(
                f"{name!r} has plugins for {built}, and this host needs those for {api.versions}.",
                f'Compile it again with plugin_api="{api.name}" or "auto".',
            )
        profile = Profile.from_json(held["profile"])
        return Parts(held["graph"], held.get("library"), held["namespace"], profile, held.get("cublas_graph"))


class Engines:
    """Its calls need `gpu` to be current."""

    def __init__(self, trt: Any, bundle: Bundle, gpu: Gpu) -> None:
        self._trt, self._bundle, self._gpu, self._log = trt, bundle, gpu, log_of(trt)
        self.parts = parts = Parts.of(bundle, api_of(trt))
        library = bundle.file(parts.library) if parts.library else None
        self.plugins = load_plugins(trt, library, parts.namespace)
        self._graph = parts.graph_for(self.plugins)
        self._source = Source(bundle.path, bundle.file(self._graph), bundle.manifest, library, parts.namespace)
        mark = self._log.mark()
        try:
            self._runtime = trt.Runtime(self._log.logger)
        except (TypeError, RuntimeError):  # The bindings' way to report a null runtime.
            raise BackendError(
                f"TensorRT {trt.__version__} could not start on {gpu.name}.{self._log.since(mark)}",
                "Install the TensorRT that fits this GPU and driver.",
            ) from None

    def get(self, profile: Profile) -> Any:
        trt, bundle, gpu = self._trt, self._bundle, self._gpu
        usable = (self.parts.engine_file(trt, gpu, graph) for graph in (self._graph, self.parts.graph))
        shipped = next((name for name in usable if name in bundle.manifest.files), None)
        if profile == self.parts.profile and shipped is not None:
            engine = self._deserialize(bundle.file(shipped).read_bytes())
            if engine is not None:
                return engine
        file = cache_folder(trt, gpu) / f"{self._digest(profile)}.cached"
        with building(file):
            engine = self._deserialize(read_checked(file))
            if engine is not None:
                logger.info("Reusing %s", file)
                return engine
            name = bundle.manifest.name
            logger.warning(
                "Building the TensorRT engine of %r for %s (%s). It is then cached.", name, gpu.name, profile
            )
            built = build_engine(trt, gpu, self._source, profile)
            write_checked(file, built)
        mark = self._log.mark()
        engine = self._deserialize(built)
        if engine is None:
            raise BackendError(
                f"TensorRT cannot load the engine that it built for {name!r}.{self._log.since(mark)}",
                "Free GPU memory, and load the model again.",
            )
        return engine

    def _deserialize(self, data: Any) -> Any:
        return None if data is None else self._runtime.deserialize_cuda_engine(data)

    def _digest(self, profile: Profile) -> str:
        manifest = self._bundle.manifest
        files = [manifest.files.get(name) for name in (self._graph, WEIGHTS)]
        identity = (SETTINGS_VERSION, files, profile.to_json(), manifest.matmul_tf32, manifest.conv_tf32)
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]
