"""`verify`: each backend against the module, across the declared range."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kernel_lens._verify.compare import Check, compare, format_sizes
from kernel_lens._verify.points import across_range, largest_tensor
from kl_core import (
    BackendError,
    Bundle,
    CudaRunner,
    HostRunner,
    LoadedModel,
    Runner,
    UsageError,
    ValidationError,
    logger,
)

# In the largest tensor. The interpreter takes about a second for a million.
_MAX_ELEMENTS, _MAX_INTERPRETED = 1 << 27, 1 << 20
# On a GPU these are two plain runs, the second with a capture, and a replay.
_GPU_RUNS = 3


@dataclass(frozen=True)
class Verification:
    """It is `ok` if nothing differs and every backend was compared somewhere."""

    name: str
    checks: tuple[Check, ...]

    @property
    def ok(self) -> bool:
        return self._problem() is None

    def require(self, remedy: str = "Check that this is the compiled module, with the same weights.") -> None:
        """Raise a `ValidationError` unless it is `ok`."""
        if (problem := self._problem()) is not None:
            suspects = "If the kernel has no race and stays inside its tensors, please report this."
            differs = any(check.status == "differs" for check in self.checks)
            raise ValidationError(
                problem, f"{remedy} {suspects}" if differs else "Pass real inputs that fit in memory."
            )

    def _problem(self) -> str | None:
        for check in self.checks:
            if check.status == "differs":
                return f"{self.name!r} on {check.backend} differs from PyTorch at {check.where}. {check.detail}"
        compared = {check.backend for check in self.checks if check.status == "agrees"}
        for check in self.checks:
            if check.backend not in compared:
                return f"{self.name!r} could not be compared on {check.backend}. {check.detail}"
        return None

    def __str__(self) -> str:
        return "\n".join(f"{c.backend} at {c.where}: {c.status}. {c.detail}".rstrip() for c in self.checks)


def device_for(runners: Mapping[str, Runner], model: Any, inputs: Any) -> Any:
    """The torch device on which the module and these runners get their inputs."""
    from kl_trace import choose_device

    on_gpu = [name for name, runner in runners.items() if isinstance(runner, CudaRunner)]
    device = choose_device(model, inputs, prefer_gpu=bool(on_gpu))
    if on_gpu and device.type != "cuda":
        raise UsageError(
            f"The backend {on_gpu[0]!r} runs on a GPU, and the module or its inputs are on the CPU.",
            "Move both to the GPU, with a CUDA build of torch.",
        )
    return device


def verify(
    bundle: Bundle,
    model: Any,
    given: Any,
    kwargs: Mapping[str, Any] | None,
    backends: Sequence[str],
    whole_range: bool,
    max_elements: int | None,
) -> Verification:
    from kl_trace import Eager, Inputs

    if model is None or not backends:
        raise UsageError("verify needs a module and a backend.", "Pass the module, and leave backends= out.")
    manifest, checks = bundle.manifest, []
    # Runners of its own leave the caller's state and memory as they are.
    with contextlib.closing(LoadedModel(bundle)) as loaded:
        try:
            runners = {name: loaded.runner(name) for name in backends}
        except BackendError as error:
            others = " Or name the backends to compare." * (len(backends) > 1)
            raise BackendError(error.cause, error.remedy + others) from error.__cause__
        device = device_for(runners, model, (given, kwargs))
        inputs = Inputs(manifest, device, given, kwargs)
        for on_host in (False, True):
            group = {name: runner for name, runner in runners.items() if isinstance(runner, HostRunner) == on_host}
            if not group:
                continue
            eager = Eager(model, bundle, inputs, interpreted=on_host)
            limit = max_elements or (_MAX_INTERPRETED if eager.interpreted else _MAX_ELEMENTS)
            limit = int(max(limit, largest_tensor(manifest, inputs.sizes)))
            for sizes in across_range(manifest, inputs.sizes, limit) if whole_range else [inputs.sizes]:
                if (elements := largest_tensor(manifest, sizes)) > limit:
                    reason = f"A tensor has {elements} elements, and max_elements is {limit}."
                    checks += [Check(name, sizes, "skipped", reason) for name in group]
                    continue
                logger.info("Comparing %s with PyTorch at %s", ", ".join(group), format_sizes(sizes))
                checks += compare(eager, group, sizes, 1 if eager.interpreted else _GPU_RUNS)
    return Verification(manifest.name, tuple(checks))
