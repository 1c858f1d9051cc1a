"""Small kernels that several test modules launch."""

import torch
import triton
import triton.language as tl


@triton.jit
def scale(x, out, n, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) * factor, mask=i < n)


def scaled(x, factor=2.0, out=None, kernel=scale, **options):
    out = torch.empty_like(x) if out is None else out
    kernel[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), factor, BLOCK=64, **options)
    return out


@triton.jit
def put(out, value):
    tl.store(out, value)


def as_tensor(value, like, dtype=torch.int64):
    """A number, as the kernel received it."""
    out = like.new_empty(1, dtype=dtype)
    put[(1,)](out, value)
    return out


class Accumulator(torch.nn.Module):
    """Halves its state, adds the input to it, and returns twice the result."""

    def __init__(self, width=32):
        super().__init__()
        self.register_buffer("total", torch.ones(width))

    def forward(self, x):
        scaled(self.total, 0.5, out=self.total).add_(x)
        return scaled(self.total)


class Mixed(torch.nn.Module):
    """Launches between PyTorch's own operators."""

    def __init__(self, width=32):
        super().__init__()
        torch.manual_seed(0)
        self.linear = torch.nn.Linear(width, width)

    def forward(self, x):
        return scaled(torch.cat([self.linear(scaled(x)), x, x.relu()], -1), 3.0)

    @torch.no_grad()
    def reference(self, x):
        return torch.cat([self.linear(x * 2), x, x.relu()], -1) * 3
