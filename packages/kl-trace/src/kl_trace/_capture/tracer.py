"""One trace of a model, at one point of its range."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from kl_core import Expr, KernelLensError, TraceError, Tree, logger
from kl_trace._capture.attention import patch_attention
from kl_trace._capture.functions import Functions
from kl_trace._capture.host_math import patch_host_math
from kl_trace._capture.intercept import Launches
from kl_trace._capture.no_gpu import plain_cpu_kernels, pretend_gpu, refuse_cuda_autocast
from kl_trace._capture.python_state import Change, Snapshot, clear_caches_holding
from kl_trace._capture.rebinding import record_rebinding
from kl_trace._capture.recorder import Recorder
from kl_trace._compat.patches import Patches
from kl_trace._example import Example, tree_of
from kl_trace._ir.fingerprint import fingerprints
from kl_trace._ir.tape import KernelLaunch, Ref, Tape, reads
from kl_trace._kernels.compiler import Compiler
from kl_trace._origin import origin_of
from kl_trace._sizes.declare import Declaration
from kl_trace._sizes.shape_env import Guard, SizeEnv
from kl_trace._sizes.symbols import Symbols

_USE_A_BUFFER = (
    "Keep state in a buffer of fixed shape (register_buffer) and update it in place, or pass it as an input."
)


@dataclass
class Path:
    """What the model does wherever `guards` hold. The tape's first storages are the inputs.

    `frozen` has the storages that must not change between runs, with the error if they do.
    """

    point: dict[str, int]
    tape: Tape
    guards: list[Guard]
    returns: Tree
    results: list[tuple[str, Ref]]
    frozen: dict[int, TraceError]

    def makes_graph_of(self, other: Path, known: Mapping[Any, int] | None = None) -> bool:
        """Whether both make one graph, wherever the symbols in `known` have those values."""
        ours, theirs = (
            next(fingerprints(path.tape, [(len(path.tape.events), [ref for _, ref in path.results])], known))
            for path in (self, other)
        )
        return ours == theirs and self.returns == other.returns


class Failed(Exception):
    """A trace that ended in `error`, which it does wherever `guards` hold."""

    def __init__(self, error: KernelLensError, guards: list[Guard]) -> None:
        super().__init__(error)
        self.error, self.guards = error, guards


@contextlib.contextmanager
def frozen_module(module: torch.nn.Module) -> Iterator[Snapshot]:
    """Run the module for inference, and leave its attributes as they were.

    Libraries choose their training kernels by `requires_grad`, even under `no_grad`.
    """
    snapshot = Snapshot(module)
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    try:
        for parameter in trainable:
            parameter.requires_grad_(False)
        with torch.no_grad(), torch.compiler.set_stance("force_eager") if _compiles() else contextlib.nullcontext():
            yield snapshot
    finally:
        snapshot.restore()
        for parameter in trainable:
            parameter.requires_grad_(True)


def _compiles() -> bool:
    """Whether `torch.compile` can be in use. Asking it directly would import all of Dynamo."""
    return "_dynamo" in vars(torch)


@dataclass
class Tracer:
    """Runs `forward` on fake tensors and records a tape.

    If it `generates`, the tape may hold operators that only the generator takes. `plain` has the sizes that the
    code needs as plain numbers, with the line that does. `rejected` has the autotune configs that turned out
    not to fit the GPU.
    """

    example: Example
    declaration: Declaration
    compiler: Compiler
    generates: bool
    symbols: Symbols = field(default_factory=Symbols)
    plain: dict[str, str] = field(default_factory=dict)
    rejected: list[Any] = field(default_factory=list)
    exact: bool = False

    def trace(self, point: Mapping[str, int], configs: Mapping[tuple[Any, int], Any]) -> Path:
        env = SizeEnv(self.symbols, self.declaration, point, exact=self.exact)
        for name, place in self.plain.items():
            holds = Expr.call("eq", name, point[name])
            env.sizes[name], env.assumed[holds] = point[name], Guard(holds, place, True, Expr.of(name))
        fakes: list[Any] = []
        try:
            with torch.inference_mode(False), frozen_module(self.example.module) as snapshot:
                names = {
                    t.untyped_storage()._cdata: n for n, t in reversed(snapshot.tensors) if t.layout == torch.strided
                }
                oldest = min(arch.number for arch in self.compiler.archs)
                recorder = Recorder(env, oldest if self.generates else None, names)
                fakes = recorder.fakes
                return self._trace(recorder, snapshot, configs)
        except KernelLensError as error:
            raise Failed(error, list(env.assumed.values())) from None
        except Exception as error:
            hint = ", and that it accepts torch.SymInt sizes or the axis is not dynamic" if env.sizes else ""
            if not all(tensor.is_contiguous() for tensor in self.example.tensors):
                hint += ", also when its inputs are contiguous, as those of a compiled model are"
            wrapped = TraceError(
                f"Tracing failed at {origin_of(error)} with {type(error).__name__}: {error}",
                f"Check that the model runs in PyTorch on this example{hint}.",
            )
            wrapped.__cause__ = error
            raise Failed(wrapped, list(env.assumed.values())) from None
        finally:
            clear_caches_holding([fake for fake in (alive() for alive in fakes) if fake is not None])

    def _trace(self, recorder: Recorder, snapshot: Snapshot, configs: Mapping[tuple[Any, int], Any]) -> Path:
        env, tape = recorder.env, recorder.tape
        returns, results = self._forward(recorder, snapshot, configs)
        changes, results = record_rebinding(recorder, snapshot, results)
        frozen = {
            storage: TraceError(
                f"The code at {place} reads a tensor's value on the host, and the model changes that tensor.",
                "Pass the tensor to the kernel instead of its value.",
            )
            for storage, place in recorder.read_by_host.items()
        }
        path = Path(
            env.point,
            Tape(list(tape.storages), list(tape.events), list(tape.copies), [ref for _, ref in results]),
            list(env.assumed.values()),
            returns,
            results,
            frozen,
        )
        if changes:
            self._require_steady(path, recorder, snapshot, configs, changes)
        return path

    def _forward(
        self, recorder: Recorder, snapshot: Snapshot, configs: Mapping[tuple[Any, int], Any]
    ) -> tuple[Tree, list[tuple[str, Ref]]]:
        example, pretend = self.example, self.example.device.type != "cuda"
        inputs = recorder.new_inputs(example, self.declaration)
        given = [recorder.ref(tensor) for tensor in inputs]
        args, kwargs = example.arguments(inputs)
        with Patches() as patches, plain_cpu_kernels():
            Launches(recorder, self.compiler, configs, self.rejected).install(patches)
            if pretend and not torch.cuda.is_available():
                pretend_gpu(patches, self.compiler.archs[0])
            if pretend:
                refuse_cuda_autocast(patches)
            patch_host_math(patches, recorder.env)
            patch_attention(patches, recorder)
            with recorder.fake_mode, recorder, Functions(recorder, snapshot.watch_callers, pretend=pretend):
                returned = example.module(*args, **kwargs)
        results: dict[Ref, tuple[int, str]] = {}

        def leaf(tensor: torch.Tensor, label: str) -> Tree:
            ref = recorder.ref(tensor)
            if ref in given:
                return Tree("input", given.index(ref))
            return Tree("tensor", results.setdefault(ref, (len(results), label))[0])

        return tree_of(returned, "output", leaf), [(label, ref) for ref, (_, label) in results.items()]

    def _require_steady(
        self,
        path: Path,
        recorder: Recorder,
        snapshot: Snapshot,
        configs: Mapping[tuple[Any, int], Any],
        changes: list[Change],
    ) -> None:
        """`forward` changed Python objects. A cache is fine, so see whether a second call does the same."""
        tape, first = recorder.tape, len(path.tape.events)
        labels = ", ".join(repr(change.label) for change in changes[:4])
        error = TraceError(f"Each call of the model depends on the one before, through {labels}.", _USE_A_BUFFER)
        returns, results = self._forward(recorder, snapshot, configs)
        _, results = record_rebinding(recorder, snapshot, results)
        later = tape.events[first:]
        used = {storage for event in later for storage in reads(event)} | {ref.storage for _, ref in results}
        for storage in used:
            if storage < len(path.tape.storages) and tape.storages[storage].kind in ("input", "computed"):
                events, sources = path.tape.history(storage)
                if any(tape.storages[source].kind == "input" for source in sources) or any(
                    isinstance(event, KernelLaunch) for event in events
                ):
                    raise error
                path.frozen.setdefault(storage, error)
        runs = [(first, [ref for _, ref in path.results]), (len(tape.events), [ref for _, ref in results])]
        calls = [launch.call.key for launch in tape.launches]
        half = len(path.tape.launches)
        if len(set(fingerprints(tape, runs))) > 1 or returns != path.returns or calls[:half] != calls[half:]:
            raise error
        logger.info("forward sets %s. The compiled model does not.", labels)
