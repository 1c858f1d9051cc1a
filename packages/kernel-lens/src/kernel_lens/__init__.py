"""Compiles a PyTorch module with Triton kernels into an ONNX graph and native plugins."""

from kernel_lens._compile import compile
from kernel_lens._compiled import CompiledModel, load
from kl_core import (
    BackendError,
    Bound,
    BuildError,
    BundleError,
    DeviceArray,
    ExpressionError,
    InputError,
    KernelLensError,
    KernelSpec,
    RunError,
    TraceError,
    UsageError,
    ValidationError,
    extract_libs,
    set_verbose,
)

__all__ = [
    "BackendError",
    "Bound",
    "BuildError",
    "BundleError",
    "CompiledModel",
    "DeviceArray",
    "ExpressionError",
    "InputError",
    "KernelLensError",
    "KernelSpec",
    "RunError",
    "TraceError",
    "UsageError",
    "ValidationError",
    "compile",
    "extract_libs",
    "load",
    "set_verbose",
]
