"""One trace of a model, at one point of its range."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kl_core import RANDOM_STATE, Condition, Expr, KernelLensError, TraceError, Tree, logger
from kl_trace._capture.blockers import Blockers
from kl_trace._capture.host_reads import ConvertsRead, HostReads
from kl_trace._capture.intercept import Launches
from kl_trace._capture.operand_types import OperandTypes
from kl_trace._capture.path import ExecutionPath
from kl_trace._capture.python_state.contents import is_native_iterator
from kl_trace._capture.python_state.frozen import frozen_module
from kl_trace._capture.python_state.rebinding import record_rebinding
from kl_trace._capture.python_state.repeated_calls import (
    USE_A_BUFFER,
    depends_on_earlier_calls,
    hold_the_same,
    made_from,
    tables_made_by_kernels,
)
from kl_trace._capture.python_state.snapshot import Change, Reach, Snapshot, clear_caches_holding
from kl_trace._capture.python_state.steady import MAX_CALLS, Comparison, labels_of
from kl_trace._capture.questions.asked import Asked, Assumed
from kl_trace._capture.questions.contrary import Contrary
from kl_trace._capture.random_numbers import random_state
from kl_trace._capture.recorder import Recorder, Reviewer
from kl_trace._capture.shims.compiling import Answers
from kl_trace._capture.shims.conversions import Conversions, Site
from kl_trace._capture.shims.host_math import NeedsPlainSizes
from kl_trace._capture.shims.install import Questions, install_shims, watching
from kl_trace._capture.shims.outside_world import OutsideWorld
from kl_trace._compat.patches import Patches
from kl_trace._compat.torch_api import plain_cpu_kernels, storage_id
from kl_trace._example.containers import tree_of
from kl_trace._example.example import Example, dtype_name
from kl_trace._example.origin import origin_of, raising_what_is_caught
from kl_trace._ir.cuts import Unread, label_of, touched
from kl_trace._ir.fingerprint import fingerprints
from kl_trace._ir.tape import KernelLaunch, Ref, Tape, reads
from kl_trace._kernels.compiler import Compiler
from kl_trace._sizes.declare import Declaration
from kl_trace._sizes.shape_env import Guard, NeedsValue, SizeEnv
from kl_trace._sizes.symbols import Symbols

__all__ = ["Earlier", "ExecutionPath", "Failed", "Tracer", "ZeroNeedsOwnStages"]

# The examples on which a second call has shown that no state hides where a snapshot cannot see it.
_called_again: weakref.WeakSet[Example] = weakref.WeakSet()


@dataclass(frozen=True)
class Earlier:
    """The stage before the one that is traced. Its `path` has run, so these `conditions` hold."""

    path: ExecutionPath
    conditions: tuple[Condition, ...]


class Failed(Exception):
    """A trace that ended in `error`, which it does wherever `guards` hold."""

    def __init__(self, error: KernelLensError, guards: list[Guard]) -> None:
        super().__init__(error)
        self.error = error
        self.guards = guards


class ZeroNeedsOwnStages(Exception):
    """A count of 0 changes stages that were traced for all counts. It is now among `Tracer.apart`, so start again."""


class _ReadsState(Exception):
    """The trace took a value of the model's for a constant, and the model changes it."""


class _Blocked(Exception):
    """Raised when `forward` has returned only because the recorder went past something that it refuses."""


