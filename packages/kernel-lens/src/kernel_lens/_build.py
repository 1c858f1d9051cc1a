"""Traces a model, has each backend build each graph, checks the result, and publishes it."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernel_lens._backends import BackendOptions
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
    format_sizes,
    graph_folder,
    logger,
    publish,
    staging,
)

if TYPE_CHECKING:
    from kl_trace import Settings, Traced


class GraphRefused(Exception):
    """Raised when `backend` cannot build the graph that `manifest` describes. `error` says why."""

    def __init__(self, error: BuildError | BackendError, backend: Backend, manifest: Manifest) -> None:
        super().__init__(error)
        self.error = error
        self.backend = backend
        self.manifest = manifest

    @property
    def other_optimize(self) -> bool | None:
        """The value of `optimize` that gives another graph, which the backend may accept. None if there is none."""
        if self.manifest.generated:
            return False
        if self.manifest.launches:
            return None  # Generating has been tried, and gave no kernel.
        return True


def build_bundle(
    model: Any,
    methods: Mapping[str, Method],
    backends: Sequence[Backend],
    options: BackendOptions,
    attachments: Mapping[str, bytes],
    settings: Settings,
) -> Bundle:
    """Trace, build and check a model, and publish it in the cache."""
    from kl_trace import report_cards_left_out, trace_program, validate_bundle

    with staging() as root:
        kept = _build_graphs(trace_program(model, methods, root, settings), root, backends, options)
        manifests = [manifest for _, manifest in kept]
        for name, data in attachments.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(data)
        if settings.arch is not None:  # Otherwise the model is for this host's GPU alone.
            report_cards_left_out(spec for manifest in manifests for spec in manifest.kernels)
        first, *more = manifests
        staged = Bundle.seal(root, dataclasses.replace(first, more_graphs=tuple(more)))
        if settings.validate:
            validate_bundle(staged, [traced for traced, _ in kept])
        return publish(staged)


def _build_graphs(
    graphs: Sequence[Traced], root: Path, backends: Sequence[Backend], options: BackendOptions
) -> list[tuple[Traced, Manifest]]:
    """Have the backends build each graph. Returns the graphs that are kept, each with its finished manifest.

    A graph that the example does not need is dropped if a backend refuses it, and so are the stages that follow it.
    The folders of the others are renumbered, so that they leave no gap.
    """
    from kl_trace import is_reached

    kept: list[tuple[Traced, Manifest]] = []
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
            sizes = format_sizes(traced.manifest.signature.example)
            logger.warning(
                "The sizes around %s get no graph, so calls with them may be refused. %s", sizes, refusal.error.cause
            )
            shutil.rmtree(folder)
    return kept


@contextlib.contextmanager
def _as_a_bundle(folder: Path, root: Path) -> Iterator[None]:
    """Move the files that all graphs share into one graph's folder, and back afterwards.

    A backend thus sees a bundle with one graph.
    """
    with contextlib.ExitStack() as undo:
        for name in (WEIGHTS, "kernels", "state"):
            if (root / name).exists():
                moved = (root / name).rename(folder / name)
                undo.callback(moved.rename, root / name)
        yield


def _build_graph(
    traced: Traced, folder: Path, backends: Sequence[Backend], options: BackendOptions, *, number: int, count: int
) -> Manifest:
    from kl_trace import integer_ranges

    integers = integer_ranges(traced.manifest.signature, traced.example.tensors) if traced.manifest.is_entry else {}
    manifest = dataclasses.replace(traced.manifest, integers=integers)
    gpu = find_gpu()
    for_this_host = gpu is not None and any(arch_fits(built, gpu.arch) for built in manifest.archs)

    records = {}
    for backend in backends:
        logger.info("Building %s for %s, graph %d of %d", manifest.label, backend.name, number + 1, count)
        (folder / backend.name).mkdir()
        request = BuildRequest(
            root=folder,
            folder=folder / backend.name,
            manifest=manifest,
            for_this_host=for_this_host,
            graph_number=number,
            graph_count=count,
            options=options.get(backend.name, {}),
        )
        try:
            records[backend.name] = backend.build(request)
        except (BuildError, BackendError) as error:
            raise GraphRefused(error, backend, manifest) from None
    return dataclasses.replace(manifest, backends=records)
