"""Refuses the calls that the graph's own operators would get wrong, or take far too long for."""

from __future__ import annotations

from kl_core import TraceError
from kl_trace._ir.operators import Call, about
from kl_trace._ir.tape import Operation, Tape, live_events


def require_faithful(event: Operation) -> None:
    """Refuse a call for which the operator's family has registered an `onnx_fault`."""
    for fault in about(event.op).onnx_faults:
        if fault.when(Call(event)):
            raise TraceError(
                f"The code at {event.origin} calls {event.op}, whose ONNX form {fault.text}.",
                "Compile without optimize=False, so that it becomes a kernel, or express it with other operators.",
            )


def require_no_cliff(tape: Tape) -> None:
    """Refuse a tape with a call for which the operator's family has registered an `onnx_cliff`."""
    for event in live_events(tape.events, tape.visible()):
        if isinstance(event, Operation) and (is_slow := about(event.op).onnx_cliff) and is_slow(Call(event)):
            name = event.op.overloadpacket.__name__
            raise TraceError(
                f"The code at {event.origin} calls {name}, whose ONNX form is slow.", "Let it be generated."
            )
