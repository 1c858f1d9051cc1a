"""Refuses the calls that the graph's own operators would get wrong."""

from __future__ import annotations

from kl_core import TraceError
from kl_trace._ir.operators import Call, about
from kl_trace._ir.tape import Operation


def require_faithful(event: Operation) -> None:
    """Refuse a call for which the operator's family has registered an `onnx_fault`."""
    for fault in about(event.op).onnx_faults:
        if fault.when(Call(event)):
            raise TraceError(
                f"The code at {event.origin} calls {event.op}, whose ONNX form {fault.text}.",
                "Compile without optimize=False, so that it becomes a kernel, or express it with other operators.",
            )
