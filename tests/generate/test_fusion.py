"""What becomes one kernel, what is written in place, and the corners of the generator's other kernels."""

import math

import pytest
import torch
import torch.nn.functional as F

import kernel_lens as kl
from comparing import Function, assert_matches, dynamic_shapes
from generated import generate, narrow_below, randn, source
from kl_core import DTYPES
from support import both_backends, compile_function, device_of

SHAPES = dynamic_shapes([{0: "batch", 1: "seq"}])


def single(*shape):
    return randn(*shape, dtype=torch.float32)


def residual_and_norm(x):
    total = x + x.flip(0)
    return total, F.layer_norm(total, (24,)) * 2


def rotary(x):
    heads = x.unflatten(-1, (3, 8)).transpose(1, 2)
    return (heads * 2 + torch.cat([-heads[..., 4:], heads[..., :4]], -1)).contiguous()


def quantise(x):
    scale = F.rms_norm(x, (24,)).abs().amax(-1, keepdim=True) / 127
    return scale, (F.rms_norm(x, (24,)) / scale).clamp(-100, 100)


ONE_KERNEL = {
    "residual_and_norm": residual_and_norm,
    "rotary": rotary,
    "quantise": quantise,
    "masked_softmax": lambda x: (x * 0.3).masked_fill(x < -1, -math.inf).softmax(-1).half().float(),
    "across_rows": lambda x: x.log_softmax(1),
    "transpose": lambda x: (x + 1).transpose(1, 2).contiguous(),
    "scan": lambda x: x.abs().cumsum(1).sqrt(),
    "unrelated": lambda x: (x.sin(), x[0].cos(), x[:, 0, 0] > 0),
    "argmax": lambda x: x.sin().argmax(-1),
    "gather": lambda x: x.sin().gather(2, (x[..., :5] > 0).long()) + 1,
}


@both_backends
@pytest.mark.parametrize("name", ONE_KERNEL)
@pytest.mark.slow(keep_every=5)
def test_one_kernel(name, backend):
    others = [[single(1, 1, 24)], [single(3, 130, 24)]]
    dtype = torch.float16 if name == "masked_softmax" else None
    generate(
        ONE_KERNEL[name], [single(2, 10, 24)], backend, kernels=1, others=others, dynamic_shapes=SHAPES, dtype=dtype
    )


@both_backends
@pytest.mark.slow
def test_long_rows_are_folded_in_pieces_or_in_a_loop(backend):
    def forward(x):
        return x.sum(), x.argmax(-1), x.softmax(-1), x.var(-1), x.cumsum(-1), x.T.amin(0)

    shapes = ({1: torch.export.Dim("n", max=50_000)},)
    for example, other in ((40_000, 5), (100, 5000)):
        compiled = generate(forward, [single(2, example)], backend, others=[[single(2, other)]], dynamic_shapes=shapes)
        assert "for start in range" in source(compiled)


@both_backends
@pytest.mark.slow
def test_pools_norms_and_resizing(backend):
    def forward(x):
        pools = (
            F.avg_pool2d(x, 3, 2, 1, True, False),
            F.adaptive_avg_pool2d(x, (3, 2)),
            F.adaptive_max_pool2d(x, 4, True),
        )
        resized = [
            F.interpolate(x, scale_factor=s, mode=m) for s in (2, 1.5) for m in ("nearest", "nearest-exact", "bilinear")
        ]
        exact = F.interpolate(x, size=(5, 1), mode="bilinear", align_corners=True)
        return pools, F.max_pool2d(x, 3, 2, 1, 1, True, True), F.group_norm(x, 2), F.instance_norm(x), resized, exact

    shapes = ({0: torch.export.Dim("batch", max=4), 2: torch.export.Dim("height", min=6, max=40)},)
    generate(forward, [single(2, 6, 10, 7)], backend, others=[[single(3, 6, 13, 7)]], dynamic_shapes=shapes)


@both_backends
def test_many_pieces_are_joined(backend):
    generate(lambda x: torch.cat([x[:, :1] * at if at % 3 else x for at in range(19)], 1), [single(2, 3, 4)], backend)


@both_backends
@pytest.mark.parametrize("name", DTYPES)
@pytest.mark.slow(keep_every=3)
def test_every_type_is_moved_and_converted(name, backend):
    dtype = getattr(torch, name)

    def forward(x, numbers):
        return x.T.contiguous().double(), x[1:, ::2].float() * 2, numbers.to(dtype).double()

    extremes = (
        [460, 470, 57000, 61439, 61440, -1e6, math.inf, math.nan, -0.0, 1e-3] if dtype.is_floating_point else [127] * 10
    )
    numbers = torch.cat([single(30).abs() * 20, torch.tensor(extremes)])
    generate(forward, [(single(3, 5).abs() * 9).to(dtype), numbers], backend, kernels=1)


