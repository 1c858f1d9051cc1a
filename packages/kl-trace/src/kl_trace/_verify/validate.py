"""The comparison with the module that `compile` makes before it publishes a bundle."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch

from kl_core import (
    BackendError,
    Bundle,
    HostRunner,
    LoadedModel,
    Manifest,
    Runner,
    UsageError,
    Verification,
    cache_dir,
    find_gpu,
    format_sizes,
    get_backend,
    logger,
)
from kl_trace._eager.inputs import Inputs
from kl_trace._eager.module import Eager
from kl_trace._example.example import Example
from kl_trace._verify.compare import compare
from kl_trace._verify.points import largest_tensor, neighbours

_ATTEMPTS = 3
# The second shape may have tensors this many times as large as the example's, or as large as a small one.
_GROWTH, _SMALL = 4, 1 << 22


class TracedGraph(Protocol):
    """What the check needs to know of the trace of one graph."""

    @property
    def manifest(self) -> Manifest:
        """The graph's manifest, before any backend has built it."""

    @property
    def example(self) -> Example:
        """The module, and the inputs that the graph was traced on."""

    @property
    def state_tensors(self) -> Sequence[torch.Tensor]:
        """The module's tensors behind the states of the signature."""

    @property
    def on_target(self) -> bool:
        """Whether the example is on a GPU that the kernels were compiled for."""

    @property
    def serves_example(self) -> bool:
        """Whether a call on the user's example runs this graph."""

    @property
    def may_grow(self) -> bool:
        """Whether the check may run the user's kernels at sizes above the example's."""


def validate_bundle(staged: Bundle, graphs: Sequence[TracedGraph]) -> None:
    """Compare each graph on the GPU, at the example and at one more shape. A difference is a `ValidationError`."""
    name = staged.manifest.name
    if not graphs[0].on_target:
        reason = "the example is not on a GPU that it was compiled for" if find_gpu() else "there is no GPU here"
        logger.warning("%r was not compared with PyTorch: %s. verify() does that.", name, reason)
        return
    if "reference" in staged.manifest.backends:
        logger.info("%r is not compared with PyTorch on reference. verify() does that.", name)
    # Loading the reference backend would tie its library to the staging folder, and it runs nothing on the GPU.
    compare_graphs(staged, graphs, [backend for backend in staged.manifest.backends if backend != "reference"])
    _report_launches_on_other_ways(graphs)


def compare_graphs(staged: Bundle, graphs: Sequence[TracedGraph], backends: list[str]) -> None:
    """Compare each graph that a call can start with. The first of each method is that of the user's example."""
    examples: dict[str, Inputs] = {}
    for graph, traced in zip(staged.graphs(), graphs, strict=True):
        manifest, example = graph.manifest, traced.example
        if not manifest.is_entry:
            continue
        if manifest.method not in examples:
            examples[manifest.method] = Inputs(manifest, example.device, example.args, example.kwargs)
            _compare_once(graph, traced, examples[manifest.method], backends)
            continue
        sizes, users = manifest.signature.example, examples[manifest.method]
        unchecked = (
            f"The graph of {manifest.name!r} for sizes around {format_sizes(sizes)} was not compared with PyTorch"
        )
        if not traced.on_target:
            logger.warning("%s, since they are far above the example's. verify() does that.", unchecked)
            continue
        try:
            inputs = Inputs(manifest, example.device, *users.arguments(users.at(sizes)))
            _compare_once(graph, traced, inputs, backends)
        except UsageError as error:  # The module need not accept inputs that were cut or repeated.
            logger.warning("%s. %s", unchecked, error.cause)


def _report_launches_on_other_ways(graphs: Sequence[TracedGraph]) -> None:
    """After a read on the host, the example's values choose one way. No check runs the launches of the others."""
    reached: dict[str, bool] = {}
    for traced in graphs:
        for launch in traced.manifest.launches:
            is_run = traced.serves_example or traced.manifest.is_entry
            reached[launch.origin] = reached.get(launch.origin, False) or is_run
    if missed := [place for place, is_run in reached.items() if not is_run]:
        logger.warning(
            "The launches at %s were not compared with PyTorch, since the example's values do not lead there. "
            "verify() with other inputs does that.",
            ", ".join(missed),
        )


def _compare_once(staged: Bundle, traced: TracedGraph, inputs: Inputs, backends: list[str]) -> None:
    """What passed before, with the same files on the same GPU and runtime, is not compared again."""
    name, receipts = staged.manifest.name, {backend: _receipt(staged, backend) for backend in backends}
    with contextlib.closing(LoadedModel(staged)) as loaded:
        runners = {}
        for backend, receipt in receipts.items():
            if receipt.exists():
                logger.info("%r was compared with PyTorch on %s before", name, backend)
                continue
            try:
                runners[backend] = loaded.runner(backend)
            except BackendError as error:
                logger.warning("%r was not compared with PyTorch on %s. %s", name, backend, error.cause)
        for backend, runner in runners.items():
            if _compare(staged, traced, inputs, backend, runner):
                receipts[backend].parent.mkdir(exist_ok=True)
                receipts[backend].touch()


def _compare(staged: Bundle, traced: TracedGraph, inputs: Inputs, backend: str, runner: Runner) -> bool:
    """Whether both shapes could be compared."""
    manifest, example = staged.manifest, traced.example
    logger.info("Comparing %s with PyTorch", backend)
    interpreted = isinstance(runner.first_graph, HostRunner)
    eager = Eager(example.module, staged, inputs, interpreted=interpreted, states=traced.state_tensors)
    limit = max(_GROWTH * largest_tensor(manifest, inputs.sizes), _SMALL)
    others = (sizes for sizes in neighbours(manifest, inputs.sizes) if largest_tensor(manifest, sizes) <= limit)
    others = (sizes for sizes in others if traced.may_grow or all(n <= inputs.sizes[s] for s, n in sizes.items()))
    complete = True
    for attempts in ([inputs.sizes], itertools.islice(others, _ATTEMPTS)):
        check = None
        for sizes in attempts:
            (check,) = compare(eager, {backend: runner}, sizes, 1)
            check = dataclasses.replace(check, method=manifest.method)
            if check.status != "skipped":
                Verification(manifest.name, (check,)).require("Nothing was published. validate=False skips this check.")
                break
        if check is not None and check.status == "skipped":
            complete = False
            logger.warning("%r was not compared on %s at %s. %s", manifest.name, backend, check.where, check.detail)
    return complete


def _receipt(staged: Bundle, backend: str) -> Path:
    """Timings and the example's values change from one compile to the next, and the model does not."""
    manifest = staged.manifest
    others = tuple(f"{other}/" for other in manifest.backends if other != backend)
    essence = dataclasses.replace(
        manifest,
        launches=tuple(dataclasses.replace(launch, tunings=()) for launch in manifest.launches),
        backends={backend: manifest.backends[backend]},
        files={path: record for path, record in manifest.files.items() if not path.startswith(others)},
        integers={},
    )
    host = repr((find_gpu(), get_backend(backend).check()))
    later = "".join(_receipt(stage, backend).name for stage in staged.later_stages)
    return cache_dir() / "validated" / hashlib.sha256((essence.to_json() + host + later).encode()).hexdigest()[:32]
