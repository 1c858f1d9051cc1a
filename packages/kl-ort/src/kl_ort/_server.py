"""A bundle as a model for the ONNX Runtime backend of Triton Inference Server."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from kl_core import GRAPH, WEIGHTS, Manifest, ServerModel, config_string


def server_model(manifest: Manifest, libraries: Sequence[Path]) -> ServerModel:
    """`enable_cuda_graph` stays off. That backend binds other buffers for each request, which a replay ignores."""
    # The server takes a folder named model.onnx for a graph that has its weights beside it.
    files = {name: f"1/{GRAPH}/{name}" for name in (GRAPH, WEIGHTS) if name in manifest.files}
    tf32 = int(manifest.matmul_tf32 and manifest.conv_tf32)
    config = [
        'backend: "onnxruntime"',
        *(f"model_operations {{ op_library_filename: {config_string(str(library))} }}" for library in libraries),
        "optimization {",
        "  graph { level: 1 }",
        "  execution_accelerators {",
        f'    gpu_execution_accelerator {{ name: "cuda" parameters {{ key: "use_tf32" value: "{tf32}" }} }}',
        "  }",
        "}",
    ]
    return ServerModel(files, config)
