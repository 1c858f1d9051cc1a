"""Records the steps by which a function computes one operator of a tape, as a small tape of their own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from kl_trace._capture.blockers import Blockers
from kl_trace._capture.host_reads import HostReads
from kl_trace._capture.recorder import Recorder, keeping_sizes_symbolic
from kl_trace._capture.shims.host_math import patch_host_math
from kl_trace._compat.patches import Patches
from kl_trace._compat.torch_api import below_autograd, plain_cpu_kernels, real_tensors
from kl_trace._example.origin import pinned_origin
from kl_trace._ir.tape import Operation, Ref, Scalar, Storage, Tape, leaves, map_leaves, renamed
from kl_trace._sizes.shape_env import SizeEnv

aten = torch.ops.aten


def record_steps(env: SizeEnv, event: Operation, storages: Sequence[Storage], steps: Callable[..., Any]) -> Tape | None:
    """Call `steps` with the arguments of `event`, and give a tape that writes the event's outputs in the same way.

    `storages` are the event's: first its operands', and then its outputs'. They keep their numbers on the new tape.
    The result is None if `steps` gives `NotImplemented`. What it assumes about sizes is added to `env`.
    """
    with real_tensors(), below_autograd(), plain_cpu_kernels(), pinned_origin(event.origin), Patches() as patches:
        patch_host_math(patches, env)
        recorder = Recorder(env, {}, Blockers(torch.nn.Module(), env))
        recorder.reads = HostReads(recorder.storages, env.declaration, set(), set(), allowed=False)
        with recorder.fake_mode:
            args, kwargs = _fake_arguments(recorder, event, storages)
            with env.inside(event.op.__name__), recorder, keeping_sizes_symbolic():
                returned = steps(*args, **kwargs)
        if recorder.blockers:
            raise recorder.blockers.error()
        if returned is NotImplemented:
            return None
        results = [recorder.ref(item) if isinstance(item, torch.Tensor) else None for item in leaves(returned, object)]
    return _writing_outputs(recorder.tape, event, results, len(storages))


def _fake_arguments(recorder: Recorder, event: Operation, storages: Sequence[Storage]) -> Any:
    """The event's positional and keyword arguments, as fake tensors and symbolic numbers."""
    env = recorder.env
    memory: list[torch.Tensor] = []

    def fake(leaf: Ref | Scalar) -> Any:
        if isinstance(leaf, Scalar):
            return env.symbolic(leaf.value)
        flat = memory[leaf.storage]
        if flat.dtype != leaf.dtype:
            flat = flat.view(-1).view(leaf.dtype)
        sizes = [env.symbolic(size) for size in leaf.sizes]
        strides = [env.symbolic(stride) for stride in leaf.strides]
        return flat.as_strided(sizes, strides, env.symbolic(leaf.offset))

    with env.inside("as_strided"), env.without_demands(), keeping_sizes_symbolic():
        for storage in storages:
            shape = [env.symbolic(size) for size in storage.shape]
            memory.append(torch.empty(shape, dtype=storage.dtype, device=storage.device))
            recorder.storages.adopt(memory[-1], storage.kind)
        arguments = map_leaves((event.args, event.kwargs), (Ref, Scalar), fake)
    recorder.tape.storages[: len(storages)] = storages
    return arguments


def _writing_outputs(tape: Tape, event: Operation, results: Sequence[Ref | None], first_new: int) -> Tape:
    """The tape, with `results` in the outputs of `event`. Its storages from number `first_new` on are the steps' own.

    A result that lies in memory as its output does takes over the output's number. Any other is copied.
    """
    numbers: dict[int, int] = {}
    for output, result in zip(event.outputs, results, strict=True):
        if output is None:
            continue
        if result is None or (0 in output.sizes and 0 not in result.sizes):  # A workspace, or an unused result.
            tape.storages[output.storage] = replace(tape.storages[output.storage], kind="empty")
            continue
        described = tape.storages[result.storage]
        is_spare = result.storage >= first_new and result.storage not in numbers and described.kind != "constant"
        if is_spare and _layout(result) == _layout(output):
            numbers[result.storage] = output.storage
            tape.storages[output.storage] = described
        elif result.dtype == output.dtype:
            tape.events.append(Operation(aten.clone.default, (result,), {}, (output,), event.origin))
        else:
            options = {"dtype": output.dtype}
            tape.events.append(Operation(aten._to_copy.default, (result,), options, (output,), event.origin))
    return Tape(tape.storages, [renamed(step, numbers) for step in tape.events])


def _layout(ref: Ref) -> Any:
    """What two references must share to name the same elements of a storage. An axis of 1 has no stride that counts."""
    strides = [stride for size, stride in zip(ref.sizes, ref.strides, strict=True) if size != 1]
    return ref.dtype, ref.offset, ref.sizes, strides
