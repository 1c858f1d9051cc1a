"""Finds the GPUs and the sizes at which a method is faster with another schedule.

A schedule says what is fused, what is split, and what stays with the runtime. A graph has one, which follows its oldest
arch and its example. So a method's first graphs, which serve every arch and size, may be followed by

- the same graphs again for the newer archs, and
- specialised graphs, each for the sizes far below or far above the example's.

Both are made from the same traces. Whether one is worth its compile time is judged from the outline of its schedule.
"""

from __future__ import annotations

import collections
import copy
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from kl_core import Expr, KernelLensError, fold, format_sizes, logger
from kl_trace._explore.branches import Branch
from kl_trace._explore.budget import affordable_samples
from kl_trace._explore.coverage import moved_to
from kl_trace._generate.kernel import GeneratedKernel
from kl_trace._generate.steps import Kept
from kl_trace._ir.tape import Operation, Tape, writes
from kl_trace._kernels.archs import FLOAT8, TENSOR_CORES, Arch, arch_of
from kl_trace._passes.generate import schedule
from kl_trace._passes.in_place import scatter_in_place
from kl_trace._passes.order import run_passes
from kl_trace._pipeline.layers import find_layers
from kl_trace._pipeline.targets import decomposing, target_of, tuners_of
from kl_trace._sizes.points import Array

_MAX_SPECIALISED = 2
# Schedules are tried where the inputs are this many times smaller and larger than the example's, and once more beyond.
_STEP = 16
_STEPS = 2
_LEAST_STEP = 4  # The end of the range shortens a step, but not below this.
# A specialised graph must change the kernels that touch this many bytes in a call, and this share of all its bytes.
_LEAST_BYTES = 32 << 20
_LEAST_SHARE = 0.1

_FEW_LAYERS = 6  # With up to this many layers, scheduling them all is as quick as scheduling two and then three.

Outline = collections.Counter[tuple[str, int]]
"""Counts the kernels and operators of a schedule, by their kind and the bytes that they touch."""


def may_get_more_graphs(branch: Branch) -> bool:
    """Whether a method with only this branch could get further graphs. The answer needs no schedule."""
    numbers = [arch.number for arch in branch.tracer.compiler.archs]
    has_newer_archs = any(min(numbers) < least <= max(numbers) for least in _thresholds([branch.tape]))
    return has_newer_archs or bool(_candidates(branch))


def on_archs(branch: Branch, archs: Sequence[Arch]) -> Branch:
    """A copy of the branch for some of its archs. Narrowing the copy's sizes does not affect `branch`."""
    tracer = copy.copy(branch.tracer)
    tracer.compiler = tracer.compiler.on(archs)
    groups = {id(group): group.on(archs) for group in branch.plan.groups.values()}
    plan = replace(
        branch.plan,
        coverage=branch.coverage.copy(),
        groups={at: groups[id(group)] for at, group in branch.plan.groups.items()},
    )
    is_present = arch_of(tracer.example.device) in [arch.number for arch in archs]
    return Branch(tracer, plan, branch.on_target and is_present)


def newer_archs(graphs: Sequence[tuple[Branch, Tape]]) -> list[list[Arch]]:
    """Each group of newer archs that the older ones would slow down, the largest first.

    `graphs` has the branch and the tape of each graph of one method. `["sm_75", "sm_80", "sm_90"]` gives one group,
    with the last two, if the method has a matmul in float16.
    """
    groups = [graphs[0][0].tracer.compiler.archs]
    for threshold in _thresholds([tape for _, tape in graphs]):
        newer = [arch for arch in groups[-1] if arch.number >= threshold]
        if newer and newer != groups[-1] and any(_differs(*graph, groups[-1], newer) for graph in graphs):
            groups.append(newer)
    return groups[1:]


def _thresholds(tapes: Sequence[Tape]) -> list[int]:
    """The first arch with each feature that could change these tapes' schedule: tensor cores, and perhaps float8."""
    if any(storage.dtype == torch.float8_e4m3fn for tape in tapes for storage in tape.storages):
        return [TENSOR_CORES, FLOAT8]
    return [TENSOR_CORES]


