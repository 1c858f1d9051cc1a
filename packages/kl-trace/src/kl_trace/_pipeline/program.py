"""From a module to the backend-neutral part of a bundle."""

from __future__ import annotations

import functools
import logging
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import torch

import kl_trace._operators  # noqa: F401 (importing it fills the registry)
from kl_core import (
    FORWARD,
    Expr,
    KernelLensError,
    Manifest,
    Method,
    Stage,
    TraceError,
    UsageError,
    format_sizes,
    logger,
)
from kl_trace._capture.shims.compiler_output import follow_compiler_output
from kl_trace._capture.shims.helion_kernels import let_helion_tune
from kl_trace._capture.tracer import Tracer
from kl_trace._compat.collector import collecting_rarely, freeing_gpu_garbage
from kl_trace._compat.patches import WORLD, Patches
from kl_trace._compat.torch_api import storage_id
from kl_trace._compat.versions import REQUIREMENTS, TORCH, TRITON, warn_if_untested
from kl_trace._eager.retrace import weights_digest
from kl_trace._example.entry import entry_of
from kl_trace._example.example import Example
from kl_trace._example.replacements import Replacements
from kl_trace._explore.aliasing import require_real_copies
from kl_trace._explore.autotune import exposed_constants
from kl_trace._explore.branches import MAX_GRAPHS, Branch, report_holes
from kl_trace._explore.launches import LaunchPlan, compile_launches
from kl_trace._explore.stages import StageNode, TracedMethod, trace_stages
from kl_trace._ir.indices import needs_check
from kl_trace._ir.tape import Operation, Storage, Tape, writes
from kl_trace._kernels.archs import arch_of, choose_archs
from kl_trace._kernels.compiler import Compiler, triton_settings
from kl_trace._kernels.workers import Workers, worker_count
from kl_trace._onnx.faithful import require_no_cliff
from kl_trace._onnx.weights.weights_file import WeightsFile
from kl_trace._passes.decompose import Rehearsal
from kl_trace._passes.generate import Generator, schedule
from kl_trace._passes.order import run_passes
from kl_trace._pipeline.assemble import Assembled, Destination, assemble
from kl_trace._pipeline.interface import Interface, interface_of
from kl_trace._pipeline.schedules import may_get_more_graphs, newer_archs, on_archs, specialised_branches
from kl_trace._pipeline.targets import conv_tf32, decomposing, goal_of, matmul_tf32, target_of, tuners_of
from kl_trace._sizes.arithmetic import at_most
from kl_trace._sizes.declare import declare, report_guess
from kl_trace._sizes.shape_env import Guard
from kl_trace._sizes.symbols import Size, size_of
from kl_trace._verify.replay_check import check_launches


@dataclass(frozen=True)
class Settings:
    """The options of `compile` that the tracer needs.

    `host_reads` says whether the model may read a tensor's value on the host, as `x.item()` does.
    `specialises` says whether sizes far from the example's may get graphs with schedules of their own.
    """

    name: str
    dynamic_max: int
    arch: str | Sequence[str] | None
    validate: bool
    optimize: bool | Literal["auto"]
    replacements: Mapping[Any, Callable[..., Any]] | None = None
    host_reads: bool = True
    specialises: bool = True

    def __post_init__(self) -> None:
        if not (isinstance(self.optimize, bool) or (isinstance(self.optimize, str) and self.optimize == "auto")):
            raise UsageError(f"optimize={self.optimize!r} is unknown.", 'Use "auto", True or False.')


@dataclass(frozen=True)
class Traced:
    """One graph that has been written, with what its check needs.

    `state_tensors`: the model's own tensors behind the signature's states.
    `on_target`: whether the example is on a GPU that the kernels were compiled for.
    `serves_example`: whether a call on its method's example runs this graph.
    `may_grow`: whether the check may run the user's kernels at sizes above the example's.
    """

    manifest: Manifest
    example: Example
    state_tensors: list[torch.Tensor]
    on_target: bool
    serves_example: bool = True
    may_grow: bool = True


