"""What the tracer uses of Triton, apart from its interpreter.

Importing this module checks that the installed version of Triton has all of it.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Set
from typing import Any

from kl_trace._compat.versions import TRITON

__all__ = [
    "DESCRIPTORS",
    "TRITON_FILE",
    "ASTSource",
    "AsyncCompileMode",
    "Autotuner",
    "Config",
    "GPUTarget",
    "GluonASTSource",
    "JITCallable",
    "JITFunction",
    "KernelInterface",
    "MockTensor",
    "TensorDescriptor",
    "cdiv",
    "compile_source",
    "get_cache_manager",
    "get_ptx_version_from_options",
    "jit",
    "knobs",
    "make_backend",
    "mangle_type",
    "mlir",
    "reinterpret",
    "tl",
    "triton_key",
]

with TRITON.required():
    import triton.language as tl
    from triton import AsyncCompileMode, Config, cdiv, jit, knobs, reinterpret
    from triton import __file__ as TRITON_FILE
    from triton import compile as compile_source
    from triton._C.libtriton import ir as mlir
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import get_ptx_version_from_options
    from triton.compiler import ASTSource, make_backend
    from triton.experimental.gluon._runtime import GluonASTSource
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
    from triton.runtime import Autotuner, JITFunction, KernelInterface
    from triton.runtime.cache import get_cache_manager, triton_key
    from triton.runtime.jit import JITCallable, MockTensor, create_function_from_signature, mangle_type
    from triton.tools.tensor_descriptor import TensorDescriptor

    _pack_args = JITFunction._pack_args

DESCRIPTORS = (TensorDescriptor, GluonDescriptor)
"""The classes of the TMA descriptors that a host makes, for Triton's language and for Gluon."""


class Binder:
    """Triton's own binder of arguments, for one kernel and GPU.

    The parameters that are named in `plain` are bound as ordinary ones, even if the kernel declares them constexpr.
    """

    def __init__(self, kernel: JITFunction, target: GPUTarget, plain: Set[str]) -> None:
        self._kernel = kernel
        self._backend = make_backend(target)
        params = [_demoted(p) if p.is_constexpr and p.name in plain else p for p in kernel.params]
        self._bind = create_function_from_signature(kernel.signature, params, self._backend)

    def specialise(self, values: Mapping[str, Any], keywords: dict[str, Any]) -> tuple[Any, Any, Any, Any]:
        """The options, signature, constants and attributes that Triton would compile this launch with."""
        bound, specialisation, extra = self._bind(**values)
        options, signature, constants, attributes = _pack_args(
            self._kernel, self._backend, keywords, bound, specialisation, extra
        )
        return options, signature, constants, attributes


def _demoted(param: Any) -> Any:
    """A copy of a kernel's parameter without its `tl.constexpr` annotation."""
    unannotated = param._param.replace(annotation=inspect.Parameter.empty)
    return type(param)(param.num, unannotated, param.do_not_specialize, param.do_not_specialize_on_alignment)
