"""The options of a call: their defaults, their checks, and what a model that an earlier release stored takes."""

import dataclasses

import pytest

from kl_core import BundleError, InputError, UsageError
from kl_llm import CONFIG_FILE, LLM, Options
from toy_llm import PAGED, STORED, Toy, bundle_of, expected, toy_llm


def test_the_generation_config_gives_the_defaults(tmp_path):
    tokens = expected([5], 6)
    config = dataclasses.replace(PAGED, stop_tokens=[tokens[1]], max_new_tokens=4)
    llm = LLM(Toy(bundle_of(tmp_path, {CONFIG_FILE: config.to_bytes()})))
    assert (llm.generate([5]), llm.generate([5], stop_tokens=[])) == (tokens[:2], tokens[:4])


def test_a_model_stored_in_the_first_version_opens_and_stays_greedy(tmp_path):
    stored = b"""{"version": 1, "vocabulary": 256, "max_batch": 3, "max_length": 40, "prefill_chunk": 4,
        "needs_clearing": true, "stop_tokens": [], "max_new_tokens": 3, "top_k": 0, "top_p": 1.0, "chat_template": null,
        "special_tokens": {}}"""
    llm = LLM(Toy(bundle_of(tmp_path, {CONFIG_FILE: stored})))
    assert llm.generate([5]) == expected([5], 3) and llm.config.temperature == 0


@pytest.mark.parametrize(
    ("temperature", "options", "sampling"),
    [
        (0.0, {}, (0, 0, 1)),
        (0.0, {"temperature": 2}, (2, 50, 0.9)),
        (0.0, {"top_k": 0, "top_p": 1.0, "min_p": 0}, (0, 0, 1)),
        (0.6, {}, (0.6, 50, 0.9)),
        (0.6, {"top_k": 0, "top_p": 0.5}, (0.6, 0, 0.5)),
        (0.6, {"temperature": 0}, (0, 0, 1)),
    ],
)
def test_a_call_overrides_each_default_of_sampling_alone(temperature, options, sampling):
    config = dataclasses.replace(PAGED, temperature=temperature, top_k=50, top_p=0.9)
    assert Options.of(options).sampling(config) == sampling


@pytest.mark.parametrize(
    ("prompts", "options", "error", "cause"),
    [
        ([], {}, InputError, "The prompt is empty"),
        ([[1], []], {}, InputError, "Prompt 1 is empty"),
        ([1, 256], {}, InputError, "has 256 at position 1"),
        ([[1], [-1]], {}, InputError, "Prompt 1 has -1 at position 0"),
        ([1.0], {}, InputError, "has 1.0 at position 0"),
        ([True], {}, InputError, "has True at position 0"),
        ([[1], 2], {}, InputError, "got a int"),
        (None, {}, InputError, "got a NoneType"),
        ("text", {}, InputError, "without a tokenizer"),
        ([1] * 40, {}, InputError, "its 40 tokens and 1 new exceed max_length=40"),
        ([1] * 30, {"max_new_tokens": 11}, InputError, "its 30 tokens and 11 new"),
        ([None] * 10**6, {}, InputError, "its 1000000 tokens"),
        ([1], {"max_new_tokens": -1}, UsageError, "max_new_tokens=-1"),
        ([1], {"temperature": float("nan")}, UsageError, "temperature=nan"),
        ([1], {"temperature": 10**400}, UsageError, "temperature=1000"),
        ([1], {"temperature": 1, "top_p": 0}, UsageError, "top_p=0"),
        ([1], {"temperature": 1, "top_k": 2.5}, UsageError, "top_k=2.5"),
        ([1], {"top_k": 5}, UsageError, "do nothing in greedy"),
        ([1], {"seed": -1}, UsageError, "seed=-1"),
        ([1], {"stop_tokens": "end"}, UsageError, "stop_tokens='end'"),
        ([1], {"max_tokens": 3}, UsageError, "no option 'max_tokens'"),
        ([1], {"min_p": 0.1}, UsageError, "do nothing in greedy"),
        ([1], {"presence_penalty": 3}, UsageError, "presence_penalty=3"),
        ([1], {"stop": ""}, UsageError, "stop=''"),
        ([1], {"stop": "a"}, InputError, "without a tokenizer"),
        ([1], {"n": 2}, UsageError, "Call complete"),
        ([1], {"tool_choice": "required"}, UsageError, "needs such a function"),
        ([1], {"template_arguments": {"a": 1}}, UsageError, "Give the prompt as messages"),
    ],
)
def test_a_mistake_is_found_before_anything_runs(prompts, options, error, cause, tmp_path):
    llm = LLM(toy := Toy(bundle_of(tmp_path, {CONFIG_FILE: PAGED.to_bytes()})))
    with pytest.raises(error, match=cause):
        llm.generate(prompts, **options)
    assert not toy.queued


def test_another_kind_of_bundle_is_refused(tmp_path):
    with pytest.raises(BundleError, match="not a language model"):
        LLM(Toy(bundle_of(tmp_path, {})))
    with pytest.raises(BundleError, match="of version 3"):
        LLM(Toy(bundle_of(tmp_path, {CONFIG_FILE: b'{"version": 3}'})))


def test_an_export_is_the_models_own_unless_it_must_compile(tmp_path):
    llm = LLM(toy := Toy(bundle_of(tmp_path, {CONFIG_FILE: PAGED.to_bytes()})))
    toy.export = lambda *arguments, **options: (arguments, options)
    assert llm.export("out", "triton-server", backend="onnx") == (("out", "triton-server"), {"backend": "onnx"})
    with pytest.raises(UsageError, match="what compile_causal_lm returns"):
        llm.export("out", "onnxruntime-genai")


def test_a_stored_model_refuses_what_it_cannot_apply_and_mixes_no_ways_of_sampling(tmp_path):
    with toy_llm(tmp_path, STORED) as llm:
        for options in ({"logprobs": 0}, {"repetition_penalty": 1.2}):
            with pytest.raises(UsageError, match="earlier release"):
                llm.complete([1], 1, **options)
        drawn = llm.generate([1], 30, temperature=1, seed=0)
        streams = [llm.stream([1], 30, temperature=temperature, seed=0) for temperature in (0, 1, 0)]
        assert list(map(list, streams)) == [expected([1], 30), drawn, expected([1], 30)]


def test_several_answers_have_their_own_draws_and_log_probabilities(tmp_path):
    with toy_llm(tmp_path) as llm:
        answers = llm.complete([[1], [2]], 3, n=2, temperature=1, seed=5)
        assert [answer.index for answer in answers] == [0, 1, 2, 3]
        assert len({tuple(answer.tokens) for answer in answers}) == 4
        (answer,) = llm.complete([9, 8], 3, logprobs=2)
    assert [one.token for one in answer.logprobs] == answer.tokens and answer.finish_reason == "length"
    for one in answer.logprobs:
        assert one.top == pytest.approx({one.token: 5 - one.token / 100, 0: 0}) and one.logprob == one.top[one.token]
