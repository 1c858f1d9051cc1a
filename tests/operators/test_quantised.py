"""Products of float8 and integer operands, PyTorch's packed weights, and the operators around them."""

import pytest
import torch
import torch.nn.functional as F

import kernel_lens as kl
from generated import generate, randn, source
from support import both_backends, check, compile_function, device_of

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
ROWS = ({0: torch.export.Dim("rows", max=400)},)


def static_and_dynamic(test):
    return pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])(test)


@pytest.fixture(autouse=True)
def _by_rule(monkeypatch):
    monkeypatch.setenv("KERNEL_LENS_TUNE", "0")


def compare_with(reference, forward, inputs, backend, *, others=(), **options):
    """For operators that PyTorch has only on a GPU. There, `compile` compares with those too."""
    compiled = compile_function(forward, inputs, backend, optimize=True, validate=backend == "onnx", **options)
    for each in (inputs, *others):
        check(compiled, reference, each, backend)
    return compiled


def by_rows(x):
    scale = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-9) * 2**-8
    return (x / scale).to(E4M3), scale


@both_backends
@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("scaling", ["rows", "tensor"])
@pytest.mark.slow(keep_every=3)
def test_float8_products_at_any_count_of_rows(scaling, fast, backend):
    weight, scales = (tensor.to(device_of(backend)) for tensor in by_rows(randn(208, 384)))
    bias = randn(208, dtype=torch.bfloat16).to(weight.device)

    def forward(x):
        x, own = by_rows(x)
        pair = (own, scales.T) if scaling == "rows" else (own.max(), scales[0, 0])
        return torch._scaled_mm(x, weight.T, *pair, bias=bias, out_dtype=torch.bfloat16, use_fast_accum=fast)

    first, *others = ([randn(rows, 384, dtype=torch.bfloat16)] for rows in (5, 1, 33, 300))
    compiled = generate(forward, first, backend, others=others, dynamic_shapes=ROWS)
    assert ("max_num_imprecise_acc" in source(compiled)) != fast


@both_backends
@pytest.mark.parametrize("rows, kernels", [(1, 3), (130, 2)])
def test_quantising_fuses_into_the_norm_before_it(rows, kernels, backend):
    weight, scales = (tensor.to(device_of(backend)) for tensor in by_rows(randn(64, 1024)))

    def forward(x):
        x, own = by_rows(F.rms_norm(x, [1024]))
        return F.silu(torch._scaled_mm(x, weight.T, own, scales.T, out_dtype=torch.bfloat16))

    # Few rows split their depth, and a further kernel adds the shares.
    generate(forward, [randn(rows, 1024, dtype=torch.float32)], backend, kernels=kernels)


