"""Lets Triton's autotuners choose, in a real run on copies of the inputs, and notes what they chose."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from kl_core import Expr, TraceError, Tuning, fold
from kl_trace._capture.real_runs import preserved, run_at
from kl_trace._capture.tracer import ExecutionPath, Tracer
from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._compat.triton_api import Autotuner
from kl_trace._example.origin import origin_of
from kl_trace._ir.call import KernelCall, Varying
from kl_trace._ir.tape import Write
from kl_trace._kernels.autotuner import compile_configs_together
from kl_trace._sizes.points import Array, Samples

# A key that follows a size is tuned again at `_SPREAD` times smaller and larger than the example. Where the range ends
# before that, the nearest point serves if it is at least `_MIN_SPREAD` times away.
_SPREAD = 16
_MIN_SPREAD = 3


@dataclass
class Tuned:
    """What the autotuners chose at `point`. Both dicts are by a tuner and the ordinal of its call.

    `latencies` has the chosen config's, and then the first config's.
    """

    point: dict[str, int]
    configs: dict[tuple[Any, int], Any] = field(default_factory=dict)
    latencies: dict[tuple[Any, int], tuple[float | None, float | None]] = field(default_factory=dict)

    def records(self, call: KernelCall) -> list[Tuning]:
        return [
            Tuning(
                self.point,
                {n: str(v.value.evaluate(self.point) if isinstance(v, Varying) else v) for n, v in choice.key.items()},
                {name: str(value) for name, value in choice.config.all_kwargs().items()},
                *self.latencies.get((choice.tuner, choice.ordinal), (None, None)),
            )
            for choice in call.choices
        ]


def has_choices(path: ExecutionPath) -> bool:
    """Whether any launch has an autotuner with more than one config to choose from."""
    return any(choice.candidates > 1 for launch in path.tape.launches for choice in launch.call.choices)


def exposed_constants(path: ExecutionPath) -> list[torch.Tensor]:
    """The model's own tensors that a run may change."""
    storages = {storage for launch in path.tape.launches for storage in launch.storages}
    storages |= {event.target.storage for event in path.tape.events if isinstance(event, Write)}
    return [data for storage in storages if (data := path.tape.storages[storage].data) is not None]


def tune(tracer: Tracer, path: ExecutionPath, point: dict[str, int]) -> Tuned:
    """Run the model for real at the sizes `point`, and note what each call of an autotuner chose."""
    tuned = Tuned(point)
    example = tracer.example
    counts: collections.Counter[Any] = collections.Counter()
    running: list[Any] = []
    timed: dict[Any, Any] = {}

    def run(original: Callable[..., Any], tuner: Autotuner, *args: Any, **kwargs: Any) -> Any:
        if tuner in running:
            return original(tuner, *args, **kwargs)
        before = getattr(tuner, "configs_timings", None)
        running.append(tuner)
        try:
            result = original(tuner, *args, **kwargs)
        finally:
            running.pop()
        call = (tuner, counts[tuner])
        config = getattr(tuner, "best_config", None)
        counts[tuner] += 1
        arguments = {**dict(zip(tuner.arg_names, args, strict=False)), **kwargs}
        key = (tuner, repr([value for name, value in arguments.items() if name in tuner.keys]))
        timings = getattr(tuner, "configs_timings", None)
        if timings is not before or len(tuner.cache) == 1:
            timed[key] = timings
        timings = timed.get(key) or {}
        tuned.configs[call] = config
        tuned.latencies[call] = (_median(timings.get(config)), _median(next(iter(timings.values()), None)))
        return result

    with preserved(example.module, exposed_constants(path)), Patches() as patches, torch.cuda.device(example.device):
        for target in set(targets.tuner_runs()):
            patches.wrap(target, run)
        compile_configs_together(patches)
        try:
            run_at(example, tracer.declaration.at(point))
            torch.cuda.synchronize()
        except Exception as error:
            raise TraceError(
                f"Running the model to tune it failed at {origin_of(error)} with {type(error).__name__}: {error}",
                "Check that the model runs in PyTorch on this example.",
            ) from error
    return tuned


def _median(timing: Any) -> float | None:
    value = timing[0] if isinstance(timing, (list, tuple)) else timing
    return float(value) if value is not None and math.isfinite(value) else None


def key_size(call: KernelCall) -> Expr | None:
    """The product of the sizes in a call's tuning keys, if they vary."""
    keys = [value for choice in call.choices if choice.candidates > 1 for value in choice.key.values()]
    sizes = list(dict.fromkeys(key.value for key in keys if isinstance(key, Varying) and key.type is int))
    return fold("mul", sizes) if sizes else None


def more_points(path: ExecutionPath, samples: Samples, mask: Array) -> list[dict[str, int]]:
    """A smaller and a larger point to tune at. Equal sizes stay equal, in case the kernels count on it."""
    sizes = [size for launch in path.tape.launches if (size := key_size(launch.call)) is not None]
    varied = frozenset().union(*(size.symbols for size in sizes))
    if not varied:
        return []
    volume = samples.volume([Expr.of(name) for name in varied])
    # A launch with no work says nothing about its configs.
    mask = mask & (volume > 0)
    volume = np.maximum(volume, 1)
    points = []
    for ratio in (1 / _SPREAD, _SPREAD):
        far = np.log(volume / volume[0]) * np.sign(math.log(ratio)) >= math.log(_MIN_SPREAD)
        if (mask & far).any():
            scale = ratio ** (1 / len(varied))
            goal = {name: size * scale if name in varied else size for name, size in path.point.items()}
            points.append(samples.nearest(mask & far, goal))
    return [point for point in points if any(size.evaluate(point) != size.evaluate(path.point) for size in sizes)]


def nearer_to(size: Expr, point: dict[str, int], example: dict[str, int]) -> Expr:
    """The condition that a key of this size is nearer to its value at `point` than to the example's."""
    theirs, ours = size.integer(point), size.integer(example)
    middle = math.isqrt(max(theirs * ours, 0))
    if theirs == ours:
        return Expr.of(0)
    if theirs > ours:
        return Expr.call("lt", middle, size)
    return Expr.call("le", size, middle)
