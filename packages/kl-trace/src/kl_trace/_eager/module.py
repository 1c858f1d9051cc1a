"""Calls a module as its bundle is called, from the state that the bundle starts in."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kl_core import RANDOM_STATE, Bundle, RunError, Tree, UsageError, arch_fits, state_file
from kl_trace._capture.python_state.snapshot import Snapshot
from kl_trace._capture.python_state.steady import MAX_CALLS, Comparison, labels_of
from kl_trace._capture.real_runs import preserved
from kl_trace._capture.shims.compiler_output import follow_compiler_output
from kl_trace._capture.shims.no_gpu import pretend_gpu
from kl_trace._compat.patches import WORLD, Patches
from kl_trace._compat.torch_api import tree_leaves
from kl_trace._eager.blind_queries import BlindQueries
from kl_trace._eager.inputs import Inputs
from kl_trace._eager.launches import EagerLaunches, Watch, known_launches
from kl_trace._eager.memory import bytes_of
from kl_trace._eager.modes import AsTraced, Disturbance, Disturbed
from kl_trace._eager.retrace import Retraced
from kl_trace._eager.states import ChangedStates, FirstStates
from kl_trace._example.containers import tree_of
from kl_trace._example.layout import replicas, span
from kl_trace._example.origin import origin_of
from kl_trace._kernels.archs import choose_archs
from kl_trace._kernels.compiler import Compiler
from kl_trace._operators.checked_values import CheckedValues
from kl_trace._operators.random_numbers import Drawing, random_state

ModelFunction = Callable[[tuple[Any, ...], dict[str, Any]], Any]
Values = dict[Any, torch.Tensor]


class Rejected(Exception):
    """Raised when the module itself does not run on some inputs. The text says why."""


def call_and_collect(call: ModelFunction, inputs: Inputs, tensors: Sequence[torch.Tensor]) -> Values:
    """What `call` returns for copies of `tensors`, and what it makes of them. State shows in a second call."""
    values: Values = {}
    signature = inputs.signature

    def keep(tensor: torch.Tensor, label: str) -> Tree:
        values[label + suffix] = tensor.clone() if signature.states else tensor
        return Tree("constant")

    for suffix in ("", " of the second call")[: 2 if signature.states else 1]:
        copies = replicas(tensors)
        tree_of(call(*inputs.arguments(copies)), "output", keep)
        values |= {f"input {info.label!r}{suffix}": copy for info, copy in zip(signature.inputs, copies, strict=True)}
    return values


def choose_device(module: Any, inputs: Any, *, prefer_gpu: bool) -> torch.device:
    """The device to compare on: that of the module's weights, or else of its inputs."""
    if module is not None and not isinstance(module, torch.nn.Module):
        raise UsageError(f"Expected a torch.nn.Module, got a {type(module).__name__}.", "Pass the compiled module.")
    own = [] if module is None else [*module.parameters(), *module.buffers()]
    devices = [tensor.device for tensor in tree_leaves((inputs, own)) if torch.is_tensor(tensor)]
    if devices:
        return next((device for device in devices if device.type == "cuda"), devices[0])
    on_gpu = prefer_gpu and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


