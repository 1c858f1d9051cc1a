"""Traces the sides of a method's branches on sizes, where they make different graphs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kl_core import Domain, Expr, KernelLensError, TraceError, fold, logger, sizes_left_out
from kl_trace._capture.shims.host_math import NeedsPlainSizes
from kl_trace._capture.tracer import Failed, Tracer
from kl_trace._explore.branches import has_few_values, report_refused_branch
from kl_trace._explore.budget import is_affordable
from kl_trace._explore.launches import LaunchPlan, plan_launches
from kl_trace._sizes.points import Samples
from kl_trace._sizes.shape_env import Guard

MAX_GRAPHS, _MAX_MISSES = 8, 4
_MAX_CONDITION_LENGTH = 200


@dataclass(frozen=True)
class Side:
    """The trace of one graph. The declaration of its `tracer` has sizes that the graph takes.

    If it is `on_target`, the model may be run on the GPU at those sizes, to tune and to check it.
    """

    tracer: Tracer
    plan: LaunchPlan
    on_target: bool = False

    @property
    def region(self) -> Expr:
        return fold("and", [condition.holds for condition in self.plan.coverage.conditions])


def trace_sides(tracer: Tracer, on_target: bool, max_graphs: int) -> list[Side]:
    """The example's side comes first. Sizes at which the model fails, or that need too many graphs, get none."""
    sides = [first := Side(tracer, plan_launches(tracer, on_target), on_target)]
    coverage, misses = first.plan.coverage, 0
    samples, path = coverage.samples, coverage.paths[0]
    # A size that became a plain number would need a graph for each of its values.
    pinning = _pinning(tracer, path.guards, samples)
    left = coverage.possible & ~coverage.mask & samples.where(*pinning) & ~coverage.failing
    while left.any() and len(sides) < max_graphs and misses < _MAX_MISSES:
        point = samples.nearest(left, path.point)
        logger.info("Tracing another graph, at %s", point)
        other = moved(tracer, point)
        try:
            guards = (found := other.trace(point, {})).guards
            if tracer.declaration.guessed and found.tape.launches:
                raise TraceError("dynamic_shapes=True does not try your kernels on another branch.", "Give Dims.")
            if set(_pinning(tracer, guards, samples)) <= set(pinning):
                may_run = on_target and is_affordable(other, found, path)
                sides.append(Side(other, plan_launches(other, may_run, [side.region for side in sides]), may_run))
                left = left & ~samples.where(sides[-1].region)
                continue
        except Failed as failure:
            guards = failure.guards
            logger.info("It fails there. %s", failure.error.cause)
            report_refused_branch(tracer, failure)
            coverage.failing = coverage.failing | samples.where(*(guard.holds for guard in guards))
        except KernelLensError as error:
            logger.warning("The sizes around %s get no graph. %s", point, error.cause)
        except NeedsPlainSizes:
            break
        left, misses = left & ~samples.where(*(guard.holds for guard in guards)), misses + 1
    return sides


def _pinning(tracer: Tracer, guards: Sequence[Guard], samples: Samples) -> list[Expr]:
    """A value that was read has no declared range, so the model's own checks bound it."""
    earlier = () if tracer.earlier is None else tracer.earlier.conditions
    bounds = [guard for guard in guards if guard.holds.symbols & tracer.declaration.reads]
    bounds += [Guard(condition.holds, condition.origin, branch=False) for condition in earlier]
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


def report_holes(sides: Sequence[Side]) -> None:
    """Say where the sizes that have a graph are fewer than the declared ones."""
    coverage, declaration = sides[0].plan.coverage, sides[0].tracer.declaration
    samples = coverage.samples
    elsewhere = samples.where(fold("or", [side.region for side in sides[1:]]))
    covered, mask = coverage.mask | (coverage.possible & elsewhere), coverage.possible & ~elsewhere
    if sides[0].tracer.earlier is not None:
        # Nobody declared the range of a value that is read, so a kernel's limit takes nothing from it.
        mask = mask & ~coverage.failing & samples.where(*(one for side in sides for one in side.plan.coverage.limits))
    holes = None
    for condition in coverage.conditions:
        if samples.always(condition.holds, mask):
            continue
        if holes is None:
            domains = [Domain(declaration.symbols, tuple(side.plan.coverage.conditions)) for side in sides]
            holes = sizes_left_out(domains, declaration.example)
        mask, spans = mask & samples.where(condition.holds), []
        for symbol in (symbol for symbol in samples.symbols if symbol.name in condition.holds.symbols):
            sizes = samples.values(Expr.of(symbol.name))[covered]
            without = f", without {holes[symbol.name]}" if symbol.name in holes else ""
            if without or (sizes.min(), sizes.max()) != (symbol.low, symbol.high):
                declared = f"(declared {symbol.low}..{symbol.high})"
                spans.append(f"{symbol.name} {sizes.min()}..{sizes.max()} {declared}{without}")
        text = str(condition.holds)
        demand = f"needs {text}" if len(text) < _MAX_CONDITION_LENGTH else "takes only some sizes"
        left = ", ".join(spans) or f"out some combinations of {', '.join(sorted(condition.holds.symbols))}"
        logger.warning("The code at %s %s, which leaves %s.", condition.origin, demand, left)
