"""NVIDIA's memory checker watches the plugins at a shape that fills no block."""

import inspect
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import kernel_lens as kl
from comparing import Function, dynamic_shapes
from corpus import patterns
from corpus.registry import CASES
from kernels import scale
from kl_core import DTYPES
from kl_trace._generate.kernel import GeneratedKernel
from kl_trace._generate.templates.base import Template
from support import compile_function, device_of
from template_cases import TEMPLATE_CASES


def needs_sanitizer(test):
    missing = pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
    return pytest.mark.gpu(missing(test))


# A plain run, a capture and a replay.
SERVE = """
import pickle, sys, kl_ort
for path, arrays in pickle.load(sys.stdin.buffer):
    with kl_ort.load(path) as model:
        [model.run(arrays) for _ in range(3)]
    print("ran")
"""


def sanitize(calls):
    def to_numpy(tensor):
        return tensor.view(torch.uint8).numpy().view(DTYPES[str(tensor.dtype).removeprefix("torch.")].numpy())

    jobs = [(compiled.path, tuple(map(to_numpy, inputs))) for compiled, inputs in calls]
    # Some of the runner's questions to the driver are answered by an error code.
    command = ["compute-sanitizer", "--report-api-errors=no", sys.executable, "-c", SERVE]
    done = subprocess.run(command, input=pickle.dumps(jobs), capture_output=True)
    return (done.stdout + done.stderr).decode()


def assert_clean(calls):
    report = sanitize(calls)
    assert "ERROR SUMMARY: 0 errors" in report, report[:3000]
    assert report.count("ran\n") == len(calls), report[-3000:]


@needs_sanitizer
def test_the_patterns_are_clean():
    calls = []
    for name, case in CASES.items():
        if case.build.__module__ == patterns.__name__:
            compiled = kl.compile(
                *case(2, 80), name, ["onnx"], dynamic_shapes=dynamic_shapes(case.axes), validate=False
            )
            calls.append((compiled, case(3, 203, "cpu")[1]))
    assert_clean(calls)


@needs_sanitizer
def test_generated_kernels_are_clean(monkeypatch):
    """The arena gives each tensor memory of its own at first, so an overrun in the first run lands outside."""
    monkeypatch.setenv("KERNEL_LENS_TUNE", "0")
    shapes = {"linear": (200, 72), "vector": (1000, 72), "dense": (24, 72, 3, 3), "depthwise": (72, 1, 3, 3)}
    w = {name: torch.randn(shape, device="cuda").half() / 9 for name, shape in shapes.items()}

    def layers(x):
        heads, images = x.unflatten(-1, (3, 24)).transpose(1, 2), x.mT.unflatten(1, (72, 1)).expand(-1, -1, 5, -1)
        seen = torch.arange(x.shape[1], device=x.device) % 5 > 0
        attended = F.scaled_dot_product_attention(heads, heads[:, :1], heads[:, 1:2], is_causal=True, enable_gqa=True)
        decoded = F.scaled_dot_product_attention(heads[:, :, :1], heads, heads, seen[None])
        convolved = F.conv2d(images, w["dense"], padding=1), F.conv2d(images, w["depthwise"], None, 2, 1, groups=72)
        return attended, decoded, convolved, F.gelu(F.linear(x, w["linear"])), F.linear(x[0, :1], w["vector"])

    def operators(x):
        places, written = (x[..., :5] * 40).long().clamp(0, 71), x.clone()
        written[:, -1, ::3] = 1
        pooled = (
            F.max_pool1d(x, 3, 2, 1),
            F.adaptive_avg_pool1d(x, 7),
            F.interpolate(x, scale_factor=1.3, mode="linear"),
        )
        folded = x.sum(), x.argmax(1), x.softmax(1), F.layer_norm(x, (72,)), x.float().cumsum(1)
        moved = x.mT.contiguous(), torch.cat([x, x[:, :1]], 1), F.pad(x, (1, 2, 3, 0)), x.flip(1), written
        return pooled, folded, moved, x.gather(2, places), x.scatter_add(2, places, x)

    axes, calls = dynamic_shapes([{0: "batch", 1: "seq"}]), []
    for function in (layers, operators):
        example = torch.randn(2, 500, 72, device="cuda").half()
        compiled = kl.compile(Function(function), example, backends=["onnx"], dynamic_shapes=axes, optimize=True)
        calls += [(compiled, [torch.randn(*sizes, 72).half()]) for sizes in ((3, 203), (2, 67), (7, 511))]
    assert_clean(calls)


def compile_case(name, backend, monkeypatch):
    """Compile a case, check that it has its templates, and return the bundle with its inputs.

    The shapes are fixed. With dynamic ones, tensors share one range of memory, in which an overrun would not show.
    """
    build, wanted = TEMPLATE_CASES[name]
    found, configs = set(), GeneratedKernel.configs

    def noting(kernel, bucket):
        found.update(type(part.template).__name__ for part in kernel.parts)
        return configs(kernel, bucket)

    monkeypatch.setenv("KERNEL_LENS_TUNE", "0")
    monkeypatch.setattr(GeneratedKernel, "configs", noting)
    forward, inputs = build(device_of(backend))
    compiled = compile_function(forward, inputs, backend, optimize=True, validate=False)
    assert wanted <= found
    if "TMA" in name and compiled.bundle.manifest.archs == ("sm_90",):
        assert sum("tiles0.load" in kernel.get_kernel_source() for kernel in compiled.generated_kernels) == 2
    return compiled, inputs


@needs_sanitizer
@pytest.mark.parametrize("name", TEMPLATE_CASES)
def test_each_template_is_clean(name, monkeypatch):
    assert_clean([compile_case(name, "onnx", monkeypatch)])


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATE_CASES)
def test_each_case_reaches_its_templates(name, monkeypatch):
    compile_case(name, "reference", monkeypatch)


def test_no_template_is_left_out():
    import kl_trace._operators  # noqa: F401 (it imports every template)

    def concrete(kind):
        own = set() if inspect.isabstract(kind) or kind.__name__.startswith("_") else {kind.__name__}
        return own.union(*map(concrete, kind.__subclasses__()))

    assert concrete(Template) == set().union(*(templates for _, templates in TEMPLATE_CASES.values()))


@needs_sanitizer
def test_a_write_past_the_end_is_seen():
    def overrun(x):
        out = torch.empty_like(x)
        scale[(64,)](x, out, 4096, 2.0, BLOCK=64)
        return out

    compiled = kl.compile(Function(overrun), torch.ones(5, device="cuda"), backends=["onnx"], validate=False)
    assert "Invalid __global__" in sanitize([(compiled, [torch.ones(5)])])
