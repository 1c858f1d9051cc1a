"""Finds out whether a compiled model is slower than its module, and where its time goes.

Whole calls are timed, each followed by a wait for the GPU, since that is what the user will compare. In doubt, the
model is not slower.
"""

from __future__ import annotations

import collections
import functools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kl_core import Bundle, HostRunner, Runner, format_sizes, logger
from kl_trace._compat.patches import Patches
from kl_trace._eager.clock import Clock, TimedLaunch
from kl_trace._eager.module import Eager
from kl_trace._interpreter.launches import EagerLaunches, known_launches
from kl_trace._onnx.outline import outline
from kl_trace._verify.compare import first_few

# A model is slower if its best call takes over `_RATIO` times eager's typical one, and `_MARGIN_US` longer too.
_RATIO = 1.15
_MARGIN_US = 50
# If a kernel that does nothing takes this long, it has waited for another process's work.
_BUSY_US = 300
_ROUNDS = 3
# Each round starts from the first state, and makes as many calls as the comparison has. More could overrun a cache.
_CALLS_PER_ROUND = 2
# A runner replays from its third call on.
_WARM_UP_CALLS = 2
# A message names at most this many parts of the model, and none that takes less than this share of a call.
_NAMED = 3
_SMALLEST_SHARE = 0.05
_FREE_OPERATORS = frozenset({"Identity", "Reshape", "Squeeze", "Unsqueeze"})


@dataclass
class Timings:
    """The µs of some calls of the bundle, of the module, and of a kernel that does nothing."""

    compiled: list[float] = field(default_factory=list)
    eager: list[float] = field(default_factory=list)
    empty: list[float] = field(default_factory=list)

    @property
    def is_slower(self) -> bool:
        """Whether the bundle is clearly slower, on a GPU that nothing else uses."""
        if sum(time_us > _BUSY_US for time_us in self.empty) > 1:  # A single one may be the host's own hiccup.
            return False
        eager_us = statistics.median(self.eager)
        return min(self.compiled) > max(_RATIO * eager_us, eager_us + _MARGIN_US)


def is_timed(runner: Runner) -> bool:
    """Whether `compile` times this runner against the module."""
    return not isinstance(runner.first_graph, HostRunner) and os.environ.get("KERNEL_LENS_CHECK_SPEED") != "0"


def slowness(bundle: Bundle, eager: Eager, backend: str, runner: Runner) -> str:
    """A warning if `runner` is slower than the module on the example, and else an empty text. It raises no error.

    The module and its inputs stay as they were. The runner's state does not.
    """
    label = bundle.manifest.label
    logger.info("Timing %s on %s against PyTorch", label, backend)
    try:
        race = _Race(bundle, eager, runner)
        timings = race.run()
        if not timings.is_slower:
            return ""
        compiled_us, eager_us = min(timings.compiled), statistics.median(timings.eager)
        sizes = eager.inputs.sizes
        where = f"at {format_sizes(sizes)}" if sizes else "on the example"
        heading = (
            f"{label} on {backend} is slower than PyTorch {where}: "
            f"a call takes {compiled_us:,.0f} µs, against {eager_us:,.0f} µs."
        )
        return "\n".join([heading, *_explain(bundle, runner, race.launches(), compiled_us)])
    except Exception as error:
        logger.warning("%s was not timed against PyTorch on %s: %s", label, backend, error)
        return ""


