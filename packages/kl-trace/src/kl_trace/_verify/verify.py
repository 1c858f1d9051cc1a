"""Compares each backend with the module across the declared range, for `CompiledModel.verify`."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from kl_core import (
    BackendError,
    Bundle,
    Check,
    CudaRunner,
    HostRunner,
    InputError,
    LoadedModel,
    Manifest,
    Runner,
    UsageError,
    Verification,
    format_sizes,
    graphs_for_this_host,
    logger,
)
from kl_trace._eager.inputs import Inputs
from kl_trace._eager.module import Eager, Rejected, choose_device
from kl_trace._example.entry import entry_of
from kl_trace._verify.compare import compare
from kl_trace._verify.points import across_range, largest_tensor

# The default limits on the elements of the largest tensor. The interpreter takes about a second for a million.
_MAX_ELEMENTS = 1 << 27
_MAX_INTERPRETED = 1 << 20
# On a GPU these are two plain runs, the second with a capture, and a replay.
_GPU_RUNS = 3


def device_for(runners: Mapping[str, Runner], model: Any, inputs: Any) -> Any:
    """The torch device on which the module and these runners get their inputs."""
    on_gpu = [name for name, runner in runners.items() if isinstance(runner.first_graph, CudaRunner)]
    device = choose_device(model, inputs, prefer_gpu=bool(on_gpu))
    if on_gpu and device.type != "cuda":
        raise UsageError(
            f"The backend {on_gpu[0]!r} runs on a GPU, and the module or its inputs are on the CPU.",
            "Move both to the GPU, with a CUDA build of torch.",
        )
    return device


def verify_bundle(
    bundle: Bundle,
    model: Any,
    given: Any,
    kwargs: Mapping[str, Any] | None,
    methods: Sequence[str],
    backends: Sequence[str],
    whole_range: bool,
    max_elements: int | None,
) -> Verification:
    """Compare these methods of a bundle with the module, on each of these backends.

    `given` and `kwargs` are the user's arguments, or None to generate some. With `whole_range`, every graph is compared
    across its range. Without it, only the graph that takes these arguments is compared, at their sizes.
    """
    if model is None or not backends:
        raise UsageError("verify needs a module and a backend.", "Pass the module, and leave backends= out.")
    checks = []
    for method in methods:
        module = entry_of(model, method)
        own = graph_of_call(bundle, method, given, kwargs)
        checks += _verify_graph(own, module, given, kwargs, backends, whole_range, max_elements)
        if not whole_range:
            continue
        for graph in _entries(_graphs_to_compare(bundle), method):
            if graph.number == own.number:
                continue
            sizes = graph.manifest.signature.example
            try:
                arguments = _resized(own, module, given, kwargs, sizes)
                checks += _verify_graph(graph, module, *arguments, backends, whole_range, max_elements)
            except UsageError as error:  # The module need not accept inputs that were cut or repeated.
                checks += [Check(name, sizes, "skipped", error.cause, method=method) for name in backends]
    return Verification(bundle.manifest.name, tuple(checks))


def graph_of_call(bundle: Bundle, method: str, given: Any, kwargs: Mapping[str, Any] | None) -> Bundle:
    """The graph that would run this call. With no arguments, or if no graph takes them, it is the method's first."""
    graphs = _entries(graphs_for_this_host(bundle), method)
    if len(graphs) > 1 and (given is not None or kwargs):
        for graph in sorted(graphs, key=lambda graph: not graph.manifest.specialised):
            with contextlib.suppress(InputError):
                Inputs(graph.manifest, choose_device(None, (given, kwargs), prefer_gpu=False), given, kwargs)
                return graph
    return graphs[0]


def _graphs_to_compare(bundle: Bundle) -> list[Bundle]:
    """The graphs that run here, and those for all archs, which a host that loads one graph runs here too."""
    here = {graph.number for graph in graphs_for_this_host(bundle)}
    return [graph for graph in bundle.graphs() if graph.number in here or graph.manifest.archs == bundle.manifest.archs]


