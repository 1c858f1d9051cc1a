"""Chooses each kernel's config, and which products the runtime's library should run instead.

On the target GPU the candidates are timed, and the times are cached. Elsewhere the first that compiles is taken.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from kl_core import TRUE, Expr, TraceError, Variant, cache_dir, logger, staging
from kl_trace._compat.versions import TRITON
from kl_trace._generate.index import stride_along
from kl_trace._generate.kernel import Bucket, GeneratedKernel
from kl_trace._generate.ops import Op
from kl_trace._generate.rewrite import walk
from kl_trace._generate.target import Target
from kl_trace._generate.templates.base import Point, TileConfig
from kl_trace._generate.templates.matmul import Matmul
from kl_trace._generate.templates.matmul_configs import FEW_ROWS
from kl_trace._generate.timing import Candidate, time_in_turn
from kl_trace._generate.values import Constant, Load, Local, TensorBuffer
from kl_trace._ir.call import KernelCall
from kl_trace._kernels.binding import Binding, bind_exactly
from kl_trace._kernels.compiler import Compiler, Unusable
from kl_trace._kernels.launch_group import variant_of
from kl_trace._kernels.launcher import Launcher
from kl_trace._kernels.source import digest

_LAUNCH_US = 1.5  # What a further kernel costs.
_BYTES_PER_US = 2.5e6  # The rate at which that kernel moves a product's result.
# With more rows than this and nothing to fuse, a library's product is as fast as ours.
_LIBRARY_ROWS = 512
# A bucket other than the example's is timed only if its largest buffer is at most `_GROWTH` times the example's, or has
# at most `_AFFORDABLE` elements.
_GROWTH = 16
_AFFORDABLE = 1 << 28


@dataclass(eq=False)
class _Choice:
    """The configs that could serve one bucket, the best first.

    `times` has the µs that were measured on the GPU, by each config's text. A kernel's buckets share one dict of
    `calls`, whose keys are a config and whether the bucket is wide.
    """

    kernel: GeneratedKernel
    bucket: Bucket
    configs: list[TileConfig]
    calls: dict[tuple[TileConfig, bool], KernelCall]
    times: dict[str, float] | None = None

    @property
    def timed(self) -> list[TileConfig]:
        return [config for config in self.configs if config.timed]

    def call(self, config: TileConfig) -> KernelCall:
        key = (config, self.bucket.wide)
        if key not in self.calls:
            self.calls[key] = self.kernel.call(config, self.bucket)
        return self.calls[key]


class Tuner:
    """Chooses the configs of generated kernels on one arch: by timing them, or else by a rule.

    `target` has only that arch. `timed` says that the example's device is such a GPU, so that timing is possible.
    """

    def __init__(self, target: Target, compiler: Compiler, *, timed: bool) -> None:
        self._target = target
        self._compiler = compiler
        self._timed = timed and os.environ.get("KERNEL_LENS_TUNE") != "0"
        self._choices: dict[str, list[_Choice]] = {}
        self._keys: dict[GeneratedKernel, str] = {}
        self._variants: dict[str, Variant] = {}
        self._files: dict[str, bytes] = {}

    def left_to_library(self, kernels: Sequence[GeneratedKernel]) -> set[int]:
        """The positions on the tape of the products that are faster in the runtime's library."""
        products = [kernel.on(self._target) for kernel in kernels if _products(kernel)]
        bare = {kernel for kernel in products if self._is_bare(kernel)}
        contested = [kernel for kernel in products if self._timed and kernel not in bare]
        self._prepare(contested)
        self._time(map(self._example_choice, contested))
        left = set()
        for kernel in products:
            times = self._example_choice(kernel).times if kernel in contested else None
            if times:
                theirs = times["library"] + _LAUNCH_US * len(kernel.parts) + self._epilogue_us(kernel)
                slower = theirs < min((time for name, time in times.items() if name != "library"), default=math.inf)
            else:
                slower = kernel in bare or (self._rows(kernel) > FEW_ROWS and self._gains_nothing(kernel))
            if slower:
                left |= {product.position for product in _products(kernel)}
        return left

    def cases(self, kernels: Sequence[GeneratedKernel]) -> list[list[tuple[Expr, KernelCall]]]:
        """For each kernel, its calls, each with a condition. The first call whose condition holds is the right one."""
        kernels = [kernel.on(self._target) for kernel in kernels]
        self._prepare(kernels)
        pending = [choice for key in dict.fromkeys(self._keys[k] for k in kernels) for choice in self._choices[key]]
        self._time(pending)
        while pending:
            self._compiler.compile(self._binding(choice, choice.configs[0]) for choice in pending)
            failed = []
            for choice in pending:
                why = self._failure(choice, choice.configs[0])
                if why is None:
                    continue
                del choice.configs[0]
                if not choice.configs:
                    raise TraceError(
                        f"The generated kernel {choice.kernel.name!r} does not compile: {why}",
                        "Please report this with the model. Meanwhile, use optimize=False (--no-optimize).",
                    ) from why.__cause__
                failed.append(choice)
            pending = failed
        return [_merged_cases(self._choices[self._keys[kernel]]) for kernel in kernels]

    def _rows(self, kernel: GeneratedKernel) -> int:
        return self._target.example(kernel.parts[0].template.axes[1].size)

    def _is_bare(self, kernel: GeneratedKernel) -> bool:
        """Whether the kernel is one large product with nothing fused, which the library runs as fast."""
        return len(kernel.parts) == 1 and self._rows(kernel) > _LIBRARY_ROWS and self._gains_nothing(kernel)

    def _gains_nothing(self, kernel: GeneratedKernel) -> bool:
        """Whether the library would do the same. It fuses nothing, and has no tensor cores for exact float32."""
        return _products(kernel)[0].tiles[0].dtype != torch.float32 and not self._epilogue_us(kernel)

    def _epilogue_us(self, kernel: GeneratedKernel) -> float:
        """What the work on the products would take if it were not fused with them."""
        total = 0.0
        for part in kernel.parts:
            values = walk(value for store in part.stores for value in store.values)
            store = part.stores[0]
            batch, row, column = part.template.axes
            strides = [stride_along(store.position, axis) for axis in (row, column) if axis.size != 1]
            dense = len(part.stores) == 1 and strides in ([column.size, 1], [1])
            keeps_type = store.value.dtype == part.template.tiles[0].dtype
            only_casts = all(isinstance(value, (Local, Constant)) or value.applies(Op.CAST) for value in values)
            if not (dense and keeps_type and only_casts):
                # A separate kernel would read and write each result, at about two bytes each.
                total += 2 * self._target.example(batch.size * row.size * column.size) * 2 / _BYTES_PER_US
        return total + _LAUNCH_US if total else 0.0

    def _example_choice(self, kernel: GeneratedKernel) -> _Choice:
        example = self._target.samples.point(0)
        return next(choice for choice in self._choices[self._keys[kernel]] if choice.bucket.point == example)

    def _prepare(self, kernels: Sequence[GeneratedKernel]) -> None:
        """Give each new kernel a choice for each bucket. Kernels with equal source, arguments and shapes share them."""
        for kernel in kernels:
            if kernel in self._keys:
                continue
            first_bucket, *others = kernel.buckets()
            first = _Choice(kernel, first_bucket, kernel.configs(first_bucket), {})
            shapes = [(buffer.dtype, buffer.memory_shape) for buffer in kernel.buffers]
            key = self._keys[kernel] = repr((first.call(first.configs[0]).key, shapes))
            if key not in self._choices:
                later = [_Choice(kernel, bucket, kernel.configs(bucket), first.calls) for bucket in others]
                self._choices[key] = [first, *later]

    def _is_worth_timing(self, choice: _Choice) -> bool:
        if not self._timed or choice.times is not None:
            return False
        if choice is self._example_choice(choice.kernel):
            rivals = len(choice.timed)
            if _products(choice.kernel):
                rivals += 1  # The library.
            return rivals > 1
        template = choice.kernel.parts[0].template
        if not template.timed_in_each_bucket or choice.bucket.wide or len(choice.timed) < 2:
            return False
        in_example = self._largest_buffer(self._example_choice(choice.kernel))
        return self._largest_buffer(choice) <= max(_GROWTH * in_example, _AFFORDABLE)

    def _largest_buffer(self, choice: _Choice) -> int:
        return max(self._target.at(buffer.size, choice.bucket.point) for buffer in choice.kernel.buffers)

    def _binding(self, choice: _Choice, config: TileConfig) -> Binding:
        return bind_exactly(choice.call(config), self._target.archs[0], choice.bucket.point)

    def _failure(self, choice: _Choice, config: TileConfig) -> Unusable | None:
        """Why the config does not compile, if it does not."""
        result = self._compiler.result(self._binding(choice, config))
        return result if isinstance(result, Unusable) else None

    def _file(self, choice: _Choice) -> Path:
        """The file in which the choice's times are cached."""
        host = torch.cuda.get_device_name(self._target.device), TRITON.version
        calls = [choice.call(config).key for config in choice.timed]
        with_library = choice is self._example_choice(choice.kernel)
        name = digest(repr((host, self._keys[choice.kernel], choice.bucket.point, calls, with_library)))
        return cache_dir() / "tuning" / f"{name}.json"

    def _time(self, offered: Iterable[_Choice]) -> None:
        """Sort the configs of each choice that is worth timing, and has not been timed yet."""
        choices = list(filter(self._is_worth_timing, dict.fromkeys(offered)))
        for choice in choices:
            with contextlib.suppress(OSError, ValueError):
                choice.times = json.loads(self._file(choice).read_text())
        missing = [choice for choice in choices if choice.times is None]
        self._compiler.compile(self._binding(choice, config) for choice in missing for config in choice.timed)
        for choice in missing:
            try:
                with torch.cuda.device(self._target.device):
                    choice.times = self._measure(choice)
            except torch.OutOfMemoryError:
                logger.warning(
                    "There is no memory to time the generated kernel %s, so it is not tuned and may be slow. "
                    "Free GPU memory, and compile again.",
                    choice.kernel.name,
                )
                choice.times = {}
                continue
            with staging() as folder:
                (folder / "times").write_text(json.dumps(choice.times))
                self._file(choice).parent.mkdir(exist_ok=True)
                (folder / "times").replace(self._file(choice))
        if missing:
            torch.cuda.empty_cache()  # Torch would keep the samples of every size, and the runtimes cannot use that.
        for choice in choices:
            logger.info("Timed the configs of the generated kernel %s, in µs: %s", choice.kernel.name, choice.times)
            choice.configs.sort(key=lambda config, times=choice.times or {}: times.get(str(config), math.inf))  # type: ignore[misc]

    def _measure(self, choice: _Choice) -> dict[str, float]:
        """Time the choice's configs on the GPU, and at the example's sizes the library's products too."""
        kernel = choice.kernel
        device = self._target.device
        point = choice.bucket.point
        noise = torch.Generator(device).manual_seed(0)
        tensors = [self._sample(buffer, point, noise) for buffer in kernel.buffers]
        inputs = [t for t, b in zip(tensors, kernel.buffers, strict=True) if b.data is None and b in kernel.reads]
        candidates: dict[str, Candidate] = {}
        with contextlib.closing(Launcher(self._files.__getitem__, device, point)) as launcher:
            for config in choice.timed:
                if self._failure(choice, config):
                    continue
                binding = self._binding(choice, config)
                launch = launcher.prepare(self._variant(binding), [tensor.data_ptr() for tensor in tensors])
                candidates[str(config)] = Candidate(launch, inputs)
            if choice is self._example_choice(kernel) and (products := _products(kernel)):
                candidates["library"] = self._library(products, noise)
            return time_in_turn(candidates, device)

    def _variant(self, binding: Binding) -> Variant:
        key = binding.call.key + binding.key
        if key not in self._variants:
            self._variants[key] = variant_of(self._compiler, TRUE, binding, self._files)
        return self._variants[key]

    def _sample(self, buffer: TensorBuffer, point: Point, noise: torch.Generator) -> torch.Tensor:
        """A tensor that stands for `buffer` while a kernel is timed."""
        count = max(self._target.at(buffer.size, point), 1)
        tensor = torch.empty(count, dtype=buffer.dtype, device=self._target.device)
        if buffer.dtype.is_floating_point and buffer.dtype.itemsize > 1:
            return tensor.normal_(generator=noise)
        if buffer.ascends:
            return tensor.copy_(torch.arange(1, len(tensor) + 1) * buffer.typical // len(tensor))
        if buffer.data is not None and buffer.data.is_contiguous() and buffer.data.numel() == count:
            return buffer.data.to(self._target.device)
        if buffer.dtype.is_floating_point:  # A product of zeros would draw less power, and so run faster.
            return tensor.copy_(torch.randn(count, generator=noise, dtype=torch.float16, device=tensor.device))
        return tensor.fill_(buffer.typical)

    def _library(self, products: Sequence[Matmul], noise: torch.Generator) -> Candidate:
        """The same products in cuBLAS, which is what the runtimes call."""

        def operand(product: Matmul, side: int) -> torch.Tensor:
            site = product.tiles[side]
            batch, row, column = product.axes
            axes = (row, product.depth) if side == 0 else (product.depth, column)
            flipped = isinstance(site, Load) and stride_along(site.position, axes[1]) != 1
            shape = [self._target.example(axis.size) for axis in (batch, *(axes[::-1] if flipped else axes))]
            tensor = torch.randn(shape, generator=noise, dtype=site.dtype, device=self._target.device)
            return (tensor.mT if flipped else tensor).squeeze(0)

        left = operand(products[0], 0)
        rights = [operand(product, 1) for product in products]
        return Candidate(lambda: [left @ right for right in rights], [left])


def _products(kernel: GeneratedKernel) -> list[Matmul]:
    """The kernel's products that the runtime's library could run instead."""
    return [part.template for part in kernel.parts if isinstance(part.template, Matmul)]


def _merged_cases(choices: Sequence[_Choice]) -> list[tuple[Expr, KernelCall]]:
    """A case for each bucket. Neighbours that chose the same call become one case, with the condition of the last."""
    cases: list[tuple[Expr, KernelCall]] = []
    for choice in choices:
        call = choice.call(choice.configs[0])
        if cases and cases[-1][1] is call:
            del cases[-1]
        cases.append((choice.kernel.guard(choice.bucket), call))
    return cases
