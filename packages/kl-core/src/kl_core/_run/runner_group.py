"""What the runners that hand a call to others have in common."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from kl_core._run.runner import Runner
from kl_core._run.state import Bytes
from kl_core._run.weight_slots import WeightSlot


class RunnerGroup(Runner):
    """A runner for several graphs of one method. Its `runners` share their state, and it closes them."""

    def __init__(self, runners: Sequence[Runner]) -> None:
        super().__init__(runners[0].bundle)
        self.runners = runners
        self.turn = runners[0].turn

    @property
    def first_graph(self) -> Runner:
        return self.runners[0].first_graph

    def stop_capturing(self) -> None:
        for runner in self.runners:
            runner.stop_capturing()

    def check_captured(self) -> None:
        for runner in self.runners:
            runner.check_captured()

    def reset_state(self) -> None:
        self.runners[0].reset_state()

    def manual_seed(self, seed: int) -> None:
        self.runners[0].manual_seed(seed)

    def read_state(self, index: int) -> Bytes:
        return self.runners[0].read_state(index)

    def write_state(self, index: int, start: int, data: Bytes) -> None:
        self.runners[0].write_state(index, start, data)

    def weight_slots(self) -> list[WeightSlot]:
        return [slot for runner in self.runners for slot in runner.weight_slots()]

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for runner in self.runners:
                stack.callback(runner.close)

    @property
    def why_not_replayed(self) -> str | None:
        for runner in self.runners:
            reason: str | None = getattr(runner, "why_not_replayed", None)
            if reason:
                return reason
        return None

    @contextlib.contextmanager
    def plainly(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for runner in self.runners:
                stack.enter_context(getattr(runner, "plainly", contextlib.nullcontext)())
            yield
