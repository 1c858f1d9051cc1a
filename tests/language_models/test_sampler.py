"""The kernels that choose a language model's tokens, against the filters of `transformers`."""

import math

import numpy as np
import pytest
import torch

import kernel_lens as kl
from support import both_backends, device_of

transformers = pytest.importorskip("transformers")

LAST = 99


class Sampler(torch.nn.Module):
    def forward(self, *inputs):
        from kernel_lens._llm.sampler import choose

        return choose(*inputs, LAST)


def arguments(logits, temperature=0.0, top_k=0, top_p=1.0, *, seeds=None, position=0, forced=-1):
    count, device = len(logits), logits.device
    rows = [torch.full((count,), value, device=device) for value in (0, position, forced)]
    seeds = torch.arange(count) if seeds is None else seeds
    return logits, *rows, seeds.to(device), torch.tensor([[temperature, top_k, top_p]] * count, device=device)


def interpreted(*inputs):
    from kl_trace import running_on

    with running_on(torch.device("cpu")):
        return Sampler()(*inputs)


def compiled(example, backend):
    rows = {0: torch.export.Dim("rows", min=1, max=4096)}
    return kl.compile(Sampler(), arguments(example), backends=backend, dynamic_shapes=[rows] * 6)


def probabilities(logits, temperature, top_k=0, top_p=1.0):
    """Those of `generate`, where tokens that tie with the last one kept are kept too."""
    scores = filtered = logits.double().cpu()[None] / temperature
    if top_k:
        filtered = transformers.TopKLogitsWarper(top_k)(None, filtered)
    if top_p < 1:
        filtered = transformers.TopPLogitsWarper(top_p)(None, filtered)
    return scores.masked_fill(scores < filtered[filtered.isfinite()].min(), -math.inf).softmax(-1)[0]


def assert_distributed(tokens, wanted):
    """A chi-squared test that a right sampler fails at one seed in 10,000. Rare tokens are pooled."""
    counts, expected = torch.bincount(tokens.cpu(), minlength=len(wanted)).double(), wanted * len(tokens)
    assert counts[wanted == 0].sum() == 0
    common = expected >= 5
    counts, expected = (torch.cat([values[common], values[~common].sum()[None]]) for values in (counts, expected))
    statistic = ((counts - expected) ** 2 / expected)[expected > 0].sum()
    freedom = (expected > 0).sum().double() - 1
    assert freedom > 0 and torch.special.gammaincc(freedom / 2, statistic / 2) > 1e-4


def random_logits(vocabulary, dtype, spread=3.0):
    return (torch.randn(vocabulary, generator=torch.Generator().manual_seed(0)) * spread - 8).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("top_k", "top_p"), [(1, 1.0), (40, 1.0), (1400, 1.0), (0, 0.9), (0, 1e-9), (12, 0.6)])
@pytest.mark.slow(keep_every=4)
def test_the_searches_keep_exactly_the_tokens_that_generate_keeps(dtype, top_k, top_p, monkeypatch):
    """The draw is given the search's result, and logits in which only two tokens can win."""
    from kernel_lens._llm import sampler

    logits = random_logits(1500, dtype)
    kept = probabilities(logits, 1.5, top_k, top_p) > 0
    weakest = logits.masked_fill(~kept, math.inf).argmin()
    strongest_other = logits.masked_fill(kept, -math.inf).argmax()
    draw, drawn = sampler.sample_draw_rows, []

    class Rigged:
        def __getitem__(self, grid):
            def launch(_, peaks, tallies, sampling, seeds, positions, scores, winners, **sizes):
                for token in (weakest, strongest_other):
                    alone = torch.full_like(logits, -math.inf).index_copy(0, token, logits[token])
                    draw[grid](alone, peaks, tallies, sampling, seeds, positions, scores, winners, **sizes)
                    drawn.append(bool(scores.max() > -math.inf))

            return launch

    monkeypatch.setattr(sampler, "sample_draw_rows", Rigged())
    interpreted(*arguments(logits[None], 1.5, top_k, top_p))
    assert drawn == [True, False]


