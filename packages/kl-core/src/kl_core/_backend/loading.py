"""Has a backend load each graph of a bundle."""

from __future__ import annotations

import contextlib

from kl_core._backend.protocol import Backend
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

    runners: dict[str, list[Runner]] = {}
    with contextlib.ExitStack() as undo:
        for graph in bundle.graphs():
            if graph.manifest.is_entry:
                runners.setdefault(graph.manifest.method, []).append(_load_stages(backend, graph, undo))
        undo.pop_all()
    return {method: _as_one_runner(branches) for method, branches in runners.items()}


def _load_stages(backend: Backend, entry: Bundle, undo: contextlib.ExitStack) -> Runner:
    """Load a graph that calls start with, and the stages after it. `undo` closes them if a later load fails."""
    stages = []
    for graph in (entry, *entry.later_stages):
        runner = backend.load(graph)
        undo.callback(runner.close)
        stages.append(runner)
    if entry.manifest.stage is None:
        return stages[0]
    return StagedRunner(stages)


def _as_one_runner(branches: list[Runner]) -> Runner:
    if len(branches) == 1:
        return branches[0]
    return BranchingRunner(branches)
