"""What the generator knows about the GPUs and the sizes that it writes kernels for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from kl_core import TRUE, Expr, TraceError
from kl_trace._generate.bounds import Interval, interval
from kl_trace._kernels.archs import FLOAT8, Arch
from kl_trace._sizes.arithmetic import next_power_of_2
from kl_trace._sizes.points import Array, Samples
from kl_trace._sizes.symbols import Size


@dataclass(frozen=True)
class Target:
    """The GPUs and the sizes that generated kernels must serve.

    A schedule's target has all the archs that share it. Each kernel is then configured and written once for each of
    them, and sees the target that `on` gives.

    Attributes:
        archs: The GPUs. Where they differ in speed, the schedule suits the first.
        device: Where the example is.
        samples: Points in the declared range of sizes. The first is the example's.
        supported: Which of the samples the model supports.
        expr: Turns a size into an expression that a plugin can evaluate.
        holds: Says whether a test is true at all sizes, and makes sure that it stays so.
        limit: Gives up the sizes at which a test is false, in the name of a user's line.
        allows_overlap: Whether launches may overlap on the GPUs that can do that.
        conv_tf32: Whether float32 convolutions may round their operands to TF32.
        matmul_tf32: Whether float32 matmuls may.
    """

    archs: Sequence[Arch]
    device: torch.device
    samples: Samples
    supported: Array
    expr: Callable[[Size], Expr]
    holds: Callable[[Expr], bool]
    limit: Callable[[Expr, str], None]
    allows_overlap: bool
    conv_tf32: bool
    matmul_tf32: bool
    _points: dict[tuple[Expr, Size, int], dict[str, int] | None] = field(default_factory=dict, init=False)
    _verdicts: dict[tuple[Expr, Expr], bool] = field(default_factory=dict, init=False)
    _largest: dict[Size, int] = field(default_factory=dict, init=False)

    def on(self, arch: Arch) -> Target:
        """The same sizes on one of the GPUs."""
        return self if list(self.archs) == [arch] else replace(self, archs=[arch])

    @property
    def overlap(self) -> bool:
        """Whether a launch may start before the previous one has finished."""
        return self.allows_overlap and self.oldest >= 90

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

    def carrier(self, dtype: torch.dtype) -> torch.dtype:
        """The type in which a kernel holds `dtype`. That is a byte for the floats that Triton lacks on these GPUs."""
        is_missing = dtype == torch.float8_e8m0fnu or (dtype == torch.float8_e4m3fn and self.oldest < FLOAT8)
        return torch.uint8 if is_missing else dtype

    def example(self, size: Size) -> int:
        """The value of `size` for the example inputs."""
        return size if isinstance(size, int) else int(self.samples.values(self.expr(size))[0])

    def at(self, size: Size, point: Mapping[str, int]) -> int:
        """The value of `size` where the symbols have the values in `point`."""
        return size if isinstance(size, int) else self.expr(size).integer(point)

    def largest(self, size: Size) -> int:
        """The greatest value of `size` among the supported samples. It is no bound until `holds` confirms it."""
        if isinstance(size, int):
            return size
        if size not in self._largest:
            self._largest[size] = int(self.samples.values(self.expr(size))[self.supported].max())
        return self._largest[size]

    def ceiling(self, size: Size) -> int:
        """A power of 2 to bound `size` by. It has room to spare where samples may miss the edge of a condition."""
        largest = self.largest(size)
        if not (isinstance(size, int) or self.samples.exhaustive):
            largest = max(largest, min(largest * 3 // 2, int(self.samples.values(self.expr(size)).max())))
        return next_power_of_2(largest)

    def interval(self, size: Size) -> Interval:
        """Numbers between which `size` lies over the whole declared range. This is a proof, and needs no guard."""
        return (size, size) if isinstance(size, int) else interval(self.expr(size), self.samples.symbols)

    def holds_in(self, test: Expr, region: Expr) -> bool:
        """Whether `test` is true at the samples where `region` is. Whoever relies on it must guard it."""
        if test == TRUE:
            return True
        if (test, region) not in self._verdicts:
            self._verdicts[test, region] = self.samples.always(test, self.supported & self.samples.where(region))
        return self._verdicts[test, region]

    def require(self, test: Expr, origin: str) -> None:
        """Make a call fail at the sizes where `test` is false, in the name of the user's line `origin`."""
        if not self.samples.values(test)[0]:
            raise TraceError(
                f"The operator at {origin} cannot be shown to stay inside its tensors at the example's sizes.",
                "Check that the module runs on the example. If it does, please report this with the model.",
            )
        if not self.holds(test):
            self.limit(test, origin)

    def same(self, first: Size, second: Size) -> bool:
        """Whether two sizes are always equal."""
        if first == second:
            return True
        if self.example(first) != self.example(second):
            return False
        return self.holds(Expr.call("eq", self.expr(first), self.expr(second)))

    def point_where(self, test: Expr, size: Size, goal: int) -> dict[str, int] | None:
        """Supported sizes at which `test` holds, if any: the example's, or else those with `size` nearest to `goal`."""
        if (test, size, goal) not in self._points:
            region = self.supported & self.samples.where(test)
            point = None
            if region[0]:
                point = self.samples.point(0)
            elif region.any():
                distance = np.abs(self.samples.values(self.expr(size)) - goal)
                point = self.samples.nearest(region & (distance == distance[region].min()), self.samples.point(0))
            self._points[test, size, goal] = point
        return self._points[test, size, goal]
