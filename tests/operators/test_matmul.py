"""Matrix products: our kernels, what they take in, and when the library runs them."""

import pytest
import torch
import torch.nn.functional as F

import kernel_lens as kl
from comparing import Function, assert_matches
from generated import force, generate, operators, randn, source
from kl_trace._generate.templates.base import TileConfig
from kl_trace._generate.templates.matmul import Product
from kl_trace._generate.tuning import Tuner
from support import both_backends, compile_function, device_of

ROWS = ({0: torch.export.Dim("rows", max=2000)},)


@pytest.fixture(autouse=True)
def _by_rule(monkeypatch):
    monkeypatch.setenv("KERNEL_LENS_TUNE", "0")


def weights(backend, *shapes, dtype=torch.float16):
    return [(randn(*shape, dtype=dtype) / shape[-1] ** 0.5).to(device_of(backend)) for shape in shapes]


CONFIGS = [
    TileConfig(4, (16, 16, 64), 2),
    TileConfig(4, (64, 32, 16), 3),
    TileConfig(4, (64, 64, 32), 3, tma=True),
    TileConfig(8, (128, 128, 64), 3, tma=True, persistent=True),
]


@both_backends
@pytest.mark.parametrize("config", CONFIGS, ids=str)
@pytest.mark.slow(keep_every=4)
def test_each_config_and_layout(config, backend, monkeypatch):
    force(monkeypatch, Product, config)
    wide, odd, bias = weights(backend, (200, 72), (37, 72), (200,))

    def forward(x):
        first = F.gelu(F.linear(x, wide, bias))
        return (
            first @ wide + x,
            F.linear(x, odd).relu(),
            (x.T @ first).relu(),
            (x[None, :, 3:] @ odd.T[None, 3:]).relu(),
        )

    compiled = generate(
        forward, [randn(150, 72)], backend, others=[[randn(1, 72)], [randn(257, 72)]], dynamic_shapes=ROWS
    )
    assert "Gemm" not in operators(compiled) and ("tiles0.load" in source(compiled)) == config.tma


@both_backends
@pytest.mark.parametrize("example", [1, 20, 300])
def test_each_range_of_rows_gets_a_kernel_that_suits_it(example, backend):
    weight, bias = weights(backend, (48, 64), (48,), dtype=torch.bfloat16)
    inputs = [[randn(rows, 64, dtype=torch.bfloat16)] for rows in (example, 1, 32, 33, 1025)]
    compiled = generate(
        lambda x: F.linear(x, weight, bias), inputs[0], backend, kernels=1, others=inputs[1:], dynamic_shapes=ROWS
    )
    spec, arch = compiled.generated_kernels[0].spec, compiled.bundle.manifest.archs[0]
    assert spec.select(arch, {"rows": 8}).binary != spec.select(arch, {"rows": 2000}).binary


def test_a_dynamic_product_keeps_the_gpu_busy_at_every_size_with_few_cubins():
    (weight,) = weights("reference", (1024, 1024))
    shapes = ({0: torch.export.Dim("rows", max=8192)},)
    options = {"optimize": True, "validate": False, "arch": "sm_90", "dynamic_shapes": shapes}
    (kernel,) = compile_function(lambda x: F.linear(x, weight).relu(), [randn(160, 1024)], **options).generated_kernels
    for rows in range(64, 8193, 37):
        programs = kernel.spec.select("sm_90", {"rows": rows}).grid[0].integer({"rows": rows})
        assert 64 <= programs <= 132, rows  # One wave, on about half of the processors or more.
    assert len({variant.binary.digest for variant in kernel.spec.variants}) <= 9


@pytest.mark.gpu
@pytest.mark.parametrize("timed", [False, True])
def test_products_are_right_in_every_bucket(timed, monkeypatch, empty_cache):
    monkeypatch.setenv("KERNEL_LENS_TUNE", str(int(timed)))
    up, down, first, second, bias = weights("onnx", (2048, 1024), (1024, 2048), (512, 1024), (40, 1024), (2048,))

    def forward(x):
        x = x + F.linear(F.gelu(F.linear(x, up, bias)), down)
        return F.linear(x, first).relu(), F.linear(x, second).relu()

    others = [[randn(rows, 1024)] for rows in (1, 17, 33, 65, 129, 203, 300, 513, 1000, 1025, 2000, 3100, 5000)]
    shapes = ({0: torch.export.Dim("rows", max=5000)},)
    generate(forward, [randn(24, 1024)], "onnx", others=others, dynamic_shapes=shapes)
    assert (len(list(empty_cache.glob("tuning/*"))) > 10) == timed


@both_backends
def test_a_product_adds_in_float32(backend):
    weight = torch.tensor([1.0, -1.0]).repeat_interleave(2048).repeat(16, 1).half().to(device_of(backend))
    for rows in (1, 3):
        generate(lambda x: F.linear(x, weight) + 1, [torch.full((rows, 4096), 64.0).half()], backend, kernels=1)


@both_backends
@pytest.mark.parametrize("rows", [1, 24])
def test_linear_layers_on_one_input_are_one_launch(rows, backend):
    layers = weights(backend, (64, 64), (32, 64), (32, 64))
    compiled = generate(lambda x: [F.linear(x, weight) for weight in layers], [randn(rows, 64)], backend, kernels=1)
    assert "elif pid <" in source(compiled)