def _differs(branch: Branch, tape: Tape, first: Sequence[Arch], second: Sequence[Arch]) -> bool:
    """Whether the tape has another schedule on the archs `second` than on `first`."""
    branches = on_archs(branch, first), on_archs(branch, second)
    try:
        before, after = (_outline(one, _simplified(one, tape)) for one in branches)
    except KernelLensError:  # Writing the graph decides whether that is an error or a warning.
        return True
    return before != after


@dataclass(frozen=True)
class _Step:
    """Sizes at which a schedule is tried.

    `is_above` says whether they are larger than the example's. `border` is the number of input elements at which this
    step takes over from the one before. It is their geometric mean: 4,000 between steps of 1,000 and 16,000 elements.
    """

    point: dict[str, int]
    border: int
    is_above: bool


def specialised_branches(branch: Branch) -> list[Branch]:
    """The branch again for each range of sizes that needs its own schedule, with an example inside that range.

    They are for the archs with tensor cores, if it has any. With `KERNEL_LENS_SPECIALISE=0` there are none.
    """
    archs = branch.tracer.compiler.archs
    branch = on_archs(branch, [arch for arch in archs if arch.number >= TENSOR_CORES] or archs)
    try:
        steps = _worthwhile_steps(branch)
    except KernelLensError as error:
        logger.warning("Kernels are tuned only for the example's sizes, so others may run slower. %s", error.cause)
        return []
    return [_around(branch, step, steps[at + 1 :]) for at, step in enumerate(steps)]


def _input_elements(branch: Branch) -> Expr:
    """The elements of the inputs that have a dynamic size. Inputs of equal shapes count once.

    An input that the model updates counts only if no other does, since a call touches little of a large cache.
    """
    declaration = branch.tracer.declaration
    dynamic = [at for at in range(len(declaration.shapes)) if any(size.symbols for size in declaration.exprs(at))]
    updated = {storage for event in branch.tape.events for storage in writes(event)}
    counted = [at for at in dynamic if at not in updated] or dynamic
    volumes = [fold("mul", list(shape)) for shape in dict.fromkeys(map(declaration.exprs, counted))]
    return fold("add", volumes) if volumes else Expr.of(0)


def _candidates(branch: Branch) -> list[_Step]:
    """The steps at which a call has enough work for its schedule to matter. Those near the example come first."""
    elements = _input_elements(branch)
    if not elements.symbols or os.environ.get("KERNEL_LENS_SPECIALISE") == "0":
        return []
    pairs = itertools.zip_longest(_ladder(branch, elements, _STEP), _ladder(branch, elements, 1 / _STEP))
    return [step for pair in pairs for step in pair if step and _bytes_at(branch, step.point) >= _LEAST_BYTES]


def _worthwhile_steps(branch: Branch) -> list[_Step]:
    """The steps whose schedule differs enough from the nearest one on the way to the example."""
    candidates = _candidates(branch)
    if not candidates:
        return []
    tape = _simplified(branch, branch.tape)
    nearest = dict.fromkeys((True, False), _outline(branch, tape))
    chosen: list[_Step] = []
    for step in candidates:
        if len(chosen) < _MAX_SPECIALISED and branch.domain.violation(step.point) is None:
            outline = _outline(_at(branch, step.point), tape)
            if _changes_much(nearest[step.is_above], outline):
                chosen.append(step)
                nearest[step.is_above] = outline
    return chosen


def _ladder(branch: Branch, elements: Expr, factor: float) -> list[_Step]:
    """The steps away from the example. The inputs of each are about `factor` times those of the one before."""
    samples = branch.coverage.samples
    example = samples.point(0)
    counts = samples.values(elements)
    allowed = _runnable(branch) & (counts > 0)
    steps: list[_Step] = []
    last = int(counts[0])
    while last and allowed.any() and len(steps) < _STEPS:
        distance = np.abs(np.log(np.maximum(counts, 1) / (last * factor)))
        point = samples.nearest(allowed & (distance == distance[allowed].min()), example)
        count = elements.integer(point)
        if max(count, last) < _LEAST_STEP * min(count, last):
            break
        steps.append(_Step(point, math.isqrt(count * last), is_above=factor > 1))
        last = count
    return steps


