"""A model on one GPU: its executor, its state, and the order of its runs.

All runs share the executor's working memory, so each is ordered after the one before, whatever
their streams. A plain run goes through the session's own stream; a replay goes straight to the caller's.

A capture directly follows a plain run of its step, on the same thread. The runtime has then done its one-time
work for that shape and that thread, and the call has been served whether or not the capture succeeds.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kl_core._arrays.device_array import DeviceArray
from kl_core._cuda.driver import Gpu, cuda_call, cuda_driver, cuda_error
from kl_core._cuda.graph_cache import Addresses, Replays
from kl_core._cuda.graph_capture import NotCapturable, add_to_capture, capture
from kl_core._errors import RunError, UsageError
from kl_core._log import logger
from kl_core._run.executor import Executor
from kl_core._run.index_faults import IndexFaults
from kl_core._run.runner import Layout
from kl_core._run.shape_cache import Plan, ShapeCache, Sizes
from kl_core._spec.domain import shape_at
from kl_core._spec.signature import Signature
from kl_core._store.bundle import Bundle, state_file

OpenExecutor = Callable[[Gpu, int], Executor]


def _switched(name: str, default: str) -> bool:
    return (os.environ.get(name) or default) != "0"


class DeviceSession:
    """`signature` is that of the executor's graph. While the session is `paused`, nothing is replayed."""

    def __init__(self, bundle: Bundle, signature: Signature, gpu: Gpu, open_executor: OpenExecutor) -> None:
        bundle.require_device(gpu.arch, gpu.driver)
        self.gpu, self._bundle, self._signature, self._name = gpu, bundle, signature, bundle.manifest.name
        self._driver = driver = cuda_driver()
        self._lock = threading.Lock()
        self._largest: list[Sizes] = []
        self._closed, self.paused, self._captures = False, 0, True
        self._context = int(gpu.context)
        self._streams = {0: driver.CUstream(0), 1: driver.CUstream(1)}
        with gpu.current(), contextlib.ExitStack() as undo:
            self.stream = self._last = gpu.new_stream_for_captures()
            undo.callback(driver.cuStreamDestroy, self.stream)
            self._done = cuda_call("cuEventCreate", driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            undo.callback(driver.cuEventDestroy, self._done)
            self.executor = open_executor(gpu, self.stream)
            undo.callback(self.executor.close)
            self._shapes = ShapeCache(self.executor, functools.partial(self._follow_last_run, self.stream))
            undo.callback(self._shapes.close)
            self.states = [
                DeviceArray(shape_at(state.shape, {}), state.dtype, gpu.ordinal, self.stream)
                for state in signature.states
            ]
            self.reset_state()
            self._undo = undo.pop_all()
        self._faults: IndexFaults | None = getattr(self.executor, "faults", None)
        self._fault_word = ctypes.c_int64() if self._faults is None else self._faults.word
        self._moves = getattr(self.executor, "moves", 0)
        self._why_never = self.executor.not_capturable
        self._last_failure: str | None = None
        self._warned = False
        if self._why_never:
            logger.warning("%r runs without CUDA graph replay: %s.", self._name, self._why_never)
        elif _switched("KERNEL_LENS_DEBUG", "0") or not _switched("KERNEL_LENS_REPLAY", "1"):
            self._why_never = "KERNEL_LENS_DEBUG or KERNEL_LENS_REPLAY=0 is set"

    @property
    def why_plain(self) -> str | None:
        return self._why_never or self._last_failure

    def plan(self, sizes: Mapping[str, int]) -> Plan:
        with self._lock:
            return self._shapes.plan(tuple(sizes.values()), lambda: Layout.of(self._signature, sizes, self.executor))

    def launch(self, plan: Plan, addresses: Addresses, stream: int) -> None:
        """Queue one run on `stream`. This is the hot path: a replay on the stream of the last run."""
        driver = self._driver
        with self._lock:
            if self._fault_word.value:
                self._raise_fault()
            plan.calls += 1
            replays = plan.replays
            if replays is not None and int(driver.cuCtxGetCurrent()[1]) == self._context and not self.paused:
                executable = replays.ready.get(addresses) or replays.move(addresses)
                if executable is not None and stream == self._last <= 1:  # The default stream cannot be captured.
                    if status := driver.cuGraphLaunch(executable, self._streams[stream])[0]:
                        raise cuda_error("cuGraphLaunch", status)
                    return
                if executable is not None and not any(driver.cuStreamIsCapturing(stream)):
                    self._replay(executable, stream)
                    return
            with self.gpu.current():
                self._launch_slowly(plan, addresses, stream)

    def raise_fault(self) -> None:
        """Raise the error of a finished run that met an index out of range, if there is one."""
        with self._lock:
            self._raise_fault()

    def warm_up(self, plans: Sequence[Plan], allocate: Callable[[Plan], list[DeviceArray]]) -> None:
        """Capture these plans, and leave the state as it is. `allocate` gives a call's arrays, on this stream."""
        if (count := len(set(plans))) > self._shapes.capacity:
            raise UsageError(
                f"warm_up got {count} shapes, and {self._name!r} keeps the graphs of {self._shapes.capacity}.",
                "Warm up the most frequent ones, or pad inputs to fewer shapes. Other shapes run plainly.",
            )
        with self._lock, self.gpu.current():
            self._require_open()
            self._finish_runs()
            self._raise_fault()
            saved = [state.numpy() for state in self.states]
            calls = 1 + max((plan.calls for plan in self._shapes.residents), default=0)
            for plan in plans:
                plan.calls, plan.rest = calls, 0
            try:
                # A larger size drops the graphs, so all sizes run before any is captured.
                for captures in (False, not self._why_never):
                    for plan in plans:
                        arrays = allocate(plan)
                        addresses = tuple(array.address for array in arrays)
                        self._shapes.admit(plan)
                        self._run_plainly(plan, addresses, self.stream)
                        if captures:
                            self._capture(plan, addresses)
            finally:
                self._finish_runs()
                self._fault_word.value = 0
                for state, values in zip(self.states, saved, strict=True):
                    state.upload(values)

    def stop_capturing(self) -> None:
        """Make no new graph and evict none. It returns when no capture is under way."""
        with self._lock:
            self._captures = False

    def reset_state(self) -> None:
        with self._lock, self.gpu.current():
            self._follow_last_run(self.stream)
            for index, state in enumerate(self.states):
                state.upload(np.fromfile(self._bundle.file(state_file(index)), np.uint8))

    def close(self) -> None:
        with self._lock, self.gpu.current():
            if self._closed:
                return
            self._closed, self._faults, self._fault_word = True, None, ctypes.c_int64()
            with self._undo:
                try:
                    self._finish_runs()
                finally:
                    self.states = []

    def _require_open(self) -> None:
        if self._closed:
            raise UsageError(f"The model {self._name!r} is closed.", "Load it again.")

    def _raise_fault(self) -> None:
        if self._faults is not None:
            self._faults.raise_pending()

    def _follow_last_run(self, stream: int) -> None:
        """The default stream always exists, so its event is recorded only when another needs it."""
        if self._last <= 1:
            cuda_call("cuEventRecord", self._done, self._last)
        cuda_call("cuStreamWaitEvent", stream, self._done, 0)

    def _finish_runs(self) -> None:
        self._follow_last_run(self.stream)
        cuda_call("cuStreamSynchronize", self.stream)

    def _replay(self, executable: Any, stream: int) -> None:
        self._follow_last_run(stream)
        cuda_call("cuGraphLaunch", executable, stream)
        self._last = stream
        if stream > 1:
            cuda_call("cuEventRecord", self._done, stream)

    def _launch_slowly(self, plan: Plan, addresses: Addresses, stream: int) -> None:
        self._require_open()
        if cuda_call("cuStreamIsCapturing", stream):
            self._join_capture(plan, addresses, stream)
            return
        if plan.replays is not None and not self.paused and (executable := plan.replays.get(addresses)) is not None:
            self._replay(executable, stream)
            return
        if plan.step is None and self._captures and self._shapes.deserves_step(plan):
            self._shapes.admit(plan)
        self._run_plainly(plan, addresses, stream)
        if plan.rest:
            plan.rest -= 1
        elif plan.step is not None and self._captures and not (self.paused or self._why_never):
            self._capture(plan, addresses)

    def _run_plainly(self, plan: Plan, addresses: Addresses, stream: int) -> None:
        self._follow_last_run(stream)
        cuda_call("cuEventRecord", self._done, stream)
        cuda_call("cuStreamWaitEvent", self.stream, self._done, 0)
        grows = not plan.has_run and not any(_within(plan.sizes, seen) for seen in self._largest)
        try:
            self._enqueue(plan, addresses)
        finally:
            self._last = self.stream
            self._driver.cuEventRecord(self._done, self.stream)
            # A runtime may replace a helper buffer when a size grows, and older graphs hold its address.
            moves = getattr(self.executor, "moves", 0)
            if grows or moves != self._moves:
                self._moves = moves
                self._drop_graphs(plan)
        cuda_call("cuStreamWaitEvent", stream, self._done, 0)
        plan.has_run = True
        if grows:
            self._largest = [*(seen for seen in self._largest if not _within(seen, plan.sizes)), plan.sizes]

    def _enqueue(self, plan: Plan, addresses: Addresses) -> None:
        count = len(self._signature.inputs)
        inputs = [*addresses[:count], *(state.address for state in self.states)]
        bound = plan.layout.addresses(inputs, addresses[count:])
        step = self._shapes.step_for(plan)
        with contextlib.nullcontext() if self._faults is None else self._faults.reporting():
            step.enqueue(bound)
        for at, target in plan.layout.copies:
            if plan.nbytes[at]:
                cuda_call("cuMemcpyDtoDAsync", bound[target], bound[at], plan.nbytes[at], self.stream)

    def _record(self, plan: Plan, addresses: Addresses) -> Any:
        return capture(lambda: self._enqueue(plan, addresses), self.stream, self.gpu.ordinal)

    def _capture(self, plan: Plan, addresses: Addresses) -> None:
        plan.replays = plan.replays or Replays(self.gpu, max(plan.nbytes, default=0))
        try:
            plan.replays.capture(addresses, functools.partial(self._record, plan))
        except (NotCapturable, RunError) as error:
            plan.back_off()
            self._last_failure = getattr(error, "cause", str(error)).rstrip(".")
            log, self._warned = logger.info if self._warned else logger.warning, True
            log("A capture of %r failed, so it runs plainly until one succeeds: %s.", self._name, self._last_failure)
        else:
            self._last_failure = None

    def _drop_graphs(self, cause: Plan) -> None:
        if not self._captures and any(plan.replays for plan in self._shapes.residents):
            self._last_failure = f"a call at the sizes {cause.sizes} dropped the graphs after stop_capturing()"
            logger.warning("%r runs plainly: %s. Warm up the largest shape too.", self._name, self._last_failure)
        for plan in self._shapes.residents:
            plan.drop_graphs()

    def _join_capture(self, plan: Plan, addresses: Addresses, stream: int) -> None:
        try:
            if self.executor.not_capturable:
                raise NotCapturable(self.executor.not_capturable)
            self._shapes.admit(plan)
            graph = self._record(plan, addresses)
        except NotCapturable as reason:
            raise RunError(
                f"{self._name!r} cannot be part of a CUDA graph: {reason}.",
                "Run it once at this shape before the capture, or run it outside the capture.",
            ) from None
        try:
            add_to_capture(graph, stream)
        finally:
            self._driver.cuGraphDestroy(graph)
        plan.pinned = True


def _within(sizes: Sizes, limits: Sizes) -> bool:
    return all(map(int.__le__, sizes, limits))
