"""From a module to the backend-neutral part of a bundle."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path as Folder
from typing import Any, Literal

import torch
import triton

from kl_core import Expr, Manifest, TraceError, UsageError, logger
from kl_trace._assemble import Assembled, assemble
from kl_trace._capture.aliasing import require_real_copies
from kl_trace._capture.autotune import exposed_constants
from kl_trace._capture.tracer import Tracer
from kl_trace._compat.patches import WORLD
from kl_trace._example import Example
from kl_trace._generate.sizes import at_most
from kl_trace._generate.target import Target
from kl_trace._generate.tuning import Tuner
from kl_trace._ir.indices import unproved_indices
from kl_trace._ir.tape import Operation, Tape, writes
from kl_trace._kernels.archs import choose_archs
from kl_trace._kernels.compiler import Compiler, triton_settings
from kl_trace._kernels.pdl import overlap_is_on
from kl_trace._launches import Plan, compile_launches, plan_launches
from kl_trace._passes.generate import Generator, schedule
from kl_trace._passes.order import run_passes
from kl_trace._sizes.declare import declare
from kl_trace._sizes.symbols import Size, size_of
from kl_trace._verify.replay_check import check_launches
from kl_trace._verify.retrace import weights_digest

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
    optimize: bool | Literal["auto"] = "auto",
) -> Traced:
    """Write the graph, its weights, the states and the kernels into `folder`."""
    if not (isinstance(optimize, bool) or (isinstance(optimize, str) and optimize == "auto")):
        raise UsageError(f"optimize={optimize!r} is unknown.", 'Use "auto", True or False.')
    example = Example(module, inputs, kwargs)
    declaration = declare(module, example, dynamic_shapes, dynamic_max)
    archs = choose_archs(arch, example.device)
    card = torch.cuda.get_device_properties(example.device) if example.device.type == "cuda" else None
    on_target = card is not None and 10 * card.major + card.minor in [one.number for one in archs]
    tracer = Tracer(example, declaration, Compiler(archs), generates=bool(optimize))
    with WORLD, triton_settings(), torch.inference_mode(False), torch.no_grad():
        plan = plan_launches(tracer, on_target)
        path = plan.coverage.paths[0]
        made = None
        if optimize == "auto" and not path.tape.launches:
            made = _plain_graph(tracer, plan, Tracer(example, declaration, tracer.compiler, generates=False), folder)
        made = made or _build(tracer, plan, folder, on_target=on_target)
        ours = {at: launch for at, (launch, _) in made.launches.items() if at not in plan.groups}
        if validate and on_target:
            specs = {at: spec for at, (_, spec) in made.launches.items() if at not in ours}
            with torch.cuda.device(example.device):
                check_launches(tracer, path, specs, folder, exposed_constants(path))
        weights = {"weights": weights_digest(path.tape)} if ours else {}
    device = f"{card.name}, {card.multi_processor_count} SMs" if card else f"{archs[0].name}, {archs[0].processors} SMs"
    manifest = Manifest(
        name=name,
        signature=made.signature,
        kernels=tuple({spec.op_type: spec for _, spec in made.launches.values()}.values()),
        launches=tuple(
            replace(launch, tunings=tuple(plan.tunings[at]))
            for at, (launch, _) in made.launches.items()
            if at not in ours
        ),
        generated=tuple(ours.values()),
        index_checks=made.index_checks,
        archs=tuple(one.name for one in archs),
        matmul_tf32=_uses_tf32(torch.backends.cuda.matmul, torch.backends.cuda.matmul),
        conv_tf32=_conv_tf32(),
        producer={"torch": str(torch.__version__), "triton": triton.__version__, "device": device, **weights},
    )
    return Traced(manifest, example, made.state_tensors, on_target)


def _build(tracer: Tracer, plan: Plan, folder: Folder, *, on_target: bool, gpu_only: bool = False) -> Assembled:
    coverage, tape = plan.coverage, plan.coverage.paths[0].tape
    by_kernels = {storage for launch in tape.launches for storage in writes(launch)}
    for storage in coverage.paths[0].frozen.keys() & (tape.states() | by_kernels):
        raise coverage.paths[0].frozen[storage]
    require_real_copies(coverage, tracer.symbols.expr)
    generator = None
    if tracer.generates:
        logger.info("Generating kernels")
        target = _target(tracer, plan)
        generator = Generator(target, Tuner(target, tracer.compiler, timed=on_target), len(plan.groups))
    tape = run_passes(tape, generator, functools.partial(_at_most, tracer, plan))
    if gpu_only:
        _require_proved_indices(tape)
    generated = compile_launches(tracer.compiler, coverage, [one for one in tape.launches if one.id not in plan.groups])
    logger.info("Building the graph")
    made = assemble(tracer, coverage, tape, plan.groups | generated, folder, gpu_only=gpu_only)
    coverage.report()
    return made


def _at_most(tracer: Tracer, plan: Plan, first: Size, second: Size) -> bool:
    if at_most(first, second):
        return True
    test = Expr.call("le", tracer.symbols.expr(size_of(first)), tracer.symbols.expr(size_of(second)))
    return plan.coverage.holds(test, "the range of an index")


def _require_proved_indices(tape: Tape) -> None:
    for event in tape.events:
        if isinstance(event, Operation) and unproved_indices(event):
            raise TraceError(
                f"The code at {event.origin} may get an index out of range, which a plain graph cannot report.",
                "Let it be generated.",
            )


def _plain_graph(tracer: Tracer, plan: Plan, plain: Tracer, folder: Folder) -> Assembled | None:
    """A model that launches nothing needs no plugin, if the runtime's own operators serve it."""
    try:
        made = _build(plain, plan_launches(plain, on_target=False), folder, on_target=False, gpu_only=True)
    except TraceError as error:
        logger.info("%s So the model gets generated kernels.", error.cause)
        return None
    if logger.isEnabledFor(logging.INFO):
        tape = plan.coverage.paths[0].tape
        logger.info(
            "The model launches no kernel, so it keeps a plain graph that needs no plugin. "
            "optimize=True would run its %d operators as %d kernels.",
            sum(isinstance(event, Operation) for event in tape.events),
            len(schedule(run_passes(tape, None), _target(tracer, plan)).items),
        )
    return made


def _target(tracer: Tracer, plan: Plan) -> Target:
    coverage, archs, device = plan.coverage, tracer.compiler.archs, tracer.example.device
    return Target(
        archs=archs,
        device=device,
        samples=coverage.samples,
        supported=coverage.mask,
        expr=tracer.symbols.expr,
        holds=lambda test: coverage.holds(test, "a generated kernel"),
        overlap=overlap_is_on() and all(arch.number >= 90 for arch in archs),
        conv_tf32=device.type == "cuda" and _conv_tf32(),
    )


def _conv_tf32() -> bool:
    return _uses_tf32(torch.backends.cudnn, torch.backends.cudnn.conv)  # type: ignore[attr-defined]


def _uses_tf32(old_settings: Any, new_settings: Any) -> bool:
    try:
        return bool(old_settings.allow_tf32)
    except RuntimeError:  # PyTorch refuses the old question once the new setting is in use.
        return bool(new_settings.fp32_precision == "tf32")
