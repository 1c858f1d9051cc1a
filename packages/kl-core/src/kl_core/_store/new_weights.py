"""Writes a copy of a bundle that has other weights."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from kl_core._errors import BackendError
from kl_core._spec.manifest import Manifest
from kl_core._store.bundle import WEIGHTS, Bundle, Hold, graph_folder
from kl_core._store.cache import staging
from kl_core._store.export import copy_files

NewBytes = Mapping[int, "np.ndarray[Any, Any]"]
"""New bytes for some tensors of `weights.bin`, by their offsets there."""


def require_known_files(manifest: Manifest) -> None:
    """Refuse a bundle in which a backend has files that may hold the old weights."""
    for number, graph in enumerate(manifest.graphs):
        folder = graph_folder(number)
        for backend, record in graph.backends.items():
            own = {name.removeprefix(folder) for name in manifest.files if name.startswith(f"{folder}{backend}/")}
            if record.weights is None and own.difference(record.libraries):
                raise BackendError(
                    f"The backend {backend!r} does not say which of its files in {manifest.name!r} hold weights.",
                    "Compile the model with the new weights, or without that backend.",
                )


def with_new_weights(bundle: Bundle, patches: NewBytes) -> Bundle:
    """A bundle in a temporary folder of the cache. The folder goes when nothing holds that bundle any more."""
    stale = {
        graph_folder(number) + name
        for number, graph in enumerate(bundle.manifest.graphs)
        for record in graph.backends.values()
        if record.weights is not None
        for name in record.weights.files
    }
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(staging())
        copy_files(bundle, {name: name for name in bundle.manifest.files if name not in stale}, folder)
        with (folder / WEIGHTS).open("r+b") as file:
            for offset, data in sorted(patches.items()):
                file.seek(offset)
                file.write(data.data)
        first, *more = map(_without_digest, bundle.manifest.graphs)
        sealed = Bundle.seal(folder, dataclasses.replace(first, more_graphs=tuple(more)))
        hold = Hold(folder)
        weakref.finalize(hold, stack.pop_all().close)
    return dataclasses.replace(sealed, hold=hold)


def _without_digest(graph: Manifest) -> Manifest:
    """The graph's manifest, without the digest of the weights that it was compiled with."""
    return dataclasses.replace(graph, producer={key: text for key, text in graph.producer.items() if key != "weights"})
