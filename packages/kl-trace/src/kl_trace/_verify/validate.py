"""The comparison with the module that `compile` makes before it publishes a bundle."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

import torch

from kl_core import (
    FORWARD,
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
from kl_trace._compat.collector import collecting_rarely
from kl_trace._eager.inputs import Inputs
from kl_trace._eager.module import Eager
from kl_trace._example.example import Example
from kl_trace._verify import speed
from kl_trace._verify.compare import compare
from kl_trace._verify.lending import on_own_weights
from kl_trace._verify.points import largest_tensor, neighbours

# The module may refuse a second shape, so up to this many are tried.
_ATTEMPTS = 3
# The largest tensor at the second shape may be `_GROWTH` times the example's, or else have up to `_SMALL` elements.
_GROWTH = 4
_SMALL = 1 << 22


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
    """Compare each graph on the GPU, at the example and at one more shape. A difference is a `ValidationError`.

    It also warns of a method that is slower than the module on its example.
    """
    name = staged.manifest.name
    if not graphs[0].on_target:
        reason = "the example is not on a GPU that it was compiled for" if find_gpu() else "there is no GPU here"
        remedy = "To check it, compile with the example on the target GPU."
        if FORWARD in staged.manifest.methods:
            remedy += " Or call verify() or `kernel-lens verify`, with the backend reference if there is no GPU."
        logger.warning("%r was not compared with PyTorch: %s. %s", name, reason, remedy)
        return
    if "reference" in staged.manifest.backends:
        logger.info("%r is not compared with PyTorch on reference. Run verify() or `kernel-lens verify`.", name)
    # Loading the reference backend would tie its library to the staging folder, and it runs nothing on the GPU.
    with collecting_rarely():
        compare_graphs(staged, graphs, [backend for backend in staged.manifest.backends if backend != "reference"])
    _report_launches_on_other_branches(graphs)


def compare_graphs(staged: Bundle, graphs: Sequence[TracedGraph], backends: list[str]) -> None:
    """Compare each graph that a call can start with. The first of each method is that of the user's example."""
    staged = on_own_weights(staged, graphs[0].example.module, graphs[0].example.device)
    examples: dict[str, Inputs] = {}
    for graph, traced in zip(staged.graphs(), graphs, strict=True):
        manifest = graph.manifest
        example = traced.example
        if not manifest.is_entry:
            continue
        if manifest.method not in examples:
            examples[manifest.method] = Inputs(manifest, example.device, example.args, example.kwargs)
            _compare_once(graph, traced, examples[manifest.method], backends, timed=True)
            continue
        sizes = manifest.signature.example
        users_inputs = examples[manifest.method]
        unchecked = (
            f"The graph of {manifest.label} for sizes around {format_sizes(sizes)} was not compared with PyTorch"
        )
        if not traced.on_target and manifest.archs != staged.manifest.archs:
            logger.info("The graph of %s for %s is not compared on this GPU", manifest.label, ", ".join(manifest.archs))
            continue
        if not traced.on_target:
            logger.warning(
                "%s, since they are far above the example's. Run verify() or `kernel-lens verify` with a larger "
                "max_elements (--max-elements).",
                unchecked,
            )
            continue
        try:
            args, kwargs = users_inputs.arguments(users_inputs.at(sizes))
            inputs = Inputs(manifest, example.device, args, kwargs)
            _compare_once(graph, traced, inputs, backends, timed=False)
        except UsageError as error:  # The module need not accept inputs that were cut or repeated.
            logger.warning("%s. %s", unchecked, error.cause)


def _report_launches_on_other_branches(graphs: Sequence[TracedGraph]) -> None:
    """Warn of the launches that no check has run.

    After the host reads a tensor, the example's values choose one branch, and the launches of the others do not run.
    """
    reached: dict[str, bool] = {}
    for traced in graphs:
        for launch in traced.manifest.launches:
            is_run = traced.serves_example or traced.manifest.is_entry
            reached[launch.origin] = reached.get(launch.origin, False) or is_run
    if missed := [place for place, is_run in reached.items() if not is_run]:
        logger.warning(
            "The launches at %s were not compared with PyTorch, since the example's values do not lead there. "
            "Run verify() or `kernel-lens verify` with inputs that do.",
            ", ".join(missed),
        )


