"""From a module to the backend-neutral part of a bundle."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path as Folder
from typing import Any

import torch
import triton

from kl_core import FALSE, TRUE, Expr, KernelLensError, Launch, Manifest, Tuning, fold, logger
from kl_trace._assemble import assemble
from kl_trace._capture.aliasing import require_real_copies
from kl_trace._capture.autotune import Tuned, exposed_constants, has_choices, key_size, more_points, nearer_to, tune
from kl_trace._capture.branches import Coverage, explore, first_trace
from kl_trace._capture.tracer import Failed, Path, Tracer
from kl_trace._compat.patches import WORLD
from kl_trace._example import Example
from kl_trace._ir.call import Call
from kl_trace._kernels.archs import choose_archs
from kl_trace._kernels.compiler import Compiler, triton_settings
from kl_trace._kernels.launch_group import ExampleUnusable, Family
from kl_trace._kernels.variants import TooManyVariants
from kl_trace._sizes.declare import declare
from kl_trace._verify.replay_check import check_launches

DYNAMIC_MAX = 4096


@dataclass(frozen=True)
class Traced:
    """`state_tensors` are the model's own tensors behind the signature's states.

    `on_target` says that the example is on a GPU that the kernels were compiled for.
    """

    manifest: Manifest
    example: Example
    state_tensors: list[torch.Tensor]
    on_target: bool


def trace(
    module: torch.nn.Module,
    inputs: Any,
    folder: Folder,
    *,
    name: str = "custom_model",
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    dynamic_max: int = DYNAMIC_MAX,
    arch: str | Sequence[str] | None = None,
    validate: bool = True,
) -> Traced:
    """Write the graph, its weights, the states and the kernels into `folder`."""
    example = Example(module, inputs, kwargs)
    declaration = declare(module, example, dynamic_shapes, dynamic_max)
    archs = choose_archs(arch, example.device)
    card = torch.cuda.get_device_properties(example.device) if example.device.type == "cuda" else None
    on_target = card is not None and 10 * card.major + card.minor in [one.number for one in archs]
    tracer = Tracer(example, declaration, Compiler(archs))
    with WORLD, triton_settings(), torch.inference_mode(False), torch.no_grad():
        coverage, families, tunings = _plan(tracer, on_target)
        require_real_copies(coverage, [family.written for family in families], tracer.symbols.expr)
        coverage.report()
        logger.info("Building the graph")
        made = assemble(tracer, coverage, families, folder)
        if validate and on_target:
            specs = {ordinal: spec for ordinal, (_, spec) in made.launches.items()}
            with torch.cuda.device(example.device):
                check_launches(tracer, coverage.paths[0], specs, folder, exposed_constants(coverage.paths[0]))
    places = coverage.paths[0].tape.launches
    device = f"{card.name}, {card.multi_processor_count} SMs" if card else f"{archs[0].name}, {archs[0].processors} SMs"
    manifest = Manifest(
        name=name,
        signature=made.signature,
        kernels=tuple({spec.op_type: spec for _, spec in made.launches.values()}.values()),
        launches=tuple(
            Launch(node, spec.op_type, places[at].origin, tuple(tunings[at]))
            for at, (node, spec) in made.launches.items()
        ),
        archs=tuple(one.name for one in archs),
        matmul_tf32=_uses_tf32(torch.backends.cuda.matmul, torch.backends.cuda.matmul),
        conv_tf32=_uses_tf32(torch.backends.cudnn, torch.backends.cudnn.conv),  # type: ignore[attr-defined]
        producer={"torch": str(torch.__version__), "triton": triton.__version__, "device": device},
    )
    return Traced(manifest, example, made.state_tensors, on_target)


def _uses_tf32(old_settings: Any, new_settings: Any) -> bool:
    try:
        return bool(old_settings.allow_tf32)
    except RuntimeError:  # PyTorch refuses the old question once the new setting is in use.
        return bool(new_settings.fp32_precision == "tf32")


def _plan(tracer: Tracer, on_target: bool) -> tuple[Coverage, list[Family], list[list[Tuning]]]:
    """Trace, tune and compile, again if that shows a size or a config to be impossible."""
    while True:
        logger.info("Tracing the model")
        path = first_trace(tracer, {})
        tuned = Tuned(path.point)
        if has_choices(path) and on_target:
            logger.info("Tuning at the example")
            tuned = tune(tracer, path, path.point)
            path = first_trace(tracer, tuned.configs)
        coverage = explore(tracer, path, tuned.configs)
        elsewhere = _tune_elsewhere(tracer, coverage) if on_target else []
        families, tunings = _families(coverage, tuned, elsewhere)
        try:
            _compile(tracer.compiler, coverage, list({id(family): family for family in families}.values()))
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
            if has_choices(path) and not on_target:
                logger.warning("With no target GPU to time them on, autotuned kernels take their first valid config.")
            return coverage, families, tunings


def _tune_elsewhere(tracer: Tracer, coverage: Coverage) -> list[tuple[Tuned, Path]]:
    first, found = coverage.paths[0], []
    for point in more_points(first, coverage.samples, coverage.mask):
        logger.info("Tuning at %s", point)
        try:
            tuned = tune(tracer, first, point)
            path = tracer.trace(point, tuned.configs)
        except (Failed, KernelLensError) as error:
            logger.warning("Tuning at %s failed, so the example's configs serve there: %s", point, error)
            continue
        if path.makes_graph_of(first):
            found.append((tuned, path))
    return found


def _families(
    coverage: Coverage, tuned: Tuned, elsewhere: list[tuple[Tuned, Path]]
) -> tuple[list[Family], list[list[Tuning]]]:
    """One family for each launch. Launches that are alike share theirs."""
    first, samples = coverage.paths[0], coverage.samples
    regions = [(coverage.region(path), path.tape.launches) for path in reversed(coverage.paths)]
    others = [
        (other, fold("and", [samples.residue(guard.holds, coverage.mask) for guard in path.guards]), path.tape.launches)
        for other, path in elsewhere
    ]
    shared: dict[Any, Family] = {}
    families, tunings = [], []
    for at, launch in enumerate(first.tape.launches):
        cases: list[tuple[Expr, Call]] = []
        tunings.append(tuned.records(launch.call))
        for other, valid, launches in others if (size := key_size(launch.call)) is not None else ():
            assert size is not None
            tunings[-1] += other.records(launches[at].call)
            if launches[at].call.key != launch.call.key:
                cases.append((fold("and", [valid, nearer_to(size, other.point, first.point)]), launches[at].call))
        alike: dict[str, tuple[list[Expr], Call]] = {}
        for region, launches in regions:
            where, _ = alike.pop(launches[at].call.key, ([], None))
            alike[launches[at].call.key] = ([*where, region], launches[at].call)
        cases += [(fold("or", where) if len(alike) > 1 else TRUE, call) for where, call in alike.values()]
        cases = [(where, call) for where, call in cases if where != FALSE]
        key = tuple((where, call.key) for where, call in cases)
        families.append(shared.setdefault(key, Family(launch.origin, cases)))
    return families, tunings


def _compile(compiler: Compiler, coverage: Coverage, families: list[Family]) -> None:
    for family in families:
        family.choose(compiler, coverage.samples, coverage.mask)
    compiler.compile(binding for family in families for _, binding in family.members)
    mask = coverage.mask
    for family in families:
        for needed, reason in family.settle(compiler, coverage.samples, mask):
            coverage.require(needed, f"{family.origin} ({reason})")
