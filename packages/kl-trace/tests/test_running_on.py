"""Kernels that run eagerly with no GPU."""

import torch
import triton
import triton.language as tl

from kl_trace import running_on


@triton.jit
def count(out, n):
    for i in range(n):
        tl.store(out + i, i.to(tl.int64) << 40)
    for i in tl.range(n, 2 * n):
        tl.store(out + i, -i.to(tl.int64))


def test_a_loops_variable_can_be_cast():
    out = torch.zeros(6, dtype=torch.int64)
    with running_on(out.device):
        count[(1,)](out, 3)
    assert out.tolist() == [0, 1 << 40, 2 << 40, -3, -4, -5]
