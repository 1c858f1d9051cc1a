"""PyTorch's own operators, views and in-place updates, compiled once and run at several shapes."""

import math

import pytest
import torch
import torch.nn.functional as F

from comparing import dynamic_shapes
from support import both_backends, check, compile_function, device_of
from tracing import on_the_cpu

torch.manual_seed(0)
WEIGHTS = {"matrix": torch.randn(12, 12), "vector": torch.randn(12), "filter": torch.randn(12, 1, 3)}


def weight(name, like):
    return WEIGHTS[name].to(like)


def assignments(x):
    y = torch.zeros_like(x)
    y[..., 2:5] = x[..., :3]
    y[:, -1, 6] = 4.0
    y[..., 7::2] += x[..., 1:6:2]
    y[0].mul_(2)
    y.transpose(0, 1)[0, :, :2].fill_(-1)
    return y


def aliases(x):
    y = x + 1
    view = y.view(-1, 4)
    before = view.sum(-1)
    view[:, 1].neg_()
    torch.add(x[..., :3], 1, out=y[..., 9:])
    return y, before, view


def updates_input(x):
    old = x * 2
    x[..., :6].add_(old[..., 6:])
    return old, x, x.transpose(1, 2)


def two_indices(x):
    rows, columns = torch.arange(x.shape[0], device=x.device), (x[:, 0, :3] > 0).long() - 1
    return x[rows[:, None], :, columns], x[:, torch.zeros_like(columns) - 1, columns], x[rows, -1]


def cache_update(x):
    cache, places = x * 0 + 1, (x[0, 0, :2] > 0).long() + torch.tensor([0, 5], device=x.device)
    cache[:, :, places] = x[..., :2]
    return cache, (x + 2).index_copy_(2, places, x[..., 3:5])


def attention(x):
    q = x.unflatten(-1, (2, 6)).transpose(1, 2)
    mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
    causal = F.scaled_dot_product_attention(q, q[:, :1], q[:, 1:], is_causal=True, enable_gqa=True)
    return causal, F.scaled_dot_product_attention(q, q, q, mask, scale=0.3)


