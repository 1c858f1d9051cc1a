"""Refuses an example with gaps or overlaps if the model can tell it from dense, separate inputs, which a bundle takes.

The model is traced on the example's own memory and on dense copies, and PyTorch runs both tapes. No kernel runs:
each must be given the same arguments and the same values by both.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from kl_core import TraceError, Tree
from kl_trace._capture.real_runs import preserved
from kl_trace._capture.tracer import ExecutionPath, Failed, Tracer
from kl_trace._eager.modes import Disturbance, Disturbed
from kl_trace._eager.module import Values
from kl_trace._example.containers import tree_of
from kl_trace._example.layout import Arrangement, can_update, dense_copy, is_dense, replicas, span
from kl_trace._interpreter.memory import bytes_of
from kl_trace._interpreter.tape import run_tape
from kl_trace._ir.call import Descriptor, Pointer, identify, map_arguments
from kl_trace._ir.tape import KernelLaunch, pointers_of, writes
from kl_trace._verify.expected import Expected

_BYTES_COMPARED = 1 << 16
_REMEDY = "Give each input dense memory of its own, as clone() does, and take slices or repeat a tensor inside forward."


def require_dense_inputs_suffice(tracer: Tracer, path: ExecutionPath) -> None:
    """Refuse an example with gaps or overlaps, if the model does something else on dense copies of it.

    `path` is the trace of the example, with what its launches write.
    """
    if tracer.example.is_made_up:
        return
    example = tracer.example
    arrangement = Arrangement(example.tensors)
    if not arrangement.irregular:
        return
    written = {storage for event in path.tape.events for storage in writes(event)}
    written_inputs = sorted(storage for storage in written if storage < len(example.tensors))
    if not can_update(example.tensors, written_inputs):
        return  # A runner refuses inputs that overlap as these do.
    if path.reads:
        read = path.reads[0]
        raise TraceError(
            f"The example has gaps or shared memory, and the code at {read.described.origin} reads its values on the "
            "host, so it cannot be shown that dense inputs give the same.",
            _REMEDY,
        )
    shapes = tuple(tuple(tensor.shape) for tensor in example.tensors)
    fixed = replace(tracer.declaration, shapes=shapes, symbols=(), example={}, automatic=frozenset())
    try:
        dense = replace(tracer, declaration=fixed, plain={}).trace({}, {})
        own = replace(tracer, declaration=replace(fixed, arrangement=arrangement), plain={}).trace({}, {})
    except Failed as failure:
        raise failure.error from failure.error.__cause__
    for at in arrangement.irregular:
        if is_dense(example.tensors[at]):
            continue
        launches = [launch for launch in own.tape.launches if arrangement.places[at].block in launch.storages]
        if not launches:
            launches = [launch for launch in path.tape.launches if at in writes(launch)]
        if launches:
            launch = launches[0]
            raise TraceError(
                f"The example's {example.labels[at]!r} has gaps or overlaps in memory, as a slice or an expanded "
                f"tensor does, and kernel {launch.call.name!r} at {launch.origin} would see dense memory instead.",
                _REMEDY,
            )
    trials: list[Sequence[torch.Tensor]] = [example.tensors]
    if not own.tape.launches:
        trials.append(_with_random_floats(example.tensors))
    for tensors in trials:
        if (difference := _difference(tracer, own, dense, tensors)) is not None:
            labels = ", ".join(repr(example.labels[at]) for at in arrangement.irregular)
            raise TraceError(
                f"The example has gaps or shared memory ({labels}), and the model does something else with dense, "
                f"separate tensors, which a compiled model takes: {difference}.",
                _REMEDY,
            )


def _with_random_floats(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies of the tensors with random floats, since an example of zeros or ones would hide most differences."""
    copies = replicas(tensors)
    for copy in copies:
        if copy.is_floating_point():
            memory = span(copy)
            memory.copy_(torch.rand(memory.shape, generator=torch.Generator().manual_seed(memory.numel())))
    return copies


def _difference(
    tracer: Tracer, own: ExecutionPath, dense: ExecutionPath, tensors: Sequence[torch.Tensor]
) -> str | None:
    """How the trace on the example's `own` memory differs from that on `dense` copies, or None if they agree."""
    if list(map(_without_pointers, own.tape.launches)) != list(map(_without_pointers, dense.tape.launches)):
        return "it makes other launches"
    arrangement = Arrangement(tensors)

    def on_own_memory(disturbance: Disturbance | None) -> Values:
        blocks = arrangement.copy_blocks()
        return _run(tracer, own, blocks, arrangement.views(blocks), disturbance)

    copies = list(map(dense_copy, tensors, tracer.declaration.orders))
    try:
        expected = Expected(on_own_memory)
        values = _run(tracer, dense, copies, copies, None)
    except (RuntimeError, IndexError) as error:
        if tensors is not tracer.example.tensors:
            return None  # The model does not accept just any numbers.
        return f"trying both failed with {type(error).__name__}: {error}"
    if values.keys() != expected.values.keys():
        return "it returns other tensors"
    for key, value in values.items():
        if isinstance(key, tuple):  # What a pointer leads to. Either storage may go on past the tensor.
            length = min(len(value), len(expected.values[key]))
            if not torch.equal(value[:length], expected.values[key][:length]):
                return f"launch {key[0]} is given other values"
        elif (difference := expected.difference(key, value)) is not None:
            return f"in {key}, {difference}"
    return None


def _without_pointers(launch: KernelLaunch) -> tuple[Any, ...]:
    """All that describes a launch but for where its pointers lead."""

    def plain(value: Any) -> Any:
        if isinstance(value, Descriptor):
            return value.shape, value.strides
        return value.dtype if isinstance(value, Pointer) else identify(value)

    return launch.call.name, launch.call.grid, repr(map_arguments(launch.call.arguments, plain))


def _run(
    tracer: Tracer,
    path: ExecutionPath,
    storages: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    disturbance: Disturbance | None,
) -> Values:
    """Run a tape in PyTorch, without its kernels.

    It returns the results, the inputs and the states afterwards, and the first bytes behind each launch's pointers.
    """
    values: Values = {}

    def look(launch: KernelLaunch, memory: list[torch.Tensor]) -> None:
        for at, pointer in enumerate(pointers_of(launch.call)):
            if pointer.buffer is not None:
                data = bytes_of(memory[pointer.buffer])
                values[launch.id, at] = data[pointer.offset.integer({}) :][:_BYTES_COMPARED].clone()

    def keep(tensor: torch.Tensor, label: str) -> Tree:
        values[label] = tensor
        return Tree("constant")

    states = [path.tape.storages[storage] for storage in path.tape.states()]
    mode: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
    if disturbance is not None:
        tf32 = ["mm", "conv"] if inputs[0].is_cuda else []
        mode = Disturbed(disturbance, tf32)
    with preserved(tracer.example.module, [state.data for state in states if state.data is not None]):
        with mode:
            results = run_tape(path.tape, storages, {}, tracer.symbols.expr, look)
        values |= {f"state {state.label!r}": state.data.clone() for state in states if state.data is not None}
    tree_of(path.returns.build(results, inputs), "output", keep)
    return values | {f"input {label!r}": tensor for label, tensor in zip(tracer.example.labels, inputs, strict=True)}