@dataclass
class Tracer:
    """Runs `forward` on fake tensors and records a tape.

    `new_reviewer` makes the `Reviewer` of each tape. One tracer makes all traces of a method, and keeps what
    earlier ones have shown:

    - `plain`: the sizes that the code needs as plain numbers, as in `range(n)`, each with the line that does.
    - `rejected`: the autotune configs that turned out not to fit the GPU.
    - `exact`: whether operators are told the truth when they ask if a size is 1.
    - `answers`: what `torch.compiler.is_compiling()` answered in the first trace that succeeded.
    - `may_read`: whether the code may read values on the host. A trace then stops at the first such value that the
      `earlier` stages have not read. `changing` and `sites` are as in `HostReads`.
    - `apart`: the reads whose value 0 gets graphs of its own, from that read on.
    - `assumed`: what the method's graphs take for granted of its inputs, such as that two are separate tensors.
    - `contrary`: if set, questions about layouts get wrong answers, and the trace only shows whether that matters.
    """

    example: Example
    declaration: Declaration
    compiler: Compiler
    new_reviewer: Callable[[SizeEnv, Tape], Reviewer]
    symbols: Symbols = field(default_factory=Symbols)
    plain: dict[str, str] = field(default_factory=dict)
    rejected: list[Any] = field(default_factory=list)
    exact: bool = False
    answers: Answers | None = None
    may_read: bool = False
    earlier: Earlier | None = None
    changing: set[int] = field(default_factory=set)
    sites: set[Site] = field(default_factory=set)
    apart: set[str] = field(default_factory=set)
    assumed: Assumed = field(default_factory=dict)
    contrary: Contrary | None = None

    def trace(self, point: Mapping[str, int], configs: Mapping[tuple[Any, int], Any]) -> ExecutionPath:
        def attempt(answers: Answers) -> ExecutionPath:
            _called_again.discard(self.example)
            return self._trace_stage(answers, point, configs)

        first = Answers() if self.answers is None else replace(self.answers, heard={})
        try:
            answers = first
            path = self._trace_stage(first, point, configs)
        except Failed as failure:
            if self.earlier is not None and point != self.declaration.example and failure.error.__cause__ is not None:
                raise  # The model rejects these values, as it does a negative size. No other answer changes that.
            answers, path = self._first_that_traces(first.alternatives(), attempt, failure)
        if path.reads and answers is first:  # A library may skip its read on the host for a compiler.
            for other in first.alternatives():
                with contextlib.suppress(Failed, NeedsPlainSizes):
                    if (further := attempt(other)).progress > path.progress:
                        answers = other
                        path = further
        if answers is not first:
            answers, path = _nearest_to_eager(answers, path, attempt)
        self.answers = self.answers or answers
        return replace(path, answers=answers)

    def trace_again(
        self, path: ExecutionPath, configs: Mapping[tuple[Any, int], Any], contrary: Contrary
    ) -> ExecutionPath:
        """Trace where `path` was traced, with wrong answers. Nothing that this shows is kept."""
        other = replace(self, contrary=contrary, sites=set(self.sites), apart=set(self.apart))
        return other._trace_stage(replace(path.answers or Answers(), heard={}), path.point, configs)

    def _trace_stage(
        self, answers: Answers, point: Mapping[str, int], configs: Mapping[tuple[Any, int], Any]
    ) -> ExecutionPath:
        """Trace one stage.

        If the general graph cannot take a count of 0, the code gets a plain 0, as it does in eager.
        """
        before = None if self.earlier is None else self.earlier.path
        every = {name for name in self.declaration.reads if not point[name]}
        zeros = frozenset() if before is None else before.zeros | (every & self.apart)
        fresh = set() if before is None else every.intersection(read.symbol.name for read in before.reads)
        while True:
            try:
                return self._continued(self._trace_with(answers, point, configs, zeros))
            except ConvertsRead as need:
                self.sites.add(need.site)
            except _ReadsState:
                _called_again.discard(self.example)
            except Failed:
                if every <= zeros:
                    raise
                zeros |= every if fresh <= zeros else fresh

    def _continued(self, path: ExecutionPath) -> ExecutionPath:
        """Return `path`, after checking that it starts with the events of the stage before it."""
        if self.earlier is None:
            return path
        before = self.earlier.path
        end = len(before.tape.events)
        known = {self.symbols.symbol(Expr.of(name)): size for name, size in path.point.items()}
        starts = [(tape, touched(tape, end)) for tape in (before.tape, path.tape)]
        ours, theirs = (
            ([ref.storage for ref in refs], *fingerprints(tape, [(end, refs)], known)) for tape, refs in starts
        )
        if ours != theirs:
            if older := path.zeros - before.zeros - {read.symbol.name for read in before.reads} - self.apart:
                self.apart.update(older)
                raise ZeroNeedsOwnStages
            place = before.reads[0].described.origin
            error = TraceError(
                f"The model does not always do the same before it reads a value at {place}.", USE_A_BUFFER
            )
            raise Failed(error, path.guards)
        return path

    def _first_that_traces(
        self, candidates: list[Answers], attempt: Callable[[Answers], ExecutionPath], failure: Failed
    ) -> tuple[Answers, ExecutionPath]:
        """The first of `candidates` with which the model can be traced, and its path.

        If there is none, `failure` is raised. A later failure replaces it if exact answers about sizes may mend that
        one.
        """
        for answers in candidates:
            try:
                return answers, attempt(answers)
            except Failed as later:
                if later.error.__cause__ is not None and self.declaration.symbols and not self.exact:
                    failure = later
        raise failure

    def _trace_with(
        self, answers: Answers, point: Mapping[str, int], configs: Mapping[tuple[Any, int], Any], zeros: frozenset[str]
    ) -> ExecutionPath:
        env = SizeEnv(self.symbols, self.declaration, point, exact=self.exact)
        for name in zeros:
            holds = Expr.call("eq", name, 0)
            env.sizes[name] = 0
            env.assumed[holds] = Guard(holds, "a read on the host", branch=False)
        for name in sorted((self.apart & self.declaration.reads) - zeros):
            holds = Expr.call("ne", name, 0)
            env.assumed[holds] = Guard(holds, "a read on the host", branch=False)
        for name, place in self.plain.items():
            holds = Expr.call("eq", name, point[name])
            env.sizes[name] = point[name]
            env.assumed[holds] = Guard(holds, place, True, Expr.of(name))
        fakes: list[Any] = []
        blockers = Blockers(self.example.module, env)
        try:
            with torch.inference_mode(False), frozen_module(self.example.module) as snapshot:
                names = {storage_id(t): n for n, t in reversed(snapshot.tensors) if t.layout == torch.strided}
                seed = random_state(self.example.device)
                names[storage_id(seed)] = RANDOM_STATE
                recorder = Recorder(env, names, blockers)
                recorder.reviewer = self.new_reviewer(env, recorder.tape)
                recorder.operand_types = OperandTypes()
                recorder.reads = HostReads(
                    recorder.storages, self.declaration, self.changing, self.sites, allowed=self.may_read
                )
                env.before_fixing = recorder.reads.require_few_values
                fakes = recorder.fakes
                recorder.random_state = seed
                with Patches() as patches:
                    answers.install(patches)
                    if self.contrary is not None:
                        patches.callback(lambda: snapshot.mark_unsteady(snapshot.changes()))
                    questions = Questions(answers, Asked(), OutsideWorld(), self.contrary)
                    path = self._trace(recorder, snapshot, configs, questions)
                    return replace(path, zeros=zeros, asked=questions.asked)
        except _ReadsState:
            raise
        except _Blocked:
            raise Failed(blockers.error(), blockers.guards) from None
        except KernelLensError as error:
            raise Failed(blockers.ended_by(error, error), blockers.guards) from None
        except Exception as error:
            raise Failed(blockers.ended_by(_explained(error, env, self.example), error), blockers.guards) from None
        finally:
            clear_caches_holding([fake for fake in (alive() for alive in fakes) if fake is not None])

    def _trace(
        self, recorder: Recorder, snapshot: Snapshot, configs: Mapping[tuple[Any, int], Any], questions: Questions
    ) -> ExecutionPath:
        env = recorder.env
        tape = recorder.tape
        unread = Unread(tape, env.unread, env.symbols.expr)
        try:
            returns, results = self._forward(recorder, snapshot, configs, questions)
        except NeedsValue:
            if recorder.blockers:
                raise _Blocked from None
            return self._stopped(recorder, unread)
        changes, results = record_rebinding(recorder, snapshot, results)
        if unread.matters_to([ref for _, ref in results]):
            return self._stopped(recorder, unread)
        path = self._path(recorder, unread.without(len(tape.events)), returns, results)
        path.tape.results = [ref for _, ref in results]
        if self.contrary is None and (changes or self.example not in _called_again):
            self._require_steady(path, recorder, snapshot, configs, questions, changes)
            _called_again.add(self.example)
        return path

    def _stopped(self, recorder: Recorder, unread: Unread) -> ExecutionPath:
        """The path up to the first event that needs a value."""
        env = recorder.env
        end = min([unread.first_use(), *recorder.env.stops])
        env.assumed = {holds: guard for holds, guard in env.assumed.items() if guard.position <= end}
        tape = unread.without(end)
        path = self._path(
            recorder, tape, Tree("constant"), [(label_of(ref.storage), ref) for ref in touched(tape, end)]
        )
        pending = [read for read in recorder.reads.found if read.symbol.name in env.unread and read.position <= end]
        return replace(path, reads=tuple(pending))

    def _path(self, recorder: Recorder, tape: Tape, returns: Tree, results: list[tuple[str, Ref]]) -> ExecutionPath:
        env = recorder.env
        if env.unless_it_fails:
            raise env.unless_it_fails[0]
        read_and_changed = (tape.storages[at].data for at in recorder.tape.states().intersection(recorder.read_by_host))
        if self.may_read and (states := {data.data_ptr() for data in read_and_changed if data is not None}):
            self.changing |= states
            raise _ReadsState
        if recorder.reviewer is not None:
            recorder.reviewer.finish(tape, [ref for _, ref in results])
        frozen = {
            storage: TraceError(
                f"The code at {place} reads a tensor's value on the host, and the model changes that tensor.",
                "Pass the tensor to the kernel instead of its value.",
            )
            for storage, place in recorder.read_by_host.items()
        }
        point = {name: size for name, size in env.point.items() if name not in env.unread}
        return ExecutionPath(point, tape, list(env.assumed.values()), returns, results, frozen)

    def _forward(
        self, recorder: Recorder, snapshot: Snapshot, configs: Mapping[tuple[Any, int], Any], questions: Questions
    ) -> tuple[Tree, list[tuple[str, Ref]]]:
        example = self.example
        pretend = example.device.type != "cuda"
        inputs = recorder.new_inputs(example, self.declaration)
        given = [recorder.ref(tensor) for tensor in inputs]
        args, kwargs = example.arguments(inputs)
        recorder.reads.start_call()
        with Patches() as patches, plain_cpu_kernels():
            Launches(recorder, self.compiler, configs, self.rejected).install(patches)
            install_shims(patches, recorder, self.compiler.archs[0], pretend=pretend)
            Conversions(self.sites, recorder.reads.is_read).install(patches)
            recorder.functions = watching(patches, recorder, snapshot, inputs, questions, pretend=pretend)
            with raising_what_is_caught(), recorder.fake_mode, recorder, recorder.functions:
                returned = example.call(args, kwargs)
        if recorder.blockers:
            raise _Blocked
        example.require_bare_tensors(snapshot.names)
        results: dict[Ref, tuple[int, str]] = {}

        def leaf(tensor: torch.Tensor, label: str) -> Tree:
            dtype_name(tensor.dtype)
            ref = recorder.ref(tensor)
            if ref in given and recorder.tape.events:  # A graph needs an output, so one with no work gives copies.
                return Tree("input", given.index(ref))
            position, _ = results.setdefault(ref, (len(results), label))
            return Tree("tensor", position, on_host=not pretend and tensor.device.type == "cpu")

        return tree_of(returned, "output", leaf), [(label, ref) for ref, (_, label) in results.items()]

    def _require_steady(
        self,
        path: ExecutionPath,
        recorder: Recorder,
        snapshot: Snapshot,
        configs: Mapping[tuple[Any, int], Any],
        questions: Questions,
        changes: list[Change],
    ) -> None:
        """Call `forward` until a call leaves Python's state as it found it. Each must do what the first did."""
        used_up = [c for c in changes if c.reach is Reach.OWNED and is_native_iterator(c.container)]
        if used_up:
            raise depends_on_earlier_calls(used_up)
        error = depends_on_earlier_calls(changes)
        tape = recorder.tape
        ends = [len(tape.events)]
        results = [[ref for _, ref in path.results]]
        for _ in range(MAX_CALLS - 1):
            clear_caches_holding(tables_made_by_kernels(recorder))
            before = snapshot.again()
            try:
                returns, outputs = self._forward(recorder, snapshot, configs, questions)
                _, outputs = record_rebinding(recorder, snapshot, outputs)
            finally:
                state = Comparison(before)
                snapshot.mark_unsteady(state.moving)
            error = depends_on_earlier_calls(state.moving or changes)
            ends.append(len(tape.events))
            results.append([ref for _, ref in outputs])
            _freeze_what_is_reused(path, tape, ends[-2], results[-1], error)
            calls = [event.call.key for event in tape.events[ends[-2] :] if isinstance(event, KernelLaunch)]
            if returns != path.returns or calls != [launch.call.key for launch in path.tape.launches]:
                break
            if len(set(fingerprints(tape, list(zip(ends, results, strict=True))))) > 1:
                break
            if not state.moving and hold_the_same(recorder, ends, before, state):
                if changes:
                    logger.info("forward sets %s. The compiled model does not.", labels_of(changes))
                return
        raise error


