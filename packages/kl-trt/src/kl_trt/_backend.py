"""The backend "tensorrt"."""

from __future__ import annotations

import functools
import importlib.util
import os
from pathlib import Path

from kl_codegen import check_compiler
from kl_core import (
    DTYPES,
    BackendRecord,
    BuildRequest,
    Bundle,
    CudaRunner,
    Finding,
    LoadedModel,
    Runner,
    ServerModel,
    TensorRtExport,
    UsageError,
    check_driver,
    logger,
    open_bundle,
    require,
)
from kl_trt._api import APIS, Refusal
from kl_trt._engine.parts import BACKEND, Parts
from kl_trt._executor import EngineExecutor
from kl_trt._runtime import api_of, check_gpu_code, check_runtime, import_runtime


class TrtBackend:
    """The backend that runs a bundle as TensorRT engines."""

    name = BACKEND
    schema_version = 2
    automatic = True

    def check(self) -> list[Finding]:
        return [check_compiler(), _check_onnx_ir(), check_runtime(), check_driver()]

    def diagnose(self) -> list[Finding]:
        return check_gpu_code()

    def build(self, request: BuildRequest) -> BackendRecord:
        require([_check_onnx_ir()], "build")
        from kl_trt._build import Built, build_parts, store_engines
        from kl_trt._weight_use import weight_use

        installed = api_of(import_runtime()) if request.for_this_host and check_runtime().ok else None
        plugin_api = _plugin_api(request)
        chosen = APIS.get(plugin_api, installed)
        built: dict[str, Built] = {}
        settings = {TensorRtExport.SCALAR_RANK: "1"}
        # If neither the option nor an installed TensorRT chooses an interface, the bundle gets both.
        apis = list(APIS.values()) if chosen is None else [chosen]
        for api in apis:
            try:
                built[api.name] = build_parts(request, api)
                settings |= built[api.name].parts.settings(api)
            except Refusal as error:
                if not built:
                    raise
                logger.warning("%s So %r does not run on those versions.", error.cause, request.manifest.name)
                settings |= {f"{api.name}.refused": error.cause, f"{api.name}.remedy": error.remedy}
        if installed is not None and installed.name in built:
            store_engines(request, built[installed.name])
            settings[TensorRtExport.RETYPED] = " ".join(name for name in DTYPES if name not in installed.types)
        elif installed is not None:
            logger.warning(
                "plugin_api=%r does not fit the TensorRT that is installed here, so the model will not run on it.",
                plugin_api,
            )
        libraries = tuple(one.parts.library for one in built.values() if one.parts.library)
        return BackendRecord(libraries, settings, weight_use(request, [one.parts for one in built.values()]))

    def load(self, bundle: Bundle) -> Runner:
        own = Parts.of(bundle, api_of(import_runtime())).own is not None
        open_executor = functools.partial(EngineExecutor, bundle, in_memory_order=own)
        return CudaRunner(bundle, open_executor, in_memory_order=own, weights=bundle.built(self.name).weights)

    def server_model(self, bundle: Bundle, served_from: Path) -> ServerModel:
        return TensorRtExport(self.name).server_model(bundle, served_from)


def load(name_or_path: str | os.PathLike[str]) -> LoadedModel:
    """Open a bundle to run it on TensorRT. This needs no PyTorch, Triton, ONNX or compiler."""
    return LoadedModel(open_bundle(name_or_path), TrtBackend())


def _plugin_api(request: BuildRequest) -> str:
    """The value of `plugin_api`, which is this backend's only option."""
    options = {"plugin_api": "auto", **request.options}
    if len(options) > 1 or options["plugin_api"] not in ("auto", *APIS):
        raise UsageError(
            f"The options of the backend {BACKEND!r} are not valid: {dict(request.options)!r:.200}.",
            'Give only "plugin_api", as "auto", "v2" or "v3".',
        )
    return str(options["plugin_api"])


def _check_onnx_ir() -> Finding:
    found = importlib.util.find_spec("onnx_ir") is not None
    return Finding("onnx-ir", found, "installed" if found else "not installed", "build", "Run `pip install onnx-ir`.")
