"""Decides which sizes get a step of their own, and so can be replayed.

A capture costs several plain runs. So once the cache is full, a size takes another's place only if it is clearly
the more frequent, and sizes in random order run plainly instead of pushing each other out.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable

from kl_core._cuda.graph_cache import Replays
from kl_core._run.executor import Executor, Step
from kl_core._run.runner import Layout
from kl_core._spec.dtypes import DTYPES

MAX_SHAPES = 64
MAX_PLANS = 4096
# Each time that this many calls have found the cache full, the counts of all plans' calls are halved.
_HALF_LIFE = 1024
# To evict the rarest plan, another needs twice its calls and this many more.
_LEAD = 32
# The plain runs to wait after the first failed capture, and the most to wait after any.
_FIRST_RETRY = 4
_LAST_RETRY = 1 << 16

Sizes = tuple[int, ...]


class Plan:
    """What a graph keeps for one set of sizes. A call's addresses are those of its inputs and then of `layout.fresh`.

    - `step`: the plan's own step, if it is a resident of the cache. `replays` are the CUDA graphs of that step.
    - `pinned`: whether a CUDA graph of the caller's holds the step's work, so that the plan must not be evicted.
    - `calls`: the count of its recent calls. `age` is the cache's age when that count was last halved.
    - `rest`: how many more plain runs try no capture, since one has failed. `retry` is the rest after the next failure.
    """

    __slots__ = (
        *("__weakref__", "age", "calls", "has_run", "layout", "nbytes", "pinned", "replays", "rest", "retry"),
        *("sizes", "step"),
    )

    def __init__(self, sizes: Sizes, layout: Layout, age: int) -> None:
        self.sizes = sizes
        self.layout = layout
        self.age = age
        tensors = zip(layout.dtypes, layout.shapes, strict=True)
        self.nbytes = [DTYPES[dtype].itemsize * math.prod(shape) for dtype, shape in tensors]
        self.step: Step | None = None
        self.replays: Replays | None = None
        self.calls = 0
        self.rest = 0
        self.retry = _FIRST_RETRY
        self.has_run = False
        self.pinned = False

    def back_off(self) -> None:
        """Wait longer after each failed capture: 4 plain runs, then 16, then 64."""
        self.rest = self.retry
        self.retry = min(4 * self.retry, _LAST_RETRY)

    def drop_graphs(self) -> None:
        replays, self.replays = self.replays, None
        if replays is not None:
            replays.close()


class ShapeCache:
    """The plans of the shapes that a graph has been called with.

    Its `residents` have steps of their own, and all other plans share a spare one. The caller serialises its use.
    `settle` orders the executor's stream after all runs, as closing or reshaping a step requires.
    """

    def __init__(self, executor: Executor, settle: Callable[[], None]) -> None:
        self._executor = executor
        self._settle = settle
        self.capacity: int = min(getattr(executor, "max_steps", MAX_SHAPES), MAX_SHAPES)
        self.residents: list[Plan] = []
        self._plans: dict[Sizes, Plan] = {}
        # A bound call outlives its plan's place in `_plans`, and other calls must meet the same object.
        self._alive: weakref.WeakValueDictionary[Sizes, Plan] = weakref.WeakValueDictionary()
        self._spare: Step | None = None
        self._spare_sizes: Sizes | None = None
        self._age = 0  # How often the counts of calls have been halved.
        self._misses = 0

    def plan(self, sizes: Sizes, layout: Callable[[], Layout]) -> Plan:
        if (plan := self._alive.get(sizes)) is None:
            if len(self._plans) >= MAX_PLANS:
                del self._plans[next(iter(self._plans))]
            plan = self._plans[sizes] = self._alive[sizes] = Plan(sizes, layout(), self._age)
        return plan

    def deserves_step(self, plan: Plan) -> bool:
        """Whether a plan that has no step should get one now. This counts a miss, so ask once for each call."""
        if len(self.residents) < self.capacity:
            return plan.has_run
        self._misses += 1
        if self._misses == _HALF_LIFE:
            self._misses = 0
            self._age += 1
            for resident in self.residents:
                resident.calls = resident.calls // 2
                resident.age = self._age
        plan.calls = plan.calls >> (self._age - plan.age)  # The halvings that it has missed.
        plan.age = self._age
        if plan.calls < _LEAD or (rarest := self._rarest()) is None:
            return False
        return plan.calls >= 2 * rarest.calls + _LEAD

    def step_for(self, plan: Plan) -> Step:
        """The plan's own step, or else the spare one, which is valid until this method is next called."""
        if plan.step is not None:
            return plan.step
        if self._spare is not None and self._spare_sizes != plan.sizes:
            self._spare_sizes = None
            if (reshape := getattr(self._spare, "reshape", None)) is not None:
                reshape(plan.layout.shapes)
            else:
                self._close_spare()
        if self._spare is None:
            self._spare = self._executor.prepare(plan.layout.shapes)
        self._spare_sizes = plan.sizes
        return self._spare

    def admit(self, plan: Plan) -> None:
        """Make `plan` a resident, with the spare step as its own.

        If the cache is full, the rarest plan is evicted, and its step becomes the spare one.
        """
        if plan.step is not None:
            return
        plan.step = self.step_for(plan)
        plan.age = self._age
        self._spare = None
        if len(self.residents) >= self.capacity and (rarest := self._rarest()) is not None:
            self._settle()
            self.residents.remove(rarest)
            rarest.drop_graphs()
            self._spare = rarest.step
            self._spare_sizes = rarest.sizes
            rarest.step = None
        self.residents.append(plan)

    def start_again(self, executor: Executor) -> None:
        """Close all steps, and take the next ones from `executor`. The plans that callers hold stay valid."""
        self.close()
        self._executor = executor
        for plan in list(self._alive.values()):
            plan.has_run = False

    def close(self) -> None:
        while self.residents:
            plan = self.residents.pop()
            plan.drop_graphs()
            step, plan.step = plan.step, None
            assert step is not None
            step.close()
        self._plans.clear()
        spare, self._spare = self._spare, None
        if spare is not None:
            spare.close()

    def _rarest(self) -> Plan | None:
        return min((plan for plan in self.residents if not plan.pinned), key=lambda plan: plan.calls, default=None)

    def _close_spare(self) -> None:
        spare, self._spare = self._spare, None
        assert spare is not None
        self._settle()
        spare.close()
