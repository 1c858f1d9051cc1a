"""Operators at infinities, NaNs and subnormal numbers, wherever PyTorch's own kernels agree on the result."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from generated import generate, operators
from support import both_backends, compile_function, device_of

INF, NAN = math.inf, math.nan
each_path = pytest.mark.parametrize("optimize", [False, True], ids=["plain", "generated"])


def compare(forward, inputs, backend, *, others=(), rtol=1e-5, atol=0, **options):
    """Element by element, with eager on the same device. `forward` gives its results by name."""
    compiled = compile_function(forward, inputs, backend, validate=False, **options)
    faults = []
    for each in (inputs, *others):
        given = tuple(tensor.to(device_of(backend)) for tensor in each)
        found = compiled.run(given, backend=backend)
        for name, theirs in forward(*given).items():
            assert found[name].shape == theirs.shape, name
            wrong = ~torch.isclose(found[name], theirs, rtol, atol, equal_nan=True)
            if wrong.any():
                places, ours = wrong.nonzero()[:3].tolist(), found[name][wrong][:3].tolist()
                faults.append(f"{name}: {int(wrong.sum())} wrong, at {places} {ours} for {theirs[wrong][:3].tolist()}")
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)
    return compiled


@both_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("optimize", "count"), [(False, 20), (True, 20), (True, 100)])
def test_neighbouring_numbers_are_ranked_apart(dtype, optimize, count, backend):
    info = torch.finfo(dtype)
    subnormal = torch.arange(1, count + 1, dtype=torch.float64) * (info.tiny * info.eps)
    large = torch.tensor([1, info.max * (1 - info.eps), info.max, INF], dtype=torch.float64)
    row = torch.cat([subnormal, large, -subnormal, -large, torch.tensor([0, NAN])]).to(dtype)
    x = row[torch.rand(3, len(row), generator=torch.Generator().manual_seed(0)).argsort()]

    def forward(x):
        least = x.t().topk(9, 0, largest=False).indices
        return {"sort": x.argsort(), "descending": x.argsort(descending=True), "top": x.topk(9).indices, "least": least}

    compiled = compare(forward, [x], backend, rtol=0, optimize=optimize)
    assert ("TopK" in operators(compiled)) == (not optimize)


@both_backends
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_next_number_in_half_precision(dtype, backend):
    numbers = torch.tensor([0, 1, -1, -3, INF, -INF, NAN], dtype=dtype)
    compare(lambda x: {"next": x[:, None].nextafter(x)}, [numbers], backend, rtol=0)


@both_backends
@each_path
def test_the_running_mean_of_an_infinity(optimize, backend):
    """In a longer row, the GPU takes the elements in another order."""

    def forward(x):
        variance, mean = torch.var_mean(x, 1)
        return {"variance": variance, "mean": mean, "of std_mean": torch.std_mean(x.t(), 0)[1]}

    compare(forward, [torch.cartesian_prod(*[torch.tensor([1, 2, INF, -INF])] * 2)], backend, optimize=optimize)


@both_backends
@each_path
def test_norms_of_rows_with_an_infinity(optimize, backend):
    """Unless 4 divides the length, the GPU has another kernel for `rms_norm`, which makes the whole row NaN."""

    def forward(x):
        return {"group": F.group_norm(x[:, None], 1), "layer": F.layer_norm(x, [8]), "rms": F.rms_norm(x, [8])}

    x = torch.arange(8.0).repeat(9, 1)
    compare(forward, [x.fill_diagonal_(INF)], backend, atol=1e-6, optimize=optimize)


@both_backends
@each_path
def test_a_group_norm_with_infinite_weights(optimize, backend):
    def forward(x, weight):
        return {"result": F.group_norm(x, 2, weight, weight.flip(0))}

    x, weight = torch.linspace(-3, 9, 36).view(2, 6, 3).flip(1) ** 3, torch.tensor([INF, 2, 1, -INF, INF, 3])
    shapes = ({0: torch.export.Dim("batch", max=8)}, None)
    others = [[x[1:], weight], [x, torch.arange(6.0)]]
    compare(forward, [x, weight], backend, others=others, atol=1e-4, optimize=optimize, dynamic_shapes=shapes)


@both_backends
@each_path
def test_complex_arithmetic(optimize, backend):
    def forward(first, second):
        z, w = torch.view_as_complex(first), torch.view_as_complex(second)
        results = {"add": z + w, "sub": z - w, "mul": z * w, "div": z / w, "exp": z.exp(), "square": z**2}
        results |= {"reciprocal": z.reciprocal(), "by a real": z / w.real, "mean": torch.stack([z, w]).mean(0)}
        return {name: torch.view_as_real(result) for name, result in results.items()}

    numbers = torch.tensor([0, 1.5, -2, 89, INF, -INF, NAN])
    pairs = torch.cartesian_prod(*[numbers] * 4)
    compare(forward, [pairs[:, :2].contiguous(), pairs[:, 2:].contiguous()], backend, atol=1e-6, optimize=optimize)


@both_backends
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.slow(keep_every=2)
def test_grid_sample(padding, backend):
    """The second image has an infinite pixel, which some coordinates read at a weight of exactly 0."""

    def forward(image, grid):
        settings = [("bilinear", False), ("bilinear", True), ("nearest", False), ("bicubic", True)]
        results = {
            f"{mode}, {corners}": F.grid_sample(image, grid, mode, padding, corners) for mode, corners in settings
        }
        volume = F.grid_sample(image[:, :, None], F.pad(grid[:, None], (0, 1)), "nearest", padding, False)
        return results | {"volume": volume}

    image = torch.arange(1.0, 10).view(1, 1, 3, 3).repeat(2, 1, 1, 1)
    image[1, 0, 1, 2] = INF
    along = torch.tensor([NAN, INF, -INF, 0, 0.75])
    grid = torch.cartesian_prod(along, along).expand(2, 1, -1, -1).contiguous()
    compare(forward, [image, grid], backend, optimize=True)


@both_backends
@each_path
def test_attention_over_infinities(optimize, backend):
    """Each item of the batch has one infinite query, key or value. A query whose scores are all -inf gives zeros."""

    def forward(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):  # The CPU's other kernel gives zeros for +inf too, unlike all on the GPU.
            causal = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            return {"full": F.scaled_dot_product_attention(q, k, v), "causal": causal}

    operands = torch.rand(3, 6, 1, 8, 16, generator=torch.Generator().manual_seed(0)).half() + 0.1
    for item, (operand, infinity) in enumerate(itertools.product(range(3), (INF, -INF))):
        operands[operand, item, 0, 0, 0] = infinity
    compare(forward, [part.clone() for part in operands], backend, rtol=4e-3, optimize=optimize)


@both_backends
def test_margin_losses_pass_over_a_nan(backend):
    def forward(x, label, labels, weight):
        return {
            "one": F.multi_margin_loss(x, label, reduction="none"),
            "weighted": F.multi_margin_loss(x, label, p=2, margin=0.5, weight=weight, reduction="none"),
            "several": F.multilabel_margin_loss(x, labels, reduction="none"),
            "mean": F.multi_margin_loss(x[:2], label[:2]),
            "of a vector": F.multilabel_margin_loss(x[3], labels[3], reduction="sum"),
        }

    x = torch.cartesian_prod(*[torch.tensor([0.3, NAN, INF, -INF])] * 3)
    x[0, 1] = 0.5
    label, labels = torch.arange(64) % 3, torch.tensor([[0, -1, 2], [2, 1, -1]]).repeat(32, 1)
    compare(forward, [x, label, labels, torch.tensor([2, INF, 0])], backend)


@both_backends
@pytest.mark.parametrize("most", [4096, 2**20], ids=["from a table", "in float64"])
def test_float_arithmetic_on_a_size_is_pythons(most, backend):
    def forward(x):
        count = x.shape[0]
        return {"scale": x * (1 / math.sqrt(count)), "cancels": x * ((count + 0.1) / count - 1)}

    shapes = ({0: torch.export.Dim("n", max=most)},)
    others = [[torch.ones(count)] for count in (1, 6, 7, 24, 4001)]
    compare(forward, [torch.ones(3)], backend, others=others, rtol=0, dynamic_shapes=shapes, optimize=False)


@both_backends
def test_a_float_of_two_sizes_needs_a_plugin_only_if_float32_would_round_it_twice(backend):
    def once(x):
        return {"ratio": x * (x.shape[0] / x.shape[1]), "root": x * math.sqrt(x.shape[0] * x.shape[1])}

    def twice(x):
        return {"scale": x * (1 / math.sqrt(x.shape[0] * x.shape[1]))}

    options = {"dynamic_shapes": ({0: torch.export.Dim("h", max=64), 1: torch.export.Dim("w", max=64)},), "rtol": 0}
    others = [[torch.ones(shape)] for shape in ((2, 3), (7, 1), (4, 6))]
    assert not compare(once, [torch.ones(3, 5)], backend, others=others, **options).generated_kernels
    assert compare(twice, [torch.ones(3, 5)], backend, others=others, **options).generated_kernels


@both_backends
def test_the_first_and_last_frequency_of_real_numbers_are_real(backend):
    def forward(x):
        ends = torch.fft.rfft(x, dim=0)[::3]
        return {"imaginary": ends.imag, "angle": ends.angle()}

    x = torch.randn(6, 16, generator=torch.Generator().manual_seed(0))
    x[1, :3] = torch.tensor([INF, -INF, NAN])
    compare(forward, [x], backend)


@both_backends
def test_logarithms_of_powers_are_whole(backend):
    def forward(twos, tens):
        return {"log2": twos.log2().floor(), "log10": tens.log10().floor()}

    compare(forward, [2 ** torch.arange(-60.0, 60), 10 ** torch.arange(10.0)], backend, rtol=0, optimize=False)


@both_backends
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_resizing_by_almost_a_whole_factor(mode, backend):
    """Which of PyTorch's kernels runs depends on the device, the sizes and the layout, and they differ."""

    def forward(x, volume):
        images = {"image": x, "channels last": x.contiguous(memory_format=torch.channels_last), "line": x[..., 0]}
        images |= {"volume": volume, "volume, channels last": volume.contiguous(memory_format=torch.channels_last_3d)}
        pairs = itertools.product(images.items(), (1.19, 2.19))
        return {f"{name} by {by}": F.interpolate(image, scale_factor=by, mode=mode) for (name, image), by in pairs}

    def inputs(width):
        return [torch.arange(20.0 * width).view(1, 4, 5, width), torch.arange(120.0).view(1, 4, 5, 2, 3)]

    shapes = ({3: torch.export.Dim("width", min=2, max=256)}, None)
    compare(forward, inputs(5), backend, others=[inputs(54), inputs(55), inputs(130)], rtol=0, dynamic_shapes=shapes)


@both_backends
def test_a_batch_norm_keeps_an_infinite_mean(backend):
    def forward(x):
        return torch.native_batch_norm(x, None, None, None, None, True, 0.5, 1e-5)[1]

    x = torch.tensor([[[-torch.inf, 1.0, 2.0], [1.0, 2.0, 6.0]]])
    compiled = compile_function(forward, [torch.ones(1, 2, 3)], backend, optimize=True)
    assert compiled(x.to(device_of(backend))).tolist() == [-torch.inf, 3.0]


@both_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64], ids=str)
def test_a_zero_from_floor_division_has_the_sign_of_the_quotient(dtype, backend):
    values = torch.tensor([-3.0, -2.0, -1.0, -0.0, 0.0, 1.0, 2.0, torch.inf, -torch.inf], dtype=dtype)
    x, y = (side.contiguous() for side in torch.meshgrid(values, values, indexing="ij"))
    generate(lambda x, y: (x // y, 1 / (x // y), 1 / (x // -2.0)), [x, y], backend)
