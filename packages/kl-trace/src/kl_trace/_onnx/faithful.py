"""The calls that the graph's own operators would get wrong. They are generated as kernels, or refused."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kl_core import TraceError
from kl_trace._ir.tape import Operation, Ref, Scalar, leaves

_NARROW = (torch.bool, torch.int8, torch.uint8, torch.int16)

ON_THE_CPU = frozenset(
    {"Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Celu", "Cosh", "Mish", "Sinh", "Tan"}
    | {"BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor"}
)
"""ONNX Runtime's CUDA provider has no kernel for these."""


class _Call:
    def __init__(self, event: Operation) -> None:
        self.named: dict[str, Any] = event.arguments
        self.first: Ref = next(value for value in self.named.values() if isinstance(value, Ref))
        self.result: Ref = next(filter(None, event.outputs))
        self.on_floats = self.first.dtype.is_floating_point
        self.gives_floats = self.result.dtype.is_floating_point
        self.takes_a_size = bool(leaves(self.named, Scalar))


def _extreme(call: _Call) -> bool:
    return not call.on_floats or not call.first.sizes or call.named.get("dim") in ([], ())


# Each group has the operators' names, what goes wrong, and for which calls.
_FAULTS: tuple[tuple[str, str, Callable[[_Call], Any]], ...] = (
    (
        "argmax argmin",
        "may pass over a NaN",
        lambda c: c.on_floats or c.named["dim"] is None or c.first.dtype in _NARROW,
    ),
    ("max min", "may pass over a NaN", lambda c: c.on_floats and "dim" in c.named),
    ("max_pool2d_with_indices max_pool3d_with_indices", "loses NaNs and infinities", lambda c: True),
    ("amax amin max min", "rounds integers or misreads its axes", _extreme),
    ("sum prod pow", "rounds integers", lambda c: not c.gives_floats and c.first.dtype != torch.bool),
    (
        "div",
        "rounds the quotient",
        lambda c: (mode := c.named.get("rounding_mode")) and (mode == "floor" or not c.gives_floats),
    ),
    ("floor_divide remainder", "rounds the quotient", lambda c: c.gives_floats or c.takes_a_size),
    ("fmod roll", "takes no dynamic size", lambda c: c.takes_a_size),
    ("round trunc", "takes no integers", lambda c: not c.on_floats),
    ("expm1 log1p", "loses the digits of small numbers", lambda c: True),
    ("diagonal_copy", "spreads a NaN", lambda c: c.on_floats),
    ("atan2", "is wrong on the axes", lambda c: True),
    ("logaddexp logaddexp2 logcumsumexp", "overflows", lambda c: True),
    ("clamp", "makes an infinity finite", lambda c: c.on_floats and None in (c.named["min"], c.named["max"])),
    ("baddbmm", "reads the bias that it should ignore", lambda c: c.named["beta"] == 0),
    ("avg_pool2d avg_pool3d", "ignores the divisor", lambda c: c.named["divisor_override"]),
    (
        "scatter",
        "cannot hold that number",
        lambda c: "value" in c.named and (c.takes_a_size or c.first.dtype == torch.bfloat16),
    ),
)


def require_faithful(event: Operation) -> None:
    name = event.op.overloadpacket.__name__
    for names, fault, applies in _FAULTS:
        if name in names.split() and applies(_Call(event)):
            raise TraceError(
                f"The code at {event.origin} calls {event.op}, whose ONNX form {fault}.",
                "Compile without optimize=False, so that it becomes a kernel, or express it with other operators.",
            )
