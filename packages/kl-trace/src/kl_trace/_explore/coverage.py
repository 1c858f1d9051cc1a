"""Finds how much of the declared range one graph is right for.

Host code branches on sizes. Where another branch makes the same graph and only launches differently,
its launches become variants. Anywhere else, the graph's range is narrowed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from kl_core import TRUE, Condition, Expr, fold, format_sizes, logger
from kl_trace._capture.shims.host_math import NeedsPlainSizes
from kl_trace._capture.tracer import ExecutionPath, Failed, Tracer
from kl_trace._explore.guessed_sizes import settled
from kl_trace._ir.tape import KernelLaunch
from kl_trace._sizes.declare import Declaration
from kl_trace._sizes.points import Array, Samples
from kl_trace._sizes.shape_env import Guard

MAX_TRACES = 32
_MAX_MISSES = 4  # Traces in a row that fail or make another graph, after which the search ends.
_MAX_FIXED_VALUES = 16  # A size that the code needs as a plain number is traced at each value if it has this few.
# No GPU holds a larger tensor, so no cubin is spent on such sizes.
_MAX_TENSOR_BYTES = 2**38


def first_trace(tracer: Tracer, configs: Mapping[tuple[Any, int], Any]) -> ExecutionPath:
    """The trace at the example. On the way, automatic sizes that cannot vary are taken out."""
    while True:
        declaration = tracer.declaration
        try:
            path = tracer.trace(declaration.example, configs)
        except NeedsPlainSizes as need:
            tracer.plain |= dict.fromkeys(need.names - declaration.automatic, need.origin)
            for name in need.names & declaration.automatic:
                tracer.declaration = tracer.declaration.without(name)
            continue
        except Failed as failure:
            if tracer.exact or not declaration.symbols or failure.error.__cause__ is None:
                raise failure.error from failure.error.__cause__
            # An operator may have needed to know that some size is 1.
            ones = [name for name in declaration.automatic if declaration.example[name] == 1]
            tracer.exact = not ones
            for name in ones:
                tracer.declaration = tracer.declaration.without(name)
            continue
        tracer.declaration = _simplified(declaration, path.guards)
        if tracer.declaration is declaration and declaration.guessed:
            tracer.declaration = settled(declaration, path.tape, path.guards, tracer.symbols.expr)
        if tracer.declaration is declaration:
            return path


def _simplified(declaration: Declaration, guards: list[Guard]) -> Declaration:
    """The declaration, without the automatic sizes that `guards` tie to another size or to one value."""
    for guard in guards:
        names = guard.holds.symbols
        automatic = [symbol.name for symbol in declaration.symbols if symbol.name in names & declaration.automatic]
        if guard.holds.op != "eq" or not automatic or not names <= declaration.example.keys():
            continue
        if len(names) == 2 and all(arg.op == "symbol" for arg in guard.holds.args):
            declaration = declaration.without(automatic[-1], min(names - {automatic[-1]}))
        elif len(names) == 1:
            samples = Samples([s for s in declaration.symbols if s.name in names], declaration.example)
            if len(np.unique(samples.values(Expr.of(automatic[0]))[samples.where(guard.holds)])) == 1:
                declaration = declaration.without(automatic[0])
    return declaration


@dataclass
class Coverage:
    """The sizes that one graph is right for, and the traces that show it.

    `paths` are the ways through `forward` that make this graph, starting with the example's. The graph is right where
    all `conditions` hold. `limits` are those among them that generated kernels set.

    Three arrays have a bool for each of the `samples`:

    - `possible`: the tensors fit a GPU at these sizes, and the conditions of earlier stages hold.
    - `mask`: the sample is possible, and `conditions` hold.
    - `failing`: a trace is known to fail there.
    """

    samples: Samples
    paths: list[ExecutionPath]
    conditions: list[Condition]
    mask: Array
    possible: Array
    failing: Array
    limits: list[Expr] = field(default_factory=list)

    @property
    def example_path(self) -> ExecutionPath:
        return self.paths[0]

    def copy(self) -> Coverage:
        """The same coverage, which can be narrowed without narrowing this one."""
        return replace(self, conditions=list(self.conditions), limits=list(self.limits))

    def region(self, path: ExecutionPath) -> Expr:
        """The condition on the sizes that tells this path from the others."""
        shared = {condition.holds for condition in self.conditions}
        tests = []
        if len(self.paths) > 1:
            tests = [guard.holds for guard in path.guards if guard.holds not in shared]
        return fold("and", [self.samples.residue(test, self.samples.everywhere) for test in tests])

    def require(self, holds: Expr, origin: str) -> None:
        """Narrow the graph's domain to the sizes at which `holds` is true. `origin` is the line that needs it."""
        if self.samples.residue(holds, self.samples.everywhere) != TRUE:
            if all(holds != condition.holds for condition in self.conditions):
                self.conditions.append(Condition(holds, origin))
            self.mask = self.mask & self.samples.where(holds)

    def assume(self, guard: Guard) -> None:
        """Narrow the graph's domain to the sizes at which `guard` holds, unless it is known to hold at all of them."""
        if not self.holds(guard.holds, guard.origin):
            self.require(guard.holds, guard.origin)

    def limit(self, holds: Expr, origin: str) -> None:
        """Like `require`, for a limit of a generated kernel."""
        self.limits.append(holds)
        self.require(holds, origin)

    def holds(self, test: Expr, origin: str) -> bool:
        """Whether `test` is true at all sizes. If only samples say so, the plugin will make sure."""
        if not self.samples.always(test, self.mask):
            return False
        if not self.samples.exhaustive:
            self.require(test, origin)
        return True


