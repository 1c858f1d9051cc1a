"""Traces each branch that a method takes on its sizes, where the branches make different graphs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from kl_core import (
    DECLARED,
    Condition,
    Domain,
    Expr,
    KernelLensError,
    TraceError,
    fold,
    format_sizes,
    logger,
    sizes_left_out,
)
from kl_trace._capture.shims.host_math import NeedsPlainSizes
from kl_trace._capture.tracer import ExecutionPath, Failed, Tracer
from kl_trace._explore.budget import is_affordable
from kl_trace._explore.coverage import Coverage, has_few_values, report_refused_branch
from kl_trace._explore.launches import LaunchPlan, plan_launches
from kl_trace._ir.tape import Tape
from kl_trace._sizes.points import Samples
from kl_trace._sizes.shape_env import Guard

MAX_GRAPHS = 8
_MAX_MISSES = 4  # Traces that give no graph, after which the search ends.
_MAX_CONDITION_LENGTH = 200


@dataclass(frozen=True)
class Branch:
    """The trace of one graph, which is right for the sizes in its `domain`.

    `if n > 128: ... else: ...` gives two branches if the two ways make different graphs. The example of `tracer` has
    sizes that this graph takes. `on_target` says whether the model may be run on the GPU at those sizes, to tune and to
    check it.
    """

    tracer: Tracer
    plan: LaunchPlan
    on_target: bool = False

    @property
    def coverage(self) -> Coverage:
        return self.plan.coverage

    @property
    def example_path(self) -> ExecutionPath:
        """The way through `forward` at the sizes of this branch's example."""
        return self.coverage.example_path

    @property
    def tape(self) -> Tape:
        """The tape as it was traced, before any pass."""
        return self.example_path.tape

    @property
    def domain(self) -> Domain:
        """The sizes that the graph takes. Generating and lowering it may still narrow them."""
        return Domain(self.tracer.declaration.symbols, tuple(self.coverage.conditions))

    @property
    def region(self) -> Expr:
        """The conditions of `domain`, as one expression."""
        return fold("and", [condition.holds for condition in self.coverage.conditions])


def trace_branches(tracer: Tracer, on_target: bool, max_graphs: int) -> list[Branch]:
    """The example's branch comes first. Sizes at which the model fails, or that need too many graphs, get none."""
    first = Branch(tracer, plan_launches(tracer, on_target), on_target)
    branches = [first]
    coverage = first.coverage
    samples = coverage.samples
    path = first.example_path
    # A size that became a plain number would need a graph for each of its values.
    pinning = _pinning(tracer, path.guards, samples)
    left = coverage.possible & ~coverage.mask & samples.where(*pinning) & ~coverage.failing
    misses = 0
    while left.any() and len(branches) < max_graphs and misses < _MAX_MISSES:
        point = samples.nearest(left, path.point)
        logger.info("Tracing another graph, at %s", format_sizes(point))
        other = moved(tracer, point)
        try:
            found = other.trace(point, {})
            guards = found.guards
            if tracer.declaration.guessed and found.tape.launches:
                raise TraceError(
                    "The model takes another branch there, and dynamic_shapes=True does not try your kernels on "
                    "it. Declare the axis with a torch.export.Dim to compile that branch."
                )
            if set(_pinning(tracer, guards, samples)) <= set(pinning):
                may_run = on_target and is_affordable(other, found, path)
                plan = plan_launches(other, may_run, [branch.region for branch in branches])
                branches.append(Branch(other, plan, may_run))
                left = left & ~samples.where(branches[-1].region)
                continue
        except Failed as failure:
            guards = failure.guards
            logger.info("The model fails at those sizes. %s", failure.error.cause)
            report_refused_branch(tracer, failure)
            coverage.failing = coverage.failing | samples.where(*(guard.holds for guard in guards))
        except KernelLensError as error:
            logger.warning(
                "The sizes around %s get no graph, so calls with them will be refused. %s",
                format_sizes(point),
                error.cause,
            )
        except NeedsPlainSizes:
            break
        left = left & ~samples.where(*(guard.holds for guard in guards))
        misses += 1
    return branches


