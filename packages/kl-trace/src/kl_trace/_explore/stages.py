"""Traces a method as a tree of stages. Each ends where the host reads values, and those choose the next."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch

from kl_core import Condition, Expr, KernelLensError, TraceError, UsageError, logger
from kl_trace._capture.real_runs import preserved
from kl_trace._capture.tracer import Earlier, ExecutionPath, Failed, Tracer, ZeroNeedsOwnStages
from kl_trace._compat.patches import Patches
from kl_trace._compat.subclasses import active_modes
from kl_trace._explore.autotune import exposed_constants
from kl_trace._explore.branches import Branch, moved, trace_branches
from kl_trace._interpreter.launches import EagerLaunches
from kl_trace._interpreter.tape import run_tape
from kl_trace._ir.cuts import with_values
from kl_trace._ir.tape import live_events
from kl_trace._sizes.points import Samples

MAX_OTHER_STAGES = 32
# Where the value that the host reads is not known, the trace takes `_GUESS`. If the model rejects it, others are tried.
_GUESS = 64
_MAX_GUESSES = 6
# The most elements that the launches before a read may touch. The interpreter takes about a second for a million.
_MAX_INTERPRETED = 1 << 22


@dataclass(eq=False)
class StageNode:
    """One stage of a method: a graph, and the stages that may follow it once the host has read its values.

    `serves_example`: whether a call on the example runs this stage, as far as is known.
    `is_real`: whether it was traced with the values that the host really reads for the example, and not with guesses.
    Only then may the user's kernels be run on its example, since they may count on those values.
    """

    branch: Branch
    serves_example: bool
    is_real: bool
    followers: list[StageNode] = field(default_factory=list)

    @property
    def example_path(self) -> ExecutionPath:
        return self.branch.example_path

    def walk(self) -> Iterator[StageNode]:
        """Each stage comes before those that follow it, and the example's come first."""
        yield self
        for follower in self.followers:
            yield from follower.walk()


@dataclass(frozen=True)
class TracedMethod:
    """All traces of one method, as trees of stages.

    `entries` are the stages that a call can start with, one for each branch on sizes. The example's is the first.
    A method that neither branches on a size nor reads a value on the host has one entry, which nothing follows.
    """

    entries: list[StageNode]

    @property
    def stages(self) -> list[StageNode]:
        """Every stage. Each comes before those that follow it, and the example's come first."""
        return [node for entry in self.entries for node in entry.walk()]

    @property
    def alternatives(self) -> list[list[StageNode]]:
        """Each group of stages among which a call chooses by its sizes: the entries, and each stage's followers."""
        return [self.entries, *(node.followers for node in self.stages)]


def trace_stages(tracer: Tracer, on_target: bool, max_graphs: int) -> TracedMethod:
    """Trace a method. The example's way is traced first, and then the shortest others."""
    if modes := active_modes():
        mode = type(modes[0]).__name__
        raise UsageError(
            f"compile is called under the PyTorch mode {mode}, which a compiled model would not run.",
            "Compile outside that mode. To compile what it does, enter it inside forward.",
        )
    first, *rest = trace_branches(tracer, on_target, max_graphs)
    entries = [StageNode(first, serves_example=True, is_real=True)]
    entries += [StageNode(branch, serves_example=False, is_real=False) for branch in rest]
    waiting = collections.deque(entries)
    others = 0
    while waiting:
        node = waiting.popleft()
        if not node.example_path.reads:
            continue
        place = node.example_path.reads[0].described.origin
        if not node.serves_example and others >= MAX_OTHER_STAGES:
            logger.warning(
                "The model branches on its data too often. A call that takes other branches than the example may "
                "fail from %s on, since only %d graphs are made for those.",
                place,
                MAX_OTHER_STAGES,
            )
            break
        try:
            node.followers = _followers(node, max_graphs if others < MAX_OTHER_STAGES else 1)
        except ZeroNeedsOwnStages:
            return trace_stages(tracer, on_target, max_graphs)
        except KernelLensError as error:
            if node.serves_example:
                raise
            logger.warning(
                "A call that takes other branches than the example may fail after %s. %s", place, error.cause
            )
        for follower in node.followers:
            if follower.serves_example:
                waiting.appendleft(follower)
            else:
                waiting.append(follower)
                others += 1
    launches = {len(node.branch.tape.launches) for node in entries[0].walk()}
    if tracer.declaration.guessed and tracer.declaration.symbols and len(launches) > 1:
        logger.warning(
            "Each size stays fixed: the model launches kernels after it reads a value on the host. "
            "To vary an axis anyway, give it a torch.export.Dim in dynamic_shapes."
        )
        for symbol in tracer.declaration.symbols:
            tracer.declaration = tracer.declaration.without(symbol.name)
        return trace_stages(tracer, on_target, max_graphs)
    return TracedMethod(_finishing(entries))