def trace_program(model: Any, methods: Mapping[str, Method], folder: Path, settings: Settings) -> list[Traced]:
    """Write every graph of these methods into `folder`. Each method's first graph is that of its example."""
    for library in REQUIREMENTS:
        warn_if_untested(library)
    replacements = Replacements(settings.replacements)
    examples = {
        name: Example(entry_of(model, name), one.inputs, one.kwargs, replacements) for name, one in methods.items()
    }
    declarations = {
        name: declare(example.module, example, methods[name].dynamic_shapes, settings.dynamic_max)
        for name, example in examples.items()
    }
    if len(devices := {example.device for example in examples.values()}) > 1:
        raise UsageError(f"The examples are on {sorted(map(str, devices))}.", "Put them on one GPU, or on the CPU.")
    (device,) = devices
    workers = Workers(worker_count())
    compiler = Compiler(choose_archs(settings.arch, device), workers)
    on_target = arch_of(device) in [one.number for one in compiler.archs]
    replacing = replacements.of_functions(next(iter(examples.values())).module)
    with WORLD, triton_settings(), replacing, torch.inference_mode(False), torch.no_grad(), Patches() as patches:
        patches.callback(workers.close)
        patches.enter_context(collecting_rarely())
        traces = {}
        for name, example in examples.items():
            logger.info("Tracing %s", _in_words(name))
            let_helion_tune(example)
            follow_compiler_output(patches, example.module)
            rehearsal = functools.partial(Rehearsal, goal_of(compiler, generates=bool(settings.optimize)))
            tracer = Tracer(example, declarations[name], compiler, rehearsal, may_read=settings.host_reads)
            traces[name] = trace_stages(tracer, on_target, MAX_GRAPHS)
            if tracer.declaration.guessed:
                report_guess(example, tracer.declaration)
        branches = [node.branch for trace in traces.values() for node in trace.stages]
        if settings.optimize == "auto" and any(branch.tape.launches for branch in branches):
            settings = replace(settings, optimize=True)  # It needs a plugin anyway, so no method stays a plain graph.
        may_have_several_graphs = len(branches) > 1 or (bool(settings.optimize) and may_get_more_graphs(branches[0]))
        states = _states_of(branches) if may_have_several_graphs else []
        weights = WeightsFile(folder, branches[0].tracer.example.module, shared=may_have_several_graphs)
        writer = _Writer(folder, weights, states, settings)
        for name, trace in traces.items():
            writer.write_method(name, trace)
        weights.write_program()
    return writer.written


def _in_words(method: str) -> str:
    """What a line of progress calls a method."""
    return "the model" if method == FORWARD else f"the method {method}"


_Interfaces = dict[StageNode, tuple[Interface, Stage | None]]


@dataclass(frozen=True)
class _Writer:
    """Writes graphs into the bundle at `root`, one after another. `states` are as in `_GraphJob`."""

    root: Path
    weights: WeightsFile
    states: Sequence[Storage]
    settings: Settings
    written: list[Traced] = field(default_factory=list)

    def write_method(self, method: str, trace: TracedMethod) -> None:
        """Write the graphs of one method. Those for all archs and sizes come first."""
        interfaces = _interfaces(trace.stages)
        written = self._write_stages(method, interfaces, {node: node.branch for node in interfaces}, 0)
        for alternatives in trace.alternatives:
            if branches := [node.branch for node in alternatives if node in written]:
                report_holes(branches)
        is_plain = not any(traced.manifest.kernels or traced.manifest.stage for traced in written.values())
        if not self.settings.optimize or (self.settings.optimize == "auto" and is_plain):
            return
        groups = newer_archs([(node.branch, interfaces[node][0].tape) for node in written])
        first = trace.entries[0].branch
        for count, archs in enumerate(groups, 1):
            logger.info(
                "Writing another graph of %s, for %s", _in_words(method), ", ".join(arch.name for arch in archs)
            )
            newer = {node: on_archs(node.branch, archs) for node in written}
            self._write_stages(method, interfaces, newer, count * len(interfaces))
        if self.settings.specialises and not first.example_path.reads:
            for branch in specialised_branches(on_archs(first, groups[-1]) if groups else first):
                self._write_specialised(method, branch)

    def _write_stages(
        self, method: str, interfaces: _Interfaces, branches: Mapping[StageNode, Branch], first_stage: int
    ) -> dict[StageNode, Traced]:
        """Write a graph for each of `branches`, and number the method's stages from `first_stage` on.

        If a graph fails that the example does not need, it is left out with a warning, and so are the stages after it.
        """
        nodes = list(interfaces)
        written: dict[StageNode, Traced] = {}
        for node, branch in branches.items():
            interface, stage = interfaces[node]
            if stage is not None and stage.follows is not None and nodes[stage.follows] not in written:
                continue
            stage = _renumbered(stage, first_stage)
            job = _GraphJob(method, branch, interface, self.states, self._next_place(), stage, node.is_real)
            try:
                written[node] = replace(_finish(job, self.settings), serves_example=node.serves_example)
                self.written.append(written[node])
            except KernelLensError as error:
                if node.serves_example:
                    raise
                sizes = format_sizes(node.example_path.point)
                logger.warning(
                    "The sizes around %s get no graph, so calls with them may be refused. %s", sizes, error.cause
                )
                shutil.rmtree(job.place.folder, ignore_errors=True)
        return written

    def _write_specialised(self, method: str, branch: Branch) -> None:
        """Write a specialised graph. If that fails, its sizes stay with the method's other graphs."""
        sizes = format_sizes(branch.tracer.declaration.example)
        logger.info("Writing another graph of %s, tuned for %s", _in_words(method), sizes)
        interface = interface_of(branch.tracer, branch.example_path)
        job = _GraphJob(
            method, branch, interface, self.states, self._next_place(), None, is_real=False, is_specialised=True
        )
        try:
            self.written.append(replace(_finish(job, self.settings), serves_example=False))
        except KernelLensError as error:
            logger.warning(
                "The sizes around %s get no kernels tuned for them, so they may run slower. %s", sizes, error.cause
            )
            shutil.rmtree(job.place.folder, ignore_errors=True)

    def _next_place(self) -> Destination:
        return Destination(self.root, len(self.written), self.weights)


