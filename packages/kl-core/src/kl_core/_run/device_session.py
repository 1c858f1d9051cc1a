"""A model on one GPU: its executor, its state, and the order of its runs.

All runs share the executor's working memory, so each is ordered after the one before, whatever
their streams. A plain run goes through the lane's own stream; a replay goes straight to the caller's.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from kl_core._arrays.device_array import DeviceArray
from kl_core._cuda.driver import Gpu, cuda_call, cuda_driver, cuda_error
from kl_core._cuda.graph_cache import Addresses, Replays
from kl_core._cuda.graph_capture import NotCapturable, add_to_capture, capture
from kl_core._errors import RunError, UsageError
from kl_core._log import logger
from kl_core._run.executor import Executor, Step
from kl_core._run.runner import Layout
from kl_core._spec.domain import shape_at
from kl_core._spec.dtypes import DTYPES
from kl_core._store.bundle import Bundle, state_file

MAX_SHAPES = 64

OpenExecutor = Callable[[Gpu, int], Executor]


def _switched(name: str, default: str) -> bool:
    return (os.environ.get(name) or default) != "0"


class Plan:
    """One set of sizes. A call's addresses are those of its inputs and then of `layout.fresh`."""

    def __init__(self, lane: Lane, sizes: tuple[int, ...], layout: Layout) -> None:
        self.lane, self.sizes, self.layout = lane, sizes, layout
        self.nbytes = [DTYPES[d].itemsize * math.prod(s) for d, s in zip(layout.dtypes, layout.shapes, strict=True)]
        self.step: Step | None = None
        self.last_used = 0
        self.pinned = False  # A graph of the caller's holds its step's work.
        self.replays = Replays(lane.gpu, self.record, max(self.nbytes, default=0))
        self.ready = self.replays.ready

    def enqueue(self, addresses: Addresses) -> None:
        lane = self.lane
        assert self.step is not None
        inputs = [*addresses[: lane.input_count], *(state.address for state in lane.states)]
        bound = self.layout.addresses(inputs, addresses[lane.input_count :])
        self.step.enqueue(bound)
        for at, target in self.layout.copies:
            if self.nbytes[at]:
                cuda_call("cuMemcpyDtoDAsync", bound[target], bound[at], self.nbytes[at], lane.stream)

    def record(self, addresses: Addresses) -> Any:
        return capture(lambda: self.enqueue(addresses), self.lane.stream, self.lane.gpu.ordinal)


