"""The check fails on planted faults whatever the module's own runs do, and passes honest rounding."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kernel_lens as kl
from comparing import Function
from kl_trace._verify.expected import Expected
from support import both_backends, compile_function, device_of


def sample(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@both_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("factor", "p"), [(0, 0.5), (1, 0.5), (1, 0.01)])
def test_a_module_with_dropout_on_is_not_repeatable(backend, dtype, factor, p):
    compiled = compile_function(lambda x: x * factor, [sample(50, 40).to(dtype)], backend)
    x = sample(50, 40).to(device_of(backend), dtype)
    with pytest.raises(kl.ValidationError, match=r"not repeatable: it draws random numbers.*eval\(\)"):
        compiled.verify(nn.Dropout(p), x)


@pytest.mark.parametrize(
    "noisy",
    [
        lambda x, source: x * source.uniform(0.9, 1.1),
        lambda x, source: x * torch.tensor([source.random() > 0.2 for _ in x]),
    ],
)
def test_chance_from_outside_pytorch_is_not_repeatable(noisy):
    source = random.Random(0)
    with pytest.raises(kl.ValidationError, match="not repeatable: two calls"):
        compile_function(lambda x: x * 1, [sample(200)]).verify(Function(lambda x: noisy(x, source)))


def test_a_rare_jump_does_not_pass_for_uninitialised_memory():
    calls = itertools.count()
    module = Function(lambda x: x * (5 if next(calls) == 3 else 1))
    with pytest.raises(kl.ValidationError, match="not repeatable"):
        compile_function(lambda x: x * (x > 0), [sample(200)]).verify(module)


def chaotic(x):
    x = x.sigmoid()
    for _ in range(60):
        x = 3.9 * x * (1 - x)
    return x


@pytest.mark.parametrize("planted", [torch.zeros_like, torch.sigmoid, lambda x: chaotic(x.flip(0))])
def test_sensitivity_to_rounding_excuses_no_fault(planted):
    compiled = compile_function(lambda x: (planted(x), x + 1), [sample(500)])
    with pytest.raises(kl.ValidationError, match=r"differs from PyTorch.*In output\[0\]"):
        compiled.verify(Function(lambda x: (chaotic(x), x + 1)))


def test_indices_that_all_move_excuse_no_fault():
    compiled = compile_function(lambda x: torch.zeros_like(x, dtype=torch.int64), [sample(500)])
    assert not compiled.verify(Function(lambda x: chaotic(x).argsort()), check=False).ok


def test_what_rounding_leaves_of_a_sum_that_cancels_passes():
    def forward(x):
        return F.layer_norm(x, (64,)).mean(-1)

    assert compile_function(forward, [sample(30, 64)]).verify(Function(forward)).ok


def with_error(exact, error, seed):
    noise = torch.randn(exact.shape, generator=torch.Generator().manual_seed(seed))
    return (exact + error * noise).bfloat16()


def agrees(expected, key, actual):
    return expected.difference(key, actual) is None and not expected.is_past_ceiling(key, actual)


@pytest.mark.parametrize("error", [0.02, 0.04, 0.08, 0.12])
@pytest.mark.slow(keep_every=2)
def test_logits_of_a_deep_model_may_move_as_rounding_moves_them(error):
    """The bundle is `error` away in relative L2. A disturbed run rounds more coarsely, and goes three times as far."""
    exact = sample(64, 2000)

    def outputs(logits):
        return {"logits": logits, "best": logits.argmax(-1), "top": logits.topk(50).indices, "p": logits.softmax(-1)}

    def run(disturbance):
        moves = disturbance is not None and disturbance.sign
        return outputs(
            with_error(exact, 3 * disturbance.sign * error if moves else 0, disturbance.seed + 1 if moves else 0)
        )

    expected, honest = Expected(run), outputs(with_error(exact, error, 9))
    for key, value in honest.items():
        assert agrees(expected, key, value), key
        assert not agrees(expected, key, torch.zeros_like(value)), key
        assert not agrees(expected, key, value.roll(1, 0)), key
    assert not agrees(expected, "logits", honest["logits"] / 2) and expected.unrepeatable is None


def test_a_lone_score_near_zero_may_move_as_rounding_moves_it():
    expected = Expected(lambda change: {"score": torch.tensor([0.01 + (0.1 * change.sign if change else 0)])})
    assert agrees(expected, "score", torch.tensor([0.03])) and not agrees(expected, "score", torch.tensor([0.3]))


def test_places_that_atomics_hand_out_may_come_in_any_order():
    turns = itertools.count()
    expected = Expected(lambda _: {"slots": torch.arange(100).roll(next(turns))})
    assert agrees(expected, "slots", torch.arange(100).flip(0)) and expected.unrepeatable is None
    assert not agrees(expected, "slots", torch.zeros(100, dtype=torch.int64))
