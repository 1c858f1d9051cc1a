"""Times work on the device that does it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kl_core import Launch, LaunchEvent, Runner, observing
from kl_trace._compat.torch_api import keep_gpu_busy

_CYCLES_PER_SECOND = 2e9
_cuda: Any = torch.cuda


@dataclass(frozen=True)
class TimedLaunch:
    """A launch in one run, with the `variant` that ran. `start_ms` counts from the run's first launch."""

    launch: Launch
    variant: int
    start_ms: float
    duration_ms: float


class Clock:
    """Marks points in time, and measures between them.

    On a GPU a mark is an event in a stream, and otherwise the host's time.
    """

    def __init__(self, device: torch.device, *, on_gpu: bool) -> None:
        self._device = device
        self._on_gpu = on_gpu

    def wait(self) -> None:
        """Wait until the device has finished all queued work."""
        if self._device.type == "cuda":
            _cuda.synchronize(self._device)

    def hold(self, seconds: float) -> None:
        """Keep the GPU busy while the host queues a run, so that the marks then measure no waiting for the host."""
        if self._on_gpu:
            with _cuda.device(self._device):
                keep_gpu_busy(int(seconds * _CYCLES_PER_SECOND))

    def mark(self, stream: int = 0) -> Any:
        """Mark the present point of `stream`, or of PyTorch's current stream if that is 0."""
        if not self._on_gpu:
            return time.perf_counter()
        event = _cuda.Event(enable_timing=True)
        device = self._device
        event.record(_cuda.ExternalStream(stream, device) if stream else _cuda.current_stream(device))
        return event

    def milliseconds(self, start: Any, end: Any) -> float:
        """The time between two marks. Call `wait` first."""
        if self._on_gpu:
            return float(start.elapsed_time(end))
        return float(1000 * (end - start))

    def time_launches(
        self, runner: Runner, prepare: Callable[[], Callable[[], object]], *, runs: int
    ) -> list[TimedLaunch]:
        """Time each launch of `runner` in several runs that are not replayed, and give the run with the median total.

        `prepare` gives the call that makes one run. On a GPU, one more run comes first, which only measures how long
        the host takes to queue it.
        """
        marks: list[tuple[LaunchEvent, Any]] = []
        found = []
        queueing = 0.0
        with observing(runner, lambda event: marks.append((event, self.mark(event.stream))), on_gpu=self._on_gpu):
            for _ in range(runs + 1 if self._on_gpu else runs):
                call = prepare()
                marks.clear()
                self.hold(2 * queueing)
                start = time.perf_counter()
                call()
                if not queueing:
                    queueing = time.perf_counter() - start
                self.wait()
                found.append(self._between(marks))
        found = sorted(found[-runs:], key=lambda run: sum(timed.duration_ms for timed in run))
        return found[runs // 2]

    def _between(self, marks: list[tuple[LaunchEvent, Any]]) -> list[TimedLaunch]:
        """The launches of one run. `marks` has two for each launch: one before it, and one after it."""
        launches = []
        for (event, before), (_, after) in zip(marks[::2], marks[1::2], strict=False):
            start_ms, duration_ms = self.milliseconds(marks[0][1], before), self.milliseconds(before, after)
            launches.append(TimedLaunch(event.launch, event.variant, start_ms, duration_ms))
        return launches
