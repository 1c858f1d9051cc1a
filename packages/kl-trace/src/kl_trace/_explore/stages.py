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
from kl_trace._eager.launches import EagerLaunches
from kl_trace._explore.autotune import exposed_constants
from kl_trace._explore.sides import Side, moved, trace_sides
from kl_trace._interpreter.tape import run_tape
from kl_trace._ir.cuts import with_values
from kl_trace._passes.dead_code import remove_dead_code
from kl_trace._sizes.points import Samples

MAX_OTHER_STAGES = 32
_MAX_GUESSES, _GUESS = 6, 64
# In all that the launches before a read touch. The interpreter takes about a second for a million.
_MAX_INTERPRETED = 1 << 22


@dataclass(eq=False)
class StageNode:
    """One stage. It `serves_example` if a call on the example runs it, as far as is known.

    It `is_real` if its example's values are what the host reads then. Kernels may count on that.
    """

    side: Side
    serves_example: bool
    is_real: bool
    followers: list[StageNode] = field(default_factory=list)

    @property
    def path(self) -> ExecutionPath:
        return self.side.plan.coverage.paths[0]

    def walk(self) -> Iterator[StageNode]:
        """Each stage comes before those that follow it, and the example's come first."""
        yield self
        for follower in self.followers:
            yield from follower.walk()


def trace_stages(tracer: Tracer, on_target: bool, max_graphs: int) -> list[StageNode]:
    """The stages that a call can start with. The example's way is traced first, and then the shortest others."""
    for mode in active_modes():
        raise UsageError(
            f"compile is called under the PyTorch mode {type(mode).__name__}, which a compiled model would not run.",
            "Compile outside that mode. To compile what it does, enter it inside forward.",
        )
    sides = trace_sides(tracer, on_target, max_graphs)
    entries = [StageNode(side, side is sides[0], side is sides[0]) for side in sides]
    waiting, others = collections.deque(entries), 0
    while waiting:
        if not (node := waiting.popleft()).path.reads:
            continue
        place = node.path.reads[0].described.origin
        if not node.serves_example and others >= MAX_OTHER_STAGES:
            logger.warning(
                "The model branches on its data too often. A run that leaves the example's way may fail from %s on, "
                "since only %d graphs are made for other ways.",
                *(place, MAX_OTHER_STAGES),
            )
            break
        try:
            node.followers = _followers(node, max_graphs if others < MAX_OTHER_STAGES else 1)
        except ZeroNeedsOwnStages:
            return trace_stages(tracer, on_target, max_graphs)
        except KernelLensError as error:
            if node.serves_example:
                raise
            logger.warning("A run that leaves the example's way may fail after %s. %s", place, error.cause)
        others += sum(not follower.serves_example for follower in node.followers)
        for follower in node.followers:
            waiting.appendleft(follower) if follower.serves_example else waiting.append(follower)
    launches = {len(node.path.tape.launches) for node in entries[0].walk()}
    if tracer.declaration.guessed and tracer.declaration.symbols and len(launches) > 1:
        logger.warning("Each size stays fixed: the model launches kernels after it reads a value on the host.")
        for symbol in tracer.declaration.symbols:
            tracer.declaration = tracer.declaration.without(symbol.name)
        return trace_stages(tracer, on_target, max_graphs)
    return _finishing(entries)


def _finishing(nodes: list[StageNode]) -> list[StageNode]:
    """Those from which a call can get to its end."""
    for node in nodes:
        node.followers = _finishing(node.followers)
    return [node for node in nodes if node.followers or not node.path.reads]


def _followers(node: StageNode, max_graphs: int) -> list[StageNode]:
    path, before, on_target = node.path, node.side.tracer, node.side.on_target
    bounds = [Condition(Expr.call("le", one.symbol.name, one.bound), one.described.origin) for one in path.reads]
    conditions = (*node.side.plan.coverage.conditions, *(one for one in bounds if one.holds.args[1].symbols))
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
    sides = trace_sides(tracer if real else _where_it_traces(tracer, conditions, values), on_target, max_graphs)
    first = sides[0]
    return [StageNode(s, node.serves_example and s is first, bool(real) and s is first) for s in sides]


def _real_values(node: StageNode) -> list[int] | None:
    """What the host reads for the example. None if that would keep the interpreter busy for long."""
    tracer, path = node.side.tracer, node.path
    example, expr = tracer.example, tracer.symbols.expr
    tape = remove_dead_code(with_values(path.tape, path.reads))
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
    """A guessed value may fail the model's own check, so others are tried."""
    samples = Samples(tracer.declaration.symbols, tracer.declaration.example)
    left, failures = samples.where(*(condition.holds for condition in conditions)), list[Failed]()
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
            left = left if left.any() else special
    raise failures[0].error from failures[0].error.__cause__
