"""A compiled model follows its checkpoint's generation config, as the `generate` of `transformers` does."""

import pytest
import torch

import kernel_lens as kl
from support import ON_GPU, device_of

transformers = pytest.importorskip("transformers")

from corpus import language_models as tiny  # noqa: E402
from uncompiled import uncompiled  # noqa: E402

PROMPT = [1, 2, 3]


def llama(**settings):
    model = tiny.llama(num_hidden_layers=1).eval()
    for name, value in settings.items():
        setattr(model.generation_config, name, value)
    return model


def may_be_drawn(model):
    """The first tokens that `generate` gives a chance."""
    ids = torch.tensor([PROMPT], device=model.device)
    (scores,) = model.generate(ids, max_new_tokens=1, output_scores=True, return_dict_in_generate=True).scores
    return set(scores[0].isfinite().nonzero().flatten().tolist())


def drawn(llm, count):
    return {token for (token,) in llm.generate([PROMPT] * count, 1, seed=0)}


@pytest.mark.parametrize("backend", [pytest.param("reference", marks=pytest.mark.slow), ON_GPU])
def test_a_checkpoint_that_samples_does_so_unless_the_temperature_is_0(backend):
    model = llama(do_sample=True, temperature=1.5, min_p=0.6).to(device_of(backend))
    options = {"max_batch": 8, "max_length": 16, "optimize": backend != "reference"}
    with kl.compile_causal_lm(model, backends=backend, **options) as llm:
        found = drawn(llm, 16 if backend == "reference" else 512)
        assert len(found) > 1 and found <= may_be_drawn(model)
        assert backend == "reference" or found == may_be_drawn(model)
        assert llm.generate(PROMPT, 3, temperature=0) == tiny.generated(model, PROMPT, 3)[0]


@pytest.mark.parametrize(
    "settings", [{"top_k": 3}, {"top_p": 0.1}, {"top_p": 0.0}, {"min_p": 0.7}, {"top_k": 2, "min_p": 0.1}], ids=str
)
@pytest.mark.slow(keep_every=3)
def test_the_tokens_that_are_drawn_are_those_that_generate_may_draw(settings, tmp_path):
    model = llama(do_sample=True, temperature=1.3, **settings)
    assert drawn(uncompiled(model, tmp_path, max_batch=16), 16) == may_be_drawn(model)


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({}, (0, 50, 1)),
        ({"temperature": 0.6, "top_p": 0.9}, (0, 50, 0.9)),
        ({"do_sample": True}, (1, 50, 1)),
        ({"do_sample": True, "temperature": 0.6, "top_k": 0}, (0.6, 0, 1)),
        ({"do_sample": True, "temperature": 0, "top_k": -1}, (0, 0, 1)),
    ],
)
def test_what_a_config_leaves_out_has_the_default_of_generate(settings, wanted, tmp_path):
    config = uncompiled(llama(**settings), tmp_path).config
    assert (config.temperature, config.top_k, config.top_p) == wanted
    assert len(may_be_drawn(llama(do_sample=True))) == 50


@pytest.mark.parametrize("settings", [{"typical_p": 0.5}, {"eta_cutoff": 0.1}, {"top_h": 0.4}], ids=str)
@pytest.mark.parametrize("do_sample", [False, True])
def test_a_filter_that_is_not_applied_is_refused_only_in_sampling(settings, do_sample, tmp_path):
    model = llama(do_sample=do_sample, **settings)
    llm, (tokens, logits) = uncompiled(model, tmp_path), tiny.generated(model, PROMPT, 1)
    assert llm.generate(PROMPT, 1, temperature=0 if do_sample else None) == tokens
    assert llm.logits(PROMPT).argmax() == logits.argmax()
    with pytest.raises(kl.UsageError, match=f"samples with {next(iter(settings))}=0"):
        llm.generate(PROMPT, 1, temperature=None if do_sample else 1.0)


def test_its_max_length_ends_an_answer_unless_new_tokens_are_counted(tmp_path):
    model = llama(max_length=5)
    llm = uncompiled(model, tmp_path)
    assert llm.generate(PROMPT) == model.generate(torch.tensor([PROMPT]))[0, 3:].tolist()
    assert llm.generate(PROMPT * 2, 1) == tiny.generated(model, PROMPT * 2, 1)[0]
    with pytest.raises(kl.InputError, match="ends an answer at 5"):
        llm.generate(PROMPT * 2)


def test_whole_numbers_may_be_written_with_a_point(tmp_path):
    llm = uncompiled(llama(eos_token_id=[2.0, 7.0], top_k=20.0, max_new_tokens=2.0), tmp_path)
    assert repr((llm.config.stop_tokens, llm.config.top_k)) == "([2, 7], 20)" and len(llm.generate(PROMPT)) == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("eos_token_id", "</s>"),
        ("eos_token_id", [2, "3"]),
        ("do_sample", "false"),
        ("temperature", "0.7"),
        ("temperature", -1.0),
        ("top_p", 90),
        ("top_k", 0.5),
        ("min_p", 2.0),
        ("repetition_penalty", 0.0),
        ("max_new_tokens", 1.5),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(name, value):
    with pytest.raises(kl.UsageError, match=f"sets {name}=.*, which is not valid"):
        kl.compile_causal_lm(llama(**{name: value}), backends="reference")