def _pinning(tracer: Tracer, guards: Sequence[Guard], samples: Samples) -> list[Expr]:
    """The guards that turned a size into a plain number, where that size has too many values for a graph each.

    A value that the host read has no declared range, so the model's own checks bound it.
    """
    given = tracer.declaration.conditions if tracer.earlier is None else tracer.earlier.conditions
    bounds = [guard for guard in guards if guard.holds.symbols & tracer.declaration.reads]
    bounds += [Guard(condition.holds, condition.origin, branch=False) for condition in given]
    return [guard.holds for guard in guards if not has_few_values(guard, samples, bounds)]


def moved(tracer: Tracer, point: dict[str, int]) -> Tracer:
    """A tracer like this one, whose example has the sizes `point`.

    All graphs of a method have the same sizes, so none is automatic any more.
    """
    declaration = replace(tracer.declaration, example=point, automatic=frozenset(), guessed=False)
    is_same = declaration.at(point) == [list(tensor.shape) for tensor in tracer.example.tensors]
    example = tracer.example if is_same else tracer.example.made_up()
    answers = None if tracer.earlier is None else tracer.earlier.path.answers
    return replace(
        tracer, example=example, declaration=declaration, plain=dict(tracer.plain), rejected=[], answers=answers
    )


def report_holes(branches: Sequence[Branch]) -> None:
    """Warn of each condition that leaves some of the declared sizes without a graph."""
    first, *others = branches
    coverage = first.coverage
    samples = coverage.samples
    elsewhere = samples.where(fold("or", [branch.region for branch in others]))
    unexplained = coverage.possible & ~elsewhere
    if first.tracer.earlier is not None:
        # Nobody declared the range of a value that is read, so a kernel's limit takes nothing from it.
        limits = [limit for branch in branches for limit in branch.coverage.limits]
        unexplained = unexplained & ~coverage.failing & samples.where(*limits)

    def has_graph_for_the_rest(condition: Condition) -> bool:
        return not samples.always(condition.holds, elsewhere)

    # A condition such as `batch != 1`, whose other case has a graph, is blamed only for what no other explains.
    for condition in sorted(coverage.conditions, key=has_graph_for_the_rest):
        refused = unexplained & ~samples.where(condition.holds)
        if not refused.any():
            continue
        unexplained = unexplained & ~refused
        sizes = _values_without_a_graph(condition, branches)
        if sizes is None:
            sizes = f"some sizes, such as {format_sizes(samples.nearest(refused, first.example_path.point))}"
        text = str(condition.holds)
        demand = f"needs {text}" if len(text) < _MAX_CONDITION_LENGTH else "takes only some sizes"
        logger.warning("The code at %s %s, so no graph takes %s.", condition.origin, demand, sizes)


def _values_without_a_graph(condition: Condition, branches: Sequence[Branch]) -> str | None:
    """The values that a condition on one size rules out whatever the other sizes are, as in "n = 5, 10".

    A condition that ties sizes together has none: with `a == b`, each value of `a` runs beside the right `b`.
    """
    if len(condition.holds.symbols) != 1:
        return None
    first, *others = (branch.domain for branch in branches)
    (symbol,) = (one for one in first.symbols if one.name in condition.holds.symbols)

    def on_this_size(conditions: Iterable[Condition]) -> Domain:
        return Domain((symbol,), tuple(one for one in conditions if one.holds.symbols == {symbol.name}))

    own = on_this_size(one for one in first.conditions if one == condition or one.origin == DECLARED)
    values = sizes_left_out([own, *(on_this_size(domain.conditions) for domain in others)], {})
    return f"{symbol.name} = {values[symbol.name]}" if values else None