def _explained(error: Exception, env: SizeEnv, example: Example) -> TraceError:
    """Our error for one that the model's code or PyTorch has raised in a trace."""
    if "Creating a new Tensor subclass" in str(error):
        return TraceError(
            f"The code at {origin_of(error)} gives a result a subclass of torch.Tensor, which a trace cannot follow. "
            f"PyTorch says: {error}",
            "Store weight.as_subclass(torch.Tensor) in place of the weight, and do the subclass's work in forward.",
        )
    remedy = "Check that the model runs in PyTorch on this example."
    if env.sizes:
        remedy += " If that line needs a plain int and gets a torch.SymInt, leave that axis out of dynamic_shapes."
    remedy += " If it calls a C++ extension, give a function to compile in its place with replacements=."
    if isinstance(error, AttributeError) and isinstance(error.obj, torch.Tensor):
        remedy = f"If {error.name!r} was set on an input, pass it as an argument: only a tensor's elements are traced."
    if example.looks_like_keywords:
        remedy = f"The example's dict is passed as one argument. To pass its items by name, give kwargs=. {remedy}"
    explained = TraceError(f"Tracing failed at {origin_of(error)} with {type(error).__name__}: {error}", remedy)
    explained.__cause__ = error
    return explained


def _nearest_to_eager(
    answers: Answers, path: ExecutionPath, attempt: Callable[[Answers], ExecutionPath]
) -> tuple[Answers, ExecutionPath]:
    """Take back each True that its asker can do without."""
    told = sorted((asker for asker, answer in answers.heard.items() if answer), reverse=True)
    if len(told) < 2:  # The first trace has shown that somebody needs a True.
        return answers, path
    for asker in told:
        fewer = answers.without(asker)
        try:
            eager = attempt(fewer)
        except (Failed, NeedsPlainSizes):
            continue
        if not eager.reads or eager.progress >= path.progress:
            logger.info("torch.compiler.is_compiling() is False for %s, as in eager.", asker or "the model's code")
            answers = fewer
            path = eager
    return answers, path


def _freeze_what_is_reused(path: ExecutionPath, tape: Tape, start: int, results: list[Ref], error: TraceError) -> None:
    """The call from event `start` on may use a tensor of the first call only if that is the same in every run."""
    used = {storage for event in tape.events[start:] for storage in reads(event)} | {ref.storage for ref in results}
    for storage in used:
        if storage < len(path.tape.storages) and tape.storages[storage].kind in ("input", "computed"):
            if any(made_from(path.tape, storage)):
                raise error
            path.frozen.setdefault(storage, error)
