"""Scans of rows that take several blocks, or that several programs share."""

import math

import pytest
import torch

from generated import generate, narrow_below, randn
from kl_trace._generate.templates import scan
from support import both_backends


@pytest.fixture
def small_tiles(monkeypatch):
    """Rows of a few hundred elements are cut into shares as long ones are."""
    monkeypatch.setattr(scan, "_TILE", 16)
    monkeypatch.setattr(scan, "_ACROSS", 4)


def numbers(*shape):
    return randn(*shape, dtype=torch.float32)


@both_backends
@pytest.mark.parametrize(("length", "kernels"), [(60, 1), (203, 2), (403, 3)])
def test_a_long_row_is_shared_and_keeps_its_epilogue(length, kernels, backend, small_tiles):
    generate(lambda x: x.cumsum(1) * 3 + x, [(numbers(2, length) * 99).long()], backend, kernels=kernels)


@both_backends
def test_shares_along_a_leading_axis(backend, small_tiles):
    x = numbers(2, 45, 3)
    x[0, 20, 0], x[1, 7, 1], x[1, 30, 1] = math.nan, math.inf, -math.inf
    generate(lambda x: x.cumsum(1), [x], backend, kernels=3)


@both_backends
def test_a_product_multiplies_only_neighbours(backend, small_tiles):
    generate(lambda x: x.cumprod(0), [torch.tensor([2.0**100, 2.0**-100] * 50)], backend, kernels=2)


@both_backends
@pytest.mark.slow
def test_extremes_and_logarithms_are_carried_from_share_to_share(backend, small_tiles):
    rising = (numbers(2, 100) + torch.arange(100) / 20).round()
    rising[0, :40] = -math.inf
    generate(lambda x: (*x.cummax(1), *(-x).T.contiguous().cummin(0), x.logcumsumexp(1)), [rising], backend)


@both_backends
@pytest.mark.parametrize("length", [100, 300])
@pytest.mark.slow(keep_every=2)
def test_shares_of_any_length(length, backend, small_tiles, monkeypatch):
    narrow_below(monkeypatch, 1000)
    shapes = ({0: torch.export.Dim("batch", min=1, max=4), 1: torch.export.Dim("length", min=1, max=600)},)
    others = [[numbers(*shape)] for shape in [(1, 1), (3, 32), (1, 33), (2, 600)]]
    generate(lambda x: x.cumsum(1), [numbers(2, length)], backend, others=others, dynamic_shapes=shapes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((9000001,), 0), ((5, 250001), 1), ((3001, 1000), 0), ((200001, 3), 0), ((200001, 7), 1)],
    ids=str,
)
def test_large_scans(shape, dim):
    generate(lambda x: (x.cumsum(dim), *x.cummax(dim)), [(numbers(*shape) * 99).int()], "onnx")