def moved_to(coverage: Coverage, tracer: Tracer, point: Mapping[str, int]) -> Coverage:
    """The same sizes and traces, with `point` as the first of the samples."""
    samples = Samples(coverage.samples.symbols, point)
    possible = _possible(tracer, coverage.example_path, samples)
    mask = possible & samples.where(*(condition.holds for condition in coverage.conditions))
    return replace(coverage.copy(), samples=samples, mask=mask, possible=possible, failing=~samples.everywhere)


def _possible(tracer: Tracer, path: ExecutionPath, samples: Samples) -> Array:
    """The samples at which the tensors of `path` fit a GPU, and the conditions of earlier stages hold."""
    possible = samples.everywhere
    for dtype, shape in {(storage.dtype, storage.shape) for storage in path.tape.storages}:
        volume = samples.volume([tracer.symbols.expr(size) for size in shape])
        possible = possible & (volume * dtype.itemsize <= max(_MAX_TENSOR_BYTES, volume[0] * dtype.itemsize))
    return possible & samples.where(*(condition.holds for condition in _given(tracer)))


def _given(tracer: Tracer) -> Sequence[Condition]:
    """The declared conditions, or those of earlier stages, which include them."""
    return tracer.declaration.conditions if tracer.earlier is None else tracer.earlier.conditions


def explore(
    tracer: Tracer, first: ExecutionPath, configs: Mapping[tuple[Any, int], Any], done: Sequence[Expr] = ()
) -> Coverage:
    """Trace the branches that `first` did not take, to find the sizes at which the graph is the same.

    Sizes at which any of `done` holds have other graphs, and are skipped.
    """
    samples = Samples(tracer.declaration.symbols, first.point)
    possible = _possible(tracer, first, samples)
    paths = [first]
    misses = 0
    failing = ~samples.everywhere
    not_to_cross = [guard.holds for guard in first.guards if not _worth_crossing(tracer, guard, samples)]
    open_points = possible & samples.where(*not_to_cross)
    open_points = open_points & ~samples.where(*(guard.holds for guard in first.guards))
    open_points = open_points & ~samples.where(fold("or", [*done]))
    for _ in range(MAX_TRACES):
        if not open_points.any() or misses >= _MAX_MISSES:
            break
        point = samples.nearest(open_points, first.point)
        logger.info("Tracing another branch, at %s", format_sizes(point))
        try:
            path = tracer.trace(point, configs)
            guards = path.guards
            matches = path.makes_graph_of(first, _pinned(tracer, path))
            if not matches and len(paths) == 1 and path.makes_graph_of(first, _pinned(tracer, first)):
                paths[0] = first = _with_graph_of(first, path)
                matches = True
        except Failed as failure:
            guards = failure.guards
            matches = False
            failing = failing | samples.where(*(guard.holds for guard in guards))
            report_refused_branch(tracer, failure)
        except NeedsPlainSizes:
            break
        if matches:
            paths.append(path)
            misses = 0
        else:
            misses += 1
        open_points = open_points & ~samples.where(*(guard.holds for guard in guards))
    coverage = Coverage(samples, paths, [], possible, possible, failing)
    for condition in _given(tracer):
        coverage.require(condition.holds, condition.origin)
    _narrow_to_paths(coverage)
    return coverage


