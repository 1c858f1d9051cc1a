"""Compiles a PyTorch module with Triton kernels into an ONNX graph and native plugins."""

from kernel_lens._compile import compile
from kernel_lens._compiled import CompiledModel, load
from kernel_lens._dims import may_be_empty
from kernel_lens._jit import jit
from kernel_lens._kernels import Kernel
from kernel_lens._llm import compile_causal_lm
from kernel_lens._profiler import Profile, Profiler
from kl_core import (
    BackendError,
    Bound,
    BuildError,
    BundleError,
    Check,
    DeviceArray,
    ExpressionError,
    InputError,
    KernelLensError,
    KernelSpec,
    Method,
    RunError,
    TraceError,
    UsageError,
    ValidationError,
    Verification,
    extract_libs,
    set_verbose,
)

__all__ = [
    "BackendError",
    "Bound",
    "BuildError",
    "BundleError",
    "Check",
    "CompiledModel",
    "DeviceArray",
    "ExpressionError",
    "InputError",
    "Kernel",
    "KernelLensError",
    "KernelSpec",
    "Method",
    "Profile",
    "Profiler",
    "RunError",
    "TraceError",
    "UsageError",
    "ValidationError",
    "Verification",
    "compile",
    "compile_causal_lm",
    "extract_libs",
    "jit",
    "load",
    "may_be_empty",
    "set_verbose",
]
