"""Refuses the operators that are the native code of a C++ extension, by name."""

from __future__ import annotations

from kl_core import TraceError
from kl_trace._compat.torch_api import OWN_NAMESPACE, OpOverload
from kl_trace._example.origin import refusal


def is_extension(func: OpOverload) -> bool:
    """Whether an operator is neither PyTorch's own nor ours."""
    return func.namespace not in ("aten", "prims", OWN_NAMESPACE)


def extension_refusal(func: OpOverload) -> TraceError:
    """The error for an extension's operator, which says how to replace it."""
    name = f"torch.ops.{func.overloadpacket}"
    return refusal(
        f"calls {name}, which is an extension's native code and cannot be compiled",
        f"Write it with PyTorch's operators or a Triton kernel, and pass replacements={{{name}: yours}}.",
    )
