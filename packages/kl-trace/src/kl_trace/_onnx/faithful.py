"""The calls that the graph's own operators would get wrong. They are generated as kernels, or refused."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from kl_core import TraceError
from kl_trace._ir.tape import Operation, Ref, Scalar, leaves

_NARROW = (torch.bool, torch.int8, torch.uint8, torch.int16)


class _OperatorCall:
    """The arguments of one operator, as the tests in `_FAULTS` read them."""

    def __init__(self, event: Operation) -> None:
        self.named: dict[str, Any] = event.arguments
        self.first: Ref = next(value for value in self.named.values() if isinstance(value, Ref))
        self.result: Ref = next(filter(None, event.outputs))
        self.on_floats = self.first.dtype.is_floating_point
        self.gives_floats = self.result.dtype.is_floating_point
        self.takes_a_size = bool(leaves(self.named, Scalar))


def _crops(call: _OperatorCall) -> bool:
    return any(isinstance(pad, int) and pad < 0 for pad in call.named["padding"])


# Each group has the operators' names, what goes wrong, and for which calls.
_FAULTS: tuple[tuple[str, str, Callable[[_OperatorCall], Any]], ...] = (
    (
        "argmax argmin",
        "may pass over a NaN",
        lambda c: c.on_floats or c.named["dim"] is None or c.first.dtype in _NARROW,
    ),
    ("max_pool2d_with_indices max_pool3d_with_indices", "loses NaNs and infinities", lambda c: True),
    ("amax amin max min", "rounds integers, and makes an infinity finite", lambda c: "other" not in c.named),
    ("linalg_vector_norm", "makes an infinity finite", lambda c: c.named["ord"] in (math.inf, -math.inf)),
    ("logsumexp", "makes an infinity a NaN", lambda c: True),
    ("scatter_reduce", "passes over a NaN, or never ends on one", lambda c: True),
    ("_softmax _log_softmax", "loses a NaN", lambda c: not c.first.sizes or c.result.dtype == torch.float64),
    ("angle heaviside logit sgn sign xlogy", "is wrong at a NaN", lambda c: c.on_floats),
    ("lerp _prelu_kernel", "is wrong at an infinity", lambda c: True),
    ("sinc", "is NaN at 0", lambda c: True),
    ("mean var var_mean", "is 0 for no elements", lambda c: 0 in c.first.sizes),
    ("_upsample_bilinear2d_aa _upsample_bicubic2d_aa", "ignores the scale factor", lambda c: c.on_floats),
    ("replication_pad1d replication_pad2d replication_pad3d", "crops before it pads", _crops),
    ("reflection_pad1d reflection_pad2d reflection_pad3d", "crops before it pads", _crops),
    ("sum prod pow", "rounds integers", lambda c: not c.gives_floats and c.first.dtype != torch.bool),
    (
        "div",
        "rounds the quotient",
        lambda c: (mode := c.named.get("rounding_mode")) and (mode == "floor" or not c.gives_floats),
    ),
    ("floor_divide remainder", "rounds the quotient", lambda c: c.gives_floats or c.takes_a_size),
    ("fmod roll", "takes no dynamic size", lambda c: c.takes_a_size),
    ("round trunc", "takes no integers", lambda c: not c.on_floats),
    ("erfc special_erfcx", "loses the digits of small numbers", lambda c: True),
    ("diagonal_copy", "spreads a NaN", lambda c: c.on_floats),
    ("atan2", "is wrong on the axes", lambda c: True),
    ("logaddexp logaddexp2 logcumsumexp", "overflows", lambda c: True),
    ("clamp", "makes an infinity finite", lambda c: c.on_floats and None in (c.named["min"], c.named["max"])),
    ("clamp_min clamp_max", "makes an infinity finite", lambda c: c.on_floats),
    ("baddbmm", "reads the bias that it should ignore", lambda c: c.named["beta"] == 0),
    (
        "native_group_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training",
        "takes a negative eps for 0",
        lambda c: c.named["eps"] < 0,
    ),
    ("avg_pool2d avg_pool3d", "ignores the divisor", lambda c: c.named["divisor_override"]),
    (
        "scatter",
        "cannot hold that number",
        lambda c: "value" in c.named and (c.takes_a_size or c.first.dtype == torch.bfloat16),
    ),
)


def require_faithful(event: Operation) -> None:
    """Refuse a call that its ONNX form would get wrong."""
    name = event.op.overloadpacket.__name__
    for names, fault, applies in _FAULTS:
        if name in names.split() and applies(_OperatorCall(event)):
            raise TraceError(
                f"The code at {event.origin} calls {event.op}, whose ONNX form {fault}.",
                "Compile without optimize=False, so that it becomes a kernel, or express it with other operators.",
            )
