"""Each integer of a generated kernel has a type that holds it, at every size of the declared range."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from generated import generate, randn, source
from support import both_backends, compile_function


@both_backends
def test_a_size_times_a_constant(backend):
    def forward(start, frames):
        count = frames.shape[0]
        return start + count * 10_000_000, start - count * count * 70_000, start.float() + count * 2**33

    shapes = (None, {0: Dim("n", max=1024)})
    others = [[torch.tensor([0]), torch.ones(count)] for count in (214, 215, 256, 1024)]
    generate(forward, [torch.tensor([0]), torch.ones(80)], backend, others=others, dynamic_shapes=shapes)


@both_backends
def test_an_adaptive_pool_whose_positions_pass_32_bits(backend):
    def forward(x):
        return F.adaptive_avg_pool1d(x, 4096), F.adaptive_max_pool1d(x, 4096, return_indices=True)

    long = torch.linspace(1, 2, 600_000)[None, None]
    shapes = ({2: Dim("n", min=4096, max=2_000_000)},)
    compiled = compile_function(forward, [randn(1, 1, 300_000).float()], backend, dynamic_shapes=shapes, optimize=True)
    means, (peaks, places) = compiled(long.to("cpu" if backend == "reference" else "cuda"))
    expected = forward(long)
    torch.testing.assert_close((means.cpu(), (peaks.cpu(), places.cpu())), expected)


@pytest.mark.gpu
def test_a_loop_over_more_pairs_than_32_bits_count():
    def forward(a, b):
        return (a[:, None] < b).sum()

    n = {0: Dim("n", min=2, max=100_000)}
    compiled = compile_function(forward, torch.randn(2, 1000).unbind(), "onnx", dynamic_shapes=(n, n), optimize=True)
    a, b = (torch.randn(50_000, device="cuda") for _ in range(2))
    assert int(compiled(a, b)) == sum(int(forward(part, b)) for part in a.split(1000))


@pytest.mark.gpu
def test_views_of_a_tensor_with_more_elements_than_32_bits_count():
    def forward(x):
        return F.pad(x.flip(0).roll(5, 1), (3, 0))[:, :-3].t().amax(0), x.flatten().roll(-7)[-9:]

    shapes = ({0: Dim("rows", min=2, max=2**20)},)
    compiled = compile_function(forward, [torch.ones(9, 4099, dtype=torch.int8)], "onnx", dynamic_shapes=shapes)
    x = torch.randint(-99, 0, (2**19 + 3, 4099), dtype=torch.int8, device="cuda")
    x[:, 77] = torch.arange(len(x), device="cuda") % 101
    torch.testing.assert_close(compiled(x), forward(x))


@both_backends
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int8])
def test_divisions_of_a_run_that_starts_below_zero(dtype, backend):
    def forward(x):
        run = (torch.arange(x.shape[1], device=x.device) - 64).to(dtype)
        return x + run % 16, x + run // 16, x + run.fmod(16), x + run.div(16, rounding_mode="trunc"), x + run // -32

    others = [[torch.zeros(48 if backend == "onnx" else 2, 2048)]]
    shapes = ({0: Dim("rows", min=2, max=64), 1: Dim("n", min=32, max=8192)},)
    generate(forward, [torch.zeros(3, 203)], backend, others=others, dynamic_shapes=shapes)


@both_backends
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_divisions_of_the_extreme_integers(dtype, backend):
    least, greatest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    x = torch.tensor([least, least + 1, -7, -1, 0, 7, greatest], dtype=dtype)[:, None]
    y = torch.tensor([least, -3, 1, 2, greatest], dtype=dtype)

    def forward(x, y):
        return x // y, x.fmod(y), x.div(y, rounding_mode="trunc"), x * y + x

    generate(forward, [x, y], backend)


def test_small_ranges_keep_32_bits():
    def forward(x):
        return F.adaptive_avg_pool1d(x.mT.flatten(1).roll(3, 1), 7).softmax(-1)

    shapes = ({0: Dim("batch"), 1: Dim("seq", min=7)},)
    assert "int64" not in source(generate(forward, [randn(2, 9, 6).float()], dynamic_shapes=shapes))


@both_backends
def test_a_run_that_wraps_around_in_a_narrow_type(backend):
    def forward(x):
        run = torch.arange(x.shape[1], device=x.device)
        signed, unsigned = run.to(torch.int8), run.to(torch.uint8)
        return x + (signed < 0), x + (unsigned >> 7), x + unsigned // 64, x + (unsigned.long() + 128 < 256)

    others = [[torch.zeros(48 if backend == "onnx" else 2, 2048)]]
    shapes = ({0: Dim("rows", min=2, max=64), 1: Dim("n", min=32, max=8192)},)
    generate(forward, [torch.zeros(3, 99)], backend, others=others, dynamic_shapes=shapes)
