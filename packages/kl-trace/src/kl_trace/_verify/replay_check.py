"""Replays each launch of an eager run from its spec alone, through cuda-python, and compares the bits."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kl_core import (
    DTYPES,
    KernelSpec,
    ValidationError,
    kernel_file,
    logger,
    shape_at,
)
from kl_trace._capture.intercept import bind_arguments
from kl_trace._capture.real_runs import preserved, run_at
from kl_trace._capture.stand_ins import tensor_behind
from kl_trace._capture.tracer import ExecutionPath, Tracer
from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._compat.triton_api import JITFunction, TensorDescriptor
from kl_trace._ir.call import KernelCall, Varying, map_arguments
from kl_trace._kernels.launcher import Launcher
from kl_trace._origin import origin_of

_REPORT = "Please report this with the model. validate=False skips the check."


def check_launches(
    tracer: Tracer, path: ExecutionPath, specs: Mapping[int, KernelSpec], folder: Path, exposed: Sequence[torch.Tensor]
) -> None:
    """Raise unless each launch, made from its spec, writes what Triton's own launch does.

    `specs` are by position among the launches of `path`.
    """
    example, launches = tracer.example, path.tape.launches
    launcher = Launcher(lambda name: (folder / name).read_bytes(), example.device, path.point)
    seen, tuning = 0, 0

    def bench(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        nonlocal tuning
        tuning += 1
        try:
            return original(*args, **kwargs)
        finally:
            tuning -= 1

    def run(original: Callable[..., Any], kernel: JITFunction, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal seen
        if kwargs["warmup"] or tuning:
            return original(kernel, *args, **kwargs)
        at, seen = seen, seen + 1
        arguments = bind_arguments(kernel, args, kwargs)
        storages = _storages(arguments)
        if at not in specs or not _is_same(launches[at].call, kernel, arguments, storages, specs[at], path.point):
            logger.info("Launch %d (%s) has no counterpart to replay", at, kernel.__name__)
            return original(kernel, *args, **kwargs)
        spec = specs[at]
        copies = [s if b.writes is None else s.clone() for s, b in zip(storages, spec.buffers, strict=False)]
        result = original(kernel, *args, **kwargs)
        variant = spec.select(launcher.arch, path.point)
        assert variant is not None
        launcher.prepare(variant, [copy.data_ptr() for copy in copies])()
        unordered = "atomic_" in (folder / kernel_file(variant.binary.digest, "ttir")).read_text()
        for buffer, ours, theirs in zip(spec.buffers, copies, storages, strict=False):
            if buffer.writes is not None and not _agree(ours, theirs, buffer.dtype, unordered):
                raise ValidationError(
                    f"Launch {at}, of kernel {spec.name!r} at {launches[at].origin}, writes other values to "
                    f"{buffer.name} when it is made from its spec than when Triton makes it.",
                    f"Check the kernel for a race or a read past its tensors. If it has neither: {_REPORT}",
                )
        return result

    with preserved(example.module, exposed), Patches() as patches:
        patches.callback(launcher.close)
        patches.wrap(targets.LAUNCH, run)
        patches.wrap(targets.TIME_CONFIG, bench)
        try:
            run_at(example, [tensor.shape for tensor in example.tensors])
            torch.cuda.synchronize()
        except ValidationError:
            raise
        except Exception as error:
            raise ValidationError(
                f"Replaying the launches failed at {origin_of(error)} with {type(error).__name__}: {error}",
                f"Check that the model runs in PyTorch on this example. If it does: {_REPORT}",
            ) from error


def _storages(arguments: dict[str, Any]) -> list[torch.Tensor]:
    """The bytes of each storage that a launch is given, in the tracer's order."""
    found: dict[int, torch.Tensor] = {}

    def visit(value: Any) -> None:
        value = value.base if isinstance(value, TensorDescriptor) else value
        if hasattr(value, "data_ptr") and (tensor := tensor_behind(value)).numel():
            memory = tensor.untyped_storage()
            found.setdefault(memory.data_ptr(), tensor.new_empty(0, dtype=torch.uint8).set_(memory))

    map_arguments(arguments, visit)
    return list(found.values())


def _is_same(
    call: KernelCall,
    kernel: JITFunction,
    arguments: dict[str, Any],
    storages: list[torch.Tensor],
    spec: KernelSpec,
    point: dict[str, int],
) -> bool:
    """A real operator may lay out its result otherwise than the traced one, and then the strides differ."""
    sizes = [DTYPES[b.dtype].itemsize * int(np.prod(shape_at(b.shape, point))) for b in spec.buffers]
    if kernel is not call.kernel or sizes[: len(storages)] != [storage.numel() for storage in storages]:
        return False
    traced = map_arguments(call.arguments, lambda v: v.value.evaluate(point) if isinstance(v, Varying) else v)
    return all(
        arguments[p.name] == traced[p.name] for p in kernel.params if not p.is_constexpr and type(traced[p.name]) is int
    )


def _agree(ours: torch.Tensor, theirs: torch.Tensor, dtype: str, unordered: bool) -> bool:
    if torch.equal(ours, theirs) or (unordered and not DTYPES[dtype].is_float):
        return True  # Integer atomics hand out slots in any order, so such results cannot be compared.
    if not unordered:
        return False
    left, right = (bits.view(getattr(torch, dtype)).double().nan_to_num(0, 0, 0) for bits in (ours, theirs))
    return bool((left - right).abs().max() <= 64 * torch.finfo(getattr(torch, dtype)).eps * right.abs().max())
