"""Copies of what the launches of a run read and wrote."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from kl_core import DTYPES, Manifest, shape_at
from kl_trace._eager.module import Values

# A run with more elements than this is sampled at even steps.
_MAX_ELEMENTS = 1 << 27


class SnapshotKey(NamedTuple):
    """Names one buffer of a launch, before or after that launch, in the module's first or second `call`.

    Keys sort in the order in which the module's code reaches them.
    """

    call: int
    launch: int
    after: bool
    buffer: int


class Snapshots:
    """The storages of each launch of one run, before and after it.

    `values` has a tensor on the host for each `SnapshotKey`.
    """

    def __init__(self, manifest: Manifest, sizes: Mapping[str, int]) -> None:
        self.values: Values = {}
        self._buffers = {launch.number: manifest.kernel(launch.op_type).buffers for launch in manifest.launches}
        self._sizes = sizes
        self._calls: collections.Counter[tuple[int, bool]] = collections.Counter()
        total = 0
        for buffers in self._buffers.values():
            total += sum(math.prod(shape_at(buffer.shape, sizes)) for buffer in buffers)
        self._step = 1
        if total > _MAX_ELEMENTS:
            self._step = (total // _MAX_ELEMENTS + 1) | 1

    def from_eager(self, launch: int, after: bool, storages: list[torch.Tensor]) -> None:
        """Record a launch of the module. `storages` has the bytes of each buffer."""
        self._take(launch, after, [storage.numel() for storage in storages], storages.__getitem__)

    def from_plugin(self, launch: int, after: bool, lengths: Sequence[int], read: Callable[[int], np.ndarray]) -> None:
        """Record a launch of the bundle. `read` gives the bytes of a buffer, and `lengths` their number."""
        self._take(launch, after, lengths, lambda index: torch.from_numpy(read(index)))

    def _take(self, launch: int, after: bool, lengths: Sequence[int], read: Callable[[int], torch.Tensor]) -> None:
        call = self._calls[launch, after]
        self._calls[launch, after] += 1
        for index, (buffer, length) in enumerate(zip(self._buffers.get(launch, ()), lengths, strict=False)):
            shape = shape_at(buffer.shape, self._sizes)
            access = buffer.writes if after else buffer.reads
            expected_length = math.prod(shape) * DTYPES[buffer.dtype].itemsize
            if access is None or length == 0 or length != expected_length:
                continue
            value = read(index).view(getattr(torch, buffer.dtype))
            value = value.view(shape) if self._step == 1 else value[:: self._step]
            self.values[SnapshotKey(call, launch, after, index)] = value.to("cpu", copy=True)
