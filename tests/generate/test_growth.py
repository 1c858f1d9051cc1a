"""The generated code and its memory grow no faster than the model."""

import math

import pytest
import torch
from torch.export import Dim

from generated import generate, source
from support import both_backends, compile_function, device_of


def shuffled(times):
    def forward(x):
        for step in range(times):
            x = x.reshape(-1, (6, 10, 15)[step % 3]).t().flatten()
        return x

    return forward


@both_backends
def test_chained_transposes(backend):
    few, many = (source(generate(shuffled(times), [torch.randn(210)], backend)) for times in (12, 36))
    assert len(many) < 5 * len(few)


@both_backends
def test_draws_with_replacement_store_no_square(backend):
    def forward(weights):
        return torch.multinomial(weights, weights.shape[0], replacement=True)

    shapes = ({0: Dim("n", min=2, max=4096)},)
    compiled = compile_function(forward, [torch.ones(512)], backend, dynamic_shapes=shapes)
    buffers = [buffer for kernel in compiled.generated_kernels for buffer in kernel.spec.buffers]
    assert max(math.prod(size.integer({"n": 4096}) for size in buffer.shape) for buffer in buffers) <= 2 * 4096
    compiled.manual_seed(0)
    weights = torch.tensor([0.0, 1e-3, 0.0, 3e-3]).repeat(1024)
    drawn = compiled(weights.to(device_of(backend))).cpu()
    assert (drawn % 4).bincount().tolist() == pytest.approx([0, 1024, 0, 3072], rel=0.1)
    assert (drawn // 1024).bincount().tolist() == pytest.approx([1024] * 4, rel=0.1)
