"""Tells which operators are the native code of a C++ extension, and refuses them by name."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from kl_core import TraceError
from kl_trace._compat.torch_api import OpOverload, decomposition_table
from kl_trace._example.origin import refusal
from kl_trace._onnx.aten import can_lower

_PYTORCH = ("aten", "prims")


def is_unknown_extension(func: OpOverload) -> bool:
    """Whether an operator is not PyTorch's own, and has neither an ONNX form nor a decomposition."""
    return func.namespace not in _PYTORCH and not (can_lower(func) or func in decomposition_table)


def extension_refusal(func: OpOverload) -> TraceError:
    """The error for an extension's operator, which says how to replace it."""
    name = f"torch.ops.{func.overloadpacket}"
    return refusal(
        f"calls {name}, which is an extension's native code and cannot be compiled",
        f"Write it with PyTorch's operators or a Triton kernel, and pass replacements={{{name}: yours}}.",
    )


@contextlib.contextmanager
def blaming_extension(func: OpOverload) -> Iterator[None]:
    """Turn a refusal inside an extension's operator into one that names the operator.

    Even an operator with an ONNX form may be refused from inside its rule for shapes, which the user cannot replace.
    """
    try:
        yield
    except TraceError:
        if func.namespace in _PYTORCH:
            raise
        raise extension_refusal(func) from None
