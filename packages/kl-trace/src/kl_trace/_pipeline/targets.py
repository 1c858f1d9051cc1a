"""What the passes are told about the GPUs and the sizes that one graph is for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kl_core import Expr
from kl_trace._compat.torch_api import real_tensors
from kl_trace._explore.branches import Branch
from kl_trace._generate.kernel import GeneratedKernel
from kl_trace._generate.target import Target
from kl_trace._generate.tuning import Tuner
from kl_trace._ir.call import KernelCall
from kl_trace._ir.operators import Goal
from kl_trace._ir.tape import Tape
from kl_trace._kernels.archs import TENSOR_CORES, arch_of
from kl_trace._kernels.compiler import Compiler
from kl_trace._kernels.pdl import overlap_is_on
from kl_trace._onnx.aten import can_lower
from kl_trace._passes.decompose import decompose_operators
from kl_trace._passes.order import with_options
from kl_trace._sizes.shape_env import Guard, SizeEnv


def goal_of(compiler: Compiler, *, generates: bool) -> Goal:
    """What operators are decomposed for, in a graph that runs on all of the compiler's archs."""
    return Goal(generates, min(arch.number for arch in compiler.archs), can_lower)


def decomposing(branch: Branch, *, generates: bool, require: Callable[[Guard], None]) -> Callable[[Tape], Tape]:
    """The pass that decomposes the operators of a branch's tape."""
    tracer = branch.tracer
    env = SizeEnv(tracer.symbols, tracer.declaration, branch.example_path.point, exact=tracer.exact)
    goal = goal_of(tracer.compiler, generates=generates)
    return with_options(decompose_operators, env=env, goal=goal, require=require)


def target_of(branch: Branch) -> Target:
    """The generator's target for a branch.

    The schedule suits the example's GPU, or else the first arch that was named. An arch with no tensor cores comes
    before those, since the others get a graph of their own wherever that differs.
    """
    tracer = branch.tracer
    coverage = branch.coverage
    device = tracer.example.device
    present = arch_of(device)
    return Target(
        archs=sorted(tracer.compiler.archs, key=lambda arch: (arch.number >= TENSOR_CORES, arch.number != present)),
        device=device,
        samples=coverage.samples,
        supported=coverage.mask,
        expr=tracer.symbols.expr,
        holds=lambda test: coverage.holds(test, "a generated kernel"),
        limit=coverage.limit,
        allows_overlap=overlap_is_on(),
        conv_tf32=device.type == "cuda" and conv_tf32(),
        matmul_tf32=device.type == "cuda" and matmul_tf32(),
    )


class _UnfollowedTuner(Tuner):
    """A tuner whose work is not followed as work on weights. That would slow the host down while it times launches."""

    def left_to_library(self, kernels: Sequence[GeneratedKernel]) -> set[int]:
        with real_tensors():
            return super().left_to_library(kernels)

    def cases(self, kernels: Sequence[GeneratedKernel]) -> list[list[tuple[Expr, KernelCall]]]:
        with real_tensors():
            return super().cases(kernels)


def tuners_of(target: Target, branch: Branch) -> list[Tuner]:
    """A tuner for each arch of `target`. Only the one for the example's GPU can time its configs."""
    timed = arch_of(target.device) if branch.on_target else None
    compiler = branch.tracer.compiler
    return [_UnfollowedTuner(target.on(arch), compiler, timed=arch.number == timed) for arch in target.archs]


def matmul_tf32() -> bool:
    """Whether PyTorch lets float32 matmuls round their operands to TF32."""
    return _uses_tf32(torch.backends.cuda.matmul, torch.backends.cuda.matmul)


def conv_tf32() -> bool:
    """Whether PyTorch lets float32 convolutions round their operands to TF32."""
    return _uses_tf32(torch.backends.cudnn, torch.backends.cudnn.conv)  # type: ignore[attr-defined]


def _uses_tf32(old_settings: Any, new_settings: Any) -> bool:
    try:
        return bool(old_settings.allow_tf32)
    except RuntimeError:  # PyTorch refuses the old question once the new setting is in use.
        return bool(new_settings.fp32_precision == "tf32")
