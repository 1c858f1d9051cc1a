"""Compares a runner with the module at one set of sizes, and finds the first launch that differs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from kl_core import (
    Bundle,
    Check,
    InputError,
    KernelLensError,
    Launch,
    LaunchEvent,
    RunError,
    Runner,
    UsageError,
    format_sizes,
    is_out_of_memory,
    observing,
)
from kl_trace._eager.modes import Disturbance
from kl_trace._eager.module import Eager, Rejected, Values, call_and_collect
from kl_trace._verify.ceiling import typical
from kl_trace._verify.expected import Expected
from kl_trace._verify.snapshots import Snapshots

# A message names at most this many kernels, and this many lines of the model.
_NAMED = 3


def compare(eager: Eager, runners: Mapping[str, Runner], sizes: dict[str, int], runs: int) -> list[Check]:
    """Compare each runner with the module at these sizes.

    Each runner is called `runs` times, since later runs replay a CUDA graph. If the module refuses these sizes, the
    checks are skipped. If it refuses the inputs' own sizes, that is a `UsageError`.
    """
    try:
        case = _Case(eager, eager.inputs.at(sizes), sizes)
        return [case.check(name, runner, runs) for name, runner in runners.items()]
    except Rejected as error:
        if sizes == eager.inputs.sizes and not is_out_of_memory(error):
            raise UsageError(
                f"The module does not run at {format_sizes(sizes)}. {error}",
                "Pass the module that was compiled, on the inputs' device, and inputs that it accepts.",
            ) from error.__cause__
        reason = str(error)
    except UsageError as error:
        reason = error.cause
    except (RunError, RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            if isinstance(error, RunError):
                raise
            raise RunError(
                f"Comparing {', '.join(runners)} with PyTorch failed at {format_sizes(sizes)}: {error}",
                "If a kernel faulted, restart the process and run it under compute-sanitizer.",
            ) from error
        reason = "There is not enough memory."
    return [Check(name, sizes, "skipped", reason) for name in runners]


class _Blame(NamedTuple):
    """Where a difference starts.

    `launch` is the number of the user's first launch that differs, and `cause` a sentence about it. `suspects` are the
    generated launches that may have caused the difference, the nearest first.
    """

    launch: int | None
    cause: str
    suspects: list[Launch]


class _Case:
    """The inputs at one set of sizes, and the module's results for them."""

    def __init__(self, eager: Eager, tensors: Sequence[Any], sizes: dict[str, int]) -> None:
        self._eager = eager
        self._tensors = tensors
        self._sizes = sizes
        self._states = eager.changed_states()
        self._run_module()

    def check(self, backend: str, runner: Runner, runs: int) -> Check:
        """Run the bundle `runs` times, and stop at the first run that differs from the module."""
        for turn in range(runs):
            try:
                values = self._run_bundle(runner)
            except (RunError, InputError) as error:
                if is_out_of_memory(error):
                    raise
                return self._differs(backend, f"The module runs, and the bundle does not. {error.cause}")
            if self._states.blocks > self._known_blocks:
                # The bundle has changed a part of a state that the module has not, so that part must be compared too.
                self._run_module()

            problem = self._first_problem(values)
            if (how := self._expected.unrepeatable) is not None:
                return self._differs(
                    backend, f"The module is not repeatable: {how}. Call eval() on it, or pass its random numbers in."
                )
            if problem is not None:
                if turn > 0:
                    return self._differs(
                        backend,
                        f"{problem} Its first run agreed, and a later one did not. That may be a fault of CUDA graph "
                        "replay, which KERNEL_LENS_REPLAY=0 turns off.",
                    )
                return self._explain(backend, runner, problem)
            for key, value in values.items():
                if self._expected.is_past_ceiling(key, value):
                    return self._differs(
                        backend,
                        f"In {key}, the difference is too large to pass as rounding. The module is very sensitive to "
                        "rounding there, so try real weights and inputs, or a wider type.",
                    )

        outputs = [key for key, value in self._expected.values.items() if key.startswith("output") and value.numel()]
        if outputs and not any(self._expected.is_defined(key) for key in outputs):
            return Check(backend, self._sizes, "skipped", "The module returns only NaN or uninitialised values.")
        return Check(backend, self._sizes, "agrees")

    def _differs(self, backend: str, detail: str) -> Check:
        return Check(backend, self._sizes, "differs", detail)

    def _run_module(self) -> None:
        eager = self._eager
        magnitudes = [typical(tensor) for tensor in self._tensors if tensor.is_floating_point()]
        self._expected = Expected(
            functools.partial(eager.values, self._tensors, self._sizes, states=self._states),
            is_coarse=lambda: eager.is_coarse,
            scale=min(magnitudes, default=0.0),
            settles=lambda: eager.has_blind_queries,
        )
        self._known_blocks = self._states.blocks

    def _run_bundle(self, runner: Runner) -> Values:
        if runner.bundle.manifest.signature.states:
            runner.reset_state()
            runner.manual_seed(0)
        values = call_and_collect(runner.run, self._eager.inputs, self._tensors)
        return values | self._states.values(runner.read_state, note_changes=True)

    def _first_problem(self, values: Values) -> str | None:
        """A sentence about the first value that differs from the module's, or None if all agree."""
        unmatched = sorted(values.keys() ^ self._expected.values.keys())
        if unmatched:
            owner = "bundle" if unmatched[0] in values else "module"
            return f"Only the {owner} has {unmatched[0]}."
        for key, value in values.items():
            if (difference := self._expected.difference(key, value)) is not None:
                return f"In {key}, {difference}."
        return None

    def _explain(self, backend: str, runner: Runner, problem: str) -> Check:
        """The check for a run that differs, with the launch and the stage at fault where those can be found."""
        manifest = runner.bundle.manifest
        if replaced := manifest.producer.get("replaced"):  # The bundle's launches need not match the module's.
            return self._differs(
                backend, f"{problem} Check first that the replacement for {replaced} gives the same results."
            )
        if manifest.stage is not None:  # The launches are spread over several graphs.
            return self._differs(backend, problem)
        blame = self._blame(runner)
        stage, verdict = self._stage_at_fault(runner.bundle, blame.suspects)
        detail = " ".join(sentence for sentence in (problem, blame.cause, verdict) if sentence)
        return Check(backend, self._sizes, "differs", detail, blame.launch, stage)

    def _blame(self, runner: Runner) -> _Blame:
        """Run the bundle and the module again, and compare what each of the user's launches reads and writes."""
        manifest = runner.bundle.manifest
        of_bundle = Snapshots(manifest, self._sizes)
        order: list[Launch] = []

        def watch(event: LaunchEvent) -> None:
            if event.after:
                order.append(event.launch)
            of_bundle.from_plugin(event.launch.number, event.after, event.lengths, event.read)

        def run_eager(disturbance: Disturbance | None) -> Values:
            of_module = Snapshots(manifest, self._sizes)
            self._eager.values(self._tensors, self._sizes, disturbance, of_module.from_eager)
            return of_module.values

        with observing(runner, watch, on_gpu=not self._eager.interpreted):
            self._run_bundle(runner)
        all_generated = list(reversed(manifest.generated))
        if not of_bundle.values:
            unseen = "This backend does not show its launches." if manifest.launches else ""
            return _Blame(None, unseen, all_generated)

        expected = Expected(run_eager, settles=lambda: self._eager.has_blind_queries)
        launches = {launch.number: launch for launch in manifest.launches}
        for key in sorted(of_bundle.values):
            launch = launches[key.launch]
            spec = manifest.kernel(launch.op_type)
            first = f"The first launch that differs is launch {launch.number}, of {spec.name!r} at {launch.origin}:"
            module_makes_it = any((other.call, other.launch) == (key.call, key.launch) for other in expected.values)
            if key.after and not module_makes_it:
                return _Blame(launch.number, f"{first} the module makes no launch like it.", [])
            if key not in expected.values:
                continue
            difference = expected.difference(key, of_bundle.values[key])
            if difference is None:
                continue
            what = f"{spec.buffers[key.buffer].name} ({difference})"
            if key.after:
                return _Blame(launch.number, f"{first} it writes other values to {what}.", [])
            generated_before = [earlier for earlier in order[: order.index(launch)] if earlier.lines]
            cause = f"{first} the graph before it gives it other values for {what}."
            return _Blame(launch.number, cause, generated_before[::-1])
        return _Blame(None, "No launch differs, so the cause is in the operators after them.", all_generated)

    def _stage_at_fault(
        self, bundle: Bundle, suspects: Sequence[Launch]
    ) -> tuple[Literal["trace", "optimiser"] | None, str]:
        """Tell a fault of the trace from one of the optimiser, and say so in a sentence.

        The module is traced again, and PyTorch runs that tape unoptimised. `suspects` are generated launches.
        """
        if not suspects:
            return None, ""
        try:
            retraced = self._eager.retraced(self._tensors, self._sizes, self._states)
        except (KernelLensError, Rejected) as error:
            return None, f"The module cannot be traced again to see whether the optimiser is at fault: {error}"
        if retraced is None:
            return None, "This module has other weights than the one that was compiled."
        if self._first_problem(retraced) is not None:
            verdict = "The trace differs from the module before it is optimised, so no generated kernel is at fault."
            return "trace", verdict
        kernels = [f"{bundle.manifest.kernel(launch.op_type).name!r} (launch {launch.number})" for launch in suspects]
        lines = list(dict.fromkeys(line for launch in suspects for line in launch.lines))
        return "optimiser", (
            "The trace agrees with the module, so the optimiser is at fault. "
            f"Its kernels there are {first_few(kernels)}, from {first_few(lines)}. "
            "optimize=False (--no-optimize) does without them."
        )


def first_few(names: Sequence[str]) -> str:
    """The first few of these names, for a message."""
    text = ", ".join(names[:_NAMED])
    if len(names) > _NAMED:
        text += " and more"
    return text
