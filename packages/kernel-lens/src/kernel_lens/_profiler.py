"""Times a compiled model, its launches and its module."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import os
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kl_core import (
    Bundle,
    HostRunner,
    LoadedModel,
    Runner,
    UsageError,
    format_sizes,
    logger,
)

if TYPE_CHECKING:
    from kl_trace import Clock

# The number of warm-up calls, and the default number of timed calls. On a GPU, the warm-up covers loading, tuning and
# the capture of a CUDA graph.
_CALLS_ON_GPU = (5, 100)
_CALLS_INTERPRETED = (1, 3)
# On a GPU, launches are timed in this many runs.
_OBSERVED_RUNS = 5


@dataclass(frozen=True)
class LaunchTime:
    """The time of one launch.

    `start_ms` counts from the first launch of the run. A generated kernel has the `lines` it comes from.
    """

    number: int
    kernel: str
    origin: str
    variant: int
    start_ms: float
    duration_ms: float
    lines: tuple[str, ...] = ()


@dataclass(frozen=True)
class Profile:
    """The times of a compiled model at one set of sizes.

    Latencies are medians of whole calls, each followed by a wait for the device.

    The user's `launches` and the `generated_launches` come from a run that is not replayed, timed on the device.
    """

    name: str
    backend: str
    sizes: dict[str, int]
    latency_ms: float
    eager_ms: float | None
    launches: tuple[LaunchTime, ...]
    generated_launches: tuple[LaunchTime, ...] = ()

    @property
    def speedup(self) -> float | None:
        return None if self.eager_ms is None else self.eager_ms / self.latency_ms

    @property
    def kernels(self) -> dict[str, float]:
        """The milliseconds of all launches of each of the user's kernels, the slowest first."""
        return _totals(self.launches)

    @property
    def generated(self) -> dict[str, float]:
        """The milliseconds of all launches of each generated kernel, the slowest first."""
        return _totals(self.generated_launches)

    def save_trace(self, path: str | os.PathLike[str]) -> Path:
        """Write the launches in the Trace Event format, which Perfetto opens."""
        title = f"{self.name} on {self.backend} at {format_sizes(self.sizes)}"
        events: list[dict[str, Any]] = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": title}}]
        for launch in sorted(self.launches + self.generated_launches, key=lambda launch: launch.start_ms):
            times = {"ts": 1000 * launch.start_ms, "dur": 1000 * launch.duration_ms}
            details: dict[str, Any] = {"launch": launch.number, "origin": launch.origin, "variant": launch.variant}
            if launch.lines:
                details["lines"] = list(launch.lines)
            events.append({"ph": "X", "pid": 1, "tid": 1, "name": launch.kernel, **times, "args": details})
        try:
            Path(path).write_text(json.dumps({"traceEvents": events}))
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}.", "Choose a file in a writable folder.") from None
        return Path(path)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {
            "speedup": self.speedup,
            "kernels": self.kernels,
            "generated": self.generated,
        }

    def __str__(self) -> str:
        heading = f"{self.name} on {self.backend} at {format_sizes(self.sizes)}: {self.latency_ms:.4g} ms"
        if self.eager_ms is not None:
            heading += f", eager {self.eager_ms:.4g} ms ({self.speedup:.2f}x)"
        lines = [heading]
        for kernel, total in self.kernels.items():
            lines.append(f"  {total:10.4g} ms  {kernel}")
        origins = {launch.kernel: launch.origin for launch in self.generated_launches}
        for kernel, total in self.generated.items():
            lines.append(f"  {total:10.4g} ms  {kernel}, from {origins[kernel]}")
        return "\n".join(lines)


