"""Runs kernel-lens bundles on ONNX Runtime."""

from kl_codegen import check_compiler
from kl_ort._backend import OrtBackend, load
from kl_ort._executor import DISABLED_OPTIMIZERS, SessionExecutor
from kl_ort._library import INCLUDE_DIR, build_plugin
from kl_ort._runtime import check_runtime

__all__ = [
    "DISABLED_OPTIMIZERS",
    "INCLUDE_DIR",
    "OrtBackend",
    "SessionExecutor",
    "build_plugin",
    "check_compiler",
    "check_runtime",
    "load",
]
