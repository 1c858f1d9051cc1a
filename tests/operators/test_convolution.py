"""Convolutions: our kernels, what they take in, and the order that they leave in memory."""

import pytest
import torch
import torch.nn.functional as F

import kernel_lens as kl
from comparing import Function, assert_matches
from generated import force, generate, operators, randn, source
from kernels import scaled
from kl_trace._generate.templates.base import TileConfig
from kl_trace._generate.templates.matmul import Product
from kl_trace._operators import convolution
from support import both_backends, device_of


@pytest.fixture(autouse=True)
def _by_rule(monkeypatch):
    monkeypatch.setenv("KERNEL_LENS_TUNE", "0")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


CONVOLUTIONS = {
    "stem": (3, 16, 7, {"stride": 2, "padding": 3}),
    "patches": (3, 24, 4, {"stride": 4}),
    "pointwise": (32, 24, 1, {}),
    "strided": (32, 16, 1, {"stride": 2}),
    "dilated": (16, 8, (3, 2), {"padding": (2, 0), "dilation": 2}),
    "odd_channels": (10, 5, 3, {"padding": 1}),
    "grouped": (32, 16, 3, {"padding": 1, "groups": 4}),
    "depthwise": (12, 24, 3, {"padding": 1, "stride": 2, "groups": 12}),
    "one_output": (16, 1, 3, {"padding": "same"}),
}


@both_backends
@pytest.mark.parametrize("name", CONVOLUTIONS)
@pytest.mark.slow(keep_every=3)
def test_convolutions(name, backend):
    channels, outputs, taps, options = CONVOLUTIONS[name]
    torch.manual_seed(0)
    layer = (
        torch.nn.Conv2d(channels, outputs, taps, **options).to(device_of(backend), torch.float16).requires_grad_(False)
    )
    shapes = ({0: torch.export.Dim("batch", max=4), 3: torch.export.Dim("width", min=8, max=40)},)
    others = [[randn(1, channels, 9, 8)], [randn(3, channels, 9, 17)]]
    compiled = generate(
        lambda x: layer(x).relu(), [randn(2, channels, 9, 12)], backend, others=others, dynamic_shapes=shapes
    )
    assert len(compiled.generated_kernels) <= 2  # A wide input is first copied channels-last.
    assert "Conv" not in operators(compiled) and ("tl.dot" in source(compiled)) == (name != "depthwise")


@both_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_and_three_axes_and_weights_that_are_inputs(dtype, backend):
    def forward(x, filters):
        return F.conv1d(x.flatten(2), filters.flatten(2), padding=2), F.conv3d(x[:, :, None], filters[:, :, None])

    generate(forward, [randn(1, 8, 2, 3, dtype=dtype), randn(5, 8, 2, 3, dtype=dtype)], backend)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("outputs", "dtype"), [(48, torch.float16), (256, torch.float16), (128, torch.float32)], ids=str
)
def test_convolutions_are_right_in_every_bucket(outputs, dtype):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(64, outputs, 3, padding=1).to("cuda", dtype).requires_grad_(False)
    example, *others = ([randn(batch, 64, 5, 5, dtype=dtype)] for batch in (3, 1, 2, 11, 40, 100, 250, 500, 1500))
    shapes = ({0: torch.export.Dim("batch", max=1500)},)
    generate(lambda x: layer(x).relu(), example, "onnx", others=others, dynamic_shapes=shapes)


