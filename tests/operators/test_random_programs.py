"""Random chains of views, operators, in-place writes and launches over shared buffers, compared with eager."""

import contextlib
import functools
import os
import random

import pytest
import torch
import triton
import triton.language as tl

import kernel_lens as kl
from generated import narrow_below
from support import both_backends, check, compile_function, device_of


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


def columns_of(a):
    return torch.arange(a.shape[1], device=a.device)


def scattered(a, order, values):
    a = a.clone()
    a[:, order] = values
    return a


# Each takes two integer matrices and a `Draw`, and keeps their shape.
INTEGER_FORMULAS = [
    lambda a, b, d: a.long() + a.shape[1] * d.huge,
    lambda a, b, d: a.long() - a.shape[0] * a.shape[1] * (d.huge // 64),
    lambda a, b, d: a.long() + d.size,
    lambda a, b, d: a.long() % 9 * (d.size - d.huge),
    lambda a, b, d: a.long() % 9 + d.size * 3 // a.shape[1],
    lambda a, b, d: a.long() + torch.arange(d.size, d.size + a.shape[1], device=a.device),
    lambda a, b, d: a.long() + columns_of(a) * d.huge,
    lambda a, b, d: a + (columns_of(a) * (d.huge // 16) < d.size),
    lambda a, b, d: a.int() * (d.huge // 4) + b.int(),
    lambda a, b, d: a + (columns_of(a).int() + (2**31 - 32)) // d.divisor,
    lambda a, b, d: a + (columns_of(a) - d.shift) % d.divisor,
    lambda a, b, d: a + (columns_of(a) - d.shift) // d.divisor,
    lambda a, b, d: a + (columns_of(a).int() - d.shift).fmod(d.divisor),
    lambda a, b, d: a + (columns_of(a).int() - d.shift).div(d.divisor, rounding_mode="trunc"),
    lambda a, b, d: a + (torch.arange(-d.shift, a.shape[1] - d.shift, device=a.device) >> 4),
    lambda a, b, d: a + (columns_of(a) - a.shape[1]) // d.divisor * (d.shift - columns_of(a)).remainder(16),
    lambda a, b, d: a + (columns_of(a).to(torch.int8) < 0) + (columns_of(a).to(torch.uint8) >> 7),
    lambda a, b, d: a + (columns_of(a).int() + (2**31 - d.shift) < 0) + columns_of(a).to(torch.int8) // d.divisor,
    lambda a, b, d: a[:, columns_of(a).to(torch.uint8).long() % a.shape[1]],
    lambda a, b, d: a // d.divisor + b % d.divisor,
    lambda a, b, d: a.long() // (b.long() % 7 - 8),
    lambda a, b, d: a.gather(1, ((columns_of(a) - d.shift) % a.shape[1]).expand_as(a)),
    lambda a, b, d: a[:, (columns_of(a) - d.shift).clamp(0, a.shape[1] - 1)],
    lambda a, b, d: a[:, (columns_of(a) - d.shift) % abs(d.divisor) % a.shape[1]],
    lambda a, b, d: a.roll(d.size, 1) + b.flip(0, 1),
    lambda a, b, d: a.tril(d.size - d.huge),
    lambda a, b, d: a.t().reshape(a.shape) + b.flatten().roll(-d.shift).view(a.shape),
    lambda a, b, d: torch.nn.functional.pad(a.t().reshape(-1), (d.shift, 0))[: a.numel()].view(a.shape),
    lambda a, b, d: a.int().cumsum(1, dtype=torch.int32) + b.int().sum(0, dtype=torch.int32),
    lambda a, b, d: torch.nn.functional.adaptive_max_pool1d((a % 99).float(), 7).long().sum(1, keepdim=True) + b,
]
# Each ties the lengths of `order` and `values` to each other or to the matrix, in a way that a call can break.
USES_OF_LENGTHS = [
    lambda a, order, values: scattered(a, order, values),
    lambda a, order, values: a.index_put((order[:1] * 0, order), values, accumulate=True),
    lambda a, order, values: a.index_copy(1, order, values.expand(a.shape[0], -1)),
    lambda a, order, values: a.index_add(1, order, values.expand(a.shape[0], -1)),
    lambda a, order, values: a.scatter(1, order[None], values[None]),
    lambda a, order, values: a.gather(0, order[None] * 0 + values[:1] * 0),
    lambda a, order, values: a[:, order] + values,
]


class Draw:
    """The numbers of one step. `size` is a dynamic one, which calls put on both sides of 2^31."""

    def __init__(self, choices, size):
        self.size = size
        self.huge = choices.choice([2**31, 2**32, 10**9]) + choices.randint(-2, 2)
        self.shift = choices.choice([1, 16, 37, 64, 1024])
        self.divisor = choices.choice([2, 3, 16, 32, 48, -4, -16])


def integer_program(seed):
    def forward(x, counted, order, values):
        choices = random.Random(seed)
        made = [x, x.int() - 5]
        for _ in range(5):
            formula = choices.choice(INTEGER_FORMULAS)
            made.append(formula(choices.choice(made), choices.choice(made), Draw(choices, counted.shape[0])))
        return *made[2:], choices.choice(USES_OF_LENGTHS)(made[-1].long(), order, values)

    return forward


def integer_inputs(rows, columns, size, places, values):
    """`counted` has no elements, so its size costs no memory."""
    order = torch.randperm(max(columns, places))[:places] % columns
    return [torch.randint(-99, 99, (rows, columns)), torch.empty(size, 0), order, torch.randint(-9, 9, (values,))]


@both_backends
@pytest.mark.parametrize("seed", range(int(os.environ.get("KL_TEST_SEEDS", 16))))
@pytest.mark.slow(keep_every=3)
def test_a_random_program_of_integers_far_from_its_example(seed, backend, monkeypatch):
    if seed % 4 == 3:
        narrow_below(monkeypatch, 500)
    torch.manual_seed(seed)
    forward, dim = integer_program(seed), torch.export.Dim
    shapes = (
        {0: dim("rows", min=2, max=100), 1: dim("columns", min=8, max=50_000)},
        {0: dim("size", min=2, max=2**33)},
        {0: dim("places", max=9)},
        {0: dim("values", max=9)},
    )
    compiled = compile_function(forward, integer_inputs(3, 21, 77, 4, 4), backend, dynamic_shapes=shapes, optimize=True)
    matrices = [(2, 8), (5, 96), (3, 203)] if backend == "reference" else [(2, 8), (48, 2048), (97, 49_999), (64, 4096)]
    for rows, columns in matrices:
        size = random.Random(seed + rows).choice([2**31 - 2**20 - 9, 2**31 - 1, 2**31 + 3, 2**32 + 16, 10**6])
        check(compiled, forward, integer_inputs(rows, columns, size, 6, 6), backend)
    for places, values in [(5, 1), (5, 3), (2, 7), (1, 4), (9, 9)]:
        inputs = integer_inputs(4, 8 + (places < 9), 2**31, places, values)
        try:
            forward(*inputs)
        except (RuntimeError, IndexError):
            with pytest.raises(kl.InputError):
                compiled(*(tensor.to(device_of(backend)) for tensor in inputs))
        else:
            if places == values:  # Two indices are equal, so PyTorch leaves the result open.
                continue
            with contextlib.suppress(kl.InputError):  # Lengths that the example had equal may have to stay so.
                check(compiled, forward, inputs, backend)