@both_backends
def test_a_step_leaves_the_next_ones_inputs(backend):
    logits = random_logits(1500, torch.bfloat16).repeat(5, 1).to(device_of(backend))
    run = compiled(logits, backend)
    logits[0, [3, 1200]], logits[1, 1499], logits[2, 700], logits[3, 5], logits[4] = 9, 9, math.nan, math.inf, -math.inf
    for settings in ((), (1e-20, 1, 0.5)):
        inputs = arguments(logits, *settings, position=LAST - 1)
        first = run(*inputs).tolist()
        assert first[0] in ((3, 1200) if settings else (3,)) and first[1:] == [1499, -1, -1, -1]
        assert [tensor.tolist() for tensor in inputs[1:3]] == [[first[0], 1499, 0, 0, 0], [LAST] * 5]
    inputs = arguments(logits[:1], position=LAST, forced=8)
    assert run(*inputs).item() == 8 and [tensor.item() for tensor in inputs[1:4]] == [8, LAST, -1]


def test_draws_follow_the_distribution_in_the_interpreter():
    logits = torch.tensor([1.0, -math.inf, 0.0, 2.0, -1.0], dtype=torch.float16)
    inputs = arguments(logits.repeat(150, 1), 2.0, seeds=torch.arange(150) // 10)
    inputs[2].copy_(torch.arange(150) % 10)
    assert_distributed(interpreted(*inputs), probabilities(logits, 2.0))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_draws_follow_the_distribution(dtype):
    logits = random_logits(50_257, dtype).cuda().repeat(4096, 1)
    run = compiled(logits[:2].clone(), "onnx")
    for settings in ((1.0,), (0.7, 50), (1.3, 0, 0.8), (1.0, 200, 0.9)):
        draws = [run(*arguments(logits, *settings, position=position)) for position in range(16)]
        assert_distributed(torch.cat(draws), probabilities(logits[0], *settings))
        assert torch.equal(run(*arguments(logits, *settings)), draws[0]) and not torch.equal(*draws[:2])


def test_each_row_has_its_own_settings():
    logits = random_logits(1500, torch.float32, spread=1.0).repeat(3, 1)
    settings = [(0.0, 0, 1.0), (2.0, 40, 1.0), (1.0, 0, 0.7)]
    together = arguments(logits, seeds=torch.full((3,), 7))
    together[5].copy_(torch.tensor(settings))
    alone = [interpreted(*arguments(logits[:1], *one, seeds=torch.tensor([7]))).item() for one in settings]
    assert interpreted(*together).tolist() == alone and len(set(alone)) > 1


class Adjuster(torch.nn.Module):
    def forward(self, *inputs):
        from kernel_lens._llm.sampler import adjust

        return adjust(*inputs)


@both_backends
def test_penalties_and_a_grammar_change_each_row_by_its_own(backend):
    logits = (random_logits(1100, torch.bfloat16) + 8).repeat(3, 1)
    history = torch.tensor([[5, 1099, 5, 7, 7, 1099, -1], [1, 2, 3, 4, 5, 6, 7], [9, -1, -1, -1, -1, -1, -1]])
    is_allowed = torch.ones(3, 1120, dtype=torch.bool)
    is_allowed[2] = torch.arange(1120) % 3 == 1
    allowed = torch.from_numpy(np.packbits(is_allowed.numpy(), axis=1, bitorder="little").view(np.int32))
    adjustments = torch.tensor([[1.5, 0.5, 0.25, 0], [1, 0, 0, 0], [1, 0, 0, 0]])
    inputs = (logits, adjustments, history.int(), torch.tensor([3, 1, 1], dtype=torch.int32), allowed)
    inputs = tuple(tensor.to(device_of(backend)) for tensor in inputs)
    wanted = logits.float().masked_fill(~is_allowed[:, :1100], -math.inf)
    wanted[:1] = transformers.RepetitionPenaltyLogitsProcessor(1.5)(history[:1, :6], wanted[:1])
    wanted[0, 7] -= 0.5 + 2 * 0.25
    wanted[0, 1099] -= 0.5 + 0.25
    torch.testing.assert_close(kl.compile(Adjuster(), inputs, backends=backend)(*inputs).cpu(), wanted)
