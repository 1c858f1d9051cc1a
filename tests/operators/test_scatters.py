"""Scatters in which many indices are equal, and bags of embeddings."""

import math

import pytest
import torch
from torch.nn import functional as F

import kernel_lens as kl
from comparing import assert_matches
from generated import generate, randn, source
from kl_trace._operators import scatters
from support import both_backends, compile_function, device_of


def test_a_histogram_in_bfloat16_counts_past_256():
    """An atomic on a single 16-bit number is a loop that retries, so the terms are added in float32."""

    def count(places):
        ones = torch.ones_like(places, dtype=torch.bfloat16)
        return ones.new_zeros(3).scatter_add(0, places, ones)

    places = torch.arange(1024) % 2
    assert compile_function(count, [places], optimize=True)(places).tolist() == [512, 512, 0]


@both_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
@pytest.mark.slow(keep_every=2)
def test_sums_that_are_spread_over_copies(dtype, backend, monkeypatch):
    def forward(x, places, terms):
        x[1:].index_put_((places,), terms, accumulate=True)
        return x.index_add(0, places, terms, alpha=2), x[:, 0].scatter_add(0, places, terms[:, 1])

    def inputs(count):
        x, terms = (randn(rows, 3, dtype=torch.float32).mul(4).round().to(dtype) for rows in (4, count))
        if dtype.is_floating_point:
            terms[0, 0], terms[1, 1] = math.nan, math.inf
        return x, torch.arange(count) % 5 // 2, terms

    monkeypatch.setattr(scatters, "_MANY_TERMS", 100)
    terms = {0: torch.export.Dim("terms", min=2, max=400)}
    compiled = generate(forward, inputs(300), backend, others=[inputs(7)], dynamic_shapes=[None, terms, terms])
    assert source(compiled).count("% 4") >= 3


@both_backends
def test_a_product_keeps_signs_zeros_and_whole_numbers(backend):
    def forward(x, places, factors):
        return x.scatter_reduce(0, places, factors, "prod")

    groups = [[3, -7, 11], [-2, -0.5], [-0.0, 5], [0, math.inf], [-math.inf, 2], [math.nan], [1e30, 1e-30], []]
    places = torch.tensor([at for at, group in enumerate(groups) for _ in group])
    inputs = torch.full((len(groups),), 3.0), places, torch.tensor([factor for group in groups for factor in group])
    found = generate(forward, inputs, backend)(*(tensor.to(device_of(backend)) for tensor in inputs))
    assert found[:2].tolist() == [-693, 3]
    assert found[2].signbit()


@both_backends
@pytest.mark.parametrize("mode", ["max", "sum", "mean"])
@pytest.mark.slow(keep_every=3)
def test_bags_of_any_length(mode, backend):
    def forward(table, picks, offsets, weights):
        weights = weights if mode == "sum" else None
        padded = F.embedding_bag(picks, table, offsets, mode=mode, per_sample_weights=weights, padding_idx=-1)
        return padded, F.embedding_bag(picks, table, offsets, mode=mode)

    def inputs(*offsets):
        table = randn(7, 130, dtype=torch.float32)
        table[0, 0], table[2, 1], table[3, 2], table[6, 3] = math.nan, math.nan, -math.inf, math.nan
        length = offsets[-1] + 2
        return table, (torch.arange(length) + 6) % 7, torch.tensor(offsets), randn(length, dtype=torch.float32)

    picks, bags = ({0: torch.export.Dim(name, min=1, max=99)} for name in ("picks", "bags"))
    others = [inputs(0, 0, 1, 1, 45), inputs(0)]
    compiled = generate(forward, inputs(0, 3, 7), backend, others=others, dynamic_shapes=[None, picks, bags, picks])
    assert "atomic" not in source(compiled)


@both_backends
def test_bags_of_one_length(backend):
    def forward(table, picks):
        return F.embedding_bag(picks, table).relu()

    generate(forward, (randn(9, 24), torch.arange(15, dtype=torch.int32).view(5, 3) % 9), backend, kernels=2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_real_sizes(dtype):
    def forward(table, picks, offsets, terms):
        counts = terms.new_zeros(1000).scatter_add(0, picks, terms[:, 0])
        segments = terms.new_zeros(50, 64).index_add(0, picks // 20, terms)
        return F.embedding_bag(picks, table, offsets, mode="sum"), counts, segments

    table, terms = (torch.randint(-1, 2, (rows, 64)).to("cuda", dtype) for rows in (1000, 200_000))
    offsets = torch.randint(200_000, (3000,)).sort().values.index_fill(0, torch.tensor(0), 0)
    inputs = table, torch.randint(1000, (200_000,)).cuda(), offsets.cuda(), terms
    assert_matches(compile_function(forward, inputs, "onnx", optimize=True)(*inputs), forward(*inputs))


SUMS = {
    "index_add": lambda x, places: x.index_add(0, places, x),
    "index_put": lambda x, places: x.index_put((places,), x, accumulate=True),
    "scatter_add": lambda x, places: x.scatter_add(0, places, x),
}


@both_backends
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool], ids=str)
def test_sums_of_integers_become_kernels_by_default(dtype, backend):
    """As floats, the bits of a negative number are a NaN. The narrow types wrap around."""
    x, places = torch.tensor([-3, 30_000, 0, 200, -1, 9000, 0]).to(dtype), torch.tensor([3, 1, 6, 3, 0, 1, 2])
    for function in SUMS.values():
        compiled = compile_function(function, [x, places], backend)
        assert "atomic_add" in source(compiled)
        found = compiled.run((x.to(device_of(backend)), places.to(device_of(backend))), backend=backend)
        assert torch.equal(found.cpu(), function(x, places))


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.int32) for name in SUMS), ("index_add", torch.float64)], ids=str
)
def test_a_plain_graph_has_no_sum_that_the_gpus_runtime_lacks(name, dtype):
    with pytest.raises(kl.TraceError, match="whose ONNX form cannot add"):
        compile_function(SUMS[name], [torch.ones(4, dtype=dtype), torch.arange(4) // 2], optimize=False)
