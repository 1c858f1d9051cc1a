"""How a loaded graph takes new weights: by writing them where they lie, or by changing its executor."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Set
from typing import Any

from kl_core._run.executor import Executor
from kl_core._store.new_weights import NewBytes


class WeightSlot:
    """The weights of one loaded graph. The caller of each method holds the model's `turn`."""

    def idle(self) -> contextlib.AbstractContextManager[Any]:
        """Wait for the runs under way, and let no other start in this block. The other methods are called in it."""
        return contextlib.nullcontext()

    def can_write(self, offsets: Set[int]) -> bool:
        """Whether `write` can replace the weights at these offsets of `weights.bin`."""
        return False

    def write(self, changes: NewBytes) -> None:
        """Overwrite weights in place. It takes no lock, so any thread may do it for the caller."""
        raise NotImplementedError

    def taking_over(self, fresh: Any) -> contextlib.AbstractContextManager[Callable[[], None]]:
        """Prepare to run as `fresh` does, the slot of the same graph in a bundle with other weights.

        The block gets a function that makes the change, and that takes no lock. Until then nothing has changed.
        """
        raise NotImplementedError


class ExecutorSlot(WeightSlot):
    """The weights of a runner that has one `executor`, and keeps nothing of it between runs."""

    def __init__(self, executor: Executor) -> None:
        self.executor = executor

    @contextlib.contextmanager
    def taking_over(self, fresh: ExecutorSlot) -> Iterator[Callable[[], None]]:
        def exchange() -> None:  # Closing the fresh runner then closes the old executor.
            self.executor, fresh.executor = fresh.executor, self.executor

        yield exchange