@both_backends
def test_one_row_takes_the_norm_before_and_the_gate_or_residual_after(backend):
    gain, gate_up, down = weights(backend, (256,), (1024, 256), (256, 512))

    def forward(x):
        gate, up = F.linear(F.rms_norm(x, (256,), gain * 16, 1e-5), gate_up).chunk(2, -1)
        return x + F.linear(F.silu(gate) * up, down)

    compiled = generate(forward, [randn(1, 256)], backend, kernels=2)
    for kernel in compiled.generated_kernels:
        before, after = kernel.get_kernel_source().split("gdc_wait")
        assert "tl.load(weight" in before and "tl.load(in" not in before and "tl.load(in" in after
        assert kernel.variant.binary.pdl and kernel.get_kernel_source("ptx").count("griddepcontrol.wait") == 1


def test_a_weight_that_changes_is_not_loaded_before_the_wait():
    module = Function(lambda x: F.linear(x, module.weight.mul_(0.5)))
    module.register_buffer("weight", randn(512, 256))
    compiled = kl.compile(module, randn(1, 256), backends=["reference"], optimize=True)
    assert "gdc_wait" not in source(compiled)
    assert_matches([compiled(randn(1, 256)) for _ in range(2)], [module(randn(1, 256)) for _ in range(2)])


@both_backends
def test_the_library_takes_large_half_products_with_nothing_to_fuse_and_float64(backend):
    (half,), (double, bias) = weights(backend, (64, 64)), weights(backend, (64, 64), (64,), dtype=torch.float64)
    compiled = generate(
        lambda x: F.layer_norm(F.linear(F.linear(x, half).double(), double, bias), (64,)),
        [randn(40, 64)],
        backend,
        dtype=torch.float16,
    )
    assert operators(compiled)["Gemm"] == 1 and "addmm_layer_norm" in compiled.generated_kernels[-1].name
    assert operators(generate(lambda x: F.linear(x, half), [randn(600, 64)], backend)) == {"Gemm": 1}


@both_backends
def test_float32_runs_on_tensor_cores_and_keeps_special_values(backend):
    (weight,) = weights(backend, (70, 45), dtype=torch.float32)
    x = randn(600, 45, dtype=torch.float32)
    special = x.clone()
    special[1, 3], special[2, 4], special[3], special[4] = torch.inf, torch.nan, x[3] * 1e30, x[4] * 1e-25
    compiled = generate(lambda x: F.linear(x, weight), [x], backend, kernels=1, others=[[special]])
    assert "tf32x3" in source(compiled)


@pytest.mark.gpu
@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
@pytest.mark.parametrize("depth", [16, 768, 8192])
def test_float32_is_as_exact_as_the_library(depth, draw):
    left, right = draw(1024, depth, device="cuda"), draw(depth, 768, device="cuda")
    exact = left.double() @ right.double()
    compiled = compile_function(torch.mm, [left, right], "onnx", optimize=True)
    ours, theirs = ((found - exact).norm() / exact.norm() for found in (compiled(left, right), left @ right))
    assert "tf32x3" in source(compiled) and ours <= max(theirs, 2**-22)


@pytest.mark.gpu
def test_timed_choices_are_cached(monkeypatch, empty_cache):
    monkeypatch.delenv("KERNEL_LENS_TUNE")
    weight, bias = weights("onnx", (1024, 512), (1024,))
    first = generate(lambda x: F.linear(x, weight, bias).relu(), [randn(4096, 512)], "onnx")
    stored = {file: file.stat().st_mtime_ns for file in (empty_cache / "tuning").iterdir()}
    second = generate(lambda x: F.linear(x, weight, bias).relu(), [randn(4096, 512)], "onnx")
    assert stored and operators(first) == operators(second)
    assert all(file.stat().st_mtime_ns == time for file, time in stored.items())


@pytest.mark.gpu
def test_an_example_is_timed_beside_the_library_though_its_bucket_is_cached(monkeypatch, empty_cache):
    monkeypatch.delenv("KERNEL_LENS_TUNE")
    monkeypatch.setenv("KERNEL_LENS_SPECIALISE", "0")
    weight, bias = weights("onnx", (1024, 512), (1024,))
    measure, timed = Tuner._measure, []

    def noting(tuner, choice):
        times = measure(tuner, choice)
        timed.append((choice.bucket.point["rows"], "library" in times))
        return times

    def compile_at(rows):
        generate(lambda x: F.linear(x, weight, bias).relu(), [randn(rows, 512)], "onnx", dynamic_shapes=ROWS)

    monkeypatch.setattr(Tuner, "_measure", noting)
    compile_at(24)
    rows = next(rows for rows, has_library in timed if not has_library)
    compile_at(rows)
    assert (rows, True) in timed


@both_backends
def test_a_deep_float32_product_with_few_results_is_split(backend):
    weight, bias = weights(backend, (20, 1536), (20,), dtype=torch.float32)
    compiled = generate(lambda x: F.linear(x, weight, bias).relu(), [randn(9, 1536).float()], backend, kernels=2)
    assert [size.integer({}) for size in compiled.generated_kernels[0].spec.outputs[0].shape] == [3, 9, 20]
