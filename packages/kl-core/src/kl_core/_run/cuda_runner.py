"""The runner for executors that work on a GPU: binding, streams and replay."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from kl_core._arrays.device_array import DeviceArray, release_spare_memory
from kl_core._arrays.frameworks import Maker, Shortcut, Torch, library_of, stream_handle
from kl_core._arrays.views import is_torch, view_of
from kl_core._cuda.driver import cuda_call, current_gpu, get_gpu
from kl_core._cuda.in_flight import InFlight
from kl_core._errors import InputError, RunError, UsageError
from kl_core._interrupts import then_always, uninterrupted
from kl_core._run.checked_call import CheckedCall
from kl_core._run.device_session import DeviceSession, OpenExecutor
from kl_core._run.gpu_slot import GpuSlot
from kl_core._run.run_order import RunOrder
from kl_core._run.runner import Bound, Runner
from kl_core._run.shape_cache import MAX_PLANS, Plan
from kl_core._run.state import Bytes, starting_value, writes_to_reset
from kl_core._run.warm_up import blank_inputs, sizes_to_warm
from kl_core._run.weight_slots import WeightSlot
from kl_core._spec.manifest import WeightUse
from kl_core._store.bundle import Bundle
from kl_core._store.shared import Shared


def _close(sessions: dict[int, DeviceSession], orders: dict[Hashable, RunOrder], shared: Shared) -> None:
    with contextlib.ExitStack() as stack:
        stack.callback(release_spare_memory)
        while orders:
            stack.callback(shared.release, orders.popitem()[0])
        while sessions:
            stack.callback(sessions.popitem()[1].close)


def _close_quietly(*parts: Any) -> None:
    with contextlib.suppress(RunError):
        _close(*parts)


def _launch_and_mark(launch: Callable[..., None], in_flight: InFlight, *arguments: Any) -> None:
    """Launch, and then mark `in_flight` on the launch's stream, which is its last argument."""
    then_always(lambda: launch(*arguments), lambda: in_flight.mark(arguments[-1]))