class Eager:
    """Runs the user's module, for comparison with its bundle.

    If `interpreted`, and always on the CPU, kernels run in Triton's interpreter. `states` are the module's tensors
    behind the signature's. Left out, they are found by name. It `is_coarse` once a disturbed run has met a type with
    less precision than float32.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        bundle: Bundle,
        inputs: Inputs,
        *,
        interpreted: bool,
        states: Sequence[torch.Tensor] | None = None,
    ) -> None:
        self._module, self._bundle, self.inputs = module, bundle, inputs
        self._device = device = inputs.device
        self.is_coarse = False
        self._blind_queries, self._first_states = BlindQueries(), FirstStates(bundle)
        self._on_gpu = device.type == "cuda"
        self.interpreted = interpreted or not self._on_gpu
        archs = bundle.manifest.archs
        here = archs[0] if self.interpreted else "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        self.arch = next((arch for arch in archs if arch_fits(arch, here)), archs[0])
        self._states, self._protected = self._find_states() if states is None else (list(states), list(states))

    def _find_states(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        named, states = dict(reversed(Snapshot(self._module).tensors)) | {RANDOM_STATE: random_state(self._device)}, []
        for index, info in enumerate(self._bundle.manifest.signature.states):
            size = self._bundle.manifest.files[state_file(index)].size
            if info.label not in named or named[info.label].untyped_storage().nbytes() != size:
                raise UsageError(
                    f"The bundle updates {info.label!r}, of {size} bytes, and this module has no such tensor.",
                    "Pass the module that was compiled, and keep its state in a buffer (register_buffer).",
                )
            states.append(named[info.label])
        return states, [*states, *(tensor for tensor in named.values() if not isinstance(tensor, torch.nn.Parameter))]

    @property
    def has_blind_queries(self) -> bool:
        """Whether a disturbed run has met attention in which some query sees no key. Such runs settle its result."""
        return self._blind_queries.met

    def changed_states(self) -> ChangedStates:
        """A new record of what one call changes in the states."""
        return ChangedStates(self._bundle, self._first_states, self._device)

    def values(
        self,
        tensors: Sequence[torch.Tensor],
        sizes: Mapping[str, int],
        disturbance: Disturbance | None = None,
        watch: Watch | None = None,
        *,
        states: ChangedStates | None = None,
    ) -> Values:
        """As `call_and_collect`, and with the changed `states`. It raises `Rejected` if the module fails."""
        manifest, mode = self._bundle.manifest, None
        if disturbance is not None:
            tf32 = ["mm"] * manifest.matmul_tf32 + ["conv", "rnn"] * manifest.conv_tf32
            mode, tensors = Disturbed(disturbance, tf32 if self._on_gpu else []), replicas(tensors)
            for tensor in tensors:
                mode.round(span(tensor))
        with self._prepared():
            values = call_and_collect(functools.partial(self._call, sizes, mode, watch), self.inputs, tensors)
            if states is not None:
                values |= states.values(lambda index: bytes_of(self._states[index]), note_changes=mode is None)
        self.is_coarse |= mode is not None and mode.is_coarse
        return values

    def changing_state(self) -> str | None:
        """Names the Python state that calls keep changing. `values` puts that back each time, and so misses it."""
        tensors, sizes = self.inputs.at(self.inputs.sizes), self.inputs.sizes
        with self._prepared() as first:
            for call in range(MAX_CALLS):
                before = first.again() if call else first
                self._call(sizes, None, None, *self.inputs.arguments(replicas(tensors)))
                moving = Comparison(before, traced=False).moving
                first.mark_unsteady(moving if call else ())
                if all(change.resizes for change in moving):  # What only grows is taken for a log of the calls.
                    return None
        return labels_of(moving)

    def retraced(
        self, tensors: Sequence[torch.Tensor], sizes: Mapping[str, int], states: ChangedStates | None = None
    ) -> Values | None:
        """As `values`, but PyTorch runs a new trace of the module. None if its weights are not the bundle's."""
        manifest = self._bundle.manifest
        retraced = Retraced(self._module, manifest, self.inputs.arguments(tensors), sizes)
        if not retraced.identical:
            return None
        other = Eager(retraced, self._bundle, self.inputs, interpreted=self.interpreted, states=self._states)
        with sdpa_kernel(SDPBackend.MATH) if self.has_blind_queries else contextlib.nullcontext():
            return other.values(tensors, sizes, states=states)

    @contextlib.contextmanager
    def unwatched(self, sizes: Mapping[str, int]) -> Iterator[ModelFunction]:
        """The module as its user calls it, with its own tuning, to be timed."""
        with self._prepared():
            if self.interpreted:
                yield functools.partial(self._call, sizes, None, None)
            else:
                yield lambda args, kwargs: self._module(*args, **kwargs)

    @contextlib.contextmanager
    def _prepared(self) -> Iterator[Snapshot]:
        on_device = torch.cuda.device(self._device) if self._on_gpu else contextlib.nullcontext()
        with WORLD, on_device, preserved(self._module, self._protected) as snapshot:
            for index, state in enumerate(self._states):
                self._first_states.fill(index, bytes_of(state))
            try:
                yield snapshot
                if self._on_gpu:
                    torch.cuda.synchronize()
            except Exception as error:
                reason = f"PyTorch fails at {origin_of(error)} with {type(error).__name__}: {error}"
                self._require_context(reason)
                raise Rejected(reason) from error

    def _require_context(self, reason: str) -> None:
        try:
            if self._on_gpu:
                torch.cuda.synchronize()
        except RuntimeError:
            raise RunError(
                f"Running the module to compare it ended the CUDA context. {reason}",
                "Restart the process. If the module needs its inputs' values to suit their shapes, compile with "
                "validate=False, and give verify real inputs with across_range=False.",
            ) from None

    def _call(
        self, sizes: Mapping[str, int], mode: Disturbed | None, watch: Watch | None, args: Any, kwargs: Any
    ) -> Any:
        manifest = self._bundle.manifest
        compiler = Compiler(choose_archs(self.arch, self._device)) if self.interpreted else None
        with Patches() as patches:
            EagerLaunches(known_launches(self._bundle, self.arch, sizes), compiler, watch).install(patches)
            if self.interpreted:
                follow_compiler_output(patches, self._module)
            if compiler is not None and not torch.cuda.is_available():
                pretend_gpu(patches, compiler.archs[0])
            if mode is not None:
                self._blind_queries.install(patches)
            if mode is not None or not self._on_gpu:
                patches.enter_context(AsTraced(pretend=not self._on_gpu))
            inputs_are_made_up = sizes != self.inputs.sizes or self._bundle.number > 0
            if inputs_are_made_up:
                patches.enter_context(CheckedValues())  # type: ignore[no-untyped-call]
            patches.enter_context(mode or contextlib.nullcontext())
            if any(info.label == RANDOM_STATE for info in manifest.signature.states):
                patches.enter_context(Drawing(random_state(self._device)))
            return self._module(*args, **kwargs)
