"""Traces a model across its range, and tunes and compiles the user's launches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kl_core import FALSE, TRUE, Expr, KernelLensError, Tuning, fold, format_sizes, logger
from kl_trace._capture.tracer import ExecutionPath, Failed, Tracer
from kl_trace._explore.assumptions import settle_questions
from kl_trace._explore.autotune import Tuned, has_choices, key_size, more_points, nearer_to, tune
from kl_trace._explore.coverage import Coverage, explore, first_trace
from kl_trace._ir.call import KernelCall
from kl_trace._ir.tape import KernelLaunch
from kl_trace._kernels.compiler import Compiler
from kl_trace._kernels.launch_group import ExampleUnusable, LaunchGroup
from kl_trace._kernels.shared_memory import rule_out_oversized_configs
from kl_trace._kernels.variants import TooManyVariants


@dataclass(frozen=True)
class LaunchPlan:
    """The user's launches, compiled and tuned for the sizes in `coverage`.

    `groups` and `tunings` are by the launches' ids. The launches on the example path's tape have their `cases` and
    their `written` positions. Those on the other paths do not.
    """

    coverage: Coverage
    groups: dict[int, LaunchGroup]
    tunings: dict[int, list[Tuning]]


def plan_launches(tracer: Tracer, on_target: bool, done: Sequence[Expr] = ()) -> LaunchPlan:
    """Trace, tune and compile. It starts again if that shows a size or a config to be impossible.

    Sizes at which any of `done` holds have other graphs, and are skipped.
    """
    while True:
        path = first_trace(tracer, {})
        tuned = Tuned(path.point)
        # Inputs that are cut or repeated may not suit each other, and a model that reads them counts on that.
        reads = bool(path.reads) or tracer.earlier is not None
        if has_choices(path) and on_target and not (reads and tracer.example.is_made_up):
            logger.info("Autotuning your kernels on the example")
            tuned = tune(tracer, path, path.point)
            path = first_trace(tracer, tuned.configs)
        coverage = explore(tracer, path, tuned.configs, done)
        elsewhere = _tune_elsewhere(tracer, coverage) if on_target and not reads else []
        cases, tunings = _cases(coverage, tuned, elsewhere)
        path = coverage.example_path
        launches = [replace(launch, cases=cases[launch.id]) for launch in path.tape.launches]
        try:
            groups = compile_launches(tracer.compiler, coverage, launches)
        except TooManyVariants as error:
            if error.symbol not in tracer.declaration.automatic:
                raise
            logger.warning("%s So %s stays fixed.", error.cause, error.symbol)
            tracer.declaration = tracer.declaration.without(error.symbol)
        except ExampleUnusable as failure:
            choice = next((choice for choice in failure.call.choices if choice.candidates > 1), None)
            if choice is None:
                raise failure.error from failure.error.__cause__
            logger.info("%s Trying the next config.", failure.error.cause)
            tracer.rejected.append(choice.config)
        else:
            if rule_out_oversized_configs(tracer.compiler, groups.values()):
                logger.info("A config needs more shared memory than some of the GPUs have. Trying another.")
                continue
            if has_choices(path) and not on_target:
                logger.warning(
                    "With no target GPU to time them on, autotuned kernels take their first valid config. "
                    "For full speed, compile with the example on that GPU."
                )
            complete = (replace(launch, written=frozenset(groups[launch.id].written)) for launch in launches)
            path.tape.events = [next(complete) if isinstance(e, KernelLaunch) else e for e in path.tape.events]
            if settle_questions(tracer, coverage.paths, tuned.configs):
                return LaunchPlan(coverage, groups, tunings)
            logger.info("Tracing sizes of 1 separately, since the code asks about a tensor's strides")
            tracer.exact = True


def _tune_elsewhere(tracer: Tracer, coverage: Coverage) -> list[tuple[Tuned, ExecutionPath]]:
    """Tune at a smaller and a larger point. Gives each choice with the trace that uses it, if the graph is the same."""
    first = coverage.example_path
    found = []
    limits = [Expr.call("le", *limit) for limit in first.point.items() if tracer.declaration.guessed]
    for point in more_points(first, coverage.samples, coverage.mask & coverage.samples.where(*limits)):
        logger.info("Autotuning your kernels at %s", format_sizes(point))
        try:
            tuned = tune(tracer, first, point)
            path = tracer.trace(point, tuned.configs)
        except (Failed, KernelLensError) as error:
            logger.warning(
                "Autotuning at %s failed, so the example's configs are used there: %s", format_sizes(point), error
            )
            continue
        if path.makes_graph_of(first):
            found.append((tuned, path))
    return found


def _cases(
    coverage: Coverage, tuned: Tuned, elsewhere: list[tuple[Tuned, ExecutionPath]]
) -> tuple[dict[int, tuple[tuple[Expr, KernelCall], ...]], dict[int, list[Tuning]]]:
    """For each launch: its calls with the sizes that each is for, and what its autotuners chose."""
    first = coverage.example_path
    samples = coverage.samples
    regions = [(coverage.region(path), path.tape.launches) for path in reversed(coverage.paths)]
    others = [
        (other, fold("and", [samples.residue(guard.holds, coverage.mask) for guard in path.guards]), path.tape.launches)
        for other, path in elsewhere
    ]
    found, tunings = {}, {}
    for at, launch in enumerate(first.tape.launches):
        cases: list[tuple[Expr, KernelCall]] = []
        tunings[at] = tuned.records(launch.call)
        size = key_size(launch.call)
        if size is not None:
            for other, valid, launches in others:
                call = launches[at].call
                tunings[at] += other.records(call)
                if call.key != launch.call.key:
                    cases.append((fold("and", [valid, nearer_to(size, other.point, first.point)]), call))
        alike: dict[str, tuple[list[Expr], KernelCall]] = {}
        for region, launches in regions:
            where, _ = alike.pop(launches[at].call.key, ([], None))
            alike[launches[at].call.key] = ([*where, region], launches[at].call)
        cases += [(fold("or", where) if len(alike) > 1 else TRUE, call) for where, call in alike.values()]
        found[at] = tuple((where, call) for where, call in cases if where != FALSE)
    return found, tunings


def compile_launches(
    compiler: Compiler, coverage: Coverage, launches: Sequence[KernelLaunch]
) -> dict[int, LaunchGroup]:
    """The group of each launch, by its id. The domain narrows where no cubin serves."""
    shared: dict[Any, LaunchGroup] = {}
    groups = {}
    for launch in launches:
        key = tuple((where, call.key) for where, call in launch.cases)
        groups[launch.id] = shared.setdefault(key, LaunchGroup(launch.origin, launch.cases))
    for group in shared.values():
        group.choose(compiler, coverage.samples, coverage.mask)
    compiler.compile(binding for group in shared.values() for _, binding in group.members)
    mask = coverage.mask
    for group in shared.values():
        for needed, reason in group.settle(compiler, coverage.samples, mask):
            coverage.require(needed, f"{group.origin} ({reason})")
    return groups
