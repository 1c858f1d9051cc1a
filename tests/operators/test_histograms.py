"""Each program counts its own share of the values."""

import math

import pytest
import torch

from generated import generate, source
from support import both_backends, check, compile_function


@pytest.fixture(autouse=True)
def _by_rule(monkeypatch):
    monkeypatch.setenv("KERNEL_LENS_TUNE", "0")


@both_backends
@pytest.mark.parametrize("bins", [100, 9, 256, 1500])
@pytest.mark.slow(keep_every=4)
def test_histc_of_any_length(bins, backend):
    first, *others = ([torch.randint(-3000, 3000, (length,)) / 1024] for length in (20_001, 1, 8192))
    first[0][:3] = torch.tensor([math.nan, -2, 2])
    shapes = ({0: torch.export.Dim("length", min=1, max=30_000)},)
    compiled = generate(lambda x: x.histc(bins, -2, 2).long(), first, backend, others=others, dynamic_shapes=shapes)
    assert "tl.histogram" in source(compiled) and ("atomic" in source(compiled)) == (bins > 1024)


@both_backends
@pytest.mark.slow
def test_bincount_with_few_bins_and_with_many(backend):
    shapes = ({0: torch.export.Dim("length", min=1, max=10_000)},)
    example = [torch.randint(0, 50, (100,))]
    compiled = compile_function(torch.bincount, example, backend, dynamic_shapes=shapes)
    for bins, length in ((1, 5), (256, 9000), (257, 9000), (5000, 3000)):
        check(compiled, torch.bincount, [torch.randint(0, bins, (length,))], backend)
    assert any("tl.histogram" in file.read_text() for file in compiled.path.glob("kernels/*.py"))