def _renumbered(stage: Stage | None, first: int) -> Stage | None:
    if stage is None:
        return None
    follows = None if stage.follows is None else first + stage.follows
    return replace(stage, number=first + stage.number, follows=follows)


def is_reached(manifest: Manifest, others: Sequence[Manifest]) -> bool:
    """Whether a call starts with this graph, or gets to it from one of `others`."""
    if manifest.stage is None or manifest.stage.follows is None:
        return True
    numbers = [other.stage.number for other in others if other.stage and other.method == manifest.method]
    return manifest.stage.follows in numbers


def _interfaces(nodes: Sequence[StageNode]) -> _Interfaces:
    """What each stage takes and gives, and its record in the manifest. A method with no read has no such record.

    Each of `nodes` comes before those that follow it, and a stage's number is its place among them. They are visited
    from the last to the first, since a stage must give what its followers need.
    """
    follows = {follower: number for number, node in enumerate(nodes) for follower in node.followers}
    found: _Interfaces = {}
    for number, node in reversed(list(enumerate(nodes))):
        wanted = frozenset().union(*(found[follower][0].needs for follower in node.followers))
        reads = tuple(read.described for read in node.example_path.reads)
        stage = Stage(number, follows.get(node), reads) if reads or node in follows else None
        found[node] = interface_of(node.branch.tracer, node.example_path, wanted), stage
    return dict(reversed(found.items()))


@dataclass(frozen=True)
class _GraphJob:
    """One graph to write. `states` are those of all graphs, if there are several. `is_real` is as in `StageNode`."""

    method: str
    branch: Branch
    interface: Interface
    states: Sequence[Storage]
    place: Destination
    stage: Stage | None
    is_real: bool
    is_specialised: bool = False


def _states_of(branches: Sequence[Branch]) -> list[Storage]:
    """Each tensor that any of these branches keeps as state, once."""
    tapes = [branch.tape for branch in branches]
    found = {}
    for tape in tapes:
        for at in sorted(tape.states()):
            found[_memory(tape.storages[at])] = tape.storages[at]
    return list(found.values())


def _memory(storage: Storage) -> int | None:
    return None if storage.data is None else storage_id(storage.data)


def _with_states(tape: Tape, states: Sequence[Storage]) -> Tape:
    """The tape with all of the model's states. Every graph takes them all, even if it only reads or never uses one."""
    storages = list(tape.storages)
    shared = []
    known = {_memory(storage): at for at, storage in enumerate(storages)}
    for state in states:
        if _memory(state) in known:
            shared.append(known[_memory(state)])
        else:
            shared.append(len(storages))
            storages.append(state)
    return replace(tape, storages=storages, shared=tuple(shared))


def _finish(job: _GraphJob, settings: Settings) -> Traced:
    """Write one graph, check its launches if a GPU can, and describe it."""
    tracer = job.branch.tracer
    plan = job.branch.plan
    example = tracer.example
    archs = tracer.compiler.archs
    path = job.branch.example_path
    may_be_plain = settings.optimize == "auto" and job.stage is None
    with freeing_gpu_garbage(example.device):
        made = _plain_graph(job) if may_be_plain and not job.is_specialised else None
        made = made or _build(job, generates=bool(settings.optimize))
    generated = {at: launch for at, (launch, _) in made.launches.items() if at not in plan.groups}
    has_real_inputs = job.is_real or (job.stage is None and not job.is_specialised)
    if settings.validate and job.branch.on_target and has_real_inputs:
        specs = {at: spec for at, (_, spec) in made.launches.items() if at not in generated}
        with torch.cuda.device(example.device):
            check_launches(tracer, path, specs, job.place.root, exposed_constants(path))
    producer = {"torch": TORCH.version, "triton": TRITON.version, "device": _describe_device(tracer)}
    if generated:
        producer["weights"] = weights_digest(path.tape)
    if example.replacements.names:
        producer["replaced"] = ", ".join(example.replacements.names)
    manifest = Manifest(
        name=settings.name,
        signature=made.signature,
        kernels=tuple({spec.op_type: spec for _, spec in made.launches.values()}.values()),
        launches=tuple(
            replace(launch, tunings=tuple(plan.tunings[at]))
            for at, (launch, _) in made.launches.items()
            if at not in generated
        ),
        generated=tuple(generated.values()),
        index_checks=made.index_checks,
        archs=tuple(one.name for one in archs),
        matmul_tf32=matmul_tf32(),
        conv_tf32=conv_tf32(),
        producer=producer,
        method=job.method,
        stage=job.stage,
        specialised=job.is_specialised,
    )
    may_grow = not (tracer.declaration.guessed and path.tape.launches)
    return Traced(manifest, example, made.state_tensors, job.branch.on_target, may_grow=may_grow)


