"""Gives the loaded runners of a model new weights, between two runs and on all backends at once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence

from kl_core._backend.loading import load_methods
from kl_core._backend.protocol import Backend
from kl_core._interrupts import uninterrupted
from kl_core._run.runner import Runner
from kl_core._run.weight_slots import WeightSlot
from kl_core._store.bundle import Bundle
from kl_core._store.new_weights import NewBytes

Methods = Mapping[str, Runner]


def _slots(methods: Methods) -> list[WeightSlot]:
    return [slot for runner in methods.values() for slot in runner.weight_slots()]


def can_write(methods: Methods, changes: NewBytes) -> bool:
    """Whether the runners of one backend take these changes in place."""
    return all(slot.can_write(changes.keys()) for slot in _slots(methods))


def swap_weights(
    loaded: Sequence[tuple[Backend, Methods]], changes: NewBytes, rewritten: Bundle | None, commit: Callable[[], object]
) -> None:
    """Make the `changes` on each backend, and call `commit`. If anything fails first, nothing has changed.

    A backend that cannot write them in place loads `rewritten`, which is the bundle with those changes. Its runners
    then take the new executors, and so keep their state and their bound calls.
    """
    steps: list[Callable[[], None]] = []

    def take_steps() -> None:
        for step in (*steps, commit):
            step()

    with contextlib.ExitStack() as stack:
        fresh: dict[str, Methods] = {}
        for backend, methods in loaded:
            if not can_write(methods, changes):
                assert rewritten is not None
                fresh[backend.name] = load_methods(backend, rewritten)
                for runner in fresh[backend.name].values():
                    stack.callback(runner.close)
        for backend, methods in loaded:
            stack.enter_context(next(iter(methods.values())).turn)  # The methods of one backend share it.
            slots = _slots(methods)
            for slot in slots:
                stack.enter_context(slot.idle())
            if backend.name in fresh:
                for slot, other in zip(slots, _slots(fresh[backend.name]), strict=True):
                    steps.append(stack.enter_context(slot.taking_over(other)))
            else:
                steps += [functools.partial(slot.write, changes) for slot in slots]
        uninterrupted(take_steps)