class Lane:
    def __init__(self, bundle: Bundle, gpu: Gpu, open_executor: OpenExecutor) -> None:
        bundle.require_device(gpu.arch, gpu.driver)
        self.gpu, self._bundle, self._signature = gpu, bundle, bundle.manifest.signature
        self.input_count = len(self._signature.inputs)
        self._driver = driver = cuda_driver()
        self._lock = threading.Lock()
        self._plans: dict[tuple[int, ...], Plan] = {}
        # Bound calls outlive their plan's place in the cache, and must meet the same object when it returns.
        self._alive: weakref.WeakValueDictionary[tuple[int, ...], Plan] = weakref.WeakValueDictionary()
        self._largest: list[tuple[int, ...]] = []
        self._clock, self._closed, self.paused = 0, False, 0
        self._context = int(gpu.context)
        self._streams = {0: driver.CUstream(0), 1: driver.CUstream(1)}
        with gpu.current(), contextlib.ExitStack() as undo:
            self.stream = self._last = int(cuda_call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
            undo.callback(driver.cuStreamDestroy, self.stream)
            self._done = cuda_call("cuEventCreate", driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            undo.callback(driver.cuEventDestroy, self._done)
            self.executor = open_executor(gpu, self.stream)
            undo.callback(self.executor.close)
            self.states = [
                DeviceArray(shape_at(state.shape, {}), state.dtype, gpu.ordinal, self.stream)
                for state in self._signature.states
            ]
            self.reset_state()
            self._undo = undo.pop_all()
        self.why_plain = self.executor.not_capturable
        if self.why_plain:
            self._run_plainly(self.why_plain)
        elif _switched("KERNEL_LENS_DEBUG", "0") or not _switched("KERNEL_LENS_REPLAY", "1"):
            self.why_plain = "KERNEL_LENS_DEBUG or KERNEL_LENS_REPLAY=0 is set"

    def plan(self, sizes: Mapping[str, int]) -> Plan:
        key = tuple(sizes.values())
        with self._lock:
            if (plan := self._alive.get(key)) is None:
                plan = self._alive[key] = Plan(self, key, Layout.of(self._signature, sizes, self.executor))
            return plan

    def launch(self, plan: Plan, addresses: Addresses, stream: int) -> None:
        """Queue one run on `stream`. This is the hot path: a replay on the stream of the last run."""
        driver = self._driver
        with self._lock:
            self._clock = plan.last_used = self._clock + 1
            if int(driver.cuCtxGetCurrent()[1]) == self._context and not self.paused:
                executable = plan.ready.get(addresses) or plan.replays.move(addresses)
                if executable is not None and stream == self._last <= 1:  # The default stream cannot be captured.
                    if status := driver.cuGraphLaunch(executable, self._streams[stream])[0]:
                        raise cuda_error("cuGraphLaunch", status)
                    return
                if executable is not None and not any(driver.cuStreamIsCapturing(stream)):
                    self._replay(executable, stream)
                    return
            with self.gpu.current():
                self._launch_slowly(plan, addresses, stream)

    def reset_state(self) -> None:
        with self._lock, self.gpu.current():
            self._follow_last_run(self.stream)
            for index, state in enumerate(self.states):
                state.upload(np.fromfile(self._bundle.file(state_file(index)), np.uint8))

    def close(self) -> None:
        with self._lock, self.gpu.current():
            if self._closed:
                return
            self._closed = True
            with self._undo:
                try:
                    self._follow_last_run(self.stream)
                    cuda_call("cuStreamSynchronize", self.stream)
                finally:
                    for plan in list(self._plans.values()):
                        self._evict(plan)
                    self.states = []

    def _follow_last_run(self, stream: int) -> None:
        """The default stream always exists, so its event is recorded only when another needs it."""
        if self._last <= 1:
            cuda_call("cuEventRecord", self._done, self._last)
        cuda_call("cuStreamWaitEvent", stream, self._done, 0)

    def _replay(self, executable: Any, stream: int) -> None:
        self._follow_last_run(stream)
        cuda_call("cuGraphLaunch", executable, stream)
        self._last = stream
        if stream > 1:
            cuda_call("cuEventRecord", self._done, stream)

    def _launch_slowly(self, plan: Plan, addresses: Addresses, stream: int) -> None:
        if self._closed:
            raise UsageError(f"The model {self._bundle.manifest.name!r} is closed.", "Load it again.")
        first = plan.step is None
        if first:
            self._admit(plan)
        if cuda_call("cuStreamIsCapturing", stream):
            self._join_capture(plan, addresses, stream)
            return
        executable = None
        if not (first or self.why_plain or self.paused):
            try:
                executable = plan.ready.get(addresses) or plan.replays.get(addresses)
            except NotCapturable as reason:
                self._run_plainly(str(reason))
        if executable is not None:
            self._replay(executable, stream)
            return
        self._follow_last_run(stream)
        cuda_call("cuEventRecord", self._done, stream)
        cuda_call("cuStreamWaitEvent", self.stream, self._done, 0)
        try:
            plan.enqueue(addresses)
        finally:
            self._last = self.stream
            self._driver.cuEventRecord(self._done, self.stream)
        cuda_call("cuStreamWaitEvent", stream, self._done, 0)

    def _run_plainly(self, reason: str) -> None:
        self.why_plain = reason
        logger.warning("%r runs without CUDA graph replay: %s.", self._bundle.manifest.name, reason)

    def _admit(self, plan: Plan) -> None:
        loose = [other for other in self._plans.values() if not other.pinned]
        if len(loose) >= MAX_SHAPES:
            self._follow_last_run(self.stream)
            self._evict(min(loose, key=lambda other: other.last_used))
        # A runtime may replace a helper buffer when a size grows, and older graphs hold its address.
        if not any(all(map(int.__le__, plan.sizes, seen)) for seen in self._largest):
            self._largest = [seen for seen in self._largest if not all(map(int.__le__, seen, plan.sizes))]
            self._largest.append(plan.sizes)
            for other in self._plans.values():
                other.replays.close()
        plan.step = self.executor.prepare(plan.layout.shapes)
        self._plans[plan.sizes] = plan

    def _evict(self, plan: Plan) -> None:
        del self._plans[plan.sizes]
        plan.replays.close()
        step, plan.step = plan.step, None
        if step is not None:
            step.close()

    def _join_capture(self, plan: Plan, addresses: Addresses, stream: int) -> None:
        try:
            if self.executor.not_capturable:
                raise NotCapturable(self.executor.not_capturable)
            graph = plan.record(addresses)
        except NotCapturable as reason:
            raise RunError(
                f"{self._bundle.manifest.name!r} cannot be part of a CUDA graph: {reason}.",
                "Run it once at this shape before the capture, or run it outside the capture.",
            ) from None
        try:
            add_to_capture(graph, stream)
        finally:
            self._driver.cuGraphDestroy(graph)
        plan.pinned = True
