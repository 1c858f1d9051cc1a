"""What the end-to-end tests share."""

import pytest
import torch

import kernel_lens as kl
from comparing import Function, assert_matches

ON_GPU = pytest.param("onnx", marks=pytest.mark.gpu)
both_backends = pytest.mark.parametrize("backend", ["reference", ON_GPU])


def device_of(backend):
    return "cpu" if backend == "reference" else "cuda"


def compile_function(function, inputs, backend="reference", **options):
    inputs = tuple(tensor.to(device_of(backend)) for tensor in inputs)
    return kl.compile(Function(function), inputs, backends=[backend], **options)


def check(compiled, reference, inputs, backend="reference", dtype=None):
    """The results, and what happened to the inputs, are those of `reference`."""
    ours, theirs = (tuple(tensor.to(device_of(backend), copy=True) for tensor in inputs) for _ in range(2))
    with torch.no_grad():
        expected = reference(*theirs)
    assert_matches(compiled.run(ours, backend=backend), expected, dtype)
    assert_matches(ours, theirs, dtype)
