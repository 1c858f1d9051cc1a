"""Compares a runner with the module at one set of sizes, and finds the launch at which they part."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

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
from kl_trace._eager.module import Eager, Rejected, call_and_collect
from kl_trace._verify.ceiling import typical
from kl_trace._verify.expected import Expected
from kl_trace._verify.snapshots import Snapshots

_NAMED = 3


def compare(eager: Eager, runners: Mapping[str, Runner], sizes: dict[str, int], runs: int) -> list[Check]:
    """Compare each runner with the module at these sizes.

    Each runner goes `runs` times, since later runs are replayed. The module must run at the inputs' own sizes.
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


class _Case:
    """The inputs at one set of sizes, with what the module makes of them."""

    def __init__(self, eager: Eager, tensors: Sequence[Any], sizes: dict[str, int]) -> None:
        self._eager, self._tensors, self._sizes = eager, tensors, sizes
        self._states = eager.changed_states()
        self._run_module()

    def _run_module(self) -> None:
        eager = self._eager
        run = functools.partial(eager.values, self._tensors, self._sizes, states=self._states)
        scale = min((typical(tensor) for tensor in self._tensors if tensor.is_floating_point()), default=0.0)
        self._expected = Expected(run, lambda: eager.is_coarse, scale, lambda: eager.has_blind_queries)
        self._blocks = self._states.blocks

    def check(self, name: str, runner: Runner, runs: int) -> Check:
        for turn in range(runs):
            try:
                values = self._run(runner)
            except (RunError, InputError) as error:
                if is_out_of_memory(error):
                    raise
                return Check(name, self._sizes, "differs", f"The module runs, and the bundle does not. {error.cause}")
            if self._states.blocks > self._blocks:  # The bundle has changed a part that the module has not.
                self._run_module()
            problem = self._first_problem(values)
            if (how := self._expected.unrepeatable) is not None:
                detail = f"The module is not repeatable: {how}. Call eval() on it, or pass its random numbers in."
                return Check(name, self._sizes, "differs", detail)
            if problem is not None:
                if turn:
                    return Check(name, self._sizes, "differs", f"{problem} Its first run agreed, and a replay not.")
                if replaced := runner.bundle.manifest.producer.get("replaced"):  # The launches need not correspond.
                    detail = f"{problem} Check first that the replacement for {replaced} gives the same results."
                    return Check(name, self._sizes, "differs", detail)
                if runner.bundle.manifest.stage is not None:  # Its launches are spread over several graphs.
                    return Check(name, self._sizes, "differs", problem)
                launch, cause, suspects = self._blame(runner)
                stage, verdict = self._stage(runner.bundle, suspects)
                detail = " ".join(filter(None, [problem, cause, verdict]))
                return Check(name, self._sizes, "differs", detail, launch, stage)
            for key in (key for key, value in values.items() if self._expected.is_past_ceiling(key, value)):
                detail = (
                    f"In {key}, the difference is past the ceiling for rounding. The module is very sensitive to "
                    "rounding there, so try real weights and inputs, or a wider type."
                )
                return Check(name, self._sizes, "differs", detail)
        outputs = [key for key, value in self._expected.values.items() if key.startswith("output") and value.numel()]
        if outputs and not any(map(self._expected.is_defined, outputs)):
            return Check(name, self._sizes, "skipped", "The module returns only NaN or uninitialised values.")
        return Check(name, self._sizes, "agrees")

    def _run(self, runner: Runner) -> dict[str, Any]:
        if runner.bundle.manifest.signature.states:
            runner.reset_state()
            runner.manual_seed(0)
        values = call_and_collect(runner.run, self._eager.inputs, self._tensors)
        return values | self._states.values(runner.read_state, note_changes=True)

    def _first_problem(self, values: dict[str, Any]) -> str | None:
        if odd := sorted(values.keys() ^ self._expected.values.keys()):
            return f"Only the {'bundle' if odd[0] in values else 'module'} has {odd[0]}."
        for key, value in values.items():
            if (difference := self._expected.difference(key, value)) is not None:
                return f"In {key}, {difference}."
        return None

    def _stage(self, bundle: Bundle, suspects: Sequence[Launch]) -> tuple[Literal["trace", "optimiser"] | None, str]:
        """The module is traced again, and PyTorch runs that tape as it is. `suspects` are generated launches."""
        if not suspects:
            return None, ""
        try:
            if (retraced := self._eager.retraced(self._tensors, self._sizes, self._states)) is None:
                return None, "This module has other weights than the one that was compiled."
        except (KernelLensError, Rejected) as error:
            return None, f"It cannot be traced again, to test the optimiser apart: {error}"
        if self._first_problem(retraced) is not None:
            return (
                "trace",
                "The trace differs from the module before it is optimised, so no generated kernel is at fault.",
            )
        lines = list(dict.fromkeys(line for launch in suspects for line in launch.lines))
        named = ", ".join(
            f"{bundle.manifest.kernel(one.op_type).name!r} (launch {one.number})" for one in suspects[:_NAMED]
        )
        more = [" and more" * (len(some) > _NAMED) for some in (suspects, lines)]
        return "optimiser", (
            f"The trace agrees with the module, so the optimiser is at fault. Its kernels there are {named}{more[0]}, "
            f"from {', '.join(lines[:_NAMED])}{more[1]}. optimize=False does without them."
        )

    def _blame(self, runner: Runner) -> tuple[int | None, str, list[Launch]]:
        """Both run again, and what each of the user's launches reads and writes is compared.

        It also gives the generated launches that may have caused the difference, the nearest first.
        """
        manifest = runner.bundle.manifest
        ours = Snapshots(manifest, self._sizes)

        order: list[Launch] = []

        def watch(event: LaunchEvent) -> None:
            order.extend([event.launch] * event.after)
            ours.from_plugin(event.launch.number, event.after, event.lengths, event.read)

        def run_eager(disturbance: Any) -> Any:
            theirs = Snapshots(manifest, self._sizes)
            self._eager.values(self._tensors, self._sizes, disturbance, theirs.from_eager)
            return theirs.values

        with observing(runner, watch, on_gpu=not self._eager.interpreted):
            self._run(runner)
        if not ours.values:
            unseen = "This backend does not show its launches." if manifest.launches else ""
            return None, unseen, list(reversed(manifest.generated))
        expected = Expected(run_eager, settles=lambda: self._eager.has_blind_queries)
        launches = {launch.number: launch for launch in manifest.launches}
        for key in sorted(ours.values):
            launch = launches[key.launch]
            spec = manifest.kernel(launch.op_type)
            first = f"The first launch that differs is launch {launch.number}, of {spec.name!r} at {launch.origin}:"
            buffer = spec.buffers[key.buffer].name
            if not any(other[:2] == key[:2] for other in expected.values) and key.after:
                return launch.number, f"{first} the module makes no launch like it.", []
            if key in expected.values and (difference := expected.difference(key, ours.values[key])):
                cause = "it writes other values to" if key.after else "the graph before it gives it other values for"
                earlier = [] if key.after else [one for one in order[: order.index(launch)] if one.lines]
                return launch.number, f"{first} {cause} {buffer} ({difference}).", earlier[::-1]
        return (
            None,
            "No launch differs, so the cause is in the operators after them.",
            list(reversed(manifest.generated)),
        )
