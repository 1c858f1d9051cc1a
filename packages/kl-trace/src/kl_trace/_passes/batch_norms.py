"""Turns each batch norm into one multiply-add, which the convolution before it then does on its accumulator.

The factors stay in float32, so no weight is rounded again and none can overflow.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from kl_trace._compat.torch_api import OpOverload
from kl_trace._ir.tape import Event, Operation, Ref, Storage, Tape, new_tensor, reads, writes

aten = torch.ops.aten


def uses_running_statistics(op: OpOverload, arguments: dict[str, Any]) -> bool:
    """Whether this is a batch norm that `fold_batch_norms` takes."""
    return "batch_norm" in op.__name__ and arguments.get("running_mean") is not None and not arguments.get("training")


def fold_batch_norms(tape: Tape) -> Tape:
    """The tape, with a multiply-add for each batch norm that uses running statistics."""
    storages = list(tape.storages)
    read = {storage for event in tape.events for storage in reads(event)} | tape.visible()
    events: list[Event] = []
    for event in tape.events:
        only_first = read.isdisjoint(writes(event)[1:])  # The other results serve training.
        if isinstance(event, Operation) and uses_running_statistics(event.op, event.arguments) and only_first:
            events += _multiply_add(event, storages)
        else:
            events.append(event)
    return replace(tape, storages=storages, events=events)


def _multiply_add(event: Operation, storages: list[Storage]) -> list[Operation]:
    named, made = event.arguments, []
    x, wide = named["input"], torch.promote_types(named["input"].dtype, torch.float32)

    def apply(op: OpOverload, *args: Any, **kwargs: Any) -> Ref:
        result = new_tensor(storages, wide, x.sizes[1:2])
        made.append(Operation(op, args, kwargs, (result,), event.origin))
        return result

    mean, variance = (apply(aten._to_copy.default, named[f"running_{name}"], dtype=wide) for name in ("mean", "var"))
    scale = apply(aten.rsqrt.default, apply(aten.add.Tensor, variance, named.get("eps", named.get("epsilon"))))
    scale = scale if named["weight"] is None else apply(aten.mul.Tensor, scale, named["weight"])
    shift = apply(aten.neg.default, apply(aten.mul.Tensor, mean, scale))
    shift = shift if named["bias"] is None else apply(aten.add.Tensor, shift, named["bias"])
    pixels = len(x.sizes) - 2
    shift, scale = (
        replace(ref, sizes=(*ref.sizes, *[1] * pixels), strides=(1, *[0] * pixels)) for ref in (shift, scale)
    )
    return [*made, Operation(aten.addcmul.default, (shift, x, scale), {}, event.outputs[:1], event.origin)]
