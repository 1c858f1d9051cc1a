"""Keeps Python's cycle collector from taking much of a compile's time, and its garbage from filling the GPU."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

import torch

_NEW_OBJECTS = 100_000
"""So many more objects must exist than at the last collection before the next one starts. Python's default is 700."""
_MUCH_GPU_MEMORY = 64 << 20


@contextlib.contextmanager
def collecting_rarely() -> Iterator[None]:
    """Inside the block, the collector runs less often.

    Tapes and programs are millions of small objects that stay alive. With the usual threshold they cause one full
    collection after another, and each of those visits all of PyTorch's objects too.
    """
    before = gc.get_threshold()
    if 0 < before[0] < _NEW_OBJECTS:  # At 0, the user has turned the collector off.
        gc.set_threshold(_NEW_OBJECTS, *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)


@contextlib.contextmanager
def freeing_gpu_garbage(device: torch.device) -> Iterator[None]:
    """If the block leaves much more memory in use on this GPU, collect, and give the driver what that frees.

    An ONNX graph is full of cycles, and it holds the weights that were folded or repacked for it.
    """
    before = torch.cuda.memory_allocated(device) if device.type == "cuda" else None
    yield
    if before is not None and torch.cuda.memory_allocated(device) - before > _MUCH_GPU_MEMORY:
        gc.collect()
        torch.cuda.empty_cache()