def _compare_once(staged: Bundle, traced: TracedGraph, inputs: Inputs, backends: list[str], *, timed: bool) -> None:
    """Compare one graph on each backend, unless it passed before with the same files, GPU and runtime.

    If it is `timed`, a graph that is slower than the module gets a warning. Its receipt keeps that for later compiles.
    """
    label = staged.manifest.label
    receipts = {backend: _receipt(staged, backend) for backend in backends}
    with contextlib.closing(LoadedModel(staged)) as loaded:
        runners = {}
        for backend, receipt in receipts.items():
            if receipt.exists():
                logger.info("%s was compared with PyTorch on %s before", label, backend)
                if warning := receipt.read_text(encoding="utf-8", errors="replace"):
                    logger.warning("%s", warning)
                continue
            try:
                runners[backend] = loaded.runner(backend)
            except BackendError as error:
                logger.warning("%s was not compared with PyTorch on %s. %s", label, backend, error.cause)
        for backend, runner in runners.items():
            interpreted = isinstance(runner.first_graph, HostRunner)
            eager = Eager(traced.example.module, staged, inputs, interpreted=interpreted, states=traced.state_tensors)
            complete = _compare(staged, traced, eager, backend, runner)
            warning = speed.slowness(staged, eager, backend, runner) if timed and speed.is_timed(runner) else ""
            if warning:
                logger.warning("%s", warning)
            if complete:
                receipts[backend].parent.mkdir(exist_ok=True)
                receipts[backend].write_text(warning, encoding="utf-8", errors="replace")


def _compare(staged: Bundle, traced: TracedGraph, eager: Eager, backend: str, runner: Runner) -> bool:
    """Compare one backend at the inputs' shape and at a second one. Returns whether neither had to be skipped."""
    manifest = staged.manifest
    inputs = eager.inputs
    logger.info("Comparing %s on %s with PyTorch at %s", manifest.label, backend, format_sizes(inputs.sizes))
    second_shapes = itertools.islice(_second_shapes(manifest, inputs.sizes, may_grow=traced.may_grow), _ATTEMPTS)
    complete = True
    for attempts in ([inputs.sizes], second_shapes):
        check = None
        for sizes in attempts:
            (check,) = compare(eager, {backend: runner}, sizes, 1)
            check = dataclasses.replace(check, method=manifest.method)
            if check.status != "skipped":
                remedy = "The compiled model was not kept. validate=False (--no-validate) skips this check."
                Verification(manifest.name, (check,)).require(remedy)
                break
        if check is not None and check.status == "skipped":
            complete = False
            logger.warning("%r was not compared on %s at %s. %s", manifest.name, backend, check.where, check.detail)
    return complete


def _second_shapes(manifest: Manifest, start: dict[str, int], *, may_grow: bool) -> Iterator[dict[str, int]]:
    """Sizes near `start` that are cheap and safe to run, the best first."""
    limit = max(_GROWTH * largest_tensor(manifest, start), _SMALL)
    for sizes in neighbours(manifest, start):
        if largest_tensor(manifest, sizes) > limit:
            continue
        if may_grow or all(size <= start[name] for name, size in sizes.items()):
            yield sizes


def _receipt(staged: Bundle, backend: str) -> Path:
    """The file in the cache whose presence says that this graph has passed on this backend and GPU.

    Its name is a digest of the manifest. That leaves out the timings and the example's values, which change from one
    compile to the next while the model stays the same.
    """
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
    digest = hashlib.sha256((essence.to_json() + host + later).encode()).hexdigest()
    return cache_dir() / "validated" / digest[:32]