def _narrow_to_paths(coverage: Coverage) -> None:
    """Require the guards that all paths share, and that the sizes take one of the paths."""
    paths = coverage.paths
    samples = coverage.samples
    everywhere = set.intersection(*({guard.holds for guard in path.guards} for path in paths))
    for guard in coverage.example_path.guards:
        if guard.holds in everywhere:
            coverage.require(guard.holds, guard.origin)
    if len(paths) > 1:
        either = fold("or", [coverage.region(path) for path in paths])
        outside = coverage.mask & ~samples.where(either)
        branches = [guard for path in paths for guard in path.guards if guard.holds not in everywhere]
        culprit = max(branches, key=lambda guard: (outside & ~samples.where(guard.holds)).sum())
        if not samples.exhaustive or outside.any():
            coverage.require(either, culprit.origin)


def report_refused_branch(tracer: Tracer, failure: Failed) -> None:
    """Warn if kernel-lens refused a branch that follows a read on the host.

    An error that the model raised itself gets no warning: it is one of the model's checks, which a run reports too.
    """
    if tracer.earlier is not None and failure.error.__cause__ is None:
        logger.warning("A run will fail for some values that the host reads. %s", failure.error.cause)


def _with_graph_of(special: ExecutionPath, general: ExecutionPath) -> ExecutionPath:
    """The `special` path with the graph of the `general` one, and its own launches.

    It serves an example that took a branch such as `batch == 1`, where the general graph does the same.
    """
    calls = (launch.call for launch in special.tape.launches)
    events = [replace(e, call=next(calls)) if isinstance(e, KernelLaunch) else e for e in general.tape.events]
    general.asked.assumed |= special.asked.assumed
    return replace(general, point=special.point, guards=special.guards, tape=replace(general.tape, events=events))


def _pinned(tracer: Tracer, path: ExecutionPath) -> dict[Any, int]:
    """The symbols that have only one value wherever `path` holds. A branch for `batch == 1` often does the same."""
    pinned = {}
    for symbol in tracer.declaration.symbols:
        if tests := [guard.holds for guard in path.guards if guard.holds.symbols == {symbol.name}]:
            alone = Samples([symbol], path.point)
            size = path.point[symbol.name]
            stated = Expr.call("eq", symbol.name, size)
            if stated in tests or (alone.exhaustive and alone.always(stated, alone.where(*tests))):
                pinned[tracer.symbols.symbol(Expr.of(symbol.name))] = size
    return pinned


def _worth_crossing(tracer: Tracer, guard: Guard, samples: Samples) -> bool:
    """Whether the graph may be the same where `guard` is false. It never is for an operator's own guard."""
    declared = [Guard(one.holds, one.origin, branch=False) for one in tracer.declaration.conditions]
    return guard.branch and has_few_values(guard, samples, declared)


def has_few_values(guard: Guard, samples: Samples, beside: Sequence[Guard] = ()) -> bool:
    """False if `guard` turned a size into a plain number, and that size has too many values to trace each.

    Only the values count that the guards `beside` it allow.
    """
    if guard.fixed is None:
        return True
    allowed = samples.where(*(other.holds for other in beside if other.fixed is None))
    return len(np.unique(samples.values(guard.fixed)[allowed])) <= _MAX_FIXED_VALUES
