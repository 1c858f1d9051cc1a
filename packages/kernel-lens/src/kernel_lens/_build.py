"""Traces a model, has each backend build each graph, checks the result, and publishes it."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from kl_core import (
    WEIGHTS,
    Backend,
    BackendError,
    BuildError,
    BuildRequest,
    Bundle,
    Manifest,
    Method,
    arch_fits,
    find_gpu,
    graph_folder,
    logger,
    publish,
    staging,
)

if TYPE_CHECKING:
    from kl_trace import Settings, Traced


@dataclasses.dataclass(frozen=True)
class BackendOptions:
    """What the user has told the backends: each by its name, and all through `plugin_api`."""

    by_name: Mapping[str, Mapping[str, object]]
    plugin_api: Literal["auto", "v2", "v3"]


class GraphRefused(Exception):
    """Raised when `backend` cannot build a graph. It may be able to with `other_optimize`, unless that is None."""

    def __init__(self, error: BuildError | BackendError, backend: Backend, manifest: Manifest) -> None:
        super().__init__(error)
        self.error, self.backend = error, backend
        self.other_optimize = False if manifest.generated else None if manifest.launches else True


def build_bundle(
    model: Any,
    methods: Mapping[str, Method],
    backends: Sequence[Backend],
    options: BackendOptions,
    attachments: Mapping[str, bytes],
    settings: Settings,
) -> Bundle:
    """Trace, build and check a model, and publish it in the cache."""
    from kl_trace import is_reached, report_cards_left_out, trace_program, validate_bundle

    with staging() as root:
        kept: list[tuple[Traced, Manifest]] = []
        graphs = trace_program(model, methods, root, settings)
        for number, traced in enumerate(graphs):
            folder = root / graph_folder(len(kept))
            (root / graph_folder(number)).rename(folder)
            if not is_reached(traced.manifest, [manifest for _, manifest in kept]):
                shutil.rmtree(folder)
                continue
            try:
                with _as_a_bundle(folder, root):
                    built = _build_graph(traced, folder, backends, options, number=len(kept), count=len(graphs))
                kept.append((traced, built))
            except GraphRefused as refusal:
                if traced.serves_example:
                    raise
                example = traced.manifest.signature.example
                logger.warning("The sizes around %s get no graph. %s", example, refusal.error.cause)
                shutil.rmtree(folder)
        for name, data in attachments.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(data)
        if settings.arch is not None:  # Otherwise the model is for this host's GPU alone.
            report_cards_left_out(spec for _, manifest in kept for spec in manifest.kernels)
        first, *more = (manifest for _, manifest in kept)
        staged = Bundle.seal(root, dataclasses.replace(first, more_graphs=tuple(more)))
        if settings.validate:
            validate_bundle(staged, [traced for traced, _ in kept])
        return publish(staged)


@contextlib.contextmanager
def _as_a_bundle(folder: Path, root: Path) -> Iterator[None]:
    """Meanwhile a graph's folder has what all graphs share, so a backend sees a bundle with one graph."""
    with contextlib.ExitStack() as undo:
        for name in (name for name in (WEIGHTS, "kernels", "state") if (root / name).exists()):
            undo.callback((root / name).rename(folder / name).rename, root / name)
        yield


def _build_graph(
    traced: Traced, folder: Path, backends: Sequence[Backend], options: BackendOptions, *, number: int, count: int
) -> Manifest:
    from kl_trace import integer_ranges

    integers = integer_ranges(traced.manifest.signature, traced.example.tensors) if traced.manifest.is_entry else {}
    manifest, records, gpu = dataclasses.replace(traced.manifest, integers=integers), {}, find_gpu()
    here = gpu is not None and any(arch_fits(built, gpu.arch) for built in manifest.archs)
    for backend in backends:
        logger.info("Building for %s", backend.name)
        (folder / backend.name).mkdir()
        own = options.by_name.get(backend.name, {})
        request = BuildRequest(folder, folder / backend.name, manifest, here, options.plugin_api, number, count, own)
        try:
            records[backend.name] = backend.build(request)
        except (BuildError, BackendError) as error:
            raise GraphRefused(error, backend, manifest) from None
    return dataclasses.replace(manifest, backends=records)
