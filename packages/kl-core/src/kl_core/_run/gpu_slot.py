"""How a graph that runs on GPUs takes new weights."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Set

from kl_core._cuda.driver import Gpu
from kl_core._interrupts import uninterrupted
from kl_core._run.device_session import DeviceSession, OpenExecutor
from kl_core._run.executor import Executor
from kl_core._run.state import Bytes
from kl_core._run.weight_slots import WeightSlot
from kl_core._store.new_weights import NewBytes


class GpuSlot(WeightSlot):
    """The weights of one graph, in the `sessions` that it has and in those that it will get.

    `copied` is as in `WeightUse`. If it is None, no weight can be written in place.
    """

    def __init__(
        self, sessions: Mapping[int, DeviceSession], open_executor: OpenExecutor, copied: Collection[int] | None
    ) -> None:
        self._sessions = sessions
        self._open_executor = open_executor
        self._copied = copied
        self._written: dict[int, Bytes] = {}  # What differs from the files that `_open_executor` reads.

    def open_executor(self, gpu: Gpu, stream: int) -> Executor:
        """An executor that has the present weights."""
        executor = self._open_executor(gpu, stream)
        try:
            self._write_to(executor, stream)
        except BaseException:
            executor.close()
            raise
        return executor

    @contextlib.contextmanager
    def idle(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for session in self._sessions.values():
                stack.enter_context(session.idle())
            yield

    def can_write(self, offsets: Set[int]) -> bool:
        return self._copied is not None and offsets.isdisjoint(self._copied)

    def write(self, changes: NewBytes) -> None:
        self._written.update(changes)
        for session in self._sessions.values():
            with session.gpu.current():
                self._write_to(session.executor, session.stream)

    def _write_to(self, executor: Executor, stream: int) -> None:
        if self._written:
            executor.gpu_weights.overwrite(self._written, stream)  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def taking_over(self, fresh: GpuSlot) -> Iterator[Callable[[], None]]:
        # Each session's new executor, and after the change its old one. Either way it is closed in the end.
        spare: dict[DeviceSession, Executor] = {}

        def load(session: DeviceSession) -> None:
            with session.gpu.current():
                spare[session] = fresh.open_executor(session.gpu, session.stream)

        def change() -> None:
            self._open_executor = fresh._open_executor
            self._written = {}
            for session, executor in spare.items():
                spare[session] = session.exchange_executor(executor)

        def close() -> None:
            for session, executor in spare.items():
                with session.gpu.current():
                    executor.close()

        try:
            for session in self._sessions.values():
                session.require_no_callers_graph()
                uninterrupted(functools.partial(load, session))
            yield change
        finally:
            uninterrupted(close)
