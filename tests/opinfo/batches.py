"""Compiles many samples as one module, since a build and a session cost far more than an operator.

A sample takes the path that it would take alone: it is traced alone first, and joins a plain graph only if it has one.
A sample that reads a value on the host is compiled alone, since each read has the whole module traced again.
"""

import itertools
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

import kernel_lens as kl
from kl_core import graph_folder
from kl_trace import Settings, trace_program
from opinfo.compare import difference, eager
from opinfo.samples import VALUES
from support import device_of
from tracing import DYNAMIC_MAX, on_the_cpu

_BATCH = 48
# Two calls are plain, and later ones are replayed at new addresses.
_CALLS_ON_GPU = (*VALUES, *VALUES[:3])


@dataclass(frozen=True)
class Finding:
    """`kind` is "right", "refused", "unreplayed", "wrong" or "failed". `path` is "plain" or "generated".

    One sample that cannot be replayed makes its whole batch "unreplayed".
    """

    kind: str
    path: str
    sample: object
    detail: str = ""


class Batch(torch.nn.Module):
    def __init__(self, samples):
        super().__init__()
        self.calls = [(sample.__call__, len(sample.tensors)) for sample in samples]

    def forward(self, *tensors):
        given = iter(tensors)
        results = [call(*itertools.islice(given, count)) for call, count in self.calls]
        return results, tensors[0].new_ones(1)  # A model that only returns its inputs is refused.


def check(plain_samples, generated_samples, backend):
    """Findings for the samples of both paths. One of the first that has no plain graph is left to the second."""
    together = {"plain": [], "generated": []}
    for sample in dict.fromkeys([*plain_samples, *generated_samples]):
        if not eager(sample, sample.inputs("ordinary")):
            continue
        try:
            screening = _screen(sample, device_of(backend))
        except Exception as error:
            yield _failure(error, "generated", sample, compiling=True)
            continue
        paths = []
        if screening.has_plain_graph and sample in plain_samples:
            paths.append("plain")
        if sample in generated_samples:
            paths.append("generated")
        for path in paths:
            if screening.reads_on_host:
                yield from _check_batch([sample], path, backend)
            else:
                together[path].append(sample)
    for path, samples in together.items():
        count = -(-len(samples) // _BATCH)
        for first in range(count):
            yield from _check_batch(samples[first::count], path, backend)


@dataclass(frozen=True)
class _Screening:
    has_plain_graph: bool
    reads_on_host: bool


def _screen(sample, device):
    """Trace a sample alone. It raises if the sample has neither a plain graph nor a generated form."""
    inputs = tuple(tensor.to(device) for tensor in sample.inputs("ordinary"))
    try:
        return _trace(sample, inputs, optimize=False)
    except kl.TraceError as error:
        if "optimize=False" in str(error):
            return _Screening(has_plain_graph=False, reads_on_host=False)
    return _trace(sample, inputs, optimize=True)


def _trace(sample, inputs, *, optimize):
    """Trace with the settings that `compile` uses."""
    settings = Settings("operator", DYNAMIC_MAX, arch=None, validate=False, optimize=optimize)
    with tempfile.TemporaryDirectory() as folder:
        graphs = trace_program(Batch([sample]), {"forward": kl.Method(inputs)}, Path(folder), settings)
        falls_to_the_cpu = any(on_the_cpu(Path(folder, graph_folder(number))) for number in range(len(graphs)))
    return _Screening(has_plain_graph=not optimize and not falls_to_the_cpu, reads_on_host=len(graphs) > 1)


def _failure(error, path, sample, *, compiling):
    kind = "refused" if compiling and isinstance(error, kl.TraceError) else "failed"
    return Finding(kind, path, sample, " ".join(f"{type(error).__name__}: {error}".split())[:400])


def _check_batch(samples, path, backend):
    """An error does not say whose it is, so the halves are then tried."""
    example = tuple(tensor.to(device_of(backend)) for sample in samples for tensor in sample.inputs("ordinary"))
    print(f"Next, {path}:", *dict.fromkeys(sample.info.full_name for sample in samples), file=sys.stderr)
    optimize, compiled = path == "generated", None
    try:
        with kl.compile(Batch(samples), example, "operators", backend, validate=False, optimize=optimize) as compiled:
            faults = _faults(compiled, samples, backend)
            why = compiled.runner(backend).why_not_replayed if backend != "reference" else None
    except Exception as error:
        if len(samples) == 1:
            return [_failure(error, path, samples[0], compiling=compiled is None)]
    else:
        verdicts = {sample: ("wrong", fault) for sample, fault in faults.items()}
        otherwise = ("unreplayed", why) if why else ("right", "")
        pairs = ((sample, *verdicts.get(sample, otherwise)) for sample in samples)
        return [Finding(kind, path, sample, detail) for sample, kind, detail in pairs]
    middle = len(samples) // 2
    return [*_check_batch(samples[:middle], path, backend), *_check_batch(samples[middle:], path, backend)]


def _faults(compiled, samples, backend):
    """The first fault of each sample that has one."""
    device, faults, alive = device_of(backend), {}, []
    cases = {values: [_case(sample, values) for sample in samples] for values in VALUES}
    for call, values in enumerate(VALUES if backend == "reference" else _CALLS_ON_GPU):
        given = tuple(tensor.to(device, copy=True) for inputs, _ in cases[values] for tensor in inputs)
        results, _ = compiled.run(given, backend=backend)
        alive.append((given, results))  # So the next call has new addresses.
        for sample, (inputs, expected), found in zip(samples, cases[values], results, strict=True):
            if sample in faults:
                continue
            if fault := difference(sample, inputs, [tensor.cpu() for tensor in found], expected, device):
                faults[sample] = f"call {call}, on {values} values, {fault}"
    return faults


def _case(sample, values):
    """Inputs and eager's results. Values that PyTorch rejects give way to ordinary ones."""
    inputs = sample.inputs(values)
    expected = eager(sample, inputs)
    return (inputs, expected) if expected else _case(sample, "ordinary")