def _totals(launches: Iterable[LaunchTime]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for launch in launches:
        totals[launch.kernel] = totals.get(launch.kernel, 0) + launch.duration_ms
    return dict(sorted(totals.items(), key=lambda item: -item[1]))


class Profiler:
    """Times a compiled model, its launches and its module.

    It loads the bundle anew for each measurement, so the caller's state stays as it is.
    """

    def __init__(self, bundle: Bundle, model: Any, inputs: Any, kwargs: Mapping[str, Any] | None, backend: str) -> None:
        self._bundle = bundle
        self._model = model
        self._given = inputs
        self._kwargs = kwargs
        self._backend = backend

    def profile(self, sizes: Mapping[str, int] | None = None, repeats: int | None = None) -> Profile:
        """Time the model, its launches and, if it was given, the module.

        `sizes` replaces some of the inputs' sizes, or of the example's. `repeats` is the number of timed calls.
        """
        from kl_trace import Clock, Eager, Inputs, Rejected, device_for

        if repeats is not None and (type(repeats) is not int or repeats < 1):
            raise UsageError(f"repeats={repeats!r} is not valid.", "Give a whole number from 1.")
        manifest = self._bundle.manifest
        backend = self._backend
        with contextlib.closing(LoadedModel(self._bundle)) as loaded:
            runner = loaded.runner(backend)
            device = device_for({backend: runner}, self._model, (self._given, self._kwargs))
            inputs = Inputs(manifest, device, self._given, self._kwargs)
            point = self._point(inputs.sizes, sizes or {})
            on_gpu = device.type == "cuda" and not isinstance(runner.first_graph, HostRunner)
            clock = Clock(device, on_gpu=on_gpu)
            warmup, usual = _CALLS_ON_GPU if on_gpu else _CALLS_INTERPRETED

            def latency(call: Callable[[Any, Any], Any]) -> float:
                arguments = inputs.arguments(inputs.at(point))
                return _median_ms(lambda: call(*arguments), clock, warmup, repeats or usual)

            logger.info("Timing %s at %s", backend, format_sizes(point))
            latency_ms = latency(runner.run)
            launches = _time_launches(runner, inputs.arguments(inputs.at(point)), clock, on_gpu)
        eager_ms = None
        if self._model is not None:
            logger.info("Timing PyTorch")
            try:
                with Eager(self._model, self._bundle, inputs, interpreted=not on_gpu).unwatched(point) as call:
                    eager_ms = latency(call)
            except Rejected as error:
                raise UsageError(
                    str(error), "Pass the PyTorch module that was compiled, and inputs that it accepts."
                ) from error
        users = tuple(launch for launch in launches if not launch.lines)
        generated = tuple(launch for launch in launches if launch.lines)
        return Profile(manifest.name, backend, point, latency_ms, eager_ms, users, generated)

    def do_bench(self, sizes: Mapping[str, int] | None = None, repeats: int | None = None) -> float:
        """The compiled model's latency, in milliseconds."""
        alone = Profiler(self._bundle, None, self._given, self._kwargs, self._backend)
        return alone.profile(sizes, repeats).latency_ms

    def _point(self, start: dict[str, int], sizes: Mapping[str, int]) -> dict[str, int]:
        if not sizes.keys() <= start.keys() or any(type(size) is not int for size in sizes.values()):
            raise UsageError(f"sizes={dict(sizes)} is not valid.", f"Give whole numbers for any of {list(start)}.")
        point = start | dict(sizes)
        if (violation := self._bundle.manifest.signature.domain.violation(point)) is not None:
            raise UsageError(
                f"These sizes are not supported: {violation}.",
                "Choose others, or compile with these inside dynamic_shapes.",
            )
        return point


def _median_ms(call: Callable[[], Any], clock: Clock, warmup: int, repeats: int) -> float:
    times = []
    for _ in range(warmup + repeats):
        start = time.perf_counter()
        call()
        clock.wait()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times[warmup:])


def _time_launches(runner: Runner, arguments: Any, clock: Clock, on_gpu: bool) -> tuple[LaunchTime, ...]:
    call = functools.partial(runner.run, *arguments)
    return tuple(
        LaunchTime(
            number=timed.launch.number,
            kernel=runner.bundle.manifest.kernel(timed.launch.op_type).name,
            origin=timed.launch.origin,
            variant=timed.variant,
            start_ms=timed.start_ms,
            duration_ms=timed.duration_ms,
            lines=timed.launch.lines,
        )
        for timed in clock.time_launches(runner, lambda: call, runs=_OBSERVED_RUNS if on_gpu else 1)
    )
