"""Quantised weights in any spelling are unpacked inside the product, to the very numbers that eager has."""

import gc
import os
import random

import pytest
import torch
import torch.nn.functional as F

import kernel_lens as kl
from comparing import Function
from generated import generate, operators, randn, source
from kl_trace._generate import prologue
from support import both_backends, compile_function, device_of

COLUMNS, DEPTH = 192, 256
NORMAL_FLOATS = torch.distributions.Normal(0, 0.5).icdf(torch.linspace(0.03, 0.97, 16))
FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture(autouse=True)
def _by_rule(monkeypatch):
    monkeypatch.setenv("KERNEL_LENS_TUNE", "0")


class Weights:
    """Makes the tensors of a quantised matrix, and counts their bytes."""

    def __init__(self, backend, dtype, columns=COLUMNS, depth=DEPTH):
        self.device, self.dtype, self.columns, self.depth = device_of(backend), dtype, columns, depth
        self.bytes = 0

    def keep(self, tensor):
        self.bytes += tensor.nbytes
        return tensor.to(self.device)

    def bits(self, *shape, dtype=torch.uint8):
        limits = torch.iinfo(dtype)
        return self.keep(torch.randint(limits.min, limits.max + 1, shape).to(dtype))

    def scales(self, *shape, dtype=None):
        return self.keep((torch.rand(shape) / 50 + 0.001).to(dtype or self.dtype))


def by_groups(matrix, scales):
    return (matrix.unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)


