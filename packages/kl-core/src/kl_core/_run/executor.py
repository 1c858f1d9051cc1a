"""The little that a backend implements to get a runner: running the graph on given addresses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from kl_core._spec.domain import Shape


class Step(Protocol):
    """A graph that is prepared for one set of shapes. No two calls of a step's methods overlap.

    A step may also have a method `reshape(shapes)`, after which the work that was captured from it is invalid. With
    that method, one step serves all the shapes that are too rare to be replayed. Without it, each prepares its own.
    """

    def enqueue(self, addresses: Sequence[int]) -> None:
        """Queue one run on the executor's stream. A failure is a `RunError`.

        `addresses` are those of the signature's `graph_inputs` and then its `graph_outputs`, all dense.
        The stream may be under capture, and the captured work must stay valid until `close`.
        """

    def close(self) -> None:
        """Free what it holds. The executor's stream is ordered after all of its runs."""


class Executor(Protocol):
    """A loaded graph on one device. Its methods, and those of its steps, may be called from any thread.

    - `alignment`: every address that it is given is a multiple of this.
    - `aliases`: whether an update that is `in_place` gets the address of the tensor that it updates.
    - `not_capturable`: why its runs must not be captured into CUDA graphs, or None if they may be.

    Four more attributes are optional:

    - `max_steps`: the most steps to keep, if that is fewer than the runner would.
    - `moves`: how many plain runs have made earlier captures invalid.
    - `faults`: the `IndexFaults` that its plugin reports to.
    - `gpu_weights`: the `GpuWeights` that its runs read, if its `CudaRunner` was given `weights`.
    """

    alignment: int
    aliases: bool
    not_capturable: str | None

    def prepare(self, shapes: Sequence[Shape]) -> Step:
        """Make a step for one set of shapes. They are in the order of the addresses, and inside the model's domain."""

    def close(self) -> None:
        """Free what it holds. Its steps are closed and their work is done."""
