"""`compile`: its arguments, and its further attempts when a backend refuses a graph."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from kernel_lens._backends import BackendOptions, choose_backends, options_by_backend
from kernel_lens._build import GraphRefused, build_bundle
from kernel_lens._compiled import CompiledModel
from kernel_lens._progress import progress_on_terminal
from kernel_lens._remedies import naming_settings
from kl_core import (
    FORWARD,
    Backend,
    BackendError,
    BuildError,
    Method,
    TraceError,
    UsageError,
    backend_names,
    find_gpu,
    logger,
)

if TYPE_CHECKING:
    from kl_trace import Settings

MAX_NAME_LENGTH = 1000


def compile(
    model: Any,
    inputs: Any = None,
    name: str = "custom_model",
    backends: str | Sequence[str] | None = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    dynamic_max: int = 4096,
    arch: str | Sequence[str] | None = None,
    validate: bool = True,
    plugin_api: Literal["auto", "v2", "v3"] = "auto",
    verbose: bool | None = None,
    optimize: bool | Literal["auto"] = "auto",
    methods: Mapping[str, Method] | None = None,
    replacements: Mapping[Any, Callable[..., Any]] | None = None,
    backend_options: Mapping[str, Mapping[str, object]] | None = None,
) -> CompiledModel:
    """Compile the module or function `model`, as called on `inputs` and `kwargs`, and cache it under `name`.

    `dynamic_shapes` takes what `torch.export` takes, or True for every axis that can vary, up to
    `dynamic_max`. `arch` names the GPUs to compile for, and by default this host's. With `validate`,
    the result is compared with the module on the GPU, and is kept only if they agree. `optimize` turns
    the operators around the launches into kernels too; "auto" leaves a model with no launch as a plain graph.
    `methods` compiles several of the module's methods, which share its weights and its state.
    `replacements` maps operators and libraries' functions to functions that are compiled in their place.
    `backend_options` has the options of each backend, under its name. `plugin_api="v3"` is short for
    `backend_options={"tensorrt": {"plugin_api": "v3"}}`.
    """
    return compile_program(
        model,
        _methods_of(inputs, kwargs, dynamic_shapes, methods),
        name,
        backends,
        dynamic_max=dynamic_max,
        arch=arch,
        validate=validate,
        verbose=verbose,
        optimize=optimize,
        replacements=replacements,
        backend_options=options_by_backend(backend_options, plugin_api),
    )


def _methods_of(inputs: Any, kwargs: Any, dynamic_shapes: Any, methods: Any) -> Mapping[str, Method]:
    """The example of each method to compile. Without `methods`, the only one is `forward`."""
    if methods is None:
        if inputs is None and kwargs:
            inputs = ()
        return {FORWARD: Method(inputs, kwargs, dynamic_shapes)}
    if inputs is not None or kwargs is not None or dynamic_shapes is not None:
        raise UsageError("With methods=, each method has its own example.", "Give it as kl.Method(inputs, ...).")
    if not _maps_names_to_examples(methods):
        raise UsageError("methods must map names to examples.", 'Write methods={"encode": kl.Method((x,)), ...}.')
    return dict(methods)


def _maps_names_to_examples(methods: Any) -> bool:
    if not isinstance(methods, Mapping) or not methods:
        return False
    return all(isinstance(name, str) and isinstance(method, Method) for name, method in methods.items())


def compile_program(
    model: Any,
    methods: Mapping[str, Method],
    name: str = "custom_model",
    backends: str | Sequence[str] | None = None,
    *,
    dynamic_max: int = 4096,
    arch: str | Sequence[str] | None = None,
    validate: bool = True,
    verbose: bool | None = None,
    optimize: bool | Literal["auto"] = "auto",
    replacements: Mapping[Any, Callable[..., Any]] | None = None,
    backend_options: BackendOptions | None = None,
    attachments: Mapping[str, bytes] | None = None,
    host_reads: bool = True,
    specialises: bool = True,
) -> CompiledModel:
    """Compile these methods of a model into one bundle.

    `backend_options` is a result of `options_by_backend`. `attachments` are more files for the bundle, by their paths
    in it. With `host_reads=False`, a model that reads a tensor's value on the host is refused. With
    `specialises=False`, no range of sizes gets a further graph. The other arguments are those of `compile`.
    """
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
        raise UsageError(f"name={name!r:.60} is not valid.", f"Give a text of 1 to {MAX_NAME_LENGTH} characters.")
    names = _named_backends(backends)

    def build(chosen: list[Backend], settings: Settings) -> CompiledModel:
        return CompiledModel(build_bundle(model, methods, chosen, backend_options or {}, attachments or {}, settings))

    with _verbosity(verbose):
        # A bundle for this host gets the backends that run on it. A backend that is named may be for another host.
        if _is_for_this_host(arch) and names is None:
            chosen = choose_backends(names, ("build", "run"))
        else:
            chosen = choose_backends(names, ("build",))
        from kl_trace import Settings  # It imports torch, so the checks of the arguments come first.

        settings = Settings(name, dynamic_max, arch, validate, optimize, replacements, host_reads, specialises)
        try:
            with naming_settings(model):
                return build(chosen, settings)
        except GraphRefused as refusal:
            for attempt in _second_attempts(refusal, chosen, settings, backends_were_named=names is not None):
                with contextlib.suppress(TraceError, BuildError, BackendError, GraphRefused):
                    compiled = build(attempt.backends, attempt.settings)
                    logger.warning("%s So %r %s.", refusal.error.cause, name, attempt.change)
                    return compiled
            raise refusal.error from refusal.error.__cause__


def _named_backends(backends: str | Sequence[str] | None) -> list[str] | None:
    """The argument `backends` as a list, or None if the user left the choice open."""
    if backends is None:
        return None
    names = [backends] if isinstance(backends, str) else list(backends)
    if not names:
        raise UsageError("backends is empty.", f"Name any of {backend_names()}, or leave it out.")
    return names


def _is_for_this_host(arch: str | Sequence[str] | None) -> bool:
    """Whether this host has a GPU that the argument `arch` does not leave out."""
    gpu = find_gpu()
    if gpu is None:
        return False
    if isinstance(arch, str):
        arch = [arch]
    if not isinstance(arch, (list, tuple)):
        return True
    return gpu.arch in [str(one).removesuffix("a") for one in arch]


@dataclasses.dataclass(frozen=True)
class _Attempt:
    """Another way to compile a model. `change` tells the user how it differs, in the manual's words."""

    backends: list[Backend]
    settings: Settings
    change: str


def _second_attempts(
    refusal: GraphRefused, backends: list[Backend], settings: Settings, *, backends_were_named: bool
) -> Iterator[_Attempt]:
    """What to try after a backend has refused a graph. An attempt changes only what the user left open."""
    optimize = refusal.other_optimize
    if settings.optimize == "auto" and optimize is not None:
        change = "was compiled with optimize=True" if optimize else "was compiled with optimize=False"
        yield _Attempt(backends, dataclasses.replace(settings, optimize=optimize), change)
    # The first backend is the model's default one, so it is never left out.
    if not backends_were_named and refusal.backend is not backends[0]:
        others = [backend for backend in backends if backend is not refusal.backend]
        yield _Attempt(others, settings, f"was compiled without the backend {refusal.backend.name}")


@contextlib.contextmanager
def _verbosity(verbose: bool | None) -> Iterator[None]:
    if verbose is None:
        with progress_on_terminal():
            yield
        return
    before = logger.level
    logger.setLevel(logging.INFO if verbose else logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(before)
