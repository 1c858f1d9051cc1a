"""Models for two of the server's own backends: those for ONNX Runtime and for TensorRT.

They need only a bundle, so a host that packs a repository needs neither runtime's package.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kl_core._backend.server_model import THROUGH_PYTHON, ExportsToServer, ServerModel, config_string
from kl_core._errors import BackendError
from kl_core._store.bundle import GRAPH, WEIGHTS, Bundle


@dataclass(frozen=True)
class OnnxRuntimeExport:
    """Exports the graph, with the libraries of the bundle's `backend` as its custom operators."""

    backend: str

    def server_model(self, bundle: Bundle, served_from: Path) -> ServerModel:
        """The model's files, and its lines of the config.

        `enable_cuda_graph` stays off, since the server binds other buffers for each request and a replay ignores them.
        """
        manifest = bundle.manifest
        # The server takes a folder named model.onnx for a graph that has its weights beside it.
        files = {name: f"1/{GRAPH}/{name}" for name in (GRAPH, WEIGHTS) if name in manifest.files}
        libraries = [str(served_from / Path(library).name) for library in bundle.built(self.backend).libraries]
        tf32 = int(manifest.tf32_switch(self.backend))
        config = [
            'backend: "onnxruntime"',
            *(f"model_operations {{ op_library_filename: {config_string(library)} }}" for library in libraries),
            "optimization {",
            "  graph { level: 1 }",
            "  execution_accelerators {",
            f'    gpu_execution_accelerator {{ name: "cuda" parameters {{ key: "use_tf32" value: "{tf32}" }} }}',
            "  }",
            "}",
        ]
        return ServerModel(files, config)


@dataclass(frozen=True)
class TensorRtExport:
    """Exports the `.engine` file in the folder of the bundle's `backend`."""

    SCALAR_RANK = "scalar_rank"
    """The setting that is "1" where the engine takes and gives a scalar as a vector of one element."""
    RETYPED = "retyped"
    """The setting that lists the types which the engine's TensorRT lacks, and so takes as others."""

    backend: str

    def server_model(self, bundle: Bundle, served_from: Path) -> ServerModel:
        """The model's files, and its lines of the config. It refuses inputs and outputs that no config can state."""
        manifest, settings = bundle.manifest, bundle.built(self.backend).settings
        pattern = rf"{re.escape(self.backend)}/.*\.engine"
        engine = next((name for name in manifest.files if re.fullmatch(pattern, name)), None)
        if engine is None:
            raise BackendError(
                f"{manifest.name!r} holds no TensorRT engine, and Triton Inference Server builds none.",
                "Compile it on the server's kind of GPU with the server's TensorRT, or export only the backend onnx.",
            )
        tensors = (*manifest.signature.graph_inputs, *manifest.signature.results)
        retyped = [info for info in tensors if info.dtype in settings.get(self.RETYPED, "").split()]
        if retyped:
            raise BackendError(
                f"This TensorRT has no {retyped[0].dtype}, so its engine takes {retyped[0].label!r} as another type.",
                f"Give it another type, export only the backend onnx, or {THROUGH_PYTHON}.",
            )
        # The server wants the engine's ranks in the config, and no config can state a rank of 0.
        scalars = [info for info in tensors if not info.shape]
        if scalars and settings.get(self.SCALAR_RANK) != "1":
            raise BackendError(
                f"The server's TensorRT backend takes no scalar, and {scalars[0].label!r} is one in this engine.",
                "Compile it again with the newest kl-trt, or export only the backend onnx.",
            )
        plan = Path(engine).name  # It names the TensorRT version and the GPU that the engine is for.
        config = ['backend: "tensorrt"', f"default_model_filename: {config_string(plan)}"]
        return ServerModel({engine: f"1/{plan}"}, config)


WITHOUT_PACKAGE: Mapping[str, ExportsToServer] = {
    "onnx": OnnxRuntimeExport("onnx"),
    "tensorrt": TensorRtExport("tensorrt"),
}
"""The exporter of each of these backends, for a host where its own package is missing or has no exporter yet."""
