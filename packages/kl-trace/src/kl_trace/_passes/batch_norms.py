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
    """The tape, with a multiply-add for each batch norm that uses running statistics.

    Requires: `fold_constants` comes later, or the factors are computed in every run.
    Ensures: an `addcmul` writes the batch norm's own output. A batch norm stays if any of its other outputs is read.
    """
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
    """The operators for `x * scale + shift`. The storages of the factors are added to `storages`."""
    named = event.arguments
    x = named["input"]
    wide = torch.promote_types(x.dtype, torch.float32)
    made: list[Operation] = []

    def apply(op: OpOverload, *args: Any, **kwargs: Any) -> Ref:
        result = new_tensor(storages, wide, x.sizes[1:2])
        made.append(Operation(op, args, kwargs, (result,), event.origin))
        return result

    def per_channel(factor: Ref) -> Ref:
        """A view of a vector that broadcasts over the axes after the channels."""
        later_axes = len(x.sizes) - 2
        return replace(factor, sizes=(*factor.sizes, *[1] * later_axes), strides=(1, *[0] * later_axes))

    mean = apply(aten._to_copy.default, named["running_mean"], dtype=wide)
    variance = apply(aten._to_copy.default, named["running_var"], dtype=wide)
    epsilon = named.get("eps", named.get("epsilon"))
    scale = apply(aten.rsqrt.default, apply(aten.add.Tensor, variance, epsilon))
    if named["weight"] is not None:
        scale = apply(aten.mul.Tensor, scale, named["weight"])
    shift = apply(aten.neg.default, apply(aten.mul.Tensor, mean, scale))
    if named["bias"] is not None:
        shift = apply(aten.add.Tensor, shift, named["bias"])
    operands = (per_channel(shift), x, per_channel(scale))
    return [*made, Operation(aten.addcmul.default, operands, {}, event.outputs[:1], event.origin)]
