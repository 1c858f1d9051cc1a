"""Random operators draw from a seed in the model's state."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F

import kernel_lens as kl
from comparing import Function
from support import both_backends, compile_function, device_of

COUNT = 4000
WEIGHTS = torch.tensor([1.0, 0, 3, 4])
# Each with its mean and its standard deviation.
DISTRIBUTIONS = {
    "rand": (lambda x: torch.rand(x.shape, device=x.device), 0.5, 12**-0.5),
    "uniform": (lambda x: x.bfloat16().uniform_(-1, 3), 1, 4 * 12**-0.5),
    "randn": (torch.randn_like, 0, 1),
    "normal": (lambda x: torch.normal(x + 2, 3.0), 2, 3),
    "exponential": (lambda x: x.clone().exponential_(4), 0.25, 0.25),
    "bernoulli": (lambda x: torch.bernoulli(x + 0.2), 0.2, 0.4),
    "randint": (lambda x: torch.randint(-2, 3, x.shape, device=x.device), 0, 2**0.5),
    "multinomial": (lambda x: torch.multinomial(x[:4] + WEIGHTS.to(x.device), len(x), True), 2.25, 0.9375**0.5),
}


@both_backends
def test_each_distribution_has_its_moments_and_no_two_are_correlated(backend):
    def forward(x):
        return [draw(x) for draw, _, _ in DISTRIBUTIONS.values()]

    x = torch.zeros(COUNT, device=device_of(backend))
    compiled = compile_function(forward, [x], backend)
    drawn = torch.stack([part.double().cpu() for _ in range(2) for part in compiled(x)])
    error = 4.5 / math.sqrt(COUNT)
    for row, (name, (_, mean, deviation)) in zip(drawn, [*DISTRIBUTIONS.items()] * 2, strict=True):
        assert abs(row.mean() - mean) < error * deviation and abs(row.std() / deviation - 1) < 1.5 * error, name
    assert (torch.cat([drawn, drawn.roll(1, 1)]).corrcoef() - torch.eye(2 * len(drawn))).abs().max() < error
    assert drawn[1].max() < 3 and set(drawn[6].tolist()) == {-2, -1, 0, 1, 2} and 1 not in drawn[7]


@both_backends
@pytest.mark.slow
def test_a_seed_repeats_the_numbers_and_verify_draws_the_same(backend):
    def forward(x):
        return torch.randperm(x.shape[0], device=x.device), F.gumbel_softmax(x, dim=0), x.exp().multinomial(2)

    x, before = torch.arange(9.0, device=device_of(backend)) / 4, torch.get_rng_state()
    compiled = compile_function(forward, [x], backend, dynamic_shapes=({0: torch.export.Dim("n", min=2, max=20)},))
    assert torch.equal(before, torch.get_rng_state())

    def orders(seed):
        compiled.manual_seed(seed)
        return [compiled(x)[0].tolist() for _ in range(2)]

    first = orders(7)
    assert first == orders(7) != orders(2**64 - 1) and first[0] != first[1] and sorted(first[0]) == list(range(9))
    assert compiled.verify(Function(forward), across_range=False).ok
    assert not compiled.verify(Function(lambda x: forward(2 * x)), across_range=False, check=False).ok
    with pytest.raises(kl.UsageError, match="seed=-1"):
        compiled.manual_seed(-1)


@both_backends
def test_each_load_has_a_seed_of_its_own_and_a_reset_keeps_it(backend):
    x = torch.zeros(8, device=device_of(backend))
    compiled = compile_function(torch.rand_like, [x], backend)
    models = [compiled, kl.load(compiled.path), kl.load(compiled.path), pickle.loads(pickle.dumps(compiled))]
    seeds = [model.get_state()["torch.random"][0] for model in models]
    draws = [model(x).tolist() for model in models]
    assert len(set(map(tuple, draws))) == len(models)
    compiled.reset_state()
    assert compiled(x).tolist() == draws[0]
    compiled.manual_seed(int(seeds[1]) % 2**64)
    for names in (None, ["torch.random"]):
        compiled(x)
        compiled.reset_state(names=names)
        assert compiled(x).tolist() == draws[1]


def test_a_row_of_the_state_is_reset_without_the_seed():
    total = torch.zeros(3)
    compiled = compile_function(lambda x: total.add_(torch.rand_like(x)) * 1, [torch.zeros(3)])
    compiled.manual_seed(5)
    compiled(torch.zeros(3))
    compiled.reset_state(row=0)
    compiled.reset_state(row=2)
    assert compiled.get_state()["torch.random"].tolist() == [5, 3]


@pytest.mark.parametrize("weights", [[1, -1], [0, 0], [1, math.nan]], ids=str)
def test_weights_that_are_no_distribution_are_an_error(weights):
    with pytest.raises(kl.RunError, match=r"test_random_numbers\.py"):
        compile_function(lambda x: x.multinomial(1), [torch.ones(2)])(torch.tensor(weights, dtype=torch.float32))


def test_a_generator_of_the_users_is_refused():
    generator = torch.Generator()
    with pytest.raises(kl.TraceError, match="generator of your own"):
        compile_function(lambda x: x + torch.rand(3, generator=generator), [torch.ones(3)])
