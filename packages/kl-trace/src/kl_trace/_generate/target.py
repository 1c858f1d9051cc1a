"""What the generator knows about the GPUs and the sizes that it writes kernels for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from kl_core import Expr
from kl_trace._kernels.archs import Arch
from kl_trace._sizes.points import Array, Samples
from kl_trace._sizes.symbols import Size


@dataclass(frozen=True)
class Target:
    """The GPUs and the sizes that generated kernels must serve.

    `holds` says whether something is true at all sizes, and makes sure that it stays so. `device` is where the example
    is. Launches may start early if they `overlap`.
    """

    archs: Sequence[Arch]
    device: torch.device
    samples: Samples
    supported: Array
    expr: Callable[[Size], Expr]
    holds: Callable[[Expr], bool]
    overlap: bool
    conv_tf32: bool

    @property
    def processors(self) -> int:
        return self.archs[0].processors

    @property
    def oldest(self) -> int:
        """The lowest compute capability, such as 90."""
        return min(arch.number for arch in self.archs)

    @property
    def shared_bytes(self) -> int:
        return min(arch.shared_bytes for arch in self.archs)

    def example(self, size: Size) -> int:
        return size if isinstance(size, int) else int(self.samples.values(self.expr(size))[0])

    def largest(self, size: Size) -> int:
        """Among the samples. Only `holds` makes a bound of it."""
        return size if isinstance(size, int) else int(self.samples.values(self.expr(size))[self.supported].max())

    def same(self, first: Size, second: Size) -> bool:
        if first == second or self.example(first) != self.example(second):
            return bool(first == second)
        return self.holds(Expr.call("eq", self.expr(first), self.expr(second)))

    def point_where(self, test: Expr) -> dict[str, int] | None:
        """The supported sizes nearest to the example at which `test` holds, if there are any."""
        region = self.supported & self.samples.where(test)
        if not region.any():
            return None
        return self.samples.point(0) if region[0] else self.samples.nearest(region, self.samples.point(0))