def stacked_nibbles(w):
    packed, scales = w.bits(w.columns, w.depth // 2), w.scales(w.columns, w.depth // 64)
    return lambda: by_groups(torch.stack([packed & 15, packed >> 4], -1).flatten(1).to(w.dtype) - 8, scales)


def halves_of_a_row(w):
    packed, scales = w.bits(w.columns, w.depth // 2), w.scales(w.columns, w.depth // 32)
    return lambda: by_groups(torch.cat([(packed // 16).to(w.dtype), (packed % 16).to(w.dtype)], 1) - 7.5, scales)


def written_in_turn(w):
    packed, scales = w.bits(w.columns, w.depth // 2, dtype=torch.int8), w.scales(w.columns, 1)

    def weight():
        signed = packed.new_empty(w.columns, w.depth)
        signed[:, ::2] = packed << 4 >> 4
        signed[:, 1::2] = packed >> 4
        return signed * scales

    return weight


def _gptq(w, groups):
    words, zeros = (
        w.bits(*shape, dtype=torch.int32) for shape in ((w.depth // 8, w.columns), (w.depth // 64, w.columns // 8))
    )
    scales, shifts, groups = w.scales(w.depth // 64, w.columns), w.keep(torch.arange(0, 32, 4).int()), w.keep(groups)

    def weight():
        codes = (words[:, None] >> shifts[:, None]).to(torch.int8).bitwise_and(15).flatten(0, 1)
        offsets = ((zeros[..., None] >> shifts).to(torch.int8) & 15).flatten(1) + 1
        return (scales[groups] * (codes - offsets[groups])).T

    return weight


def gptq(w):
    return _gptq(w, torch.arange(w.depth) // 64)


def gptq_in_activation_order(w):
    return _gptq(w, torch.randperm(w.depth) // 64)


def awq(w):
    words, zeros = (w.bits(rows, w.columns // 8, dtype=torch.int32) for rows in (w.depth, w.depth // 64))
    scales, shifts = w.scales(w.depth // 64, w.columns), w.keep(torch.tensor([0, 4, 1, 5, 2, 6, 3, 7]).int() * 4)

    def weight():
        codes, offsets = ((packed[..., None] >> shifts).flatten(1) & 15 for packed in (words, zeros))
        return ((codes - offsets.repeat_interleave(64, 0)) * scales.repeat_interleave(64, 0)).T

    return weight


def looked_up(w):
    packed, table = w.bits(w.columns, w.depth // 2), w.keep(NORMAL_FLOATS)
    scales = w.scales(w.columns, w.depth // 64, dtype=torch.float32)

    def weight():
        pairs = table[(packed >> 4).long()], table[(packed & 15).long()]
        return by_groups(torch.stack(pairs, -1).flatten(1), scales).to(w.dtype)

    return weight


def float4_with_powers_of_two(w):
    packed, table = w.bits(w.columns, w.depth // 2), w.keep(FLOAT4.to(w.dtype))
    exponents = w.keep(torch.randint(118, 127, (w.columns, w.depth // 32), dtype=torch.uint8))

    def weight():
        codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1)
        return by_groups(table[codes.long()], exponents.view(torch.float8_e8m0fnu).to(w.dtype))

    return weight


def two_bits_in_words(w):
    words, scale = w.bits(w.columns, w.depth // 16, dtype=torch.int32), w.scales(1)

    def weight():
        packed = words.view(torch.uint8)
        return (torch.stack([packed >> shift & 3 for shift in (0, 2, 4, 6)], -1).flatten(1).to(w.dtype) - 1) * scale

    return weight


def int8(w):
    codes, scales = w.bits(w.columns, w.depth, dtype=torch.int8), w.scales(w.columns, 1)
    return lambda: codes.to(w.dtype) * scales


def uint8_with_zero_points(w):
    codes, zeros, scales = w.bits(w.columns, w.depth), w.bits(w.columns, 1), w.scales(w.columns, 1)
    return lambda: (codes.to(w.dtype) - zeros.to(w.dtype)) * scales


def _float8(w, dtype):
    values = torch.randint(0, 256, (w.columns, w.depth), dtype=torch.uint8).view(dtype).float()
    return w.keep(values.nan_to_num(0, 0, 0).clamp(-448, 448).to(dtype))


def float8_in_blocks(w):
    values, scales = _float8(w, torch.float8_e4m3fn), w.scales(w.columns // 64, w.depth // 64, dtype=torch.float32)
    return lambda: by_groups(values.float(), scales.repeat_interleave(64, 0) / 10).to(w.dtype)


def float8_e5m2(w):
    values = _float8(w, torch.float8_e5m2)
    return lambda: values.to(w.dtype) / 1024


SPELLINGS = [
    stacked_nibbles,
    halves_of_a_row,
    written_in_turn,
    gptq,
    gptq_in_activation_order,
    awq,
    looked_up,
    float4_with_powers_of_two,
    two_bits_in_words,
    int8,
    uint8_with_zero_points,
    float8_in_blocks,
    float8_e5m2,
]


def stored_bytes(compiled):
    """The bytes of the weights. Small ones are inside the graph, and each of the others starts on a page."""
    return sum(file.stat().st_size for file in compiled.path.glob("weights.bin"))


@both_backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.slow(keep_every=4)
def test_each_spelling_gives_eagers_weights_and_stays_small(spelling, dtype, backend):
    weights = Weights(backend, dtype)
    weight = spelling(weights)
    identity = torch.eye(DEPTH, dtype=dtype)
    compiled = generate(lambda x: F.linear(x, weight()), [identity], backend, kernels=1)
    found = compiled.run((identity.to(weights.device),), backend=backend)
    assert torch.equal(found, weight().T)
    assert stored_bytes(compiled) <= weights.bytes + 16384
    assert ("flipped" in source(compiled)) == (spelling is not float8_e5m2)


@both_backends
@pytest.mark.parametrize(
    "spelling, dtype",
    [(stacked_nibbles, torch.bfloat16), (int8, torch.float32), (float4_with_powers_of_two, torch.bfloat16)],
)
@pytest.mark.slow(keep_every=3)
def test_no_count_of_rows_writes_the_weight(spelling, dtype, backend):
    weight, bias = spelling(Weights(backend, dtype, 200, 192)), randn(200, dtype=dtype).to(device_of(backend))
    first, *others = ([randn(rows, 192, dtype=dtype)] for rows in (5, 1, 9, 65, 300))
    shapes = ({0: torch.export.Dim("rows", max=300)},)
    generate(
        lambda x: F.linear(x, weight(), bias).relu(), first, backend, others=others, kernels=1, dynamic_shapes=shapes
    )


@both_backends
@pytest.mark.parametrize("rows", [1, 7])
def test_layers_with_few_rows_share_a_launch_and_split_their_depth(rows, backend):
    layers = [stacked_nibbles(Weights(backend, torch.bfloat16, columns, 1024)) for columns in (128, 64)]
    x = randn(rows, 1024, dtype=torch.bfloat16)
    compiled = generate(lambda x: torch.cat([F.linear(x, weight()) for weight in layers], 1), [x], backend, kernels=2)
    assert "batch" in source(compiled)


@both_backends
def test_a_depth_that_cannot_be_repacked(backend):
    weights = Weights(backend, torch.float16, 300, 100)
    codes, scales = weights.bits(300, 100, dtype=torch.int8), weights.scales(300, 100 // 20)
    # The scales past the depth are read as 0, and a quotient of those would be NaN.
    generate(lambda x: F.linear(x, by_groups(codes.half(), 1e-3 / scales)), [randn(19, 100)], backend, kernels=1)


@both_backends
@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_takes_a_prologue(groups, backend):
    weights = Weights(backend, torch.float16, 64, 9 * 64 // groups)
    weight = int8(weights)

    def forward(x):
        return F.conv2d(x, weight().view(64, -1, 3, 3), padding=1, groups=groups)

    x = randn(2, 64, 9, 7).contiguous(memory_format=torch.channels_last)
    compiled = generate(forward, [x], backend)
    assert len(compiled.generated_kernels) == 1
    assert stored_bytes(compiled) <= weights.bytes + 8192


@both_backends
def test_experts_take_a_prologue(backend):
    weights = Weights(backend, torch.bfloat16, 3 * 64, 256)
    weight = stacked_nibbles(weights)
    inputs = [randn(20, 256, dtype=torch.bfloat16), torch.tensor([7, 7, 20], dtype=torch.int32)]
    compiled = generate(lambda x, ends: F.grouped_mm(x, weight().view(3, 64, 256).mT, offs=ends), inputs, backend)
    assert operators(compiled)["launch"] == 1


def test_a_weight_of_which_one_nibble_could_be_folded_is_stored_once():
    packed = torch.randint(0, 256, (256, 256), dtype=torch.uint8)
    compiled = generate(lambda x: x + torch.stack([packed & 15, packed >> 4]), [randn(256)])
    assert stored_bytes(compiled) == packed.nbytes


@pytest.mark.parametrize("view", [(slice(1, None, 3), slice(2, 300, 2)), (5, slice(None)), (slice(7, 9), 11)], ids=str)
def test_a_part_of_a_weight_is_overwritten(view):
    codes = torch.randint(0, 256, (64, 512), dtype=torch.uint8)

    def forward(x):
        wide = codes.float()
        wide[view] = -codes.flip(0)[view].float()
        return x + wide

    generate(forward, [randn(512, dtype=torch.float32)], kernels=1)


def test_unpacking_a_weight_keeps_none_of_its_steps(monkeypatch):
    """They are many times the weight's size, so they must not wait for the collector."""
    evaluate, left = prologue.evaluate, []

    def watched(*arguments):
        gc.collect()
        result = evaluate(*arguments)
        left.append(gc.collect())
        return result

    monkeypatch.setattr(prologue, "evaluate", watched)
    weight = gptq(Weights("reference", torch.float16))
    gc.freeze()  # The collections then visit only new objects.
    try:
        compile_function(lambda x: F.linear(x, weight()), [randn(3, DEPTH)])
    finally:
        gc.unfreeze()
    assert set(left) == {0}


def test_a_quantised_model_with_no_launch_gets_kernels_by_default():
    weight = gptq(Weights("reference", torch.float16))
    assert "flipped" in source(compile_function(lambda x: F.linear(x, weight()), [randn(3, DEPTH)]))


class CastForEachCall(torch.nn.Linear):
    def forward(self, x, changes=False):
        stored = self.weight.dtype
        self.to(x.device).to(dtype=x.dtype, non_blocking=False)
        if changes:
            self.weight.mul_(2)
        result = super().forward(x)
        self.to(dtype=stored)
        return result


@both_backends
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_layer_that_widens_itself_for_each_call(dynamic, backend):
    layer = CastForEachCall(DEPTH, COLUMNS).to(device_of(backend), torch.float8_e4m3fn)
    weight = layer.weight
    first, other = ([randn(rows, DEPTH, dtype=torch.bfloat16)] for rows in (5, 37))
    options = {"others": [other], "dynamic_shapes": ({0: torch.export.Dim("rows", max=40)},)} if dynamic else {}
    compiled = generate(layer, first, backend, kernels=1, **options)
    assert layer.weight is weight and weight.dtype == torch.float8_e4m3fn
    storage = weight.untyped_storage()
    compiled.verify(Function(layer), first[0].to(weight.device), across_range=False)
    assert weight.data_ptr() == storage.data_ptr(), "The check's runs of the module must not move its weights."
    assert not compiled.bundle.manifest.signature.states and stored_bytes(compiled) <= weight.nbytes + 4096


@pytest.mark.parametrize("stored, changes", [(torch.float32, False), (torch.float8_e4m3fn, True)])
def test_a_cast_that_changes_the_weights_is_refused(stored, changes):
    layer = CastForEachCall(8, 8).to(stored)
    with pytest.raises(kl.TraceError, match="converts a module's weights in a way that changes them"):
        compile_function(lambda x: layer(x, changes), [randn(2, 8)])


def test_a_buffer_may_be_narrowed_in_forward():
    holder = torch.nn.Module()
    holder.register_buffer("window", torch.hann_window(8))
    module = Function(lambda x: x * holder.to(x.dtype).window)
    module.holder = holder
    x = randn(2, 8)
    assert torch.equal(kl.compile(module, (x,), backends=["reference"])(x), x * torch.hann_window(8).half())
    assert holder.window.dtype == torch.float32


def random_weight(seed):
    """Codes of some width, and then random steps with constants, zero points and scales, in random types."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = rng.choice([torch.float16, torch.bfloat16])
    bits = rng.choice([2, 4, 8])
    packed = torch.randint(-128, 128, (128 * bits, 128)).to(rng.choice([torch.int8, torch.uint8]))[:, : 16 * bits]
    types = [torch.int8, torch.uint8, torch.int32, torch.float16, torch.bfloat16, torch.float32]
    steps = []
    for _ in range(rng.randint(1, 4)):
        kind = rng.choice(types)
        zeros = torch.randint(-9, rng.choice([9, 127]), (len(packed), rng.choice([1, 4]))).to(kind)
        scales = (torch.rand(len(packed), 4) + 0.5).to(kind if kind.is_floating_point else dtype)
        other = rng.choice([rng.choice([1, 8, 100, 127]), zeros, scales])
        steps.append((kind, rng.choice([torch.add, torch.sub, torch.mul]), other))

    def weight():
        fields = [packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)] if bits < 8 else [packed]
        value = torch.stack(fields, -1).flatten(1)
        for kind, operation, other in steps:
            if kind.is_floating_point or not value.is_floating_point():
                value = value.to(kind)
            spread = other.repeat_interleave(128 // other.shape[1], 1) if torch.is_tensor(other) else other
            value = operation(value, spread)
        return value.to(dtype)

    return weight


@pytest.mark.parametrize("seed", range(int(os.environ.get("KL_TEST_SEEDS", 6))))
def test_random_arithmetic_on_codes_is_eagers(seed):
    weight = random_weight(seed)
    identity = torch.eye(128, dtype=weight().dtype)
    compiled = compile_function(lambda x: F.linear(x, weight()), [identity], optimize=True)
    torch.testing.assert_close(compiled(identity), F.linear(identity, weight()), rtol=0, atol=0, equal_nan=True)
    assert "flipped" in source(compiled)
