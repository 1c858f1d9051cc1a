"""Replaces each operator that neither the generator nor the runtime takes whole by others that they take.

Decomposing asks questions about sizes, and can fail. So a `Rehearsal` tries it while `forward` is traced, where the
answers become guards of the trace, and a refusal can name the submodule. The pass itself runs on the finished tape.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from kl_core import TraceError
from kl_trace._capture.extensions import extension_refusal, is_extension
from kl_trace._capture.steps import record_steps
from kl_trace._capture.storages import REWRITE
from kl_trace._compat.torch_api import OWN_NAMESPACE, OpOverload, decomposition_table
from kl_trace._example.origin import pinned_origin, refusal
from kl_trace._ir.cuts import Unread
from kl_trace._ir.operators import Call, Goal, about
from kl_trace._ir.tape import Event, Operation, Ref, Storage, Tape, as_key, is_assertion, reads, renamed, writes
from kl_trace._passes.empty_sizes import guard_empty_sizes
from kl_trace._sizes.shape_env import Guard, SizeEnv

_REMEDY_GENERATE = "Compile without optimize=False (--no-optimize)."


def decompose_operators(tape: Tape, env: SizeEnv, goal: Goal, require: Callable[[Guard], None]) -> Tape:
    """The tape, with only operators that have a rule or an ONNX form.

    Requires: this is the first pass, and `env` has assumed nothing yet.
    Ensures: each storage keeps its number. `require` gets each condition on the sizes that the new tape needs.
    """
    try:
        tape = _Decomposer(env, goal).tape_of(tape)
    except (RuntimeError, IndexError, ValueError) as error:
        remedy = REWRITE if goal.generates else _REMEDY_GENERATE
        raise TraceError(f"An operator cannot be decomposed into simpler ones: {error}", remedy) from error
    guard_empty_sizes(env, tape, tape.results)
    for guard in env.assumed.values():
        require(guard)
    return tape


class Rehearsal:
    """The `Reviewer` of a trace whose tape will be decomposed for `goal`."""

    def __init__(self, goal: Goal, env: SizeEnv, tape: Tape) -> None:
        self._env = env
        self._tape = tape
        self._unread = Unread(tape, env.unread, env.symbols.expr)
        self._decomposer = _Decomposer(env.fork(), goal)

    def review(self, event: Operation) -> None:
        if self._unread.is_in(event):  # It is dead, or belongs to a later stage.
            return
        self._decomposer.called = self._env.operators[0]
        try:
            self._decomposer.steps_of(event, self._tape.storages)
        finally:
            assumed = self._decomposer.env.assumed
            while assumed:
                guard = assumed.pop(next(iter(assumed)))
                self._env.adopt(guard.holds, guard.fixed)

    def finish(self, tape: Tape, results: list[Ref]) -> None:
        if self._env.may_be_zero:
            guard_empty_sizes(self._env, self._decomposer.tape_of(tape), results)


class _Decomposer:
    """Decomposes operators at the point of `env`. Calls that differ only in their storages are decomposed once.

    `called` is the name by which the model has called the present operator, if that is known.
    """

    def __init__(self, env: SizeEnv, goal: Goal) -> None:
        self.env = env
        self.called: str | None = None
        self._goal = goal
        self._under_way: list[OpOverload] = []

    def tape_of(self, tape: Tape) -> Tape:
        storages = list(tape.storages)
        events: list[Event] = []
        for event in tape.events:
            steps = self.steps_of(event, storages) if isinstance(event, Operation) else None
            events += [event] if steps is None else _spliced(steps, event, storages)
        return replace(tape, storages=storages, events=events, copies=[])

    def steps_of(self, event: Operation, storages: Sequence[Storage]) -> Tape | None:
        """The tape of the events that replace `event`, or None if it stays. Its first storages are `_touched`."""
        if is_assertion(event):
            return None
        op = event.op
        candidates = self._candidates(event, self._goal)
        steps = None
        if candidates:
            numbers = _touched(event)
            alone = renamed(event, {number: at for at, number in enumerate(numbers)})
            described = [_anonymous(storages[number], is_output=number in writes(event)) for number in numbers]
            devices = [storage.device for storage in described]
            call = as_key([alone.args, alone.kwargs, alone.outputs, described, devices])
            key = (self._goal, op, op in self._under_way, call)
            steps = self.env.remembered(key, lambda: self._first_that_applies(candidates, alone, described))
        if steps is None and not (_is_generated(op, self._goal) or self._goal.runtime_has(op)):
            raise self._refusal(event)
        return steps

    def _candidates(self, event: Operation, goal: Goal) -> list[Callable[..., Any]]:
        """The functions that may compute `event` from other operators, the preferred first."""
        op = event.op
        known = about(op)
        found: list[Callable[..., Any]] = [
            functools.partial(own.steps, op) for own in known.decompositions if own.when(Call(event), goal)
        ]
        if _is_generated(op, goal) or op in self._under_way:
            return found
        has_generated_parts = known.generated_in_parts or torch.Tag.pointwise in op.tags or op.namespace == "prims"
        if (goal.generates and has_generated_parts) or not goal.runtime_has(op):
            # A primitive names the ATen operator that it stands for, whose decomposition may be that primitive.
            in_aten = getattr(op.overloadpacket, "impl_aten", None) if goal.generates else None
            if (pytorchs := decomposition_table.get(op) or in_aten) is not None:
                found.append(pytorchs)
        return found

    def _first_that_applies(
        self, candidates: Sequence[Callable[..., Any]], event: Operation, storages: Sequence[Storage]
    ) -> Tape | None:
        for candidate in candidates:
            steps = record_steps(self.env, event, storages, candidate)
            if steps is None:
                continue
            # A family's own rewrite may call its operator again, with arguments that are one step simpler.
            is_own = isinstance(candidate, functools.partial) and candidate.args == (event.op,)
            outer = self._under_way
            self._under_way = outer if is_own else [*outer, event.op]
            try:
                return self.tape_of(steps)
            finally:
                self._under_way = outer
        return None

    def _refusal(self, event: Operation) -> TraceError:
        op = event.op
        with_kernels = replace(self._goal, generates=True)
        would_be_generated = _is_generated(op, with_kernels) or self._candidates(event, with_kernels)
        if would_be_generated and not self._goal.generates:
            reason, remedy = "which only a generated kernel can compute", _REMEDY_GENERATE
        else:
            reason, remedy = "which kernel-lens does not implement", REWRITE
        with pinned_origin(event.origin):
            if is_extension(op):
                return extension_refusal(op)
            name = op.overloadpacket.__name__
            if op.namespace == OWN_NAMESPACE or self.called in (None, name):
                return refusal(f"calls {self.called or name}, {reason}", remedy)
            return refusal(f"calls {self.called}. That needs {op}, {reason}", remedy)


def _is_generated(op: OpOverload, goal: Goal) -> bool:
    return goal.generates and about(op).rule is not None


def _touched(event: Event) -> list[int]:
    """The storages of an event's operands, and then those of its outputs."""
    return list(dict.fromkeys([*reads(event), *writes(event)]))


def _anonymous(storage: Storage, *, is_output: bool) -> Storage:
    """What a decomposition may know of a storage: not where its contents come from."""
    return Storage("computed" if is_output else "input", storage.dtype, storage.shape, device=storage.device)


def _spliced(steps: Tape, event: Event, storages: list[Storage]) -> list[Event]:
    """The events of `steps`, as they take the place of `event` on a tape. Their storages are added to `storages`."""
    numbers = _touched(event)
    for at, number in enumerate(numbers):
        if number in writes(event):
            storages[number] = steps.storages[at]
    for added in steps.storages[len(numbers) :]:
        numbers.append(len(storages))
        storages.append(added)
    renumbering = dict(enumerate(numbers))
    return [replace(renamed(step, renumbering), origin=event.origin) for step in steps.events]
