"""Refuses the calls that the graph's own operators would get wrong, or take far too long for."""

from __future__ import annotations

import torch

from kl_core import TraceError
from kl_trace._ir.operators import Call, about
from kl_trace._ir.tape import Operation, Tape, live_events, reads

_UNPACKING = ("shift", "and", "floor_divide", "remainder")
_LEAST_WEIGHT_BYTES = 16 << 10


def require_faithful(event: Operation) -> None:
    """Refuse a call for which the operator's family has registered an `onnx_fault`."""
    for fault in about(event.op).onnx_faults:
        if fault.when(Call(event)):
            raise TraceError(
                f"The code at {event.origin} calls {event.op}, whose ONNX form {fault.text}.",
                "Compile without optimize=False (--no-optimize), so that it becomes a kernel, or use other operators.",
            )


def _unpacks_a_weight(tape: Tape, event: Operation) -> bool:
    is_unpacking = any(word in event.op.__name__ for word in _UNPACKING)
    for storage in (tape.storages[number] for number in reads(event)):
        if storage.data is None or storage.data.nbytes < _LEAST_WEIGHT_BYTES or storage.dtype == torch.bool:
            continue
        if storage.dtype.itemsize == 1 or (is_unpacking and not storage.dtype.is_floating_point):
            return True
    return False


def require_no_cliff(tape: Tape) -> None:
    """Refuse a tape with a call for which the operator's family has registered an `onnx_cliff`.

    A quantised weight is a cliff too: the runtime's operators would write it out in full in each call.
    """
    for event in live_events(tape.events, tape.visible()):
        if isinstance(event, Operation) and _unpacks_a_weight(tape, event):
            raise TraceError(f"The code at {event.origin} reads a quantised weight.", "Let it be generated.")
        if isinstance(event, Operation) and (is_slow := about(event.op).onnx_cliff) and is_slow(Call(event)):
            name = event.op.overloadpacket.__name__
            raise TraceError(
                f"The code at {event.origin} calls {name}, whose ONNX form is slow.", "Let it be generated."
            )
