"""One graph on one GPU: its executor, and its CUDA graphs.

A plain run goes through the model's own stream; a replay goes straight to the caller's.

A capture directly follows a plain run of its step, on the same thread. The runtime has then done its one-time
work for that shape and that thread, and the call has been served whether or not the capture succeeds.

Whatever calls the executor or makes a graph is `uninterrupted`. The caller's thread only orders streams, patches
and launches.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from kl_core._arrays.device_array import DeviceArray
from kl_core._cuda.driver import Gpu, cuda_call, cuda_driver, cuda_error
from kl_core._cuda.graph_cache import Addresses, Replays
from kl_core._cuda.graph_capture import NotCapturable, add_to_capture, capture
from kl_core._errors import RunError, UsageError
from kl_core._interrupts import then_always, uninterrupted
from kl_core._log import logger
from kl_core._run.executor import Executor
from kl_core._run.fault_words import FaultWords
from kl_core._run.index_faults import IndexFaults
from kl_core._run.run_order import RunOrder
from kl_core._run.runner import Layout
from kl_core._run.shape_cache import Plan, ShapeCache, Sizes
from kl_core._spec.signature import Signature
from kl_core._store.bundle import Bundle

OpenExecutor = Callable[[Gpu, int], Executor]


def _switched(name: str, default: str) -> bool:
    """Whether the environment variable `name` is on, which is any value but "0"."""
    return (os.environ.get(name) or default) != "0"


class DeviceSession:
    """One graph on one GPU: its executor, its shapes and their CUDA graphs.

    `signature` is that of the executor's graph. While the session is `paused`, nothing is replayed.

    If the graph makes checks, the session has `fault_words`, and the last of a run's addresses is a fault word's.
    Whoever makes a session holds the lock of `order`, since loading uses a stream that another graph may be capturing.
    """

    def __init__(self, bundle: Bundle, signature: Signature, order: RunOrder, open_executor: OpenExecutor) -> None:
        self.gpu = order.gpu
        self.stream = order.stream
        self._order = order
        self._lock = order.lock
        self._signature = signature
        self._name = bundle.manifest.name
        self._driver = driver = cuda_driver()
        self._largest: list[Sizes] = []  # The sizes that have run, without those that another exceeds or equals.
        self._closed = False
        self.paused = 0
        self.captures = True
        self._context = int(self.gpu.context)
        self._streams = {0: driver.CUstream(0), 1: driver.CUstream(1)}
        with self.gpu.current():
            self.executor = open_executor(self.gpu, self.stream)
            self._faults: IndexFaults | None = getattr(self.executor, "faults", None)
            self.fault_words = None if self._faults is None else FaultWords(self._faults, order.finish)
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

    def run(self, plan: Plan, addresses: Addresses, stream: int) -> None:
        """Queue one run on `stream`, wait until its checks are done, and raise if one has failed."""
        if (words := self.fault_words) is None:
            self.launch(plan, addresses, stream)
            return
        with self._lock, self.gpu.current():
            self._require_open()
            if stream > 1 and cuda_call("cuStreamIsCapturing", stream):
                self.launch(plan, (*addresses, words.for_captures), stream)
                return
            words.start_run()
            self.launch(plan, (*addresses, words.signal.address), stream)
            words.await_run()

    def launch(self, plan: Plan, addresses: Addresses, stream: int) -> None:
        """Queue one run on `stream`. This is the hot path: a replay on the stream of the last run."""
        driver = self._driver
        with self._lock:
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

    def lend_word(self) -> int:
        """The address of a fault word for one bound call, which gives it back to `fault_words`."""
        assert self.fault_words is not None
        with self._lock, self.gpu.current():
            self._require_open()
            return self.fault_words.lend()

    def check(self, word: int) -> None:
        """Wait for the runs that report to the fault word at this address, and raise if a check has failed in one."""
        assert self.fault_words is not None
        with self._lock, self.gpu.current():
            self._require_open()
            self.fault_words.check(word)

    def warm_up(self, plans: Sequence[Plan], allocate: Callable[[Plan], list[DeviceArray]]) -> None:
        """Capture these plans, and leave the state as it is. `allocate` gives a call's arrays, on this stream."""
        if (count := len(set(plans))) > self._shapes.capacity:
            raise UsageError(
                f"warm_up got {count} shapes, and {self._name!r} keeps the graphs of {self._shapes.capacity}.",
                "Warm up the most frequent ones, or pad inputs to fewer shapes. Other shapes run without replay.",
            )
        with self._lock, self.gpu.current():
            self._require_open()
            self._order.finish()
            saved = [state.numpy() for state in self._order.states]
            # These plans count as the most frequent, so that they evict older ones and not each other.
            calls = 1 + max((plan.calls for plan in self._shapes.residents), default=0)
            for plan in plans:
                plan.calls = calls
                plan.rest = 0

            def warm_all() -> None:
                # A larger size drops the graphs, so all sizes run before any is captured.
                for captures in (False, not self._why_never):
                    for plan in plans:
                        self._shielded(self._warm, plan, allocate, captures)

            def restore() -> None:
                self._order.finish()
                for state, values in zip(self._order.states, saved, strict=True):
                    state.upload(values)

            then_always(warm_all, restore)

    def stop_capturing(self) -> None:
        """Make no new graph and evict none. It returns when no capture is under way."""
        with self._lock:
            self.captures = False

    @contextlib.contextmanager
    def idle(self) -> Iterator[None]:
        """Wait for the runs under way, and let no other thread queue one in this block."""
        with self._lock:
            with self.gpu.current():
                self._order.finish()
            yield

    def require_no_callers_graph(self) -> None:
        """Refuse to give up an executor whose work is part of a CUDA graph that the caller has captured."""
        if any(plan.pinned for plan in self._shapes.residents):
            raise UsageError(
                f"The runtime has its own copy of these weights of {self._name!r}, and your CUDA graph refers to it.",
                "Load the model again, give it the new weights, and capture that one.",
            )

    def exchange_executor(self, executor: Executor) -> Executor:
        """Go on with another executor of the same graph, and return the old one. The session must be `idle`."""
        with self.gpu.current():
            self._shapes.start_again(executor)
        old, self.executor = self.executor, executor
        self._faults = getattr(executor, "faults", None)
        if self.fault_words is not None and self._faults is not None:
            self.fault_words.follow(self._faults)
        self._moves = getattr(executor, "moves", 0)
        self._largest = []
        return old

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._shielded(self._unload)

    def _unload(self) -> None:
        self._closed = True
        with contextlib.ExitStack() as stack:
            for part in (self.executor, self.fault_words, self._shapes):
                if part is not None:
                    stack.callback(part.close)
            self._order.finish()

    def _require_open(self) -> None:
        if self._closed:
            raise UsageError(f"The model {self._name!r} is closed.", "Load it again.")

    def _shielded(self, work: Callable[..., None], *arguments: Any) -> None:
        """Call `work` on this GPU, where no interrupt reaches it.

        While the session is paused, `work` stays on this thread, since an observer expects the launches there.
        """

        def on_this_gpu() -> None:
            with self.gpu.current():
                work(*arguments)

        if self.paused:
            on_this_gpu()
        else:
            uninterrupted(on_this_gpu)

    def _warm(self, plan: Plan, allocate: Callable[[Plan], list[DeviceArray]], captures: bool) -> None:
        arrays = allocate(plan)
        addresses = tuple(array.address for array in arrays)
        if self.fault_words is not None:
            self.fault_words.start_run()  # No one reads what this run reports.
            addresses += (self.fault_words.signal.address,)
        self._shapes.admit(plan)
        self._run_plainly(plan, addresses)
        if captures:
            self._capture(plan, addresses)

    def _replay(self, executable: Any, stream: int) -> None:
        self._order.follow(stream)
        then_always(lambda: cuda_call("cuGraphLaunch", executable, stream), lambda: self._order.note(stream))

    def _launch_slowly(self, plan: Plan, addresses: Addresses, stream: int) -> None:
        """Queue a run off the fast path: join the caller's capture, replay a graph, or run plainly.

        Only this thread touches `stream`, since the handle 2 names another stream in each thread.
        """
        self._require_open()
        if cuda_call("cuStreamIsCapturing", stream):
            self._join_capture(plan, addresses, stream)
        elif (executable := self._executable_for(plan, addresses)) is not None:
            self._replay(executable, stream)
        else:
            self._order.follow(stream)
            self._order.note(stream)
            try:
                self._shielded(self._run_and_capture, plan, addresses)
                self._order.follow(stream)
            except BaseException:
                # The caller is about to free the run's arrays, in the order of its own stream.
                with contextlib.suppress(RunError):
                    self._order.follow(stream)
                raise

    def _executable_for(self, plan: Plan, addresses: Addresses) -> Any:
        """An executable graph for these addresses, or None if that would take a capture."""
        if (replays := plan.replays) is None or self.paused:
            return None
        if addresses not in replays.ready and replays.move(addresses) is None and replays.can_serve(addresses):
            self._shielded(replays.add, addresses)
        return replays.ready.get(addresses)

    def _run_and_capture(self, plan: Plan, addresses: Addresses) -> None:
        """Run plainly, and then capture if the plan has a step of its own and is not resting after a failure."""
        if plan.step is None and self.captures and self._shapes.deserves_step(plan):
            self._shapes.admit(plan)
        self._run_plainly(plan, addresses)
        if plan.rest:
            plan.rest -= 1
        elif plan.step is not None and self.captures and not (self.paused or self._why_never):
            self._capture(plan, addresses)

    def _run_plainly(self, plan: Plan, addresses: Addresses) -> None:
        order = self._order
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
        plan.has_run = True
        if grows:
            self._largest = [*(seen for seen in self._largest if not _within(seen, plan.sizes)), plan.sizes]

    def _enqueue(self, plan: Plan, addresses: Addresses) -> None:
        """Queue one run on the model's own stream, and then the copies of its updates to their targets."""
        count = len(self._signature.inputs)
        inputs = [*addresses[:count], *(state.address for state in self._order.states)]
        bound = plan.layout.addresses(inputs, addresses[count : count + len(plan.layout.fresh)])
        step = self._shapes.step_for(plan)
        if self._faults is None or self.fault_words is None:
            step.enqueue(bound)
        else:
            signal = self.fault_words.signal
            # A captured run gets its event when it is instantiated.
            is_awaited = addresses[-1] == signal.address and not cuda_call("cuStreamIsCapturing", self.stream)
            with self._faults.reporting(addresses[-1], int(signal.event) if is_awaited else 0):
                step.enqueue(bound)
            if is_awaited and not self._faults.records_events:
                cuda_call("cuEventRecord", signal.event, self.stream)
        for at, target in plan.layout.copies:
            if plan.nbytes[at]:
                cuda_call("cuMemcpyDtoDAsync", bound[target], bound[at], plan.nbytes[at], self.stream)

    def _record(self, plan: Plan, addresses: Addresses) -> Any:
        return capture(lambda: self._enqueue(plan, addresses), self.stream, self.gpu.ordinal)

    def _capture(self, plan: Plan, addresses: Addresses) -> None:
        signal = None if self.fault_words is None else self.fault_words.signal
        plan.replays = plan.replays or Replays(self.gpu, max(plan.nbytes, default=0), signal)
        try:
            plan.replays.capture(addresses, functools.partial(self._record, plan))
        except (NotCapturable, RunError) as error:
            plan.back_off()
            self._last_failure = getattr(error, "cause", str(error)).rstrip(".")
            log = logger.info if self._warned else logger.warning
            self._warned = True
            log(
                "A capture of %r as a CUDA graph failed, so this shape runs without replay until one succeeds: %s.",
                self._name,
                self._last_failure,
            )
        else:
            self._last_failure = None

    def _drop_graphs(self, cause: Plan) -> None:
        if not self.captures and any(plan.replays for plan in self._shapes.residents):
            self._last_failure = f"a call at the sizes {cause.sizes} dropped the graphs after stop_capturing()"
            logger.warning("%r runs without replay: %s. Warm up the largest shape too.", self._name, self._last_failure)
        for plan in self._shapes.residents:
            plan.drop_graphs()

    def _join_capture(self, plan: Plan, addresses: Addresses, stream: int) -> None:
        """Add one run to the capture that the caller has under way on `stream`."""
        graphs: list[Any] = []

        def record() -> None:
            if self.executor.not_capturable:
                raise NotCapturable(self.executor.not_capturable)
            self._shapes.admit(plan)
            graphs.append(self._record(plan, addresses))
            plan.pinned = True
            if self.fault_words is not None:
                self.fault_words.note_captured(addresses[-1])

        try:
            self._shielded(record)
            add_to_capture(graphs[0], stream)
        except NotCapturable as reason:
            raise RunError(
                f"{self._name!r} cannot be part of a CUDA graph: {reason}.",
                "Run it once at this shape before the capture, or run it outside the capture.",
            ) from None
        finally:
            for graph in graphs:
                self._driver.cuGraphDestroy(graph)


def _within(sizes: Sizes, limits: Sizes) -> bool:
    """Whether each size is at most its limit."""
    return all(map(int.__le__, sizes, limits))
