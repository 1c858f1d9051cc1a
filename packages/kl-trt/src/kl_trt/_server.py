"""A bundle as a model for the TensorRT backend of Triton Inference Server."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from kl_core import THROUGH_PYTHON, BackendError, Manifest, ServerModel, config_string
from kl_trt._engine.parts import RETYPED, SCALAR_RANK


def server_model(manifest: Manifest, settings: Mapping[str, str]) -> ServerModel:
    """`settings` are those that this backend recorded."""
    engine = next((name for name in manifest.files if re.fullmatch(r"tensorrt/.*\.engine", name)), None)
    if engine is None:
        raise BackendError(
            f"{manifest.name!r} holds no TensorRT engine, and Triton Inference Server builds none.",
            "Compile it on the server's kind of GPU with the server's TensorRT, or export with backend=\"onnx\".",
        )
    tensors = (*manifest.signature.graph_inputs, *manifest.signature.results)
    for info in (info for info in tensors if info.dtype in settings.get(RETYPED, "").split()):
        raise BackendError(
            f"This TensorRT has no {info.dtype}, so its engine takes {info.label!r} as another type.",
            f'Give it another type, export with backend="onnx", or {THROUGH_PYTHON}.',
        )
    # This backend wants the engine's ranks in the config, and no config can state a rank of 0.
    scalars = [info for info in tensors if not info.shape]
    if scalars and settings.get(SCALAR_RANK) != "1":
        raise BackendError(
            f"The server's TensorRT backend takes no scalar, and {scalars[0].label!r} is one in this engine.",
            'Compile it again with the newest kl-trt, or export with backend="onnx".',
        )
    plan = Path(engine).name  # It names the TensorRT version and the GPU that the engine is for.
    return ServerModel({engine: f"1/{plan}"}, ['backend: "tensorrt"', f"default_model_filename: {config_string(plan)}"])
