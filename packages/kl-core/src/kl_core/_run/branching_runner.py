"""Runs a method that has several graphs, each for its own sizes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kl_core._arrays.views import view_of
from kl_core._errors import InputError
from kl_core._run.runner import Bound, Runner
from kl_core._run.runner_group import RunnerGroup
from kl_core._run.shape_cache import MAX_PLANS
from kl_core._run.warm_up import input_shapes, listed_calls
from kl_core._spec.domain import Shape


class BranchingRunner(RunnerGroup):
    """The runner of a method with several graphs.

    A call goes to a specialised graph that takes its shapes, or else to the first of `runners` that does.
    """

    def __init__(self, runners: Sequence[Runner]) -> None:
        super().__init__(runners)
        self._chosen: dict[tuple[Any, ...], Runner] = {}

    def run(self, inputs: Any, kwargs: Mapping[str, Any] | None = None, stream: Any = None) -> Any:
        return self._runner_of_call(inputs, kwargs).run(inputs, kwargs, stream)

    def bind(
        self, inputs: Any, kwargs: Mapping[str, Any] | None = None, outputs: Any = None, stream: Any = None
    ) -> Bound:
        return self._runner_of_call(inputs, kwargs).bind(inputs, kwargs, outputs, stream)

    def warm_up(self, shapes: Iterable[Any]) -> None:
        calls = [input_shapes(self._signature, call) for call in listed_calls(shapes)]
        chosen = list(map(self._runner_of_shapes, calls))
        for runner in dict.fromkeys(chosen or self.runners):  # With no shapes, it only loads them.
            runner.warm_up([call for call, choice in zip(calls, chosen, strict=True) if choice is runner])

    def _runner_of_call(self, inputs: Any, kwargs: Mapping[str, Any] | None) -> Runner:
        pairs = zip(self._signature.flatten(inputs, kwargs), self._labels, strict=True)
        shapes = tuple(
            tuple(array.shape if hasattr(array, "shape") else view_of(array, label).shape) for array, label in pairs
        )
        if (runner := self._chosen.get(shapes)) is None:
            if len(self._chosen) >= MAX_PLANS:
                self._chosen.clear()
            runner = self._chosen[shapes] = self._runner_of_shapes(shapes)
        return runner

    def _runner_of_shapes(self, shapes: Sequence[Shape]) -> Runner:
        """The runner whose graph takes these shapes. If there is none, the first runner, whose error will say why."""
        dtypes = [info.dtype for info in self._signature.inputs]
        for runner in sorted(self.runners, key=lambda runner: not runner.bundle.manifest.specialised):
            with contextlib.suppress(InputError):
                runner.bundle.manifest.signature.solve(dtypes, shapes)
                return runner
        return self.runners[0]