class _Race:
    """Calls a runner and the module in turn. Each call gets new copies of the example."""

    def __init__(self, bundle: Bundle, eager: Eager, runner: Runner) -> None:
        self._bundle = bundle
        self._eager = eager
        self._runner = runner
        self._clock = Clock(eager.inputs.device, on_gpu=not eager.interpreted)

    def run(self) -> Timings:
        """Time both. Most models are faster, and that ends it after one round."""
        for _ in range(_WARM_UP_CALLS):
            self._ready_runner()()
        timings = Timings()
        for _ in range(_ROUNDS):
            timings.eager += self._time_module()
            for _ in range(_CALLS_PER_ROUND):
                timings.compiled.append(_call_us(self._ready_runner(), self._clock))
                timings.empty.append(_call_us(functools.partial(self._clock.hold, 0), self._clock))
            if not timings.is_slower:
                break
        return timings

    def launches(self) -> list[TimedLaunch]:
        """The time of each launch in one run."""
        return self._clock.time_launches(self._runner, self._ready_runner, runs=1)

    def _arguments(self) -> tuple[Any, Any]:
        inputs = self._eager.inputs
        return inputs.arguments(inputs.at(inputs.sizes))

    def _ready_runner(self) -> Callable[[], object]:
        """Give the runner its first state, and return a call of it."""
        if self._bundle.manifest.signature.states:
            self._runner.reset_state()
        return functools.partial(self._runner.run, *self._arguments())

    def _time_module(self) -> list[float]:
        """Time one round of the module. Its autotuners take the bundle's configs, and do not tune."""
        eager = self._eager
        device, sizes = eager.inputs.device, eager.inputs.sizes
        times = []
        with torch.random.fork_rng([device] if device.type == "cuda" else []), eager.unwatched(sizes) as call:
            for _ in range(_CALLS_PER_ROUND):
                arguments = self._arguments()
                with Patches() as patches:
                    if not eager.interpreted:
                        EagerLaunches(known_launches(self._bundle, eager.arch, sizes), None, None).install(patches)
                    times.append(_call_us(functools.partial(call, *arguments), self._clock))
        return times


def _call_us(call: Callable[[], object], clock: Clock) -> float:
    clock.wait()
    start = time.perf_counter()
    call()
    clock.wait()
    return 1e6 * (time.perf_counter() - start)


@dataclass(frozen=True)
class _Part:
    """A part of a model that PyTorch runs in another way, with its time and what the user can do about it."""

    time_us: float
    description: str
    remedy: str


def _explain(bundle: Bundle, runner: Runner, launches: Sequence[TimedLaunch], call_us: float) -> list[str]:
    """Lines that name the slowest parts, and then give a remedy. The user's own kernels take eager's time."""
    parts = _generated_kernels(bundle, launches)
    if not bundle.later_stages:  # Their launches are not timed, so the rest of the call would include them.
        parts += _runtime_operators(bundle, call_us - 1000 * sum(timed.duration_ms for timed in launches))
    parts.sort(key=lambda part: -part.time_us)
    named = [part for part in parts[:_NAMED] if part.time_us >= _SMALLEST_SHARE * call_us]
    lines = [f"  {part.time_us:,.0f} µs in {part.description}" for part in named]
    if reason := getattr(runner, "why_not_replayed", None):
        lines.append(f"Its calls are not replayed from a CUDA graph: {reason}")
    lines.append(named[0].remedy if named else "No generated kernel or operator stands out. Try `kernel-lens bench`.")
    return lines


def _generated_kernels(bundle: Bundle, launches: Sequence[TimedLaunch]) -> list[_Part]:
    by_kernel: dict[str, list[TimedLaunch]] = collections.defaultdict(list)
    for timed in launches:
        if timed.launch.lines:
            by_kernel[timed.launch.op_type].append(timed)
    remedy = "Try optimize=False (--no-optimize), or other operators on those lines. Please report this with the model."
    parts = []
    for op_type, group in by_kernel.items():
        lines = list(dict.fromkeys(line for timed in group for line in timed.launch.lines))
        description = f"the generated kernel {bundle.manifest.kernel(op_type).name!r}, from {first_few(lines)}"
        parts.append(_Part(1000 * sum(timed.duration_ms for timed in group), description, remedy))
    return parts


def _runtime_operators(bundle: Bundle, time_us: float) -> list[_Part]:
    """One part for all the operators that the runtime runs itself, since only their total time is known."""
    first_lines: dict[str, str] = {}
    for row in outline(bundle):
        if row.kind == "operator" and row.title not in _FREE_OPERATORS:
            first_lines.setdefault(row.title, row.origin)
    if not first_lines:
        return []
    names = [f"{title} at {origin}" if origin else title for title, origin in first_lines.items()]
    if bundle.manifest.generated:
        remedy = "Write those lines with other operators, or as a Triton kernel. Please report this with the model."
    else:
        remedy = "Try optimize=True (--optimize), which generates kernels for them."
    return [_Part(time_us, f"the runtime's own operators: {first_few(names)}", remedy)]
