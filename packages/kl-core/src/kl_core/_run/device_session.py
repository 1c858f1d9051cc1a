"""One graph on one GPU: its executor, and its CUDA graphs.

A plain run goes through the model's own stream; a replay goes straight to the caller's.

A capture directly follows a plain run of its step, on the same thread. The runtime has then done its one-time
work for that shape and that thread, and the call has been served whether or not the capture succeeds.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kl_core._arrays.device_array import DeviceArray
from kl_core._cuda.driver import Gpu, cuda_call, cuda_driver, cuda_error
from kl_core._cuda.graph_cache import Addresses, Replays
from kl_core._cuda.graph_capture import NotCapturable, add_to_capture, capture
from kl_core._errors import RunError, UsageError
from kl_core._log import logger
from kl_core._run.executor import Executor
from kl_core._run.index_faults import IndexFaults
from kl_core._run.run_order import RunOrder
from kl_core._run.runner import Layout
from kl_core._run.shape_cache import Plan, ShapeCache, Sizes
from kl_core._spec.signature import Signature
from kl_core._store.bundle import Bundle

OpenExecutor = Callable[[Gpu, int], Executor]


def _switched(name: str, default: str) -> bool:
    return (os.environ.get(name) or default) != "0"


class DeviceSession:
    """One graph on one GPU: its executor, its shapes and their CUDA graphs.

    `signature` is that of the executor's graph. While the session is `paused`, nothing is replayed.
    """

    def __init__(self, bundle: Bundle, signature: Signature, order: RunOrder, open_executor: OpenExecutor) -> None:
        self.gpu, self.stream, self._order, self._lock = order.gpu, order.stream, order, order.lock
        self._signature, self._name = signature, bundle.manifest.name
        self._driver = driver = cuda_driver()
        self._largest: list[Sizes] = []
        self._closed, self.paused, self._captures = False, 0, True
        self._context = int(self.gpu.context)
        self._streams = {0: driver.CUstream(0), 1: driver.CUstream(1)}
        with self._lock, self.gpu.current():  # Loading uses the stream, which another graph may be capturing.
            self.executor = open_executor(self.gpu, self.stream)
            self._faults: IndexFaults | None = getattr(self.executor, "faults", None)
            order.faults += filter(None, [self._faults])
        self._shapes = ShapeCache(self.executor, functools.partial(order.follow, self.stream))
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
            for faults in self._order.faults:
                if faults.word.value:
                    faults.raise_pending()
            plan.calls += 1
            replays = plan.replays
            if replays is not None and int(driver.cuCtxGetCurrent()[1]) == self._context and not self.paused:
                executable = replays.ready.get(addresses) or replays.move(addresses)
                if executable is not None and stream == self._order.last <= 1:  # The default stream cannot be captured.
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
            self._order.finish()
            self._raise_fault()
            saved = [state.numpy() for state in self._order.states]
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
                self._order.finish()
                if self._faults is not None:
                    self._faults.word.value = 0
                for state, values in zip(self._order.states, saved, strict=True):
                    state.upload(values)

    def stop_capturing(self) -> None:
        """Make no new graph and evict none. It returns when no capture is under way."""
        with self._lock:
            self._captures = False

    def close(self) -> None:
        with self._lock, self.gpu.current():
            if self._closed:
                return
            self._closed = True
            with contextlib.closing(self.executor), contextlib.closing(self._shapes):
                self._order.finish()

    def _require_open(self) -> None:
        if self._closed:
            raise UsageError(f"The model {self._name!r} is closed.", "Load it again.")

    def _raise_fault(self) -> None:
        for faults in self._order.faults:
            faults.raise_pending()

    def _replay(self, executable: Any, stream: int) -> None:
        self._order.follow(stream)
        cuda_call("cuGraphLaunch", executable, stream)
        self._order.note(stream)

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
        order = self._order
        order.follow(stream)
        order.note(stream)
        order.follow(self.stream)
        grows = not plan.has_run and not any(_within(plan.sizes, seen) for seen in self._largest)
        try:
            self._enqueue(plan, addresses)
        finally:
            with contextlib.suppress(RunError):  # The run's own error says more, and `follow` meets any other.
                order.note(self.stream)
            # A runtime may replace a helper buffer when a size grows, and older graphs hold its address.
            moves = getattr(self.executor, "moves", 0)
            if grows or moves != self._moves:
                self._moves = moves
                self._drop_graphs(plan)
        order.follow(stream)
        plan.has_run = True
        if grows:
            self._largest = [*(seen for seen in self._largest if not _within(seen, plan.sizes)), plan.sizes]

    def _enqueue(self, plan: Plan, addresses: Addresses) -> None:
        count = len(self._signature.inputs)
        inputs = [*addresses[:count], *(state.address for state in self._order.states)]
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