@both_backends
@pytest.mark.parametrize("rows, block, dynamic", [(4, 128, False), (132, 128, True), (132, 1, False)])
def test_float8_products_with_scales_by_block(rows, block, dynamic, backend):
    device = device_of(backend)
    weight, scales = randn(256, 512).to(E4M3).to(device), (torch.rand(256 // block, 4) + 0.5).to(device)
    right = scales.T if block > 1 else scales.T.contiguous()

    def forward(x, own):
        return torch._scaled_mm(x.to(E4M3), weight.T, own.T, right, out_dtype=torch.bfloat16)

    def reference(x, own):
        left = x.to(E4M3).float() * own.T.repeat_interleave(128, 1)
        return (left @ (weight.float() * scales.repeat_interleave(block, 0).repeat_interleave(128, 1)).T).bfloat16()

    first, other = ([randn(count, 512), torch.rand(4, count) + 0.5] for count in (rows, 200))
    count = 4 * torch.export.Dim("quarter", min=20, max=50)  # cuBLAS takes only a multiple of 4.
    options = {"others": [other], "dynamic_shapes": ({0: count}, {1: count})} if dynamic else {}
    compare_with(reference, forward, first, backend, **options)


@both_backends
def test_scaled_mm_by_recipe_and_with_mixed_types(backend):
    weight = randn(48, 80).to(E4M3).to(device_of(backend))
    whole = F.ScalingType.TensorWise

    def forward(x, scale):
        return F.scaled_mm(x.to(E5M2), weight.T, scale, whole, scale * 3, whole, output_dtype=torch.float16)

    def reference(x, scale):
        return (x.to(E5M2).float() @ weight.float().T * 3 * scale**2).half()

    compare_with(reference, forward, [randn(19, 80), torch.tensor(0.3)], backend)


@both_backends
@static_and_dynamic
def test_float8_experts(dynamic, backend):
    weight, scales = (tensor.to(device_of(backend)) for tensor in by_rows(randn(3, 64, 256)))

    def forward(x, ends):
        x, own = by_rows(x)
        return torch._scaled_grouped_mm(x, weight.mT, own[:, 0], scales[..., 0], ends, out_dtype=torch.bfloat16)

    def reference(x, ends):
        x, own = by_rows(x)
        groups = (x.float() * own).tensor_split(ends[:-1].tolist())
        return torch.cat([rows @ w.T for rows, w in zip(groups, weight.float() * scales, strict=True)]).bfloat16()

    first, other = ([randn(rows, 256), torch.tensor([16, 16, rows], dtype=torch.int32)] for rows in (48, 80))
    shapes = ({0: 16 * torch.export.Dim("blocks", min=3, max=5)}, None)
    options = {"others": [other], "dynamic_shapes": shapes} if dynamic else {}
    compare_with(reference, forward, first, backend, **options)


@pytest.mark.parametrize("options", [{"arch": "sm_80"}, {"arch": "sm_75"}, {"optimize": False}], ids=str)
@pytest.mark.slow(keep_every=3)
def test_float8_products_without_float8_hardware(options):
    weight, scales = by_rows(randn(256, 128))

    def forward(x):
        own = x.float().square().mean(1, keepdim=True) / 16
        return torch._scaled_mm((x / own).to(E4M3), weight.T, own, scales.T, out_dtype=torch.float16)

    x = randn(70, 128)
    compiled = compile_function(forward, [x], **{"optimize": True, **options})
    check(compiled, forward, [x])
    assert (compiled.path / "weights.bin").stat().st_size < 1.5 * weight.nbytes


@both_backends
@pytest.mark.parametrize("dtype, arch", [(E4M3, "sm_80"), (E8M0, "sm_90")], ids=str)
def test_floats_that_kernels_hold_as_bytes_convert_as_in_pytorch(dtype, arch, backend, monkeypatch):
    if backend == "onnx":
        monkeypatch.setattr("kl_trace._generate.target.FLOAT8", 1000)
        arch = None
    every = torch.arange(2**16).to(torch.int16).view(torch.bfloat16).float()
    nearby = torch.cat([every, every.nextafter(torch.zeros(1)), every.nextafter(every * 2)])

    def forward(x, bits):
        return x.to(dtype).float(), bits.view(dtype).float()

    inputs = nearby.to(device_of(backend)), torch.arange(256).to(torch.uint8).to(device_of(backend))
    compiled = compile_function(forward, inputs, backend, optimize=True, arch=arch)
    torch.testing.assert_close(compiled.run(inputs, backend=backend), forward(*inputs), rtol=0, atol=0, equal_nan=True)
    assert "to_e" in source(compiled)


def test_e8m0_does_not_leave_the_model():
    with pytest.raises(kl.TraceError, match=r"float8_e8m0fnu goes into or out of.*\s.*view\(torch.uint8\)"):
        compile_function(lambda x: x.to(E8M0), [torch.rand(4)], optimize=True)


@both_backends
@pytest.mark.parametrize("layout", ["depth last", "depth first"])
def test_int8_products_are_exact(layout, backend):
    weight = torch.randint(-128, 128, (136, 1024), dtype=torch.int8, device=device_of(backend)).T
    if layout == "depth first":
        weight = weight.contiguous()
    first, *others = ([torch.randint(-128, 128, (rows, 1024), dtype=torch.int8)] for rows in (24, 17, 200))
    shapes = ({0: torch.export.Dim("rows", min=17, max=200)},)

    def reference(x):
        return (x.double() @ weight.double()).int()

    compare_with(reference, lambda x: torch._int_mm(x, weight), first, backend, others=others, dynamic_shapes=shapes)


def test_the_operator_by_which_torchao_asks_for_an_int32_product():
    from torch._higher_order_ops.out_dtype import out_dtype

    x, weight = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((20, 64), (64, 40)))
    compiled = generate(lambda x: out_dtype(torch.ops.aten.mm.default, torch.int32, x, weight), [x], kernels=1)
    assert "out_dtype=tl.int32" in source(compiled)


@both_backends
@static_and_dynamic
def test_weight_int8pack_mm(dynamic, backend):
    weight = torch.randint(-128, 128, (128, 256), dtype=torch.int8, device=device_of(backend))
    scales = torch.rand(128, dtype=torch.bfloat16, device=weight.device)
    first, other = ([randn(rows, 256, dtype=torch.bfloat16)] for rows in (3, 70))
    options = {"others": [other], "dynamic_shapes": ROWS} if dynamic else {}
    generate(lambda x: torch._weight_int8pack_mm(x, weight, scales), first, backend, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("tiles, group", [(2, 32), (4, 256), (8, 128)])
def test_weight_int4pack_mm(tiles, group):
    packed = torch._convert_weight_to_int4pack(torch.randint(0, 256, (136, 256), dtype=torch.uint8).cuda(), tiles)
    scales_and_zeros = (torch.rand(512 // group, 136, 2) / 20).bfloat16().cuda()

    def forward(x):
        return torch._weight_int4pack_mm(x, packed, group, scales_and_zeros)

    first, *others = ([randn(rows, 512, dtype=torch.bfloat16)] for rows in (5, 1, 300))
    generate(forward, first, "onnx", others=others, kernels=1, dynamic_shapes=ROWS)


def test_weight_int4pack_mm_finds_each_code_of_a_word():
    """The first word of the second lane has the first output's codes 2, 10, 18 and 26, and then 3, 11, 19 and 27."""
    packed = torch.zeros(32, 2, 32, 4, dtype=torch.int32)
    packed[0, 0, 1, 0] = 0x78654321
    scales_and_zeros = torch.tensor([1.0, 8.0], dtype=torch.bfloat16).repeat(2, 256, 1)
    identity = torch.eye(256, dtype=torch.bfloat16)
    expected = torch.zeros_like(identity)
    expected[[2, 10, 18, 26, 3, 11, 19, 27], 0] = torch.tensor([1, 2, 3, 4, 5, 6, 8, 7], dtype=torch.bfloat16)

    def forward(x):
        return torch._weight_int4pack_mm(x, packed, 128, scales_and_zeros)

    text = source(compare_with(lambda x: expected, forward, [identity], "reference"))
    assert "flipped" in text and "tl.fma" in text


@both_backends
@pytest.mark.parametrize("optimize", [True, False])
def test_fake_quantisation(optimize, backend):
    device = device_of(backend)
    scale, zero = torch.rand(8, device=device) * 0.3 + 0.11, torch.randint(-3, 3, (8,), device=device).int()

    def forward(x):
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.03, 5, -128, 127),
            torch.fake_quantize_per_tensor_affine(x, scale[0], zero[0], -8, 7),
            torch.fake_quantize_per_channel_affine(x, scale, zero, 1, -8, 7),
            torch.fake_quantize_per_channel_affine(x, scale, zero + 0.25, 1, -8, 7),
        )

    x = randn(50, 8, dtype=torch.float32) * 2
    x[0, :2] = torch.tensor([1e9, -1e9])
    compiled = compile_function(forward, [x], backend, optimize=optimize, dynamic_shapes=ROWS)
    check(compiled, forward, [x[:31]], backend)


@both_backends
def test_views_of_another_width(backend):
    def forward(words, x):
        low = words.view(torch.uint8) & 15
        words[:, 1:3] = 7
        return (
            low,
            words.view(torch.int64),
            words.view(torch.int8)[:, 3::2],
        )
        x.view(torch.uint8).flip(0).view(torch.int32)

    def inputs(rows):
        return [torch.randint(-(2**31), 2**31, (rows, 4), dtype=torch.int32), randn(rows, 6)]

    generate(forward, inputs(5), backend, others=[inputs(1), inputs(37)], dynamic_shapes=ROWS * 2)


@both_backends
def test_foreach_operators(backend):
    def forward(mean, x):
        torch._foreach_mul_([mean], 0.9)
        torch._foreach_add_([mean], [x.flip(0)], alpha=0.1)
        return *torch._foreach_norm([mean, x]), *torch._foreach_addcmul([mean, x], [x, x], [x, mean], [0.5, 2.0])

    first, other = ([randn(rows, 8, dtype=torch.float32), torch.rand(rows, 8)] for rows in (5, 9))
    generate(forward, first, backend, others=[other], dynamic_shapes=ROWS * 2)


@both_backends
@pytest.mark.slow
def test_fixed_sizes_of_the_operators_that_have_dynamic_ones_above(backend):
    device = device_of(backend)
    weight = torch.randint(-128, 128, (136, 64), dtype=torch.int8, device=device).T

    def with_product(product):
        def forward(codes, x):
            rounded = torch.fake_quantize_per_tensor_affine(x, 0.03, 5, -128, 127)
            return product(codes), rounded, codes.view(torch.int32) >> 3, *torch._foreach_mul([x, rounded], 0.9)

        return forward

    inputs = [torch.randint(-128, 128, (24, 64), dtype=torch.int8), randn(7, 5, dtype=torch.float32)]
    reference = with_product(lambda codes: (codes.double() @ weight.double()).int())
    compare_with(reference, with_product(lambda codes: torch._int_mm(codes, weight)), inputs, backend)


def test_mx_formats_are_refused_by_name():
    weight, scales = randn(128, 128).to(E4M3), torch.ones(512).to(E8M0)

    def forward(x):
        return torch._scaled_mm(x.to(E4M3), weight.T, scales, scales, out_dtype=torch.bfloat16)

    with pytest.raises(kl.TraceError, match="MX and NVFP4"):
        compile_function(forward, [randn(128, 128)], optimize=True)
