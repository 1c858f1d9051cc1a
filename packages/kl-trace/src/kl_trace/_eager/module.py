"""Calls a module as its bundle is called, from the state that the bundle starts in."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kl_core import RANDOM_STATE, Bundle, RunError, Tree, UsageError, arch_fits
from kl_trace._capture.checked_values import CheckedValues
from kl_trace._capture.python_state.snapshot import Snapshot
from kl_trace._capture.python_state.steady import MAX_CALLS, Comparison, labels_of
from kl_trace._capture.random_numbers import Drawing, random_state
from kl_trace._capture.real_runs import all_but_parameters, preserved
from kl_trace._capture.shims.compiler_output import follow_compiler_output
from kl_trace._capture.shims.no_gpu import pretend_gpu
from kl_trace._compat.patches import WORLD, Patches
from kl_trace._compat.torch_api import tree_leaves
from kl_trace._eager.blind_queries import BlindQueries
from kl_trace._eager.inputs import Inputs
from kl_trace._eager.modes import AsTraced, Disturbance, Disturbed
from kl_trace._eager.real_spectra import RealSpectra
from kl_trace._eager.retrace import Retraced
from kl_trace._eager.states import ChangedStates, FirstStates
from kl_trace._example.containers import tree_of
from kl_trace._example.layout import replicas, span
from kl_trace._example.origin import origin_of
from kl_trace._interpreter.launches import EagerLaunches, Watch, known_launches
from kl_trace._interpreter.memory import bytes_of
from kl_trace._kernels.archs import choose_archs
from kl_trace._kernels.compiler import Compiler

ModelFunction = Callable[[tuple[Any, ...], dict[str, Any]], Any]
# The tensors of one run that are compared, each under a label such as "input 'x'".
Values = dict[Any, torch.Tensor]


class Rejected(Exception):
    """Raised when the module itself does not run on some inputs. The text says why."""


def call_and_collect(call: ModelFunction, inputs: Inputs, tensors: Sequence[torch.Tensor]) -> Values:
    """Run `call` on copies of `tensors`, and collect its results and those copies, which it may have changed.

    A model with state is called twice, since what the first call left in the state shows in the second.
    """
    values: Values = {}
    signature = inputs.signature

    def keep(tensor: torch.Tensor, label: str) -> Tree:
        values[label + suffix] = tensor.clone() if signature.states else tensor
        return Tree("constant")

    suffixes = [""]
    if signature.states:
        suffixes.append(" of the second call")
    for suffix in suffixes:
        copies = replicas(tensors)
        tree_of(call(*inputs.arguments(copies)), "output", keep)
        for info, copy in zip(signature.inputs, copies, strict=True):
            values[f"input {info.label!r}{suffix}"] = copy
    return values


def choose_device(module: Any, inputs: Any, *, prefer_gpu: bool) -> torch.device:
    """The device to compare on: the first GPU that has an input or a weight, or else the device of the first of those.

    With no tensors at all, `prefer_gpu` decides.
    """
    if module is not None and not isinstance(module, torch.nn.Module):
        raise UsageError(
            f"Expected a torch.nn.Module, got a {type(module).__name__}.", "Pass the PyTorch module that was compiled."
        )
    own = [] if module is None else [*module.parameters(), *module.buffers()]
    devices = [tensor.device for tensor in tree_leaves((inputs, own)) if torch.is_tensor(tensor)]
    if devices:
        return next((device for device in devices if device.type == "cuda"), devices[0])
    if prefer_gpu and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


class Eager:
    """Runs the user's module, for comparison with its bundle.

    With `interpreted`, and always on the CPU, kernels run in Triton's interpreter. `states` are the module's tensors
    behind the states of the signature. If they are left out, they are found by name.

    `is_coarse` says whether a disturbed run has met a type with less precision than float32.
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
        self._module = module
        self._bundle = bundle
        self.inputs = inputs
        self._device = device = inputs.device
        self.is_coarse = False
        self._blind_queries = BlindQueries()
        self._first_states = FirstStates(bundle)
        self._on_gpu = device.type == "cuda"
        self.interpreted = interpreted or not self._on_gpu
        archs = bundle.manifest.archs
        here = archs[0] if self.interpreted else "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        self.arch = next((arch for arch in archs if arch_fits(arch, here)), archs[0])
        if states is None:
            self._states, self._protected = self._find_states()
        else:
            self._states = list(states)
            self._protected = list(states)

    def _find_states(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The module's tensors behind the bundle's states, and all tensors that must be restored after a run."""
        named = dict(reversed(Snapshot(self._module).tensors))  # Of two tensors with one label, the first wins.
        named[RANDOM_STATE] = random_state(self._device)
        states = []
        for info in self._bundle.manifest.signature.states:
            size = info.nbytes
            if info.label not in named or named[info.label].untyped_storage().nbytes() != size:
                raise UsageError(
                    f"The bundle updates {info.label!r}, of {size} bytes, and this module has no such tensor.",
                    "Pass the module that was compiled, and keep its state in a buffer (register_buffer).",
                )
            states.append(named[info.label])
        return states, states + all_but_parameters(list(named.values()))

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
        """Run the module, and give what `call_and_collect` does, with the parts of the `states` that have changed.

        The module is left as it was. If it fails, this raises `Rejected`.
        """
        mode = None
        if disturbance is not None:
            mode = Disturbed(disturbance, self._tf32_operators())
            tensors = replicas(tensors)
            for tensor in tensors:
                mode.round(span(tensor))
        with self._prepared():
            values = call_and_collect(functools.partial(self._call, sizes, mode, watch), self.inputs, tensors)
            if states is not None:
                values |= states.values(lambda index: bytes_of(self._states[index]), note_changes=mode is None)
        if mode is not None and mode.is_coarse:
            self.is_coarse = True
        return values

    def _tf32_operators(self) -> list[str]:
        """Parts of the names of the operators that may compute in TF32."""
        manifest = self._bundle.manifest
        parts = []
        if self._on_gpu and manifest.matmul_tf32:
            parts.append("mm")
        if self._on_gpu and manifest.conv_tf32:
            parts += ["conv", "rnn"]
        return parts

    def changing_state(self) -> str | None:
        """The names of the Python state that every call changes, or None if it settles.

        `values` cannot see such state, since it restores the module after each run.
        """
        sizes = self.inputs.sizes
        tensors = self.inputs.at(sizes)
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
        attention = sdpa_kernel(SDPBackend.MATH) if self.has_blind_queries else contextlib.nullcontext()
        with attention:
            return other.values(tensors, sizes, states=states)

    @contextlib.contextmanager
    def unwatched(self, sizes: Mapping[str, int]) -> Iterator[ModelFunction]:
        """Give a function to time, which calls the module as its user does, with its own autotuning."""
        with self._prepared():
            if self.interpreted:
                yield functools.partial(self._call, sizes, None, None)
            else:
                yield lambda args, kwargs: self._module(*args, **kwargs)

    @contextlib.contextmanager
    def _prepared(self) -> Iterator[Snapshot]:
        """Give the module the bundle's first state, and restore it afterwards. A failure becomes `Rejected`."""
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
        """Raise a `RunError` if a failure has ended the CUDA context, since nothing more can be compared then."""
        try:
            if self._on_gpu:
                torch.cuda.synchronize()
        except RuntimeError:
            raise RunError(
                f"Running the module to compare it ended the CUDA context. {reason}",
                "Restart the process. If the module needs its inputs' values to suit their shapes, compile with "
                "validate=False (--no-validate), and give verify real inputs with across_range=False.",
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
                patches.enter_context(RealSpectra())
            if mode is not None or not self._on_gpu:
                patches.enter_context(AsTraced(pretend=not self._on_gpu))
            inputs_are_made_up = sizes != self.inputs.sizes or self._bundle.number > 0
            if inputs_are_made_up:
                patches.enter_context(CheckedValues())  # type: ignore[no-untyped-call]
            patches.enter_context(mode or contextlib.nullcontext())
            if any(info.label == RANDOM_STATE for info in manifest.signature.states):
                patches.enter_context(Drawing(random_state(self._device)))
            return self._module(*args, **kwargs)
