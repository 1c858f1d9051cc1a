"""Adds a bundle's models to a repository. Other models there stay."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

from kl_core._errors import BackendError, UsageError
from kl_core._log import logger
from kl_core._spec.manifest import Manifest
from kl_core._store.bundle import Bundle
from kl_core._store.cache import folder_name
from kl_core._store.checksums import unreadable
from kl_core._store.export import replacing
from kl_core.triton_server._flat import flatten
from kl_core.triton_server._native import native_backends, native_interface, write_native
from kl_core.triton_server._options import ServerOptions
from kl_core.triton_server._python_model import python_interface, write_python
from kl_core.triton_server._rows import batch_symbol, require_independent_rows


class Runnable(Protocol):
    """What the check of rows needs of a loaded model."""

    def runner(self, backend: str | None, method: str) -> object: ...

    def run(self, inputs: Any, backend: str | None, *, method: str) -> Any: ...


Load = Callable[[Bundle], contextlib.AbstractContextManager[Runnable]]
Writer = Callable[[Path], list[str]]
"""Fills a model's folder, and gives its backend's lines of the config."""

_LISTING = "kernel-lens-files.txt"


def export_native(bundle: Bundle, repository: Path, backend: str | None, options: ServerOptions, load: Load) -> Path:
    """Add the model `<name>_<backend>` for each backend."""
    manifest = bundle.manifest
    served_from = Path(os.path.abspath(options.served_from or repository))
    writers: dict[str, Writer] = {}
    for each, exporter in native_backends(manifest, backend).items():
        name = _model_name(manifest, each)
        writers[name] = functools.partial(write_native, bundle, each, exporter, served_from=served_from / name)
    _require_schedule(bundle, [[manifest]], backend, options, load)
    return _add_models(bundle, repository, native_interface(manifest.signature, options), writers)


def export_python(bundle: Bundle, repository: Path, backend: str | None, options: ServerOptions, load: Load) -> Path:
    """Add the model `<name>_python`."""
    manifest = bundle.manifest
    interface = python_interface(bundle, options)
    entries = [graph for graph in manifest.portable_graphs if graph.is_entry]
    methods = [[graph for graph in entries if graph.method == method] for method in manifest.methods]
    _require_schedule(bundle, methods, backend, options, load)
    writer = functools.partial(write_python, bundle, backend)
    return _add_models(bundle, repository, interface, {_model_name(manifest, "python"): writer})


def _model_name(manifest: Manifest, suffix: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", manifest.name, re.ASCII)
    return f"{manifest.name if is_plain else folder_name(manifest.name)}_{suffix}"


def _require_schedule(
    bundle: Bundle, methods: list[list[Manifest]], backend: str | None, options: ServerOptions, load: Load
) -> None:
    """Refuse sequences or batches if the model is not fit for them.

    `methods` has, for each method, the graphs that the server's calls can start with.
    """
    name = bundle.manifest.name
    most = options.max_batch_size
    if options.max_sequences and not bundle.manifest.signature.states:
        raise UsageError(f"{name!r} has no state to keep for a sequence.", "Leave max_sequences out.")
    if not most:
        return
    symbols = [batch_symbol(graphs, most) for graphs in methods]
    if options.check_rows is False:
        return
    if isinstance(options.check_rows, str):
        backend = options.check_rows
    flat_bundle, _ = flatten(bundle)
    with load(flat_bundle) as model:
        try:
            model.runner(backend, methods[0][0].method)
        except BackendError as error:
            raise BackendError(
                f"To check that its rows are independent, {name!r} must run here. {error.cause}",
                'Export on a host that runs it, or pass check_rows="reference" to check a small model on the CPU. '
                "If you know that they are, pass check_rows=False. On the command line, those are "
                "--check-rows-on reference and --no-check-rows.",
            ) from error
        for graphs, symbol in zip(methods, symbols, strict=True):
            run = functools.partial(model.run, backend=backend, method=graphs[0].method)
            require_independent_rows(graphs, symbol, most, run)


def _add_models(bundle: Bundle, repository: Path, interface: list[str], writers: Mapping[str, Writer]) -> Path:
    _say_what_is_fixed(bundle.manifest)
    with contextlib.ExitStack() as staged:  # No model takes its place until all are written.
        for name, write in writers.items():
            folder = staged.enter_context(replacing(bundle, repository / name, "an exported model", _listed))
            (folder / "config.pbtxt").write_text("\n".join([*interface, *write(folder)]) + "\n")
            files = sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
            (folder / _LISTING).write_text("\n".join([_LISTING, *files]) + "\n")
    return repository


def _say_what_is_fixed(manifest: Manifest) -> None:
    """Warn of the example's constants that differ from the defaults. A request has only tensors, so they stay."""
    parameters = (graph.signature.parameters for graph in manifest.graphs)
    if names := sorted({name for each in parameters if each is not None for name in each.overridden}):
        logger.warning("The server runs %r with the example's %s, not forward's defaults.", manifest.name, names)


def _listed(folder: Path) -> list[str]:
    try:
        return (folder / _LISTING).read_text(errors="replace").splitlines()
    except OSError as error:
        raise unreadable(folder / _LISTING, error) from None
