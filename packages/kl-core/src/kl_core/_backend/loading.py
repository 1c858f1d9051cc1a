"""Has a backend load each graph of a bundle."""

from __future__ import annotations

import contextlib

from kl_core._backend.protocol import Backend, serves_programs
from kl_core._errors import BackendError
from kl_core._findings import require
from kl_core._run.branching_runner import BranchingRunner
from kl_core._run.runner import Runner
from kl_core._run.staged_runner import StagedRunner
from kl_core._store.bundle import Bundle


def load_methods(backend: Backend, bundle: Bundle) -> dict[str, Runner]:
    """A runner for each method, by its name."""
    require(backend.check(), "run")
    manifest = bundle.manifest
    if not manifest.more_graphs and not bundle.later_stages:
        return {manifest.method: backend.load(bundle)}
    if not serves_programs(backend):
        if len(manifest.methods) == 1 and manifest.stage is None:
            # It keeps serving the example's graph, whose guards refuse other sizes.
            return {manifest.method: backend.load(bundle)}
        raise BackendError(
            f"The backend {backend.name!r} runs one method, and {manifest.name!r} has {len(manifest.methods)}."
            if manifest.stage is None
            else f"The backend {backend.name!r} runs one graph, and {manifest.name!r} reads values between several.",
            "Use another backend, or upgrade its package to one for schema version 2.",
        )
    runners: dict[str, list[Runner]] = {}
    with contextlib.ExitStack() as undo:
        for entry in (graph for graph in bundle.graphs() if graph.manifest.is_entry):
            stages = [undo.enter_context(contextlib.closing(backend.load(one))) for one in (entry, *entry.later_stages)]
            runner = stages[0] if entry.manifest.stage is None else StagedRunner(stages)
            runners.setdefault(entry.manifest.method, []).append(runner)
        undo.pop_all()
    return {name: BranchingRunner(found) if found[1:] else found[0] for name, found in runners.items()}