@both_backends
def test_a_write_into_a_cache_costs_its_part_and_needs_no_copy(backend):
    def forward(cache, new, place):
        cache[0].index_copy_(1, place, new)
        cache[1, :, place] = new * 2
        cache[2, :, :2] += 1
        return cache[:, :, :4].sum()

    inputs = [randn(3, 4, 4096, 8), randn(4, 2, 8), torch.tensor([4000, 1])]
    compiled = generate(forward, inputs, backend, kernels=4)
    assert [update.in_place for update in compiled.bundle.manifest.signature.updates] == [True]
    # The first has two more programs, which check `place`: only for the second write may it count from the end.
    assert [one.variant.grid[0].integer({}) for one in compiled.generated_kernels] == [3, 1, 1, 1]


@both_backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64], ids=str)
def test_scatters_that_add_or_read_their_target(dtype, backend):
    def forward(x, places):
        before = x * 2
        x.index_add_(0, places, torch.ones_like(x[:4]), alpha=2)
        x[1:] = x[:-1] + 1
        x[places[:2]] = x[places[:2].flip(0)]
        return before, x.index_put((places,), x[0], accumulate=True)

    generate(forward, [(single(2000, 3) * 4).round().to(dtype), torch.tensor([1, 1999, 1, 0])], backend)


@both_backends
def test_kernels_with_64_bit_indices(backend, monkeypatch):
    """The limit is lowered, so that small tensors take the variants for huge ones."""
    narrow_below(monkeypatch, 500)
    weight = (randn(24, 24) / 5).to(device_of(backend))

    def forward(x):
        heads = F.linear(x, weight).relu()[:, None]
        mixed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return (
            mixed,
            x.float().cumsum(1),
            x.softmax(1),
            x[:, (x[0, :, 0] > 0).long() - 1],
            F.conv1d(x.mT, weight[..., None], padding=1),
        )

    compiled = generate(
        forward, [randn(1, 3, 24)], backend, others=[[randn(3, 70, 24)]], dynamic_shapes=SHAPES, dtype=torch.float16
    )
    assert all("program_id(0).to(tl.int64)" in one.get_kernel_source() for one in compiled.generated_kernels)


@pytest.mark.gpu
def test_past_two_to_the_31_elements():
    def forward(x):
        return (x.flip(0) + 1)[:, 1:].contiguous(), x.sum(1, dtype=torch.int32), x.argmax()

    shapes = ({0: torch.export.Dim("rows", max=40_000)},)
    compiled = compile_function(
        forward, [torch.zeros(64, 65_536, dtype=torch.int8)], "onnx", dynamic_shapes=shapes, optimize=True
    )
    x = torch.zeros(33_000, 65_536, dtype=torch.int8, device="cuda")
    x[-2, 7], x[1, 9] = 5, 3
    moved, sums, place = compiled(x)
    assert (moved[1, 6].item(), moved[-2, 8].item(), moved[-1].amin().item(), moved[-1].amax().item()) == (6, 4, 1, 1)
    assert (sums[-2].item(), sums.sum().item(), place.item()) == (5, 8, 32_998 * 65_536 + 7)


def test_a_long_chain_is_cut_into_kernels():
    def forward(x):
        for step in range(300):
            x = x * 0.999 + step % 3
        return x

    assert 1 < len(generate(forward, [single(5)]).generated_kernels) < 5


def test_a_files_name_stays_text_in_the_source(tmp_path):
    scope = {"__name__": "odd"}
    exec(compile("def forward(x):\n    return x.sin()", 'a\n    raise 1 # "é\\.py', "exec"), scope)
    compiled = kl.compile(Function(scope["forward"]), single(3), backends=["reference"], optimize=True)
    assert r'# a\n    raise 1 # "\xe9\\.py:2: sin' in source(compiled)
    assert_matches(compiled(single(3)), single(3).sin())


@both_backends
@pytest.mark.parametrize(("copies", "length"), [(3, 200), (16, 16)])
def test_a_repeated_row_is_written_beside_its_sum(copies, length, backend):
    def forward(x):
        repeated = x[:, None].expand(-1, copies, -1).sin()
        return repeated, repeated.sum(-1)

    generate(forward, [single(5, length)], backend, kernels=1)