def _describe_device(tracer: Tracer) -> str:
    """The GPU that the example is on, or else the first arch that the kernels are compiled for."""
    device = tracer.example.device
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{card.name}, {card.multi_processor_count} SMs"
    arch = tracer.compiler.archs[0]
    return f"{arch.name}, {arch.processors} SMs"


def _build(job: _GraphJob, *, generates: bool, gpu_only: bool = False) -> Assembled:
    """Run the passes on the job's tape, and write its graph.

    `generates`: whether PyTorch's operators get generated kernels. If not, only index checks and assertions do.
    `gpu_only`: generate no kernel at all, and raise unless the runtime can run the whole graph on the GPU, at all sizes
    of the branch.
    """
    tracer = job.branch.tracer
    plan = job.branch.plan
    coverage = job.branch.coverage
    path = job.branch.example_path
    by_kernels = {storage for launch in path.tape.launches for storage in writes(launch)}
    written = _with_states(path.tape, job.states).states() | by_kernels
    if frozen_but_written := path.frozen.keys() & written:
        raise path.frozen[next(iter(frozen_but_written))]
    if not path.reads:  # The last stage has the whole tape.
        require_real_copies(coverage, tracer.symbols.expr)
    tape = _with_states(job.interface.tape, job.states)
    generator = None
    if not gpu_only:
        what = "kernels" if generates else "the checks of indices and assertions"
        logger.info("Generating %s for %s", what, _in_words(job.method))
        target = target_of(job.branch)
        generator = Generator(target, tuners_of(target, job.branch), len(plan.groups), only_checks=not generates)

    def require(guard: Guard) -> None:
        if gpu_only and not coverage.samples.always(guard.holds, coverage.mask):
            raise TraceError(f"In a plain graph, {guard.origin} needs {guard.holds}.", "Let it be generated.")
        coverage.assume(guard)

    decompose = decomposing(job.branch, generates=generates, require=require)
    with job.place.weights.following():
        tape = run_passes(tape, decompose, generator, functools.partial(_at_most, tracer, plan))
    if gpu_only:
        _require_no_check(tape)
    generated = compile_launches(tracer.compiler, coverage, [one for one in tape.launches if one.id not in plan.groups])
    logger.info("Writing the ONNX graph of %s", _in_words(job.method))
    interface = replace(job.interface, tape=tape)
    return assemble(tracer, coverage, interface, plan.groups | generated, job.place, gpu_only=gpu_only)


def _at_most(tracer: Tracer, plan: LaunchPlan, first: Size, second: Size) -> bool:
    """Whether `first <= second` at all sizes that the graph serves."""
    if at_most(first, second):
        return True
    test = Expr.call("le", tracer.symbols.expr(size_of(first)), tracer.symbols.expr(size_of(second)))
    return plan.coverage.holds(test, "the range of an index")


def _require_no_check(tape: Tape) -> None:
    event = next(filter(needs_check, tape.events), None)
    if event is not None:
        raise TraceError(
            f"The code at {event.origin} asserts, or may get an index out of range. A plain graph cannot report that.",
            "Let it be generated.",
        )


def _plain_graph(job: _GraphJob) -> Assembled | None:
    """Write a model with no launch as a graph that needs no plugin. None if the runtime's operators fall short."""
    plan = job.branch.plan
    # What a failed attempt has required of the sizes must not narrow the generated graph.
    branch = replace(job.branch, plan=replace(plan, coverage=plan.coverage.copy()))
    try:
        require_no_cliff(branch.tape)
        made = _build(replace(job, branch=branch), generates=False, gpu_only=True)
    except TraceError as error:
        logger.info("%s So the model gets generated kernels.", error.cause)
        return None
    if logger.isEnabledFor(logging.INFO):
        decompose = decomposing(job.branch, generates=True, require=lambda guard: None)
        tape = job.branch.tape
        logger.info(
            "The model launches no kernel, so it keeps a plain graph that needs no plugin. "
            "optimize=True (--optimize) would run its %d operators as %d kernels.",
            sum(isinstance(event, Operation) for event in tape.events),
            len(schedule(run_passes(tape, decompose, None), target_of(job.branch)).items),
        )
    return made