class CudaRunner(Runner):
    """Runs a graph on GPUs, and replays it from CUDA graphs.

    `open_executor(gpu, stream)` is called once for each device that inputs arrive on. With the backend's
    `weights`, new ones are written into each executor's `gpu_weights`, unless the runtime has copied them.
    """

    def __init__(
        self,
        bundle: Bundle,
        open_executor: OpenExecutor,
        *,
        in_memory_order: bool = False,
        weights: WeightUse | None = None,
    ) -> None:
        super().__init__(bundle, in_memory_order=in_memory_order)
        self._sessions: dict[int, DeviceSession] = {}
        self._slot = GpuSlot(self._sessions, open_executor, None if weights is None else weights.copied)
        self._orders: dict[Hashable, RunOrder] = {}
        self._paused = 0
        self._captures = True
        # For each type of array, the function that gives an array's description and its address.
        self._describers: dict[type, Callable[[Any], tuple[Any, int]]] = {}
        # What the checks found for earlier calls, by the descriptions of their inputs. A call like those skips them.
        self._known: dict[tuple[Any, ...], tuple[DeviceSession, Plan, list[Maker], Shortcut, int]] = {}
        signature = self._signature
        flat = all(child.kind == "tensor" for child in signature.args.children) and not signature.kwargs.children
        # A tuple of this many arrays needs no flattening. No tuple has the length -1.
        self._flat_count = len(signature.inputs) if flat else -1
        self._permutes = self._graph_signature.inputs != signature.inputs
        self._returns_one = signature.returns.kind == "tensor"
        weakref.finalize(self, _close_quietly, self._sessions, self._orders, self._shared).atexit = False

    def run(self, inputs: Any, kwargs: Mapping[str, Any] | None = None, stream: Any = None) -> Any:
        """Run a call. This is the hot path: a call like an earlier one skips the checks of `_run_checked`."""
        flat = type(inputs) is tuple and len(inputs) == self._flat_count and not kwargs
        arrays = inputs if flat else self._signature.flatten(inputs, kwargs)
        kinds = []
        addresses = []
        describers = self._describers
        try:
            for array in arrays:
                kind, address = describers[type(array)](array)
                kinds.append(kind)
                addresses.append(address)
            known = self._known.get(tuple(kinds))
        except (KeyError, RuntimeError):  # Another kind of array, or a tensor with no plain memory.
            known = None
        if known is None:
            return self._run_checked(arrays, stream)
        session, plan, makers, shortcut, alignment = known
        if shortcut.obstacle() is not None:
            return self._run_checked(arrays, stream)
        for address in addresses:
            if address % alignment or not address:
                return self._run_checked(arrays, stream)
        handle = shortcut.current_stream()
        if (stream is not None and stream_handle(stream) != handle) or (
            self._written and self._overlap(plan, addresses)
        ):
            return self._run_checked(arrays, stream)
        fresh = []
        for make in makers:
            array, address = make()
            fresh.append(array)
            addresses.append(address)
        session.run(plan, tuple(addresses), handle)
        return fresh[0] if self._returns_one else self._signature.returns.build(fresh, arrays)

    def bind(
        self, inputs: Any, kwargs: Mapping[str, Any] | None = None, outputs: Any = None, stream: Any = None
    ) -> Bound:
        arrays = self._signature.flatten(inputs, kwargs)
        call = self._check(arrays, stream)
        plan = call.plan
        session = call.session
        given = [] if outputs is None else self._listed(outputs)
        views = call.views + [view_of(array, "outputs", call.stream) for array in given]
        self._require_bindable(views, plan.layout, call.device, session.executor.alignment)
        made = [call.empty(at) for at in plan.layout.fresh[len(given) : len(self._signature.results)]]
        made += self._scratch_for_updates(call)
        addresses = (*(view.address for view in views), *(address for _, address in made))
        returned = self._signature.returns.build(given + [array for array, _ in made], arrays)
        launch = session.launch
        device = call.device
        fixed = call.stream
        with session.gpu.current():
            foreign = call.wait_for_producers(views)
        if converted := self._converted(call.views):
            launch, addresses = call.converting(converted, self._written, addresses)
        if foreign:
            launch = functools.partial(_launch_and_mark, launch, InFlight(session.gpu, (views, made)))
        check = peek = None
        if session.fault_words is not None:
            addresses += (word := session.lend_word(),)
            check = functools.partial(session.check, word)
            peek = functools.partial(session.fault_words.is_set, word)
            weakref.finalize(check, session.fault_words.give_back, word).atexit = False
        held = (self, views, made, stream)
        if stream is None and isinstance(call.library, Torch):
            current = call.library.raw_stream
            return Bound(returned, lambda: launch(plan, addresses, current(device)), held, check, peek)
        return Bound(returned, functools.partial(launch, plan, addresses, fixed), held, check, peek)

    def _scratch_for_updates(self, call: CheckedCall) -> list[tuple[DeviceArray, int]]:
        """An array and its address, for each update that is copied to its target after the run."""
        layout = call.plan.layout
        order = self._order_on(call.device)
        arrays = []
        for number, (at, _) in enumerate(layout.copies):
            key = (number, layout.shapes[at], layout.dtypes[at])
            arrays.append(order.scratch.get(key) or DeviceArray(*key[1:], call.device, order.stream))
            order.scratch[key] = arrays[-1]
        return [(array, array.address) for array in arrays]

    def warm_up(self, shapes: Iterable[Any]) -> None:
        wanted = sizes_to_warm(self._signature, shapes)
        if not self._captures:
            raise UsageError(
                "warm_up captures CUDA graphs, which stop_capturing() has forbidden.", "Warm up before that."
            )
        device = self._order_on(current_gpu().ordinal).gpu.ordinal
        session = self._session(device, 0)

        def allocate(plan: Plan) -> list[DeviceArray]:
            layout = plan.layout
            count = len(self._labels)
            positions = (*range(count), *layout.fresh)
            arrays = [DeviceArray(layout.shapes[at], layout.dtypes[at], device, session.stream) for at in positions]
            for array, values in zip(arrays, blank_inputs(self.bundle.manifest, layout.shapes[:count]), strict=False):
                array.upload(values)
            return arrays

        try:
            session.warm_up([session.plan(sizes) for sizes in wanted], allocate)
        finally:
            release_spare_memory()

    def stop_capturing(self) -> None:
        with self.turn:
            self._require_open()
            self._captures = False
            for session in self._sessions.values():
                session.stop_capturing()

    def check_captured(self) -> None:
        self._require_open()
        for session in list(self._sessions.values()):
            if session.fault_words is not None:
                session.check(session.fault_words.for_captures)

    def manual_seed(self, seed: int) -> None:
        with self.turn:
            self._require_open()
            self._shared.seed = seed
            if RunOrder in self._shared:  # Otherwise the first call is still free to choose the GPU.
                super().manual_seed(seed)

    def reset_state(self) -> None:
        with self.turn:
            self._require_open()
            if RunOrder in self._shared:
                for write in writes_to_reset(self.bundle, None, None):
                    self.write_state(*write)

    def read_state(self, index: int) -> Bytes:
        with self.turn:
            self._require_open()
            if RunOrder not in self._shared:
                return starting_value(self.bundle, index, self._shared.seed)
            return self._order_on(current_gpu().ordinal).read(index)

    def write_state(self, index: int, start: int, data: Bytes) -> None:
        with self.turn:
            self._order_on(current_gpu().ordinal).write(index, start, data)

    def weight_slots(self) -> list[WeightSlot]:
        return [self._slot]

    def close(self) -> None:
        with self.turn:
            self._closed = True
            self._known.clear()
            _close(self._sessions, self._orders, self._shared)

    @property
    def why_not_replayed(self) -> str | None:
        """Why calls run plainly, or None if they are replayed from CUDA graphs."""
        return next((session.why_plain for session in list(self._sessions.values()) if session.why_plain), None)

    @contextlib.contextmanager
    def plainly(self) -> Iterator[None]:
        """Replay nothing meanwhile, so that the plugin performs each launch and observers see it."""
        self._pause(1)
        try:
            yield
        finally:
            self._pause(-1)

    def _pause(self, change: int) -> None:
        with self.turn:
            self._paused += change
            for session in self._sessions.values():
                session.paused = self._paused

    def _overlap(self, plan: Plan, addresses: list[int]) -> bool:
        """Whether an input that the model updates shares memory with another input."""
        sizes = plan.nbytes
        return any(
            other != index and start < addresses[index] + sizes[index] and addresses[index] < start + sizes[other]
            for index in self._written
            for other, start in enumerate(addresses)
        )

    def _order_on(self, device: int) -> RunOrder:
        """The `RunOrder` for this device. A model with state has only one, on the GPU that it was first used on."""
        key = RunOrder if self._signature.states else (RunOrder, device)

        def acquire() -> None:
            self._orders[key] = self._shared.acquire(key, lambda: RunOrder(self.bundle, get_gpu(device), self._shared))

        with self.turn:
            self._require_open()
            if key not in self._orders:
                uninterrupted(acquire)
            return self._orders[key]

    def _session(self, device: int, stream: int) -> DeviceSession:
        """The session for this device. The first call for a device loads it."""
        with self.turn:
            self._require_open()
            if device in self._sessions:
                return self._sessions[device]
            gpu = get_gpu(device)
            self.bundle.require_device(gpu.arch, gpu.driver, gpu.shared_limit)
            with gpu.current():
                if cuda_call("cuStreamIsCapturing", stream):
                    raise UsageError(
                        "A model cannot load during a CUDA graph capture.", "Run it once before the capture."
                    )
            order = self._order_on(device)
            if order.gpu != gpu:
                raise InputError(
                    f"The model's state is on cuda:{order.gpu.ordinal}, and the inputs are on cuda:{device}.",
                    "Load the model once for each GPU.",
                )

            def load() -> None:
                session = DeviceSession(self.bundle, self._graph_signature, order, self._slot.open_executor)
                session.paused = self._paused
                session.captures = self._captures
                self._sessions[device] = session

            with order.lock:
                uninterrupted(load)
            return self._sessions[device]

    def _check(self, arrays: Sequence[Any], stream: Any) -> CheckedCall:
        """Check a call's inputs, and choose its device and its stream."""
        handle = stream_handle(stream)
        views = [view_of(array, label, handle) for array, label in zip(arrays, self._labels, strict=True)]
        sizes = self._solve(views)
        device = next((view.device for view in views if view.device is not None), None)
        for view, label in zip(views, self._labels, strict=True):
            if view.device not in (None, device) or (view.device is None and is_torch(view.owner)):
                expected = "a CUDA device" if device is None else f"device cuda:{device}"
                came = "cpu" if view.device is None else f"cuda:{view.device}"
                raise InputError(
                    f"Input {label!r}: expected {expected}, got {came}.",
                    "Move all inputs to one GPU, or pass numpy arrays.",
                )
        device = current_gpu().ordinal if device is None else device
        library = library_of(arrays)
        if handle is None:
            choices = (library.current_stream(device), *(view.stream for view in views), 0)
            handle = next(choice for choice in choices if choice is not None)
            if handle > 1:  # DLPack producers were told above that the default stream would read. Tell them again.
                views = [view_of(array, label, handle) for array, label in zip(arrays, self._labels, strict=True)]
        session = self._session(device, handle)
        return CheckedCall(self._for_graph(views), library, session, session.plan(sizes), device, handle)

    def _run_checked(self, arrays: Sequence[Any], stream: Any) -> Any:
        call = self._check(arrays, stream)
        plan = call.plan
        session = call.session
        views = call.views
        with session.gpu.current():
            in_flight = InFlight(session.gpu, views) if call.wait_for_producers(views) else None
            fresh = [call.empty(at) for at in plan.layout.fresh]
            work = functools.partial(call.run_on_copies, self._written, [address for _, address in fresh])
            if in_flight is None:
                work()
            else:
                then_always(work, functools.partial(in_flight.mark, call.stream))
        results = [array for array, _ in fresh[: len(self._signature.results)]]
        in_torch = isinstance(call.library, Torch)
        if not in_torch and all(view.device is None for view in views):
            results = [array.numpy() for array in results]
        elif in_torch and self._host_results:
            results = call.moved_to_host(results, self._host_results)
        elif all(view.is_dense for view in views) and not self._signature.assumptions:
            self._remember(arrays, call)
        return self._signature.returns.build(results, arrays)

    def _remember(self, arrays: Sequence[Any], call: CheckedCall) -> None:
        """Keep what the checks found, so that `run` can skip them for later calls with arrays like these."""
        alike = len(set(map(type, arrays))) == 1 or all(map(is_torch, arrays))
        if not alike or (shortcut := call.library.shortcut(arrays, call.device, strided=self._permutes)) is None:
            return
        layout = call.plan.layout
        key = tuple(shortcut.describe(array)[0] for array in arrays)
        if key in self._known:
            return
        makers = [shortcut.maker(layout.shapes[at], layout.dtypes[at]) for at in layout.fresh]
        alignment = call.session.executor.alignment
        with self.turn:
            if len(self._known) >= MAX_PLANS:
                self._known.clear()
            self._describers.update(dict.fromkeys(map(type, arrays), shortcut.describe))
            self._known[key] = (call.session, call.plan, makers, shortcut, alignment)
