"""The little that a backend implements to get a runner: running the graph on given addresses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from kl_core._spec.domain import Shape


class Step(Protocol):
    """The graph at one set of shapes. Its calls never overlap.

    It may have a method `reshape(shapes)`, which ends the validity of its captured work. One step then serves all
    the shapes that are too rare to be replayed, and otherwise each such call prepares its own.
    """

    def enqueue(self, addresses: Sequence[int]) -> None:
        """Queue one run on the executor's stream. A failure is a `RunError`.

        `addresses` are those of the signature's `graph_inputs` and then its `graph_outputs`, all dense.
        The stream may be under capture, and the captured work must stay valid until `close`.
        """

    def close(self) -> None:
        """Free what it holds. The executor's stream is ordered after all of its runs."""


class Executor(Protocol):
    """A loaded graph on one device.

    Addresses are multiples of `alignment`. If it `aliases`, an update that is `in_place` gets its
    target's address. `not_capturable` says why its runs must not be captured into CUDA graphs.

    Three attributes are optional. `max_steps` lowers the number of steps that are kept. `moves` counts the plain
    runs that made earlier captures invalid. `faults` is the `IndexFaults` that its plugin reports to.
    Its calls, and those of its steps, may come from any thread.
    """

    alignment: int
    aliases: bool
    not_capturable: str | None

    def prepare(self, shapes: Sequence[Shape]) -> Step:
        """Make a step for one set of shapes. They are in the order of the addresses, and inside the model's domain."""

    def close(self) -> None:
        """Free what it holds. Its steps are closed and their work is done."""