def _entries(graphs: Sequence[Bundle], method: str) -> list[Bundle]:
    """The graphs that a call of this method can start with."""
    return [graph for graph in graphs if graph.manifest.method == method and graph.manifest.is_entry]


def _resized(
    graph: Bundle, module: Any, given: Any, kwargs: Mapping[str, Any] | None, sizes: Mapping[str, int]
) -> tuple[Any, Mapping[str, Any] | None]:
    """The user's arguments for `graph`, repeated or cut to `sizes`. If the user gave none, there are none."""
    if given is None and not kwargs:
        return given, kwargs
    device = choose_device(module, (given, kwargs), prefer_gpu=False)
    inputs = Inputs(graph.manifest, device, given, kwargs)
    return inputs.arguments(inputs.at(sizes))


def _verify_graph(
    bundle: Bundle,
    model: Any,
    given: Any,
    kwargs: Mapping[str, Any] | None,
    backends: Sequence[str],
    whole_range: bool,
    max_elements: int | None,
) -> list[Check]:
    checks: list[Check] = []
    # The comparison loads runners of its own, so the caller's state and memory stay as they are.
    with contextlib.closing(LoadedModel(bundle)) as loaded:
        runners = _load_runners(loaded, backends)
        device = device_for(runners, model, (given, kwargs))
        inputs = Inputs(bundle.manifest, device, given, kwargs)
        # For runners on the host, the module's kernels run in Triton's interpreter. So they form a group of their own.
        for on_host in (False, True):
            group = {
                name: runner
                for name, runner in runners.items()
                if isinstance(runner.first_graph, HostRunner) == on_host
            }
            if not group:
                continue
            eager = Eager(model, bundle, inputs, interpreted=on_host)
            checks += _compare_group(bundle.manifest, eager, group, whole_range, max_elements)
            if all(check.status != "differs" for check in checks):
                checks += _check_python_state(eager, list(group))
    return [dataclasses.replace(check, method=bundle.manifest.method) for check in checks]


def _load_runners(loaded: LoadedModel, backends: Sequence[str]) -> dict[str, Runner]:
    try:
        return {name: loaded.runner(name) for name in backends}
    except BackendError as error:
        remedy = error.remedy
        if len(backends) > 1:
            remedy += " Or name the backends to compare."
        raise BackendError(error.cause, remedy) from error.__cause__


def _compare_group(
    manifest: Manifest, eager: Eager, runners: Mapping[str, Runner], whole_range: bool, max_elements: int | None
) -> list[Check]:
    """Compare the runners with the module at each set of sizes. The inputs' own sizes are never too large."""
    if eager.interpreted:
        default_limit = _MAX_INTERPRETED
        runs = 1
    else:
        default_limit = _MAX_ELEMENTS
        runs = _GPU_RUNS
    own_sizes = eager.inputs.sizes
    limit = int(max(max_elements or default_limit, largest_tensor(manifest, own_sizes)))
    points = across_range(manifest, own_sizes, limit) if whole_range else [own_sizes]

    checks = []
    for sizes in points:
        elements = largest_tensor(manifest, sizes)
        if elements > limit:
            reason = f"A tensor has {elements} elements, and max_elements is {limit}."
            checks += [Check(name, sizes, "skipped", reason) for name in runners]
            continue
        logger.info("Comparing %s on %s with PyTorch at %s", manifest.label, ", ".join(runners), format_sizes(sizes))
        checks += compare(eager, runners, sizes, runs)
    return checks


def _check_python_state(eager: Eager, backends: Sequence[str]) -> list[Check]:
    """A failed check for each backend if every call of the module changes Python state, such as a counter."""
    try:
        changing = eager.changing_state()
    except (Rejected, UsageError):  # The comparisons have already said why the module cannot be called.
        return []
    if not changing:
        return []
    detail = f"Each call of the module changes {changing}, and the bundle keeps no Python state."
    return [Check(name, eager.inputs.sizes, "differs", detail) for name in backends]