def sizes_as_numbers(x):
    batch, seq, _ = x.shape
    padded = x.new_ones(math.ceil(seq / 4) * 4, max(batch, 3), -(-seq // 3))
    return x / seq, x * seq**-0.5, x / math.sqrt(seq), torch.arange(1, seq + 1, device=x.device) * batch, padded


CASES = {
    "elementwise": lambda x: (F.gelu(x), F.silu(x) - 0.1, 2 - x.tanh() / 3, x.abs().rsqrt(), x.clamp(-1, 0.5), x**2),
    "activations": lambda x: (F.softplus(x), x.cos() * x.sin(), F.leaky_relu(x), F.logsigmoid(x), x.exp().reciprocal()),
    "promotion": lambda x: (
        (x > 0) * x,
        (x * 9).int() + 0.5,
        (x > 0).long().sum(1),
        (x * 9).long() // 2,
        ~(x < 1) & (x > 0),
    ),
    "selection": lambda x: (torch.where(x > 0, x, 0.5), x.masked_fill(x < 0, -math.inf), torch.maximum(x, x.flip(-1))),
    "reductions": lambda x: (
        x.sum(),
        x.mean(1),
        x.amax((0, 2)),
        x.var(-1),
        x.std((1, 2), correction=0),
        x.cumsum(1),
        x.softmax(1),
        x.norm(dim=-1),
    ),
    "norms": lambda x: (
        F.layer_norm(x, (12,), weight("vector", x)),
        F.rms_norm(x, (12,), eps=1e-5),
        F.normalize(x, dim=-1),
    ),
    "products": lambda x: (
        F.linear(x, weight("matrix", x), weight("vector", x)),
        x @ x.mT,
        torch.einsum("bsd,btd->bst", x, x),
    ),
    "convolution": lambda x: F.conv1d(
        x.transpose(1, 2), weight("filter", x), weight("vector", x), padding=1, groups=12
    ),
    "views": lambda x: (
        x.permute(2, 0, 1),
        x[:, -1],
        x[0, :, 3],
        x[..., ::5],
        x[:, :1].expand_as(x),
        x.unfold(2, 4, 2),
    ),
    "splits": lambda x: (*x.chunk(3, -1), *x.split([5, 7], 2), x.flatten(1), x.unsqueeze(1), x[..., :4].flatten(0, 1)),
    "joins": lambda x: (torch.cat([x, x * 2], 1), torch.stack([x, -x], 2), F.pad(x, (1, 2, 3, 0)), x.repeat(1, 2, 1)),
    "indexing": lambda x: (
        x[..., torch.tensor([3, 0, 11])],
        x.gather(2, (x > 0).long()),
        weight("matrix", x)[(x > 0).long()],
    ),
    "two_indices": two_indices,
    "cache_update": cache_update,
    "assignments": assignments,
    "aliases": aliases,
    "updates_input": updates_input,
    "attention": attention,
    "sizes_as_numbers": sizes_as_numbers,
}


def assert_replayed(compiled, backend):
    """`reference` replays nothing, so there it checks the usual reason: a node that would fall to the CPU."""
    if backend == "reference":
        assert on_the_cpu(compiled.path) == []
    else:
        assert compiled.runner().why_not_replayed is None


@both_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("optimize", ["auto", True])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow(keep_every=7)
def test_dynamic(name, optimize, dtype, backend, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(1)
    for key, tensor in WEIGHTS.items():
        monkeypatch.setitem(WEIGHTS, key, tensor.to(device_of(backend)))
    shapes = dynamic_shapes([{0: "batch", 1: "seq"}])
    compiled = compile_function(
        CASES[name], [torch.randn(2, 10, 12, dtype=dtype)], backend, dynamic_shapes=shapes, optimize=optimize
    )
    for batch, seq in [(2, 10), (3, 7), (1, 5), (4, 1)] * (1 if backend == "reference" else 3):
        check(compiled, CASES[name], [torch.randn(batch, seq, 12, dtype=dtype)], backend, dtype)
    assert_replayed(compiled, backend)


@both_backends
@pytest.mark.parametrize("optimize", ["auto", True])
@pytest.mark.parametrize("name", CASES)
def test_static(name, optimize, backend, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(2)
    compiled = compile_function(CASES[name], [torch.randn(2, 10, 12).half()], backend, optimize=optimize)
    for _ in range(1 if backend == "reference" else 4):
        check(compiled, CASES[name], [torch.randn(2, 10, 12).half()], backend, torch.float16)
    assert_replayed(compiled, backend)


INTEGER_CASES = {
    "argmax": lambda x: x.argmax(-1),
    "pad": lambda x: F.pad(x, (1, 2)),
    "shuffle": lambda x: F.pixel_shuffle(x, 2),
    "compare": lambda x: (x > 3, x == 5),
    "maximum": lambda x: torch.maximum(x, x[:1]),
    "remainder": lambda x: x % 7,
    "bits": lambda x: (x & 6) | (x >> 1),
    "product": lambda x: x.prod(-1),
    "relu": lambda x: x.relu(),
    "clamp": lambda x: x.clamp(2, 9),
    "tile": lambda x: x.repeat(1, 2, 1, 1),
}


@both_backends
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("name", INTEGER_CASES)
@pytest.mark.slow(keep_every=7)
def test_integer_operators_that_the_runtime_lacks_stay_on_the_gpu(name, dtype, backend):
    torch.manual_seed(3)
    compiled = compile_function(INTEGER_CASES[name], [torch.randint(-20, 20, (2, 4, 3, 5)).to(dtype)], backend)
    for _ in range(4):
        check(compiled, INTEGER_CASES[name], [torch.randint(-20, 20, (2, 4, 3, 5)).to(dtype)], backend)
    assert_replayed(compiled, backend)
