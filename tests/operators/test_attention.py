"""The attention kernel, against attention spelled out in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

import kernel_lens as kl
from comparing import assert_matches
from generated import force, generate, operators, randn
from kl_trace._generate.templates.attention import Attention
from kl_trace._generate.templates.base import TileConfig
from support import both_backends, compile_function, device_of

attend = F.scaled_dot_product_attention


def exact(q, k, v, mask=None, is_causal=False, scale=None, enable_gqa=False):
    k, v = (t.double().repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
    scores = q.double() @ k.mT * (scale or q.shape[-1] ** -0.5)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return (scores.softmax(-1).masked_fill(scores.amax(-1, True) == -math.inf, 0) @ v).to(q.dtype)


def compare(forward, inputs, backend, others=(), **options):
    """`forward` takes an attention function first. PyTorch's own kernels differ on rows that see no key."""
    compiled = compile_function(
        lambda *xs: forward(attend, *xs), inputs, backend, optimize=True, validate=False, **options
    )
    for each in (inputs, *others):
        each = [tensor.to(device_of(backend)) for tensor in each]
        assert_matches(compiled(*each), forward(exact, *each))
    assert "Softmax" not in operators(compiled) and "MatMul" not in operators(compiled)
    return compiled


def operands(queries, keys, size=16, heads=2, shared=2, batch=1, dtype=torch.float16):
    q, k = randn(batch, queries, heads, size, dtype=dtype), randn(batch, shared, keys, size, dtype=dtype)
    return [q.transpose(1, 2).contiguous(), k, k.flip(2, 3) + 0.5]


def positions(q, k):
    return torch.arange(q.shape[-2], device=q.device)[:, None], torch.arange(k.shape[-2], device=q.device)


MASKS = {
    "causal": lambda i, j: j <= i,
    "window": lambda i, j: (j <= i + 20) & (j > i - 70),
    "holes": lambda i, j: (i + j) % 3 > 0,
    "blind_rows": lambda i, j: (j < i - 5) & (i % 7 > 0),
    "keys_only": lambda i, j: (j >= 70)[None],
    "bias": lambda i, j: ((i - j).abs() / -16).half(),
    "minus_infinity": lambda i, j: torch.where(j < i, 0, -math.inf).half(),
}


@both_backends
@pytest.mark.parametrize("name", MASKS)
@pytest.mark.slow(keep_every=4)
def test_masks(name, backend):
    def forward(attention, q, k, v):
        return attention(q, k, v, MASKS[name](*positions(q, k)))

    shapes = [{2: torch.export.Dim(name, max=300)} for name in ("queries", "keys", "keys")]
    compare(forward, operands(150, 200), backend, [operands(3, 131), operands(65, 71)], dynamic_shapes=shapes)


@both_backends
def test_the_lowest_float_hides_a_key_unless_it_hides_all(backend):
    mask = torch.where(torch.arange(140) < torch.tensor([[0], [1], [139]]).repeat(7, 1), 0, torch.finfo().min)
    compare(lambda attention, *xs: attention(*xs), [*operands(21, 140, dtype=torch.float32), mask], backend)


