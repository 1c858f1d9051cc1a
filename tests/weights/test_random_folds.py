"""Random work on weights alone is repeated for new weights, and the model then matches eager."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kernel_lens as kl
from comparing import assert_matches
from kl_core import WeightProgram
from kl_core._weights.replay import run_recipe
from kl_trace._onnx.weights.weights_file import WeightsFile
from support import both_backends, device_of


def overwritten(a, b):
    a = a.clone()
    a[1::2, :3] = b[:3, 1:4]
    a[0].mul_(2)
    a[:, 5].fill_(1)
    return a


def put(a, b):
    order = torch.tensor([4, 1], device=a.device)
    return a.index_put((order,), b[:2].to(a.dtype)).index_put((order * 0,), b[2:4].to(a.dtype), accumulate=True)


# Each takes two 6 x 6 matrices of small whole numbers, and gives another. So every type holds them exactly.
EXACT = [
    lambda a, b: a + b.T,
    lambda a, b: torch.sub(a, b[:1], alpha=2).to(torch.bfloat16),
    lambda a, b: (3 - a).half().abs() * b[2, 2],
    lambda a, b: torch.where(a > b, a.long(), 3),
    lambda a, b: ((a >= 0) ^ (b < 1) | (a != b).logical_not()).int() + (a == 2),
    lambda a, b: a.int() // 2 + b.to(torch.int8) % 3 - a.long().fmod(-4) + b.div(2, rounding_mode="trunc"),
    lambda a, b: (a.int() << 3 | b.int() & 7) >> 2,
    lambda a, b: a.float().sum(1, keepdim=True) + b.float().amax(0) + b.float().min(),
    lambda a, b: a.float().cumsum(1) - b.neg().relu(),
    lambda a, b: a.double().flip(0, 1) + b.roll(1, 1),
    lambda a, b: torch.cat([a[:, :1], b[:, 1:]], 1).maximum(torch.stack(list(a), 1)),
    lambda a, b: F.pad(a, (2, -1, 0, 1), value=1)[1:, :-1] + b[:2, :3].repeat(3, 2),
    lambda a, b: a.float().tril() + torch.diag_embed(b[0].float()),
    lambda a, b: a[torch.tensor([5, -1, 0, 2, 2, 1], device=a.device)].masked_fill(b > 1, -2),
    lambda a, b: a.gather(1, torch.arange(36, device=a.device).view(6, 6) * 5 % 6) + b.sign(),
    lambda a, b: torch.addmm(a[0].float(), a.float(), b.float().T, beta=2).clamp(-3, 5),
    lambda a, b: a.float().to(torch.float8_e4m3fn).float() + (b.float() / 2).round() + (b.float() / 4).floor(),
    lambda a, b: (a.float().contiguous().view(torch.int32) >> 23 & 7) + b.long().to(torch.uint8) // 64,
    overwritten,
    put,
]
ROUNDED = [
    lambda a, b: a.sigmoid() * b.tanh() + (a / 4).exp() + a.abs().sqrt() + (b.abs() + 1).rsqrt().log(),
    lambda a, b: F.silu(a) + F.gelu(b) + F.softplus(a) + F.gelu(a, approximate="tanh") + a.cos() ** 2,
    lambda a, b: F.layer_norm(a, (6,), b[0], b[1]) + a.softmax(0) + F.normalize(b, dim=1) + a.std(0) + b.mean(),
    lambda a, b: torch._weight_norm(a + 9, b[:, :1], 0) + torch.lerp(a, b, 0.25) + torch.addcmul(a, a, b),
    lambda a, b: F.interpolate(a[None, None, :4, :3], (6, 6), mode="bicubic")[0, 0] + F.embedding(b[0].long() % 6, a),
]


class Folding(nn.Module):
    def __init__(self, seed, formulas):
        super().__init__()
        self.seed, self.formulas = seed, formulas
        self.a, self.b = nn.Parameter(torch.ones(6, 6)), nn.Parameter(torch.ones(6, 6))  # Equal, and not the same.
        self.c = nn.Parameter(torch.zeros(6, 6).half().T)
        self.register_buffer("d", torch.zeros(2, 6, 6, dtype=torch.int64)[1])

    def forward(self, x):
        choices = random.Random(self.seed)
        values = [self.a, self.b, self.c, self.d]
        for _ in range(6):
            values.append(choices.choice(self.formulas)(*choices.choices(values, k=2)).clamp(-9, 9))
        return [x * value.float() for value in values[3:]] + [x @ choices.choice(values).float()]

    def with_other_weights(self):
        other = copy.deepcopy(self)
        for tensor in other.state_dict().values():
            tensor.copy_(torch.randint(-4, 5, tensor.shape))
        return other


@both_backends
@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow(keep_every=5)
def test_a_random_program_takes_new_weights(seed, optimize, backend, monkeypatch):
    monkeypatch.setenv("KERNEL_LENS_TUNE", "0")
    module, x = Folding(seed, EXACT).to(device_of(backend)), torch.randint(-3, 4, (6, 6)).float().to(device_of(backend))
    model = kl.compile(module, (x,), backends=backend, optimize=optimize)
    for _ in range(2):
        module = module.with_other_weights()
        model.load_weights(module.state_dict())
        with torch.no_grad():
            assert_matches(model(x), module(x))


def replayed(formula, old, new, folder):
    """What the recorded program gives for the `new` operands, or why they are fixed."""
    module = nn.ParameterList(nn.Parameter(tensor, requires_grad=False) for tensor in old)
    file = WeightsFile(folder, module, shared=False)
    with file.following():
        result = formula(*module)
    file.add(result), file.write_program()
    program = WeightProgram.from_json((folder / "weight_program.json").read_bytes(), "the program")
    if reasons := {block.why_fixed for block in program.blocks} - {None}:
        return reasons
    ((_, made),) = program.stored
    blocks = [new[block].flatten().view(torch.uint8).numpy() for block in made.blocks]
    data = run_recipe(program.recipes[made.recipe], blocks, program.literals)
    return torch.from_numpy(data.copy()).view(result.dtype).view(result.shape)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int32], ids=str)
def test_each_exact_operator_gives_pytorchs_values(dtype, tmp_path):
    for number, formula in enumerate(EXACT):
        old, new = ([torch.randint(-9, 10, (6, 6)).to(dtype) for _ in "ab"] for _ in range(2))
        found = replayed(formula, old, new, tmp_path)
        assert torch.is_tensor(found) and torch.equal(found, formula(*new)), (number, found)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_each_other_operator_differs_only_by_rounding(dtype, tmp_path):
    for number, formula in enumerate(ROUNDED):
        old, new = ([torch.randn(6, 6).to(dtype) for _ in "ab"] for _ in range(2))
        found = replayed(formula, old, new, tmp_path)
        assert torch.is_tensor(found), (number, found)
        assert_matches(found, formula(*new))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_narrow_floats_round_as_in_pytorch(dtype, tmp_path):
    def formula(a, b):
        return (a * b + a).to(dtype).to(torch.bfloat16) * b.bfloat16()

    old, new = ([torch.randn(64, 64) * 4 for _ in "ab"] for _ in range(2))
    assert torch.equal(replayed(formula, old, new, tmp_path), formula(*new))


@pytest.mark.parametrize(
    ("formula", "name"),
    [(lambda a, b: F.conv1d(a[None], b[..., None]), "convolution"), (lambda a, b: a.acos() + b, "acos")],
)
def test_an_operator_with_no_numpy_form_fixes_its_weights(formula, name, tmp_path):
    operands = [torch.rand(6, 6), torch.rand(6, 6)]
    (reason,) = replayed(formula, operands, operands, tmp_path)
    assert f"through {name}," in reason
