"""Random chains of views, operators, in-place writes and launches over shared buffers, compared with eager."""

import functools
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


# Each keeps a tensor's shape. Numbers are whole and small, so that every type holds them and no order of a sum shows.
FORMULAS = [
    lambda a, b: a + b,
    lambda a, b: (a - b[:1]).to(torch.bfloat16),
    lambda a, b: (a * 2).half().abs(),
    lambda a, b: torch.where(a > b, a.long(), 3),
    lambda a, b: (a > 0) ^ (b < 1),
    lambda a, b: a.int() // 2 + b.to(torch.int8),
    lambda a, b: a - a.float().topk(1, 1).values,
    lambda a, b: a.float().sum(2, keepdim=True) + b.float()[-1],
    lambda a, b: a + b.float().sum(),
    lambda a, b: a.float().cumsum(1) - b,
    lambda a, b: a.double().flip(1, 2) + b.roll(1, 2),
    lambda a, b: torch.cat([a[..., :1], b[..., 1:]], 2),
    lambda a, b: torch.nn.functional.pad(a, (2, 0, 0, 1), value=1)[:, 1:, :-2],
    lambda a, b: a.gather(2, b.long() % a.shape[2]),
    lambda a, b: a[:, (b[0, :, 0] > 0).long() - 1],
    lambda a, b: a.float().scatter_add(2, b.long() % a.shape[2], b.float()),
    lambda a, b: a.clone().index_copy_(2, torch.tensor([4, 1], device=a.device), b[..., :2].to(a.dtype)),
    lambda a, b: a.half() @ (b.half().mT @ (b > 1).half()).clamp(-3, 3),
    lambda a, b: a.mT.flatten(1).unflatten(1, (-1, 6)) + b.flatten(1).unflatten(1, (-1, 2, 3)).mT.flatten(2),
]
EXTREMES = [
    lambda a, b: a - a.float().amax(1, keepdim=True),
    lambda a, b: a.float().sum(2, keepdim=True) + b.float().amin(0),
]
"""These have no plain graph."""


def mixed_program(formulas, seed, kernel):
    def forward(x):
        choices = random.Random(seed)
        values = [x, x.half() + 1, (x - 1).long()]
        for _ in range(8):
            a, b = choices.choice(values), choices.choice(values)
            if (step := choices.random()) < 0.6:
                made = choices.choice(formulas)(a, b)
                values.append(made.int() if made.dtype == torch.bool else made.clamp(-9, 9))
            elif step < 0.75:
                values.append(torch.empty_like(x))
                kernel(a.float(), values[-1], False)
            else:
                for view in choices.choices(VIEWS[:10], k=choices.randrange(3)):
                    a, b = view(a), view(b)
                choices.choice([a.copy_, lambda b, a=a: a.sub_(b.to(a.dtype)).clamp_(-9, 9)])(b.clone())
        return tuple(values[1:])

    return forward


def check_program(build, seed, optimize, backend):
    torch.manual_seed(seed)
    shapes = ({0: torch.export.Dim("batch", max=4), 1: torch.export.Dim("seq", max=9)},)
    example = [torch.zeros(3, 7, 6)]
    compiled = compile_function(build(seed, launch), example, backend, dynamic_shapes=shapes, optimize=optimize)
    assert bool(compiled.generated_kernels) == optimize
    for batch, seq in [(3, 7), (4, 9), (2, 2), (1, 5), (3, 1)]:
        check(compiled, build(seed, imitate), [torch.randint(-4, 5, (batch, seq, 6)).float()], backend)


@both_backends
@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("seed", [0, 1, 6, 7])
@pytest.mark.slow(keep_every=3)
def test_a_random_program(seed, optimize, backend):
    check_program(program, seed, optimize, backend)


@both_backends
@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow(keep_every=5)
def test_a_random_program_of_mixed_types(seed, optimize, backend):
    check_program(functools.partial(mixed_program, FORMULAS + EXTREMES * optimize), seed, optimize, backend)
