"""Grouped products, and the counting that routes tokens to them."""

import math

import pytest
import torch

import kernel_lens as kl
from comparing import Function, assert_matches
from generated import force, generate, operators, randn, source
from kl_trace._generate.templates.base import TileConfig
from kl_trace._generate.templates.grouped_matmul import GroupedProduct
from support import both_backends, compile_function, device_of

ROWS = ({0: torch.export.Dim("rows", min=1, max=2000)}, None)


def offsets(*counts):
    return torch.tensor(counts).cumsum(0, dtype=torch.int32)


def by_group(x, weights, ends):
    """Rows past the last group give 0."""
    groups = torch.bucketize(torch.arange(len(x)), ends.cpu(), right=True)
    padded = torch.cat([weights.cpu(), torch.zeros_like(weights[:1].cpu())]).double()
    return (x.cpu().double()[:, None] @ padded[groups])[:, 0].to(x.dtype)


@both_backends
@pytest.mark.parametrize(
    ("config", "dtype"),
    [(TileConfig(4, (16, 32, 64), 2), torch.float32), (TileConfig(4, (64, 16, 32), 3), torch.bfloat16)],
    ids=str,
)
@pytest.mark.slow(keep_every=2)
def test_groups_of_any_size_in_both_layouts(config, dtype, backend, monkeypatch):
    force(monkeypatch, GroupedProduct, config)
    up, down = ((randn(4, 40, 72, dtype=dtype) / n).to(device_of(backend)) for n in (8, 7))

    def forward(x, ends, product=torch._grouped_mm):
        return product(product(x, up.mT, ends).relu(), down, ends) + x

    compiled = compile_function(forward, [randn(9, 72, dtype=dtype), offsets(2, 3, 0, 4)], backend, dynamic_shapes=ROWS)
    assert operators(compiled)["launch"] == 2
    for rows, counts in (
        (9, (2, 3, 0, 4)),
        (1, (0, 0, 0, 1)),
        (150, (65, 0, 64, 1)),
        (20, (0,) * 4),
        (33, (33, 0, 0, 0)),
    ):
        x, ends = randn(rows, 72, dtype=dtype), offsets(*counts)
        found = compiled(x.to(device_of(backend)), ends.to(device_of(backend)))
        assert_matches(found.cpu(), forward(x, ends, by_group))


@both_backends
def test_the_matrix_of_an_empty_group_does_not_matter(backend):
    weights = randn(3, 16, 24).to(device_of(backend))
    weights[2] = math.nan
    inputs = [randn(5, 16), offsets(4, 1, 0)]
    compiled = generate(lambda x, ends: torch._grouped_mm(x, weights, ends), inputs, backend, kernels=1)
    assert "row_stop" in source(compiled)


@pytest.mark.parametrize("counts", [(3, -1, 2), (-1, 2, 2), (2, 2, 2)], ids=str)
def test_offsets_that_do_not_fit_are_an_error(counts):
    weights = randn(3, 16, 8)
    compiled = compile_function(lambda x, ends: torch._grouped_mm(x, weights, ends), [randn(5, 16), offsets(1, 2, 2)])
    with pytest.raises(kl.RunError, match=r"offsets of grouped_mm at .*test_experts\.py:\d+.*at most 5"):
        compiled(randn(5, 16), offsets(*counts))


def test_other_forms():
    weights = randn(3, 16, 16)
    generate(lambda x: torch._grouped_mm(x, weights), [randn(3, 5, 16)])
    with pytest.raises(kl.TraceError, match="divide the columns or the depth"):
        compile_function(lambda x, ends: torch._grouped_mm(weights, x, ends), [randn(16, 24), offsets(8, 8, 8)])


@both_backends
def test_histograms_and_modes(backend):
    def forward(x):
        finite = x.nan_to_num(0, 1, -1)
        return (
            x.histc(7, -1, 2.5),
            x.histc(600, -2, 2),
            finite.histc(5),
            (finite * 0).histc(4),
            finite.round().mode()[0],
        )

    x = (randn(3, 50, dtype=torch.float32) * 4).round() / 2
    x[0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    generate(forward, [x], backend)


def test_the_check_passes_over_rows_past_the_last_group():
    """PyTorch leaves them uninitialised."""
    weights = randn(4, 40, 72, dtype=torch.float32)

    def forward(x, ends):
        torch.full((len(x), 72), 7.0)  # Freed memory is not zero.
        return torch._grouped_mm(x, weights, ends)

    inputs = randn(30, 40, dtype=torch.float32), offsets(2, 3, 0, 4)
    compiled = compile_function(forward, inputs)
    assert compiled.verify(Function(forward), inputs).ok
    assert not compiled.verify(Function(lambda x, ends: forward(x, ends + 1)), inputs, check=False).ok