@both_backends
@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        (1, torch.float16),
        (24, torch.bfloat16),
        (80, torch.float32),
        (256, torch.float16),
        (256, torch.float32),
        (512, torch.bfloat16),
        (300, torch.float16),
    ],
)
@pytest.mark.slow(keep_every=3)
def test_head_sizes_and_types(size, dtype, backend):
    def forward(attention, q, k, v):
        return attention(q, k, v, is_causal=True), attention(q[:, :, :1], k, v[..., : size // 2 + 1], scale=-0.1)

    compare(forward, operands(37, 45, size, dtype=dtype), backend)


@both_backends
@pytest.mark.parametrize("repeated", [False, True])
def test_grouped_heads_read_their_keys_where_they_lie(repeated, backend):
    def forward(attention, q, k, v):
        if repeated:
            k, v = (t[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for t in (k, v))
        return attention(q, k, v, is_causal=True, enable_gqa=not repeated).transpose(1, 2).flatten(2)

    compiled = compare(forward, operands(33, 33, heads=6, batch=2), backend)
    (kernel,) = compiled.generated_kernels
    assert "% 3" in kernel.get_kernel_source()


@both_backends
def test_few_queries_split_the_keys(backend):
    def forward(attention, q, k, v, length):
        return attention(q, k, v, positions(q, k)[1] < length, enable_gqa=True)

    inputs = operands(1, 600, heads=8, batch=2)
    lengths = [[*inputs, torch.tensor(pair).view(2, 1, 1, 1)] for pair in ((600, 301), (1, 0), (64, 65))]
    compiled = compare(forward, lengths[0], backend, lengths[1:])
    splits, merge = compiled.generated_kernels[-2:]
    assert "tl.dot" in splits.get_kernel_source() and splits.variant.grid[0].integer({}) == 2 * 2 * 4
    assert merge.spec.outputs[0].dtype == "float16"


@both_backends
@pytest.mark.parametrize("size", [64, 80, 128])
@pytest.mark.slow(keep_every=3)
def test_a_step_gathers_its_keys_with_one_warp(size, backend):
    def forward(attention, q, keys, values, slots, length):
        k, v = (
            F.embedding(slots.clamp(0, 699), pool).unflatten(2, (2, size)).transpose(1, 2) for pool in (keys, values)
        )
        return attention(q, k, v, positions(q, k)[1] < length, enable_gqa=True)

    inputs = [randn(2, 8, 1, size), randn(700, 2 * size), randn(700, 2 * size).flip(0), torch.randint(700, (2, 300))]
    lengths = [[*inputs, torch.tensor(pair).view(2, 1, 1, 1)] for pair in ((300, 131), (1, 33))]
    compiled = compare(forward, lengths[0], backend, lengths[1:])
    (step,) = (kernel for kernel in compiled.generated_kernels if "tl.dot" in kernel.get_kernel_source())
    assert step.variant.binary.threads == 32


@both_backends
@pytest.mark.parametrize("queries", [1, 128])
def test_blocks_that_the_mask_hides_are_not_read(queries, backend):
    """A NaN among the values spreads even from a key of no weight, if its block is read."""
    q, k, v = operands(queries, 512)
    mask, poisoned = ((torch.arange(512) >= 128) & (torch.arange(512) < 250))[None], v.clone()
    poisoned[:, :, :128] = poisoned[:, :, 256:] = math.nan
    compiled = compile_function(attend, [q, k, v, mask], backend, optimize=True)
    result = compiled(*(tensor.to(device_of(backend)) for tensor in (q, k, poisoned, mask)))
    assert_matches(result.cpu(), exact(q, k, v, mask))


def test_layers_share_the_ranges_of_their_mask_until_it_changes():
    def forward(attention, q, k, v, mask):
        mask = mask.clone()
        q = attention(attention(q, k, v, mask), k, v, mask)
        mask[..., 3:] = False
        return attention(q, k, v, mask)

    compiled = compare(forward, [*operands(20, 20), randn(1, 1, 20, 20) > -1], "reference")
    assert (
        sum(
            "tl.dot" not in kernel.get_kernel_source() and "tl.min" in kernel.get_kernel_source()
            for kernel in compiled.generated_kernels
        )
        == 2
    )


@both_backends
@pytest.mark.parametrize(
    "config", [TileConfig(4, (64, 32), 2), TileConfig(8, (128, 128), 2), TileConfig(4, (16, 16), 1)], ids=str
)
@pytest.mark.slow(keep_every=3)
def test_each_config(config, backend, monkeypatch):
    force(monkeypatch, Attention, config)
    compare(
        lambda attention, q, k, v: attention(q, k, v, MASKS["window"](*positions(q, k))), operands(200, 200), backend
    )


@both_backends
def test_other_ranks_and_broadcast_batches(backend):
    def forward(attention, q, k, v):
        return attention(q[0], k[0], v[0]), attention(q[None], k[None, :1], v[None, :1], scale=1 / q.shape[2])

    shapes = [{2: torch.export.Dim("seq", max=40)}] * 3
    compare(forward, operands(9, 9, batch=3), backend, [operands(20, 20, batch=3)], dynamic_shapes=shapes)


def test_what_the_kernel_does_not_take_is_spelled_out():
    generate(attend, operands(5, 5, 300, dtype=torch.float32))
    generate(attend, operands(5, 5, dtype=torch.float64))


def test_operands_that_do_not_fit_are_refused():
    q, k, v = operands(5, 7)
    with pytest.raises(kl.TraceError, match="do not fit"):
        compile_function(attend, [q, k, v[:, :, :6]], optimize=True)


@both_backends
@pytest.mark.parametrize("queries", [3, 80])
@pytest.mark.parametrize("masked", [False, True])
def test_scores_that_are_large_and_finite(masked, queries, backend):
    """One key then has all the weight. Whole numbers keep the scores exact, so that it is the same one everywhere."""

    def forward(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, bias if masked else None, scale=0.11)

    q, k, v = ((randn(1, 2, length, 32) * 9).round().bfloat16() for length in (queries, 272, 272))
    k[..., 0], q[..., 0] = torch.arange(272) / 1024, 1
    v, bias = v.flip(2), torch.zeros(queries, 272, dtype=torch.bfloat16)
    compiled = compile_function(forward, [q / 9, k / 9, v, bias], backend, optimize=True)
    for gain in (2.0**4, 2.0**8, 2.0**15, 2.0**50):
        result = compiled(*(tensor.to(device_of(backend)) for tensor in (q * gain, k * gain, v, bias)))
        expected = (q.double() @ k.double().mT * gain**2 * 0.11).softmax(-1) @ v.double()
        assert_matches(result.cpu(), expected.bfloat16())


@both_backends
@pytest.mark.parametrize(("size", "keys", "blocks"), [(40, 100, (64, 32, 1)), (512, 64, (64, 32))])
def test_tma_reads_no_key_of_another_head(size, keys, blocks, backend, monkeypatch):
    force(monkeypatch, Attention, TileConfig(4, blocks, 2, tma=True))

    def forward(attention, packed, apart):
        q, k, v = packed.permute(2, 0, 3, 1, 4)
        return attention(q, k, v, is_causal=True), attention(q[:, :, :20], apart, apart)

    packed, apart = randn(2, keys, 3, 2, size), randn(2, 2, keys, size)
    spoilt = [packed.clone(), apart.clone()]
    spoilt[0][1] = spoilt[1][:, 1] = math.nan
    shapes = [{axis: torch.export.Dim("keys", min=21, max=200)} for axis in (1, 2)]
    compiled = compare(forward, [packed, apart], backend, [spoilt], dynamic_shapes=shapes)
    assert all("tiles0.load" in kernel.get_kernel_source() for kernel in compiled.generated_kernels)


@both_backends
@pytest.mark.parametrize("side", [8, 9])
def test_a_bias_of_one_layer_is_computed_in_the_kernel(side, backend):
    def forward(attention, q, k, v, down, across):
        return attention(q, k, v, (down[..., None] + across[..., None, :]).flatten(-2))

    down, across = randn(1, 2, 40, 16), randn(1, 2, 40, side)
    down[:, :, 3] = across[:, :, :, 1] = -math.inf
    compiled = compare(forward, [*operands(40, 16 * side), down, across], backend)
    assert len(compiled.generated_kernels) == 1
