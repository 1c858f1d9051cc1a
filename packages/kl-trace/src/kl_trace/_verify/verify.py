"""`verify`: each backend against the module, across the declared range."""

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
    Runner,
    UsageError,
    Verification,
    format_sizes,
    logger,
)
from kl_trace._eager.inputs import Inputs
from kl_trace._eager.module import Eager, Rejected, choose_device
from kl_trace._example.entry import entry_of
from kl_trace._verify.compare import compare
from kl_trace._verify.points import across_range, largest_tensor

# In the largest tensor. The interpreter takes about a second for a million.
_MAX_ELEMENTS, _MAX_INTERPRETED = 1 << 27, 1 << 20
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
    """Compare these methods of a bundle with the module, on each of these backends."""
    if model is None or not backends:
        raise UsageError("verify needs a module and a backend.", "Pass the module, and leave backends= out.")
    checks = []
    for method in methods:
        module, arguments = entry_of(model, method), (given, kwargs)
        own = graph_of_call(bundle, method, given, kwargs)
        checks += _verify_graph(own, module, *arguments, backends, whole_range, max_elements)
        for graph in bundle.graphs() if whole_range else ():
            if graph.manifest.method != method or graph.number == own.number or not graph.manifest.is_entry:
                continue
            sizes = graph.manifest.signature.example
            try:
                if given is not None or kwargs:
                    inputs = Inputs(
                        own.manifest, choose_device(module, (given, kwargs), prefer_gpu=False), given, kwargs
                    )
                    arguments = inputs.arguments(inputs.at(sizes))
                checks += _verify_graph(graph, module, *arguments, backends, whole_range, max_elements)
            except UsageError as error:  # The module need not accept inputs that were cut or repeated.
                checks += [Check(name, sizes, "skipped", error.cause, method=method) for name in backends]
    return Verification(bundle.manifest.name, tuple(checks))


def graph_of_call(bundle: Bundle, method: str, given: Any, kwargs: Mapping[str, Any] | None) -> Bundle:
    """The graph that would run this call. With no arguments, or none that takes them, it is the method's first."""
    graphs = [graph for graph in bundle.graphs() if graph.manifest.method == method and graph.manifest.is_entry]
    for graph in graphs if graphs[1:] else ():
        with contextlib.suppress(InputError):
            Inputs(graph.manifest, choose_device(None, (given, kwargs), prefer_gpu=False), given, kwargs)
            return graph
    return graphs[0]


def _verify_graph(
    bundle: Bundle,
    model: Any,
    given: Any,
    kwargs: Mapping[str, Any] | None,
    backends: Sequence[str],
    whole_range: bool,
    max_elements: int | None,
) -> list[Check]:
    manifest, checks = bundle.manifest, []
    # Runners of its own leave the caller's state and memory as they are.
    with contextlib.closing(LoadedModel(bundle)) as loaded:
        try:
            runners = {name: loaded.runner(name) for name in backends}
        except BackendError as error:
            others = " Or name the backends to compare." * (len(backends) > 1)
            raise BackendError(error.cause, error.remedy + others) from error.__cause__
        device = device_for(runners, model, (given, kwargs))
        inputs = Inputs(manifest, device, given, kwargs)
        for on_host in (False, True):
            group = {name: one for name, one in runners.items() if isinstance(one.first_graph, HostRunner) == on_host}
            if not group:
                continue
            eager = Eager(model, bundle, inputs, interpreted=on_host)
            limit = max_elements or (_MAX_INTERPRETED if eager.interpreted else _MAX_ELEMENTS)
            limit = int(max(limit, largest_tensor(manifest, inputs.sizes)))
            for sizes in across_range(manifest, inputs.sizes, limit) if whole_range else [inputs.sizes]:
                if (elements := largest_tensor(manifest, sizes)) > limit:
                    reason = f"A tensor has {elements} elements, and max_elements is {limit}."
                    checks += [Check(name, sizes, "skipped", reason) for name in group]
                    continue
                logger.info("Comparing %s with PyTorch at %s", ", ".join(group), format_sizes(sizes))
                checks += compare(eager, group, sizes, 1 if eager.interpreted else _GPU_RUNS)
            if all(check.status != "differs" for check in checks):
                checks += _check_python_state(eager, list(group))
    return [dataclasses.replace(check, method=manifest.method) for check in checks]


def _check_python_state(eager: Eager, backends: Sequence[str]) -> list[Check]:
    try:
        changing = eager.changing_state()
    except (Rejected, UsageError):  # The comparisons have said why it cannot be called.
        return []
    detail = f"Each call of the module changes {changing}, and the bundle keeps no Python state."
    return [Check(name, eager.inputs.sizes, "differs", detail) for name in backends if changing]