def _finishing(nodes: list[StageNode]) -> list[StageNode]:
    """The stages among `nodes` from which a call can get to its end. Their followers are pruned likewise."""
    for node in nodes:
        node.followers = _finishing(node.followers)
    return [node for node in nodes if node.followers or not node.example_path.reads]


def _followers(node: StageNode, max_graphs: int) -> list[StageNode]:
    """Trace the stages that may follow `node`. Each value that it reads is one more dynamic size for them."""
    path = node.example_path
    before = node.branch.tracer
    bounds = [Condition(Expr.call("le", one.symbol.name, one.bound), one.described.origin) for one in path.reads]
    conditions = (*node.branch.coverage.conditions, *(one for one in bounds if one.holds.args[1].symbols))
    real = _real_values(node) if node.is_real else None
    guessed = [min(read.bound.integer(path.point), _GUESS) for read in path.reads]
    values = {read.symbol.name: value for read, value in zip(path.reads, real or guessed, strict=True)}
    declaration = replace(
        before.declaration,
        symbols=(*before.declaration.symbols, *(read.symbol for read in path.reads)),
        example=path.point | values,
        reads=before.declaration.reads.union(values),
    )
    tracer = moved(replace(before, declaration=declaration, earlier=Earlier(path, conditions)), declaration.example)
    logger.info("Tracing what follows the read at %s", path.reads[0].described.origin)
    if not real:
        tracer = _where_it_traces(tracer, conditions, values)
    first, *rest = trace_branches(tracer, node.branch.on_target, max_graphs)
    followers = [StageNode(first, serves_example=node.serves_example, is_real=bool(real))]
    followers += [StageNode(branch, serves_example=False, is_real=False) for branch in rest]
    return followers


def _real_values(node: StageNode) -> list[int] | None:
    """What the host reads for the example. None if that would keep the interpreter busy for long."""
    tracer = node.branch.tracer
    path = node.example_path
    example = tracer.example
    expr = tracer.symbols.expr
    tape = with_values(path.tape, path.reads)
    tape = replace(tape, events=live_events(tape.events, tape.visible()))
    shapes = [tape.storages[storage].shape for launch in tape.launches for storage in launch.storages]
    elements = sum(math.prod(expr(size).integer(path.point) for size in shape) for shape in shapes)
    on_gpu = example.device.type == "cuda"
    if not on_gpu and elements > _MAX_INTERPRETED:
        return None
    with preserved(example.module, exposed_constants(path)), Patches() as patches:
        patches.enter_context(torch.cuda.device(example.device if on_gpu else -1))
        if not on_gpu:
            EagerLaunches({}, tracer.compiler, None).install(patches)
        try:
            values = run_tape(tape, example.resized(tracer.declaration.at(path.point)), path.point, expr)[0].tolist()
        except (RuntimeError, IndexError) as error:
            raise TraceError(
                f"Running the model up to its read at {path.reads[0].described.origin} failed: {error}",
                "Check that the model runs in PyTorch on this example.",
            ) from error
    for read, value in zip(path.reads, values, strict=True):
        if not 0 <= value <= read.symbol.high:
            raise TraceError(
                f"The code at {read.described.origin} reads {read.described.what}, and the example's is out of range.",
                "The host reads finite floats, and integers below 2**31 - 1 in magnitude. Keep others in a tensor.",
            )
    return list(values)


def _where_it_traces(tracer: Tracer, conditions: tuple[Condition, ...], guessed: Iterable[str]) -> Tracer:
    """A tracer at values that the model accepts. The `guessed` ones may fail its own checks, so others are tried."""
    samples = Samples(tracer.declaration.symbols, tracer.declaration.example)
    left = samples.where(*(condition.holds for condition in conditions))
    failures: list[Failed] = []
    special = left & samples.where(*(Expr.call("le", name, 1) for name in guessed))
    while left.any() and len(failures) < _MAX_GUESSES:
        point = samples.nearest(left, tracer.declaration.example)
        try:
            moved(tracer, point).trace(point, {})
            return moved(tracer, point)
        except Failed as failure:
            failures.append(failure)
            left = left & ~samples.where(*(guard.holds for guard in failure.guards))
            # An operator is told that no size is 0 or 1, so its failure says nothing about those.
            special = special & ~samples.where(*(Expr.call("eq", name, size) for name, size in point.items()))
            if not left.any():
                left = special
    raise failures[0].error from failures[0].error.__cause__
