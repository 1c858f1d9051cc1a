"""`compile`: trace the module, have each backend build, check the result, and publish it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from kernel_lens._backends import choose_backends
from kernel_lens._compiled import CompiledModel
from kernel_lens._progress import progress_on_terminal
from kernel_lens._verify.validate import validate_bundle
from kl_core import (
    Backend,
    BackendError,
    BuildError,
    BuildRequest,
    Bundle,
    TraceError,
    UsageError,
    arch_fits,
    backend_names,
    find_gpu,
    logger,
    publish,
    staging,
)

MAX_NAME_LENGTH = 1000


def compile(
    model: Any,
    inputs: Any,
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
) -> CompiledModel:
    """Compile the module `model`, as called on `inputs` and `kwargs`, and keep it in the cache under `name`.

    `dynamic_shapes` takes what `torch.export` takes, or True for every axis that can vary, up to
    `dynamic_max`. `arch` names the GPUs to compile for, and by default this host's. With `validate`,
    the result is compared with the module on the GPU, and is kept only if they agree. `optimize` turns
    the operators around the launches into kernels too; "auto" leaves a model with no launch as a plain graph.
    """
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
        raise UsageError(f"name={name!r:.60} is not valid.", f"Give a text of 1 to {MAX_NAME_LENGTH} characters.")
    if plugin_api not in ("auto", "v2", "v3"):
        raise UsageError(f"plugin_api={plugin_api!r} is unknown.", 'Use "auto", "v2" or "v3".')
    names = None if backends is None else [backends] if isinstance(backends, str) else list(backends)
    if names == []:
        raise UsageError("backends is empty.", f"Name any of {backend_names()}, or leave it out.")
    with _verbosity(verbose):
        gpu = find_gpu()
        wanted = [arch] if isinstance(arch, str) else arch if isinstance(arch, (list, tuple)) else None
        here = gpu is not None and (wanted is None or gpu.arch in [str(one).removesuffix("a") for one in wanted])
        # If the bundle is for this host, its backends must be able to run on it too.
        chosen = choose_backends(names, ("build", "run") if here else ("build",))
        options = {"kwargs": kwargs, "dynamic_shapes": dynamic_shapes, "dynamic_max": dynamic_max, "arch": arch}
        build = functools.partial(_build, model, inputs, name, options, chosen, plugin_api, validate)
        try:
            return build(optimize)
        except _GeneratedKernelsRefused as refusal:
            if optimize == "auto":
                with contextlib.suppress(TraceError, BuildError, BackendError):
                    compiled = build(False)
                    logger.warning("%s So %r was compiled with optimize=False.", refusal.error.cause, name)
                    return compiled
            raise refusal.error from refusal.error.__cause__


class _GeneratedKernelsRefused(Exception):
    """A backend could not build a bundle with generated kernels, and may be able to without them."""

    def __init__(self, error: BuildError | BackendError) -> None:
        super().__init__(error)
        self.error = error


def _build(
    model: Any,
    inputs: Any,
    name: str,
    options: Mapping[str, Any],
    backends: Sequence[Backend],
    plugin_api: Literal["auto", "v2", "v3"],
    validate: bool,
    optimize: bool | Literal["auto"],
) -> CompiledModel:
    from kl_trace import integer_ranges, trace  # It imports torch, so the checks of the arguments come first.

    with staging() as folder:
        traced = trace(model, inputs, folder, name=name, validate=validate, optimize=optimize, **options)
        integers = integer_ranges(traced.manifest.signature, traced.example.tensors)
        manifest, records, gpu = dataclasses.replace(traced.manifest, integers=integers), {}, find_gpu()
        here = gpu is not None and any(arch_fits(built, gpu.arch) for built in manifest.archs)
        for backend in backends:
            logger.info("Building for %s", backend.name)
            (folder / backend.name).mkdir()
            try:
                records[backend.name] = backend.build(
                    BuildRequest(folder, folder / backend.name, manifest, here, plugin_api)
                )
            except (BuildError, BackendError) as error:
                if not manifest.generated:
                    raise
                raise _GeneratedKernelsRefused(error) from None
        staged = Bundle.seal(folder, dataclasses.replace(manifest, backends=records))
        if validate:
            validate_bundle(staged, traced)
        return CompiledModel(publish(staged))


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
