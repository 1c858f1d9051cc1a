"""Times work on the device that does it."""

from __future__ import annotations

import time
from typing import Any

import torch

from kl_trace._compat.torch_api import keep_gpu_busy

_CYCLES_PER_SECOND = 2e9
_cuda: Any = torch.cuda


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