@pytest.mark.gpu
def test_tf32_convolutions_round_their_operands(monkeypatch):
    """Cutting the low bits off instead would make every sum of positive terms too small."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    x, weight = torch.rand(2, 64, 20, 20, device="cuda"), torch.rand(32, 64, 3, 3, device="cuda")
    layer = torch.nn.Conv2d(64, 32, 3, bias=False).cuda().requires_grad_(False)
    layer.weight.copy_(weight)
    compiled = kl.compile(layer, x, backends=["onnx"], optimize=True)
    assert "round_to_tf32" in source(compiled)
    assert abs((compiled(x) / F.conv2d(x.double(), weight.double())).mean().item() - 1) < 2e-5


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolutions = torch.nn.ModuleList(torch.nn.Conv2d(16, 16, 3, padding=1, groups=g) for g in (1, 16, 1))
        self.norm = torch.nn.BatchNorm2d(16).eval()

    def forward(self, x):
        first, depthwise, last = self.convolutions
        x = F.max_pool2d(self.norm(first(x)).relu_(), 2)
        x = x + last(F.silu(depthwise(x)))
        return last(x).mean((2, 3)), x.mean((2, 3))


@both_backends
def test_a_network_stays_channels_last_with_its_norms_and_residuals_fused(backend):
    torch.manual_seed(0)
    block = Block().to(device_of(backend), torch.float16).requires_grad_(False)
    compiled = generate(block, [randn(2, 16, 12, 10)], backend, kernels=7)
    assert compiled.generated_kernels[1].name == "fused_convolution_addcmul_relu"
    written = [kernel.spec.outputs[0].shape for kernel in compiled.generated_kernels]
    assert [shape[-1].integer({}) for shape in written[:-1]] == [16] * 6


@both_backends
def test_a_users_kernel_sees_a_convolution_as_pytorch_laid_it_out(backend):
    layer = torch.nn.Conv2d(16, 16, 1).to(device_of(backend)).requires_grad_(False)

    module, x = (
        Function(lambda x: layer(scaled(layer(x)))),
        randn(2, 16, 3, 5, dtype=torch.float32).to(device_of(backend)),
    )
    compiled = kl.compile(module, x, backends=[backend])
    assert [dim.integer({}) for dim in compiled.kernels[0].spec.inputs[0].shape] == [2, 16, 3, 5]
    assert compiled.verify(module, x).ok


@both_backends
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(4, 4, 16), (3, 5, 6)])
def test_merged_groups_keep_their_infinities_to_themselves(inputs, outputs, groups, backend):
    layer = torch.nn.Conv2d(inputs * groups, outputs * groups, 3, padding=1, groups=groups)
    layer = layer.to(device_of(backend), torch.float16).requires_grad_(False)
    x = randn(1, inputs * groups, 5, 7)
    special = x.clone()
    special[0, 1, 2, 2], special[0, -1, 4, 6] = torch.inf, torch.nan
    compiled = generate(layer, [x], backend)
    assert "for member in" in source(compiled)
    expected = F.conv2d(special.double(), layer.weight.double().cpu(), layer.bias.double().cpu(), 1, 1, 1, groups)
    assert_matches(compiled(special.to(device_of(backend))).cpu(), expected.half())


@both_backends
@pytest.mark.parametrize("taps", [(23, 3), (1, 67)])
def test_large_windows(taps, backend):
    layer = torch.nn.Conv2d(8, 16, taps, padding="same", groups=8).to(device_of(backend), torch.float16)
    compiled = generate(layer.requires_grad_(False), [randn(2, 8, 5, 6)], backend)
    assert "Conv" not in operators(compiled)


TRANSPOSED = {
    "no_overlap": ((2, 2, 2), {"stride": 2}),
    "vocoder": ((16,), {"stride": 8, "padding": 4}),
    "uneven_phases": ((3, 5), {"stride": (2, 3), "padding": (1, 4), "output_padding": (1, 2)}),
    "gaps": ((1, 2), {"stride": (2, 3), "output_padding": (1, 0)}),
    "dilated": ((3, 4), {"stride": (1, 2), "dilation": (3, 1), "padding": (2, 3), "output_padding": (2, 0)}),
    "grouped": ((4,), {"stride": 2, "padding": 1, "groups": 2}),
    "depthwise": ((7,), {"stride": 2, "padding": 6, "groups": 8}),
}


@both_backends
@pytest.mark.parametrize("name", TRANSPOSED)
@pytest.mark.slow(keep_every=2)
def test_transposed_convolutions(name, backend):
    taps, options = TRANSPOSED[name]
    layer = getattr(torch.nn, f"ConvTranspose{len(taps)}d")(8, 8, taps, **options)
    layer = layer.to(device_of(backend), torch.float16).requires_grad_(False)
    example, other = (randn(batch, 8, *[3] * (len(taps) - 1), width) for batch, width in ((2, 6), (1, 9)))
    shapes = ({0: torch.export.Dim("batch", max=4), len(taps) + 1: torch.export.Dim("width", min=5, max=40)},)
    compiled = generate(lambda x: layer(x).relu(), [example], backend, others=[[other]], dynamic_shapes=shapes)
    assert "ConvTranspose" not in operators(compiled)
    other[0, 0, ..., 4] = torch.inf
    found = compiled(other.to(device_of(backend))).cpu()
    assert_matches(found, layer.double().cpu()(other.double()).relu().half())


@both_backends
@pytest.mark.parametrize(
    ("shape", "by_tma"), [((1, 100), True), ((3, 2, 64), True), ((1, 3, 2, 128), True), ((2, 4, 32), False)], ids=str
)
@pytest.mark.slow(keep_every=2)
def test_tiles_in_one_line_load_their_windows_by_tma(shape, by_tma, backend, monkeypatch):
    force(monkeypatch, Product, TileConfig(4, (64, 16, 16), 2, tma=True))
    batch, *positions = shape
    layer = getattr(torch.nn, f"Conv{len(positions)}d")(32, 16, 3, padding=2, dilation=2)
    layer = layer.to(device_of(backend), torch.float16).requires_grad_(False)
    compiled = generate(layer, [randn(batch, 32, *positions)], backend)
    assert (".reshape(64, 16)" in source(compiled)) == by_tma


@pytest.mark.gpu
@pytest.mark.parametrize("width", [32, 64, 128])
@pytest.mark.parametrize(
    "config", [TileConfig(8, (128, 256, 64), 4, tma=True), TileConfig(4, (128, 128, 64), 3, tma=True)], ids=str
)
def test_deep_tiles_are_right_on_a_full_gpu(config, width, monkeypatch):
    """A race between the steps of a tile's loop shows only when the tensor cores are kept busy."""
    force(monkeypatch, Product, config)
    layer = torch.nn.Conv2d(640, 320, 3, padding=1).cuda().half().requires_grad_(False)
    generate(layer, [randn(2, 640, 64, width)], "onnx")


@both_backends
def test_few_pixels_split_the_depth(backend, monkeypatch):
    monkeypatch.setattr(convolution, "_LEAST_SHARE", 128)
    layer = torch.nn.Conv2d(64, 24, 3, padding=1).to(device_of(backend), torch.float16).requires_grad_(False)
    compiled = generate(lambda x: layer(x).relu(), [randn(2, 64, 3, 5)], backend, kernels=3)
    assert [size.integer({}) for size in compiled.generated_kernels[1].spec.outputs[0].shape] == [3, 2, 3, 5, 24]
