"""Has a backend load each graph of a bundle."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from kl_core._backend.protocol import Backend
from kl_core._cuda.driver import visible_gpus
from kl_core._findings import require
from kl_core._run.branching_runner import BranchingRunner
from kl_core._run.runner import Runner
from kl_core._run.staged_runner import StagedRunner
from kl_core._spec.kernel import arch_fits
from kl_core._store.bundle import Bundle


def load_methods(backend: Backend, bundle: Bundle) -> dict[str, Runner]:
    """A runner for each method, by its name."""
    require(backend.check(), "run")
    manifest = bundle.manifest
    if not manifest.more_graphs and not bundle.later_stages:
        return {manifest.method: backend.load(bundle)}

    runners: dict[str, list[Runner]] = {}
    with contextlib.ExitStack() as undo:
        for graph in graphs_for_this_host(bundle):
            if graph.manifest.is_entry:
                runners.setdefault(graph.manifest.method, []).append(_load_stages(backend, graph, undo))
        undo.pop_all()
    return {method: _as_one_runner(branches) for method, branches in runners.items()}


def graphs_for_this_host(bundle: Bundle) -> list[Bundle]:
    """The graphs that run here.

    Of a method's graphs whose archs cover this host's GPUs, they are the specialised and those with the fewest archs.
    A call may come on any GPU, so a host with a T4 and an H100 gets the graphs that serve both. With no GPU that the
    bundle runs on, the host counts as the bundle's first arch, which is the one that `reference` plays.
    """
    graphs = bundle.graphs()
    archs = bundle.manifest.archs
    if all(graph.manifest.archs == archs for graph in graphs):
        return graphs
    present = [gpu.arch for gpu in visible_gpus() if _runs_on(archs, gpu.arch)] or archs[:1]
    usable = [graph for graph in graphs if all(_runs_on(graph.manifest.archs, arch) for arch in present)]
    fewest: dict[str, int] = {}
    for manifest in (graph.manifest for graph in usable if not graph.manifest.specialised):
        fewest[manifest.method] = min(len(manifest.archs), fewest.get(manifest.method, len(archs)))
    return [
        graph
        for graph in usable
        if graph.manifest.specialised or len(graph.manifest.archs) == fewest[graph.manifest.method]
    ]


def _runs_on(archs: Sequence[str], gpu: str) -> bool:
    return any(arch_fits(arch, gpu) for arch in archs)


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
