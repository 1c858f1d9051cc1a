"""Times launches on the GPU as they would run within a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from kl_trace._compat.torch_api import keep_gpu_busy

_REPEATS = 9  # How often each candidate is launched.
_CACHE_BYTES = 128 << 20  # Reading this much empties the GPU's cache.
_HEAD_START_CYCLES = 300_000  # The GPU is kept busy for this long, while the host queues the launch.


@dataclass(frozen=True)
class Candidate:
    """A launch to time. In a model its weights come from memory, and its other `inputs` are mostly in the cache."""

    launch: Callable[[], object]
    inputs: Sequence[torch.Tensor]


def time_in_turn(candidates: Mapping[str, Candidate], device: torch.device) -> dict[str, float]:
    """Launch the candidates in turn, several times. Returns the µs of each one's second fastest launch."""
    evictor = torch.zeros(_CACHE_BYTES, dtype=torch.uint8, device=device)
    marks: dict[str, list[tuple[torch.cuda.Event, torch.cuda.Event]]] = {name: [] for name in candidates}
    for _ in range(_REPEATS):
        for name, candidate in candidates.items():
            for tensor in (evictor, *candidate.inputs):
                torch.as_strided(tensor, (tensor.numel(),), (1,)).view(torch.uint8).max()
            keep_gpu_busy(_HEAD_START_CYCLES)
            before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            before.record()
            candidate.launch()
            after.record()
            marks[name].append((before, after))
    torch.cuda.synchronize()
    return {name: round(sorted(1000 * a.elapsed_time(b) for a, b in pairs)[1], 1) for name, pairs in marks.items()}
