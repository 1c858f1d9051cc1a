"""Random chains of views, in-place operators and launches over a few shared buffers, compared with eager."""

import random

import pytest
import torch
import triton
import triton.language as tl

from support import both_backends, check, compile_function


@triton.jit
def add_strided(x, out, rows, columns, x0, x1, x2, out0, out1, out2, KEEP: tl.constexpr):
    a, b, c = tl.program_id(0), tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    inside = (b < rows) & (c < columns)
    target = out + a * out0 + b * out1 + c * out2
    value = tl.load(x + a * x0 + b * x1 + c * x2, mask=inside) + 1
    tl.store(target, value + tl.load(target, mask=inside) if KEEP else value, mask=inside)


def launch(x, out, keep):
    add_strided[(x.shape[0],)](x, out, *x.shape[1:], *x.stride(), *out.stride(), KEEP=keep)


def imitate(x, out, keep):
    out.copy_(x + 1 + out if keep else x + 1)


VIEWS = [
    lambda t: t.transpose(0, 1),
    lambda t: t.transpose(1, 2),
    lambda t: t.permute(2, 0, 1),
    lambda t: t[..., ::2],
    lambda t: t[:, -1:],
    lambda t: t[:1],
    lambda t: t[..., t.shape[2] // 2 :],
    lambda t: t[:, t.shape[1] // 3 :],
    lambda t: t[-1].unsqueeze(1),
    lambda t: t[:, 0, None],
    lambda t: t.sum(1, keepdim=True).squeeze(1)[None],
    lambda t: t.contiguous(),
    lambda t: t.clone(),
]
STEPS = [
    lambda a, b, kernel: a.copy_(b * 2),
    lambda a, b, kernel: a.add_(b.clone()),
    lambda a, b, kernel: a.mul_(-0.5),
    lambda a, b, kernel: a.fill_(3),
    lambda a, b, kernel: a.copy_(b[:1, :1].clone().expand_as(a)),
    lambda a, b, kernel: a.masked_fill_(b > 0, 1.5),
    lambda a, b, kernel: torch.sub(b.clone(), 1, out=a),
    lambda a, b, kernel: kernel(b.clone(), a, False),
    lambda a, b, kernel: kernel(b[:, :1].clone().expand_as(a), a, True),
    lambda a, b, kernel: kernel(a, a, True),
]


def program(seed, kernel):
    def forward(x):
        choices = random.Random(seed)
        halves = torch.empty_like(x)
        halves[..., :2] = 1
        kernel(x[..., 2:], halves[..., 2:], False)
        buffers, seen = [x, x * 2, torch.zeros_like(x), halves, x.transpose(0, 1).contiguous().transpose(0, 1) + 1], []
        for _ in range(5):
            a, b = choices.choice(buffers), choices.choice(buffers)
            for view in choices.choices(VIEWS, k=choices.randrange(3)):
                a, b = view(a), view(b)
            choices.choice(STEPS)(a, b, kernel)
            seen.append(choices.choice([a, b, a + b]))
        return *buffers, *seen

    return forward


@both_backends
@pytest.mark.parametrize("seed", [0, 1, 6, 7])
def test_a_random_program(seed, backend):
    torch.manual_seed(seed)
    shapes = ({0: torch.export.Dim("batch", max=4), 1: torch.export.Dim("seq", max=9)},)
    compiled = compile_function(program(seed, launch), [torch.randn(3, 7, 6)], backend, dynamic_shapes=shapes)
    for batch, seq in [(3, 7), (4, 9), (2, 2), (1, 5), (3, 1)]:
        check(compiled, program(seed, imitate), [torch.randn(batch, seq, 6)], backend)
