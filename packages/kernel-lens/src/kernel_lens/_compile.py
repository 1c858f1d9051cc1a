"""`compile`: its arguments, and its further attempts when a backend refuses a graph."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from kernel_lens._backends import choose_backends
from kernel_lens._build import BackendOptions, GraphRefused, build_bundle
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
    serves_programs,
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
    `backend_options` has the options of each backend, under its name.
    """
    return compile_program(
        model,
        _methods_of(inputs, kwargs, dynamic_shapes, methods),
        name,
        backends,
        dynamic_max=dynamic_max,
        arch=arch,
        validate=validate,
        plugin_api=plugin_api,
        verbose=verbose,
        optimize=optimize,
        replacements=replacements,
        backend_options=backend_options,
    )


def _methods_of(inputs: Any, kwargs: Any, dynamic_shapes: Any, methods: Any) -> Mapping[str, Method]:
    if methods is None:
        return {FORWARD: Method(() if inputs is None and kwargs else inputs, kwargs, dynamic_shapes)}
    if inputs is not None or kwargs is not None or dynamic_shapes is not None:
        raise UsageError("With methods=, each method has its own example.", "Give it as kl.Method(inputs, ...).")
    pairs = methods.items() if isinstance(methods, Mapping) else [(None, None)]
    if not pairs or not all(isinstance(name, str) and isinstance(method, Method) for name, method in pairs):
        raise UsageError("methods must map names to examples.", 'Write methods={"encode": kl.Method((x,)), ...}.')
    return dict(methods)


def compile_program(
    model: Any,
    methods: Mapping[str, Method],
    name: str = "custom_model",
    backends: str | Sequence[str] | None = None,
    *,
    dynamic_max: int = 4096,
    arch: str | Sequence[str] | None = None,
    validate: bool = True,
    plugin_api: Literal["auto", "v2", "v3"] = "auto",
    verbose: bool | None = None,
    optimize: bool | Literal["auto"] = "auto",
    replacements: Mapping[Any, Callable[..., Any]] | None = None,
    backend_options: Mapping[str, Mapping[str, object]] | None = None,
    attachments: Mapping[str, bytes] | None = None,
    host_reads: bool = True,
) -> CompiledModel:
    """Compile these methods of a model into one bundle. The other arguments are those of `compile`.

    `attachments` are more files for the bundle, by their paths in it. Without `host_reads`, a model that
    reads a tensor's value on the host is refused.
    """
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
        raise UsageError(f"name={name!r:.60} is not valid.", f"Give a text of 1 to {MAX_NAME_LENGTH} characters.")
    if plugin_api not in ("auto", "v2", "v3"):
        raise UsageError(f"plugin_api={plugin_api!r} is unknown.", 'Use "auto", "v2" or "v3".')
    options = BackendOptions(_by_backend({} if backend_options is None else backend_options), plugin_api)
    names = None if backends is None else [backends] if isinstance(backends, str) else list(backends)
    if names == []:
        raise UsageError("backends is empty.", f"Name any of {backend_names()}, or leave it out.")
    with _verbosity(verbose):
        gpu = find_gpu()
        wanted = [arch] if isinstance(arch, str) else arch if isinstance(arch, (list, tuple)) else None
        here = gpu is not None and (wanted is None or gpu.arch in [str(one).removesuffix("a") for one in wanted])
        # A bundle for this host gets the backends that run on it. One that is named may be for another host.
        chosen = choose_backends(names, ("build", "run") if here and names is None else ("build",))
        chosen = _serving(chosen, methods, asked=names is not None)
        from kl_trace import Settings  # It imports torch, so the checks of the arguments come first.

        settings = Settings(
            name, dynamic_max, arch, validate, optimize, replacements=replacements, host_reads=host_reads
        )
        if not all(map(serves_programs, chosen)):
            settings = dataclasses.replace(settings, max_graphs=1, host_reads=False)

        def build(backends: list[Backend], settings: Settings) -> CompiledModel:
            return CompiledModel(build_bundle(model, methods, backends, options, attachments or {}, settings))

        try:
            with naming_settings(model):
                return build(chosen, settings)
        except GraphRefused as refusal:
            for others, changed, how in _second_attempts(refusal, chosen, settings, asked=names is not None):
                with contextlib.suppress(TraceError, BuildError, BackendError, GraphRefused):
                    compiled = build(others, changed)
                    logger.warning("%s So %r %s.", refusal.error.cause, name, how)
                    return compiled
            raise refusal.error from refusal.error.__cause__


def _by_backend(options: Mapping[str, Mapping[str, object]]) -> Mapping[str, Mapping[str, object]]:
    pairs = options.items() if isinstance(options, Mapping) else [(None, None)]
    if not all(name in backend_names() and isinstance(own, Mapping) for name, own in pairs):
        raise UsageError(
            f"backend_options={options!r:.200} is not valid.",
            f"Map any of {backend_names()} to a dict of that backend's options.",
        )
    return options


def _second_attempts(
    refusal: GraphRefused, backends: list[Backend], settings: Settings, *, asked: bool
) -> Iterator[tuple[list[Backend], Settings, str]]:
    """Each changes only what the user left open. The first backend is the default one, and always stays."""
    if settings.optimize == "auto" and (other := refusal.other_optimize) is not None:
        how = "was compiled with optimize=True" if other else "was compiled with optimize=False"
        yield backends, dataclasses.replace(settings, optimize=other), how
    if not asked and refusal.backend is not backends[0]:
        others = [backend for backend in backends if backend is not refusal.backend]
        yield others, settings, f"was compiled without the backend {refusal.backend.name}"


def _serving(backends: list[Backend], methods: Mapping[str, Method], *, asked: bool) -> list[Backend]:
    """Those that can run that many methods. One that was `asked` for by name must."""
    able = [backend for backend in backends if len(methods) == 1 or serves_programs(backend)]
    if not able or (asked and able != backends):
        unable = next(backend for backend in backends if backend not in able)
        raise BackendError(
            f"The backend {unable.name!r} runs one method, and the model has {len(methods)}.",
            "Leave it out, or upgrade its package to one for schema version 2.",
        )
    return able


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
