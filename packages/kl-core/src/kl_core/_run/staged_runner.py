"""Runs a method that reads values on the host: a graph, the read, and then the graph that those values call for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from kl_core._arrays.frameworks import library_of, stream_handle
from kl_core._arrays.views import view_of
from kl_core._cuda.driver import copy_and_wait, get_gpu
from kl_core._errors import InputError, UsageError
from kl_core._run.runner import Bound, Runner
from kl_core._run.runner_group import RunnerGroup
from kl_core._spec.stage import Stage


class StagedRunner(RunnerGroup):
    """The runner of a method with stages. A call starts with the first of `runners`, and the others may follow it."""

    def __init__(self, runners: Sequence[Runner]) -> None:
        super().__init__(runners)
        self._followers: dict[int | None, list[Runner]] = {}
        for runner in runners[1:]:
            self._followers.setdefault(_stage_of(runner).follows, []).append(runner)

    def run(self, inputs: Any, kwargs: Mapping[str, Any] | None = None, stream: Any = None) -> Any:
        # Between two stages, no other call may see the state or change it, and no weight may be replaced.
        with self.turn:
            runner = self.runners[0]
            returned = runner.run(inputs, kwargs, stream)
            arrays = self._signature.flatten(inputs, kwargs)
            shapes = [view_of(array, label).shape for array, label in zip(arrays, self._labels, strict=True)]
            sizes = {source.symbol: source.read(shapes) for source in self._signature.sources}
            held: dict[str, Any] = {}  # What later stages may take after the call's own inputs, by label.
            while reads := _stage_of(runner).reads:
                for info, result in zip(runner._signature.results, returned, strict=True):
                    held[info.label] = result
                # A stage's first result holds the values that the host reads.
                for read, value in zip(reads, _on_host(returned[0], stream), strict=True):
                    sizes[read.symbol] = value
                runner = self._follower(_stage_of(runner), sizes)
                # A graph learns such a value from the first dimension of an empty array.
                for read in reads:
                    held[read.symbol] = np.empty((sizes[read.symbol], 0), np.uint8)
                carried = [held[label] for label in runner._labels[len(arrays) :]]
                returned = runner.run((*arrays, *carried), None, stream)
            return returned[0]

    def bind(
        self, inputs: Any, kwargs: Mapping[str, Any] | None = None, outputs: Any = None, stream: Any = None
    ) -> Bound:
        origin = _stage_of(self.runners[0]).reads[0].origin
        raise UsageError(
            f"{self.bundle.manifest.name!r} cannot be bound: the code at {origin} reads a value on the host, so its "
            "buffers differ from call to call.",
            "Call run() in place of bind().",
        )

    def warm_up(self, shapes: Iterable[Any]) -> None:
        """Warm up the first stage only, since shapes do not say what the host will read."""
        self.runners[0].warm_up(shapes)

    def _follower(self, stage: Stage, sizes: Mapping[str, int]) -> Runner:
        """The first of the runners that may follow `stage` whose graph takes these sizes."""
        violations = []
        for runner in self._followers.get(stage.number, ()):
            if (violation := runner._signature.domain.violation(sizes)) is None:
                return runner
            violations.append(violation)
        values = "; ".join(f"{read.symbol} is {read.what} at {read.origin}" for read in stage.reads)
        raise InputError(
            f"{self.bundle.manifest.name!r} has no graph for what it read on the host: "
            f"{violations[0] if violations else 'none follows that read'} ({values}).",
            "If PyTorch accepts these inputs, compile the model with them as the example.",
        )


def _stage_of(runner: Runner) -> Stage:
    stage = runner.bundle.manifest.stage
    assert stage is not None
    return stage


def _on_host(values: Any, stream: Any) -> list[int]:
    """The numbers in an int32 vector that a run on `stream` has returned. It waits for that run."""
    view = view_of(values, "the values to read")
    host = np.empty(view.shape, np.int32)
    if view.device is None:
        host[...] = view.raw().view(np.int32)
    else:
        choices = (stream_handle(stream), library_of([values]).current_stream(view.device), view.stream, 0)
        handle = next(choice for choice in choices if choice is not None)
        with get_gpu(view.device).current():
            copy_and_wait("cuMemcpyDtoHAsync", host.ctypes.data, view.address, host.nbytes, handle)
    return list(map(int, host))
