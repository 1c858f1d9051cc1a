"""Runs a tape on real tensors: its operators in PyTorch, and its launches as the model's code would make them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kl_core import Expr
from kl_trace._compat.triton_api import reinterpret
from kl_trace._ir.call import Descriptor, Pointer, Varying, map_arguments
from kl_trace._ir.constants import Constants
from kl_trace._ir.tape import KernelLaunch, Tape


def run_tape(
    tape: Tape,
    inputs: Sequence[torch.Tensor],
    sizes: Mapping[str, int],
    expr: Callable[[Any], Expr],
    instead: Callable[[KernelLaunch, list[torch.Tensor]], None] | None = None,
) -> list[torch.Tensor]:
    """Run `tape` at these `sizes`, and return its results.

    The `inputs`, which lie as they were traced, and the model's states are updated.
    If there is an `instead`, it gets each launch with its storages, and no kernel runs.
    """
    values = Constants(tape, lambda size: expr(size).evaluate(sizes))
    originals = {**dict(enumerate(inputs)), **{storage: values.memory[storage] for storage in tape.states()}}
    values.memory.update({storage: tensor.clone() for storage, tensor in originals.items()})
    for index, storage in enumerate(tape.storages):
        if storage.kind == "empty":
            values.allocate(index)
    for event in tape.events:
        if not isinstance(event, KernelLaunch):
            values.apply(event)
        elif instead is not None:
            instead(event, [values.memory[storage] for storage in event.storages])
        else:
            _launch(event, [values.memory[storage] for storage in event.storages], sizes)
    results = [values.view(ref).clone() for ref in tape.results]
    for index, tensor in originals.items():
        tensor.copy_(values.memory[index])
    return results


def _launch(event: KernelLaunch, memory: Sequence[torch.Tensor], sizes: Mapping[str, int]) -> None:
    """A kernel on the GPU may be given pinned memory, and the tape's is not pinned. So it gets a copy there."""
    device = next((tensor.device for tensor in memory if tensor.is_cuda), torch.device("cpu"))
    reachable = [tensor.to(device) for tensor in memory]

    def pointed_at(pointer: Pointer) -> Any:
        tensor = torch.empty(0, dtype=getattr(torch, pointer.dtype), device=device)
        if pointer.buffer is not None:
            whole = tensor.set_(reachable[pointer.buffer].untyped_storage())
            tensor = whole[pointer.offset.integer(sizes) // whole.element_size() :]
        return tensor if pointer.seen_as == tensor.dtype else reinterpret(tensor, pointer.seen_as)

    def real(value: Any) -> Any:
        if isinstance(value, Descriptor):
            shape = [size.integer(sizes) for size in value.shape]
            strides = [stride.integer(sizes) for stride in value.strides]
            return value.kind(pointed_at(value.base), shape, strides, **value.settings)
        if isinstance(value, Varying):
            return value.type(value.value.evaluate(sizes))
        return pointed_at(value) if isinstance(value, Pointer) else value

    call = next((call for where, call in event.cases if where.evaluate(sizes)), event.call)
    arguments = map_arguments({**call.options, **call.arguments}, real)
    call.kernel[tuple(extent.integer(sizes) for extent in call.grid)](**arguments)
    for tensor, copy in zip(memory, reachable, strict=True):
        if copy is not tensor:
            tensor.copy_(copy)
