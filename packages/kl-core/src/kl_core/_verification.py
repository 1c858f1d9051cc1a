"""The results of comparing a compiled model with its module.

`kl_trace` makes them. They are defined here so that importing them does not import torch.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from kl_core._errors import ValidationError
from kl_core._spec.manifest import FORWARD


@dataclass(frozen=True)
class Check:
    """The comparison of one backend with the module, at one set of sizes.

    `detail` says what differs, or why nothing was compared.

    `launch` is the number of the first launch that differs, if one does. For a bundle with generated kernels,
    `stage` says where a difference arose: in the "trace" of the module, or in the "optimiser" after it.
    """

    backend: str
    sizes: dict[str, int]
    status: Literal["agrees", "differs", "skipped"]
    detail: str = ""
    launch: int | None = None
    stage: Literal["trace", "optimiser"] | None = None
    method: str = FORWARD

    @property
    def where(self) -> str:
        """The sizes, and the method unless it is `forward`: "batch=2 of decode"."""
        sizes = format_sizes(self.sizes)
        if self.method == FORWARD:
            return sizes
        return f"{sizes} of {self.method}"


def format_sizes(sizes: Mapping[str, int]) -> str:
    """Dynamic sizes as messages show them, such as "batch=2, length=17"."""
    return ", ".join(f"{name}={size}" for name, size in sizes.items()) or "the example's shapes"


@dataclass(frozen=True)
class Verification:
    """The result of `verify`.

    It is `ok` if nothing differs and each method on every backend was compared somewhere.
    """

    name: str
    checks: tuple[Check, ...]

    @property
    def ok(self) -> bool:
        return self._problem() is None

    def require(self, remedy: str = "Check that this is the compiled module, with the same weights.") -> None:
        """Raise a `ValidationError` unless it is `ok`."""
        problem = self._problem()
        if problem is None:
            return
        if any(check.status == "differs" for check in self.checks):
            raise ValidationError(
                problem,
                f"{remedy} If your kernels have no race and stay inside their tensors, as compute-sanitizer can show, "
                "please report this.",
            )
        raise ValidationError(problem, "Pass real inputs that fit in memory.")

    def _problem(self) -> str | None:
        for check in self.checks:
            if check.status == "differs":
                return f"{self.name!r} on {check.backend} differs from PyTorch at {check.where}. {check.detail}"
        compared = {(check.method, check.backend) for check in self.checks if check.status == "agrees"}
        for check in self.checks:
            if (check.method, check.backend) not in compared:
                return f"{self.name!r} could not be compared on {check.backend}. {check.detail}"
        return None

    def __str__(self) -> str:
        lines = [f"{check.backend} at {check.where}: {check.status}. {check.detail}" for check in self.checks]
        return "\n".join(line.rstrip() for line in lines)
