"""Finds or compiles the bundle for each call of a module, and keeps those bundles up to date with it."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from kl_core import (
    RANDOM_STATE,
    InputError,
    KernelLensError,
    LoadedModel,
    Signature,
    TraceError,
    UsageError,
    logger,
    shape_at,
)
from kl_trace._compat.change_marks import dispatch_modes, is_any_autocast_on
from kl_trace._example.containers import container_of
from kl_trace._example.example import Example
from kl_trace._jit.shapes import SeenShapes
from kl_trace._jit.survey import Survey
from kl_trace._jit.watch import Watch
from kl_trace._pipeline.targets import conv_tf32, matmul_tf32

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_RELOADS_TO_WARN = 3
_NO_RESULT = object()


def _settings() -> tuple[Any, ...]:
    """PyTorch's settings that a trace takes for granted."""
    autocast = None
    if is_any_autocast_on():
        autocast = [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cuda", "cpu")]
    return autocast, torch.get_default_dtype(), matmul_tf32(), conv_tf32()


@dataclass(frozen=True, eq=False)
class _Variant:
    """One compiled bundle of the module, with the PyTorch settings that it was traced under.

    `is_pure` says that a run writes to no input. Such a run may start before the module is checked for changes, since
    a stale result can be thrown away.
    """

    model: LoadedModel
    signature: Signature
    settings: tuple[Any, ...]
    is_pure: bool


class Dispatcher:
    """Serves each call of `module` from a bundle that fits it, and compiles a new bundle when none does.

    `compile` is `kernel_lens.compile`, and `options` are more arguments for it. `most` is `jit`'s `max_compiles`.
    """

    def __init__(
        self, module: torch.nn.Module, compile: Callable[..., LoadedModel], options: Mapping[str, Any], most: int
    ) -> None:
        self.module = module
        self.arguments = (compile, dict(options), most)
        self._compile = compile
        self._options = dict(options)
        self._most = most
        self._reasons: list[str] = []  # Why each compile was made.
        self._shapes = SeenShapes()
        self._variants: list[_Variant] = []
        self._watch: Watch | None = None
        self._latest: tuple[_Variant, Watch] | None = None
        self._last_change: str | None = None
        self._reloads = 0  # How many calls in a row have had to load weights.
        self._lock = threading.RLock()

    def __call__(self, args: Arguments, kwargs: Keywords) -> Any:
        if dispatch_modes():  # The module is part of one that is being traced.
            return self.module(*args, **kwargs)
        if torch.is_grad_enabled():
            _require_no_gradient(args, kwargs)
        result = self._call_as_before(args, kwargs)
        return self._call_carefully(args, kwargs) if result is _NO_RESULT else result

    def _call_as_before(self, args: Arguments, kwargs: Keywords) -> Any:
        """The fast path: run the latest call's bundle again, if it is pure. Returns `_NO_RESULT` if that does not do.

        The run is queued first, so the GPU works while the host checks that the module has not changed.
        """
        if (latest := self._latest) is None:
            return _NO_RESULT
        variant, watch = latest
        try:
            result = variant.model.run(args, kwargs=kwargs)
        except KernelLensError:  # Another bundle, or the changed module, may accept it. If not, the error comes again.
            return _NO_RESULT
        if not watch.is_quiet() or variant.settings != _settings():
            return _NO_RESULT
        self._reloads = 0
        return result

    @property
    def compiled(self) -> LoadedModel | None:
        """The bundle of the latest call, with the present weights. None if the module has changed in another way."""
        with self._lock:
            if self._watch is not None:
                self._catch_up()
            return self._variants[0].model if self._variants else None

    def _call_carefully(self, args: Arguments, kwargs: Keywords) -> Any:
        """The slow path: bring the bundles up to date, and then find or compile one that accepts this call."""
        with self._lock:
            self._catch_up()
            settings = _settings()
            reason = f"{self._last_change} changed" if self._last_change else "the first call"
            if self._variants:
                reason = "autocast, TF32 or the default type changed"
            for variant in self._variants:
                if variant.settings == settings:
                    try:
                        return self._run(variant, args, kwargs)
                    except InputError as error:
                        reason = error.cause.rstrip(".")
            variant = self._add_variant(args, kwargs, settings, reason)
            try:
                return self._run(variant, args, kwargs)
            except InputError:  # Compiling for the same call again would not help.
                self._variants.remove(variant)
                self._reasons.pop()
                raise

    def _run(self, variant: _Variant, args: Arguments, kwargs: Keywords) -> Any:
        result = variant.model.run(args, kwargs=kwargs)
        assert self._watch is not None
        self._variants.sort(key=lambda other: other is not variant)  # The next call tries this one first.
        self._latest = (variant, self._watch) if variant.is_pure else None
        return result

    def _catch_up(self) -> None:
        """Bring the bundles up to date with the module.

        Changed weights are loaded, and a bundle that refuses them is dropped. Any other change drops all bundles.
        """
        watch = self._watch
        if watch is not None and watch.is_quiet():
            self._reloads = 0
            return
        self._latest = None
        survey = Survey(self.module)
        if watch is not None and (change := survey.difference(watch.survey)) is not None:
            self._last_change = repr(change)
            self._variants = []
        elif watch is not None and (weights := watch.changed_weights(survey)):
            self._variants = [one for one in self._variants if self._takes_weights(one.model, weights, survey)]
            self._reloads += 1
            if self._reloads == _RELOADS_TO_WARN:
                logger.warning(
                    "Each call of %r loads %r again, which is slow. Pass a tensor that keeps changing as an argument.",
                    self._options["name"],
                    min(weights),
                )
        self._watch = Watch(survey)

    def _takes_weights(self, model: LoadedModel, changed: Mapping[str, torch.Tensor], survey: Survey) -> bool:
        """Load the `changed` weights into a bundle, and return whether it accepts them.

        A second try passes all weights, since the bundle may have folded a changed one with others.
        """
        for weights in (changed, survey.weights):
            try:
                model.load_weights(weights)
                return True
            except InputError:
                self._last_change = f"a weight that the bundle relies on, such as {min(changed)!r},"
        return False

    def _add_variant(self, args: Arguments, kwargs: Keywords, settings: tuple[Any, ...], reason: str) -> _Variant:
        name = self._options["name"]
        if len(self._reasons) >= self._most:
            raise UsageError(
                f"{name!r} has been compiled {self._most} times, and this call needs one more: {reason}. "
                f"The last one was for: {self._reasons[-1]}.",
                "Pass values that vary as tensors, declare dynamic_shapes, or raise max_compiles.",
            )
        logger.log(logging.WARNING if self._reasons else logging.INFO, "Compiling %r: %s.", name, reason)
        model = self._compiled_for(args, kwargs)
        graphs = model.bundle.manifest.graphs
        if states := [state.label for state in graphs[0].signature.states if state.label != RANDOM_STATE]:
            raise UsageError(
                f"The module updates its own tensor {states[0]!r}, and a compiled model would update only its copy.",
                "Use kl.compile, whose model keeps that state, or pass the tensor as an argument.",
            )
        writes_inputs = any(graph.signature.written_inputs for graph in graphs)
        if writes_inputs and any(graph.stage for graph in graphs):
            raise UsageError(
                "kl.jit does not take a module that both changes an input and reads a tensor's value on the host.",
                "Use kl.compile, or change a clone of the input.",
            )
        self._reasons.append(reason)
        variant = _Variant(model, graphs[0].signature, settings, not writes_inputs)
        self._variants = [variant, *(old for old in self._variants if not _supersedes(variant, old))]
        self._latest = None
        self._watch = Watch(Survey(self.module))  # Compiling has cleared the marks on the weights.
        if count := self._watch.unmarked_on_gpu:
            logger.warning(
                "PyTorch cannot show writes to %d tensors of %r, so each call reads them all, which is slow. "
                "Allocate them with its default allocator on the default stream, or use kl.compile.",
                count,
                name,
            )
        return variant

    def _compiled_for(self, args: Arguments, kwargs: Keywords) -> LoadedModel:
        options = self._options
        if options.get("dynamic_shapes") is None:
            shapes, largest = self._shapes.note(Example(self.module, args, kwargs))
            if shapes is not None:
                # Leave room to grow, so that sizes which keep rising need few compiles.
                room = {} if largest <= options["dynamic_max"] else {"dynamic_max": 2 * largest}
                dynamic_options = options | room | {"dynamic_shapes": shapes}
                try:
                    return self._compile(self.module, args, kwargs=kwargs, **dynamic_options)
                except TraceError as error:
                    logger.warning("%r is compiled for this call's shapes alone. %s", options["name"], error.cause)
        return self._compile(self.module, args, kwargs=kwargs, **options)


def _supersedes(new: _Variant, old: _Variant) -> bool:
    """Whether `old` can be dropped: it has fixed shapes, and `new` accepts the same call."""
    ours, theirs = new.signature, old.signature
    if theirs.domain.symbols or new.settings != old.settings or _form_of_call(ours) != _form_of_call(theirs):
        return False
    try:
        ours.solve([info.dtype for info in theirs.inputs], [shape_at(info.shape, {}) for info in theirs.inputs])
    except InputError:
        return False
    return True


def _form_of_call(signature: Signature) -> str:
    """What a signature requires of a call apart from its tensors' types and shapes, as a text to compare."""
    return repr((signature.args, signature.kwargs, signature.parameters, signature.assumptions))


def _require_no_gradient(args: Arguments, kwargs: Keywords) -> None:
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor):
            if value.requires_grad:
                raise UsageError(
                    "An input requires a gradient, and a compiled model computes none.",
                    "Call it under torch.no_grad() or torch.inference_mode().",
                )
        elif (container := container_of(value)) is not None:
            _require_no_gradient((), container.items)
