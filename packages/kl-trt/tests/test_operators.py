"""What `compile` accepts for TensorRT 10 and 11, TensorRT-RTX builds."""

import json
import types
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from trt_testing import build_on_rtx, run_worker
from trt_testing.cases import compile_module

import kernel_lens as kl
import support
from comparing import Function
from corpus import patterns, workloads

SHARDS = 48


def assert_all_build(folder, bundles):
    found = build_on_rtx(folder, bundles)
    assert len(found) >= len(bundles) > 0
    # It wants a GPU for some convolutions whose weights are an input.
    failed = [one for one in found if "error" in one and not one["name"].startswith("nn.functional.conv")]
    assert [(one["name"], one["error"]) for one in failed] == []


@pytest.mark.parametrize("index", range(SHARDS))
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
@pytest.mark.slow(keep_every=3 * SHARDS)
def test_pytorch_s_samples_are_refused_or_built(dtype, index, runtime_folder):
    folder = runtime_folder("rtx")
    output, _ = run_worker("operators", index, SHARDS, dtype, 1, path=Path(support.__file__).parent)
    samples = list(map(json.loads, output.splitlines()))
    compiled = [types.SimpleNamespace(path=one["path"]) for one in samples if "path" in one]
    if samples and not compiled and dtype == "int32":
        pytest.skip("as plain graphs, all of this shard's integer samples are refused")
    assert_all_build(folder, compiled)


def scaled_bytes(x, dtype):
    return patterns.run_affine(x, None, 2.0).to(dtype), torch.zeros_like(x, dtype=dtype)


def places(x):
    return (x[0, 0, 0].abs() * 2).long().clamp(0, 3)


UNBUILDABLE = {
    "float8": lambda x: scaled_bytes(x, torch.float8_e4m3fn),
    "int8": lambda x: scaled_bytes(x, torch.int8),
    "index_add": lambda x: x[0, 0].index_add(0, places(x), x[0, 0]),
    "accumulating_index_put": lambda x: x[0, 0].index_put((places(x),), x[0, 0], accumulate=True),
    "integer_bits": lambda x: (x.int() & 5) ^ x.int(),
    "scatter_add": lambda x: x[0, 0, 0].scatter_add(0, places(x), x[0, 0, 1]),
    "integer_relu": lambda x: x.int().relu(),
    "layer_norm_statistics": lambda x: torch.native_layer_norm(x, (64,), None, None, 1e-5),
    "pooling_with_indices": lambda x: functional.max_pool2d(x, 2, return_indices=True),
}


@pytest.mark.parametrize("name", UNBUILDABLE)
def test_what_a_builder_would_fail_on_is_refused_by_compile(name):
    with pytest.raises((kl.BuildError, kl.TraceError), match=r"(?s)test_operators\.py:\d+.*optimize="):
        compile_module(Function(UNBUILDABLE[name]), (torch.randn(1, 1, 64, 64),), name, plugin_api="v3", optimize=False)


@pytest.mark.parametrize("name", UNBUILDABLE)
@pytest.mark.slow
def test_and_is_generated_by_default(name, runtime_folder):
    compiled = compile_module(Function(UNBUILDABLE[name]), (torch.randn(1, 1, 64, 64),), name, plugin_api="v3")
    assert compiled.generated_kernels
    assert_all_build(runtime_folder("rtx"), [compiled.bundle])


@pytest.mark.slow
def test_a_long_sort_is_generated_if_it_is_stable_and_else_refused(runtime_folder):
    inputs = (torch.randn(4096),)
    with pytest.raises(kl.BuildError, match="more than 3840 elements, as in a sort without stable=True"):
        compile_module(Function(lambda x: x.sort().values), inputs, "sort", plugin_api="v3")
    compiled = compile_module(Function(lambda x: x.sort(stable=True).values), inputs, "sort", plugin_api="v3")
    assert_all_build(runtime_folder("rtx"), [compiled.bundle])


@pytest.mark.slow
def test_an_assertion_builds(runtime_folder):
    module, inputs = Function(lambda x: (torch._assert_async((x > 0).all()), x @ x.T)[1]), (torch.rand(5, 8) + 1,)
    compiled = compile_module(module, inputs, "asserting", plugin_api="v3")
    assert compiled.bundle.manifest.index_checks
    assert_all_build(runtime_folder("rtx"), [compiled.bundle])


@pytest.mark.slow
@pytest.mark.parametrize("optimize", [False, True])
def test_a_masked_scatter_builds(optimize, runtime_folder):
    module, inputs = Function(lambda x: x.masked_scatter(x > 0, x * 2)), (torch.randn(5, 8),)
    compiled = compile_module(module, inputs, "scattered", plugin_api="v3", optimize=optimize)
    assert_all_build(runtime_folder("rtx"), [compiled.bundle])


@pytest.mark.slow
def test_each_graph_around_a_size_that_depends_on_data_builds(runtime_folder):
    compiled = compile_module(Function(lambda x: x[x > 0] * 2), (torch.randn(50),), "selected", plugin_api="v3")
    assert compiled.bundle.manifest.more_graphs
    assert_all_build(runtime_folder("rtx"), [compiled.bundle])


def convolutions():
    layers = [torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU(), torch.nn.AvgPool2d(2)]
    module = torch.nn.Sequential(*layers, torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(8, 4))
    return module.half(), torch.randn(2, 3, 16, 16).half().contiguous(memory_format=torch.channels_last)


def encoder():
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, activation="gelu", batch_first=True)
    return torch.nn.Sequential(torch.nn.Embedding(50, 32), layer).bfloat16(), torch.randint(50, (2, 12))


def decoder():
    return workloads.Decoder(1).half(), torch.randn(2, 16, 1024).half()


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("build", [encoder, convolutions, decoder])
@pytest.mark.slow(keep_every=6)
def test_small_models_build(build, optimize, runtime_folder):
    folder, (module, x) = runtime_folder("rtx"), build()
    batch = ({0: torch.export.Dim("batch", min=1, max=4)},)
    options = {"plugin_api": "v3", "optimize": optimize, "dynamic_shapes": batch}
    assert_all_build(folder, [compile_module(module.eval(), (x,), build.__name__, **options).bundle])