def _runnable(branch: Branch) -> Array:
    """The samples at which `compile` may tune and check a graph."""
    samples = branch.coverage.samples
    mask = branch.coverage.mask & affordable_samples(branch.tracer, branch.example_path, samples)
    if branch.tracer.declaration.guessed and branch.tape.launches:  # The user's kernels may not take larger sizes.
        mask = mask & samples.where(*(Expr.call("le", *limit) for limit in samples.point(0).items()))
    return mask


def _bytes_at(branch: Branch, point: Mapping[str, int]) -> int:
    """The bytes of all of the tape's storages at these sizes."""
    total = 0
    for (dtype, shape), count in collections.Counter((one.dtype, one.shape) for one in branch.tape.storages).items():
        sizes = [branch.tracer.symbols.expr(size) for size in shape]
        if all(size.symbols <= point.keys() for size in sizes):
            total += count * dtype.itemsize * math.prod(size.integer(point) for size in sizes)
    return total


def _around(branch: Branch, step: _Step, later: Sequence[_Step]) -> Branch:
    """The branch for the sizes past the border of `step`, up to that of a `later` step on the same side."""
    elements = _input_elements(branch)

    def is_past(border: int) -> Expr:
        return Expr.call("lt", border, elements) if step.is_above else Expr.call("le", elements, border)

    specialised = _at(branch, step.point)
    origin = f"the schedule for {format_sizes(step.point)}"
    specialised.coverage.require(is_past(step.border), origin)
    for other in later:
        if other.is_above == step.is_above:
            specialised.coverage.require(Expr.call("not", is_past(other.border)), origin)
    return specialised


def _at(branch: Branch, point: dict[str, int]) -> Branch:
    """The branch with the same trace, whose schedule and configs follow the sizes `point`."""
    branch = on_archs(branch, branch.tracer.compiler.archs)
    branch.tracer.declaration = replace(branch.tracer.declaration, example=point)
    return replace(branch, plan=replace(branch.plan, coverage=moved_to(branch.coverage, branch.tracer, point)))


def _simplified(branch: Branch, tape: Tape) -> Tape:
    """The tape after the passes that come before the generator. They may narrow the branch's sizes."""
    decompose = decomposing(branch, generates=True, require=branch.coverage.assume)
    return scatter_in_place(run_passes(tape, decompose, None))


def _outline(branch: Branch, tape: Tape) -> Outline:
    """The outline of the schedule that a simplified tape gets. Each layer after the third counts as that one."""
    layers = find_layers(tape)
    if layers.count <= _FEW_LAYERS:
        return _scheduled(branch, tape)
    shorter, outline = (_scheduled(branch, layers.shortened(tape, count)) for count in (2, 3))
    for item, added in (outline - shorter).items():
        if item in shorter:  # Otherwise it has only changed, as a kernel does that joins the results of all layers.
            outline[item] += added * (layers.count - 3)
    return outline


def _scheduled(branch: Branch, tape: Tape) -> Outline:
    """Schedule the tape, and give the outline. Any timings of kernels are kept, and reused to write the graph."""
    target = target_of(replace(branch, plan=replace(branch.plan, coverage=branch.coverage.copy())))
    plan = schedule(tape, target)
    if by_library := tuners_of(target, branch)[0].left_to_library(plan.kernels):
        plan = schedule(tape, target, by_library)
    return Outline(
        (_kind(item), sum(target.example(buffer.size) * buffer.dtype.itemsize for buffer in item.reads | item.writes))
        for item in plan.items
    )


def _kind(item: Any) -> str:
    """A text for what an item does, at any size. The shapes of a kernel's results show how it splits its work."""
    if isinstance(item, GeneratedKernel):
        templates = [type(part.template).__name__ for part in item.parts]
        return repr((item.name, templates, sorted(str(buffer.memory_shape) for buffer in item.writes)))
    if isinstance(item, Kept) and isinstance(item.event, Operation):
        return str(item.event.op)
    return type(item).__name__


def _changes_much(before: Outline, after: Outline) -> bool:
    """Whether enough of the work of `after` is in kernels and operators that `before` lacks."""
    unmatched = collections.Counter(kind for kind, _ in before.elements())
    changed = 0
    for kind, size in after.elements():
        if unmatched[kind]:
            unmatched[kind] -= 1
        else:
            changed += size
    return changed >= max(_LEAST_BYTES, _LEAST_SHARE * sum(size for _, size in after.elements()))
