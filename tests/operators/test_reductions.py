"""Reductions over long rows, across rows and over windows, and the norms that are made of them."""

import pytest
import torch
import torch.nn.functional as F

from comparing import assert_matches
from generated import force, generate, randn, source
from kl_trace._generate import program
from kl_trace._generate.templates.base import TileConfig
from kl_trace._generate.templates.rowwise import Reduction
from support import both_backends, check, compile_function, device_of

NORMS = {
    "group": lambda x: F.group_norm(x, 2),
    "instance": F.instance_norm,
    "layer": lambda x: F.layer_norm(x, x.shape[1:]),
}


@both_backends
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_over_long_rows_reads_them_once_for_its_moments(name, backend, monkeypatch):
    """A large mean, an outlier at the start of a chunk, and chunks that are empty at the smaller size."""
    monkeypatch.setattr(program, "_CHUNK", 32)
    shapes = ({2: torch.export.Dim("length", min=2, max=500)},)
    x = randn(2, 4, 300) + 200
    x[0, 0, 0], x[1, 3, 77] = -3000, torch.inf
    compiled = compile_function(NORMS[name], [x], backend, optimize=True, dynamic_shapes=shapes)
    summed = [k for k in compiled.generated_kernels if "float16" not in {one.dtype for one in k.spec.outputs}]
    assert [one.shape[-1].integer({}) > 8 for one in summed[0].spec.outputs] == [True, True]  # Two sums for each chunk.
    for given in (x, x[..., :37].contiguous()):
        assert_matches(compiled(given.to(device_of(backend))).cpu(), NORMS[name](given.double()).half())


@both_backends
def test_each_thread_takes_rows_of_its_own(backend, monkeypatch):
    force(monkeypatch, Reduction, TileConfig(4, (256, 1)))

    def forward(x, picks):
        pooled = F.max_pool2d(x, 7, 2, 3), F.avg_pool2d(x, 6, 1)
        return *pooled, x.softmax(1), x.sum(1, keepdim=True).expand_as(x).mean(1), x.argmax(1), x[:, picks].amin(1)

    x = randn(2, 5, 9, 11)
    x[0, 1, 2, 3] = torch.nan
    compiled = generate(forward, [x, torch.tensor([4, 0, 1, 1, -2])], backend)
    assert "for start in range(0, 5, 1)" in source(compiled)


@both_backends
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.slow(keep_every=2)
def test_cross_entropy_writes_no_probabilities(reduction, backend):
    def forward(scores, labels, weight):
        images = F.cross_entropy(scores, labels, weight, ignore_index=2, reduction=reduction)
        rows = F.cross_entropy(scores[..., 0, 0], labels[:, 0, 0], reduction=reduction)
        return images, rows, F.nll_loss(scores[0, :, 0, 0], labels[0, 0, 0], weight, reduction=reduction)

    scores, labels = randn(3, 7, 2, 4, dtype=torch.float32), torch.arange(24).view(3, 2, 4) % 7
    compiled = generate(forward, [scores, labels, torch.rand(7)], backend)
    written = [one.shape for kernel in compiled.generated_kernels for one in kernel.spec.outputs]
    assert all(7 not in [size.integer({}) for size in shape] for shape in written)


@both_backends
@pytest.mark.parametrize("optimize", [False, True])
def test_a_distribution_checks_its_arguments(optimize, backend):
    def forward(x):
        cutoff = torch.distributions.Normal(0, 1).cdf(torch.tensor(0.9, device=x.device))
        return x - cutoff, torch._is_all_true(x > 0), torch._is_any_true(x > 0)

    x = randn(3, 5, dtype=torch.float32)
    compiled = compile_function(forward, [x], backend, optimize=optimize)
    for each in (x, x.abs(), -x.abs()):
        check(compiled, forward, [each], backend)
    assert len(compiled.bundle.manifest.graphs) == 1
