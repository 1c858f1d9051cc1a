"""Replaces the operators that have rules by launches of generated kernels."""

from __future__ import annotations

import itertools
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import torch

from kl_core import Expr
from kl_trace._generate.checks import anchor_assertions
from kl_trace._generate.events import add_event
from kl_trace._generate.fusion import fuse
from kl_trace._generate.items import CheckPart, PlainCopy
from kl_trace._generate.kernel import GeneratedKernel, join_parts
from kl_trace._generate.program import LoopProgram
from kl_trace._generate.steps import Kept
from kl_trace._generate.target import Target
from kl_trace._generate.tuning import Tuner
from kl_trace._generate.values import TensorBuffer
from kl_trace._ir.call import KernelCall
from kl_trace._ir.indices import needs_check
from kl_trace._ir.tape import Event, KernelLaunch, Ref, Storage, Tape, Write, renamed, whole

_END = "the end of forward"


@dataclass(frozen=True)
class Generator:
    """What generating kernels needs besides the tape.

    `tuners` has one for each arch of `target`, in order. The first also chooses the matmuls that stay with the runtime.
    Generated launches are numbered from `first_id`, past the user's. With `only_checks`, every operator stays with the
    runtime, and kernels are made only for the checks of indices and assertions.
    """

    target: Target
    tuners: Sequence[Tuner]
    first_id: int
    only_checks: bool = False


def generate_kernels(tape: Tape, generator: Generator) -> Tape:
    """The tape, with launches of generated kernels in place of the operators that have rules.

    Requires: this is the last pass, `prove_indices` has run, and `generator.first_id` is past the ids of the user's
    launches.
    Ensures: each assertion and each unproved index has a check in a generated launch. The storages that it adds are
    empty or constant.
    """
    if generator.only_checks and not any(map(needs_check, tape.events)):
        return tape
    plan = schedule(tape, generator.target, only_checks=generator.only_checks)
    if by_library := generator.tuners[0].left_to_library(plan.kernels):
        plan = schedule(tape, generator.target, by_library)
    cases: dict[GeneratedKernel, list[tuple[Expr, KernelCall]]] = {kernel: [] for kernel in plan.kernels}
    for tuner in generator.tuners:
        for kernel, on_one_arch in zip(plan.kernels, tuner.cases(plan.kernels), strict=True):
            cases[kernel] += on_one_arch
    storages = plan.storages
    ids = itertools.count(generator.first_id)

    def place(buffer: TensorBuffer) -> int:
        """The buffer's storage on the new tape, which is added at its first use."""
        if buffer.storage is None:
            buffer.storage = len(storages)
            storages.append(_storage(buffer))
        return buffer.storage

    events: list[Event] = []
    for item in plan.items:
        if isinstance(item, Kept):
            events.append(renamed(item.event, {storage: place(buffer) for storage, buffer in item.buffers.items()}))
        elif isinstance(item, PlainCopy):
            target, source = place(item.target), place(item.source)
            events.append(Write(whole(storages, target), replace(whole(storages, target), storage=source), "a copy"))
        else:
            written = frozenset(at for at, buffer in enumerate(item.buffers) if buffer in item.writes)
            places = tuple(map(place, item.buffers))
            lines = tuple(item.lines)
            _, first_call = cases[item][0]
            events.append(KernelLaunch(first_call, places, lines[-1], next(ids), written, tuple(cases[item]), lines))
    final = {storage: place(buffer) for storage, buffer in plan.final.items()}
    for storage, last in final.items():
        if last != storage and storages[storage].kind in ("input", "constant"):
            events.append(Write(whole(storages, storage), whole(storages, last), _END))
    results = [renamed(ref, final) for ref in plan.results]
    storages = list(map(_without_e8m0, storages))
    return replace(tape, storages=storages, events=events, results=results, index_checks=plan.index_checks)


@dataclass(frozen=True)
class Schedule:
    """A tape's work, grouped into kernels.

    `items` are the kernels, copies and kept events that do a tape's work, in order. `final` has the buffer that stands
    for each visible storage in the end.
    """

    items: list[Any]
    storages: list[Storage]
    results: list[Ref]
    final: dict[int, TensorBuffer]
    index_checks: tuple[str, ...]

    @property
    def kernels(self) -> list[GeneratedKernel]:
        return [item for item in self.items if isinstance(item, GeneratedKernel)]


def schedule(tape: Tape, target: Target, by_library: Set[int] = frozenset(), *, only_checks: bool = False) -> Schedule:
    """Group a tape's work into kernels, without compiling any.

    The graph drops a launch whose outputs nobody reads. So a check that no other kernel can take in writes a copy of
    its indices, which its operator then reads.
    """
    copying_checks: set[int] = set()
    while True:
        plan = _schedule(tape, LoopProgram(tape, target, by_library, copying_checks), only_checks)
        alone = {item.position for item in plan.items if isinstance(item, CheckPart)}
        if not alone:
            return plan
        copying_checks |= alone


def _schedule(tape: Tape, program: LoopProgram, only_checks: bool) -> Schedule:
    target = program.target
    for position, event in enumerate(tape.events):
        add_event(program, event, position, only_checks=only_checks)
    program.operator = "copy"
    program.origin = _END
    results = tape.results if only_checks else [program.dense(ref, any_order=False) for ref in tape.results]
    results = anchor_assertions(program, results, sorted(replace(tape, results=[]).visible()))
    final = {storage: program.buffer(storage) for storage in sorted(replace(tape, results=results).visible())}
    for buffer in final.values():
        buffer.pinned = True
    items = join_parts(fuse(program.steps, list(final.values()), target), target)
    return Schedule(items, program.storages, results, final, tuple(program.check_numbers))


def _without_e8m0(storage: Storage) -> Storage:
    """The runtimes lack float8_e8m0fnu, and generated kernels take it as bytes."""
    if storage.dtype != torch.float8_e8m0fnu:
        return storage
    return replace(storage, dtype=torch.uint8, data=None if storage.data is None else storage.data.view(torch.uint8))


def _storage(buffer: TensorBuffer) -> Storage:
    """The tape's storage for a buffer.

    TensorRT 8.6 has no int64, so such a buffer goes as pairs of int32 if only generated kernels see it.
    """
    dtype, shape = buffer.dtype, buffer.memory_shape
    if dtype == torch.int64 and not buffer.pinned and buffer.data is None:
        dtype, shape = torch.int32, (*shape, 2)
    return Storage("empty" if buffer.data is None else "constant", dtype, shape, data=buffer.data)
