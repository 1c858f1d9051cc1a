"""The export for onnxruntime-genai, run by that package, against the `generate` of `transformers`."""

import functools
import gc
import importlib.util
import itertools
import json
from pathlib import Path

import pytest
import torch

import kernel_lens as kl
import kl_ort
from comparing import assert_matches
from kernel_lens._compile import compile_program
from kl_core import cached_models
from kl_trace import running_on
from production.models import scaled
from production.serve_genai import NEW_TOKENS

transformers = pytest.importorskip("transformers")

from corpus import language_models as tiny  # noqa: E402
from kernel_lens._llm.compiled import CompiledLLM  # noqa: E402
from kernel_lens._llm.genai import _DISABLED_OPTIMIZERS, export_for_genai  # noqa: E402
from uncompiled import uncompiled  # noqa: E402

needs_genai = pytest.mark.skipif(not importlib.util.find_spec("onnxruntime_genai"), reason="needs onnxruntime-genai")
SERVE, STOP = Path(__file__).with_name("serve_genai.py"), tiny.VOCABULARY - 1
UNOPTIMISED = functools.partial(compile_program, optimize=False)


def llama(**options):
    return tiny.llama(eos_token_id=STOP, **options).eval()


def served(python, folder, device, conversations):
    answers, logits = json.loads(python(SERVE, folder, device, json.dumps(conversations)).splitlines()[-1])
    return answers, torch.tensor(logits)


def expected(model, conversations):
    """Each prompt follows the earlier ones of its conversation, and their answers."""
    answers, logits = [], []
    for prompts in conversations:
        history = []
        answers.append([])
        for prompt in prompts:
            with running_on(model.device):
                tokens, first = tiny.generated(model, history + prompt, NEW_TOKENS)
            history += prompt + tokens
            answers[-1].append(tokens)
            logits.append(first.cpu())
    return answers, torch.stack(logits)


def byte_tokenizer():
    import tokenizers

    bytewise = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = dict(zip(sorted(bytewise.alphabet()), itertools.count()))
    template = "{% for m in messages %}<{{ m.content }}>{% endfor %}{% if add_generation_prompt %}:{% endif %}"
    return transformers.GPT2Tokenizer(vocabulary, [], chat_template=template)


@needs_genai
@pytest.mark.slow
def test_it_continues_conversations_with_the_generation_configs_penalty_and_stop(python, tmp_path):
    model, conversations = llama(num_hidden_layers=1), [tiny.prompts(7, 3), tiny.prompts(1), [[4, 4, 4, 9]]]
    plain, _ = expected(model, conversations)
    model.generation_config.repetition_penalty = 0.5
    wanted, wanted_logits = expected(model, conversations)
    assert wanted != plain
    stop = next(token for token in wanted[1][0][1:] if token not in itertools.chain(*wanted[0], *wanted[2]))
    model.generation_config.eos_token_id = [STOP, stop]
    wanted[1][0] = wanted[1][0][: wanted[1][0].index(stop)]  # It leaves the stop token out.
    names = cached_models()
    export_for_genai(model, None, 32, UNOPTIMISED, tmp_path / "out")
    answers, logits = served(python, tmp_path / "out", "cpu", conversations)
    assert_matches(logits, wanted_logits)
    assert answers == wanted and cached_models() == names


@needs_genai
@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_compiled_model_is_exported_and_answers_in_text(python, tmp_path, device):
    model, tokenizer = llama(vocab_size=257, num_hidden_layers=2).to(device), byte_tokenizer()
    model.lm_head.weight.data[94:] = 0  # The others are printable ASCII.
    model.model.norm.register_forward_hook(lambda module, inputs, x: scaled(x, -2.0))
    llm = kl.compile_causal_lm(model, tokenizer, max_batch=1, max_length=64, prefill_chunk=8, backends="onnx")
    folder = llm.export(tmp_path / "out", "onnxruntime-genai")
    config = json.loads((folder / "genai_config.json").read_text())
    assert config["model"]["decoder"]["session_options"]["provider_options"][0]["cuda"]["enable_cuda_graph"] == "1"
    messages, conversations = [{"role": "user", "content": "Hi é"}], [tiny.prompts(19, 3, 1), tiny.prompts(1)]
    (*wanted, (last,)), wanted_logits = expected(model, [*conversations, [tokenizer.encode("<Hi é>:")]])
    answers, logits = served(python, folder, device, [*conversations, [messages]])
    assert_matches(logits, wanted_logits)
    assert answers == [*wanted, [tokenizer.decode(last)]]

    with pytest.raises(kl.UsageError, match="no option backend="):
        llm.export(folder, "onnxruntime-genai", backend="onnx")
    del model
    gc.collect()
    with pytest.raises(kl.UsageError, match="Keep it in a variable"):
        llm.export(folder, "onnxruntime-genai")


@needs_genai
@pytest.mark.gpu
def test_replayed_steps_fill_a_cache_of_bfloat16(python, tmp_path):
    """A near tie may fall either way, so the second prompt follows whatever the first answer was."""
    model, (first, second) = llama().to("cuda", torch.bfloat16), tiny.prompts(9, 1)
    export_for_genai(model, None, 64, compile_program, tmp_path / "out")
    ((answer, _),), logits = served(python, tmp_path / "out", "cuda", [[first, second]])
    assert len(answer) == NEW_TOKENS
    assert_matches(logits, expected(model, [[first], [first + answer + second]])[1], torch.bfloat16)


@needs_genai
@pytest.mark.slow
def test_it_samples_if_the_generation_config_does(python, tmp_path):
    model = llama(num_hidden_layers=1)
    model.generation_config.update(do_sample=True, temperature=50.0)
    export_for_genai(model, None, 16, UNOPTIMISED, tmp_path / "out")
    search = json.loads((tmp_path / "out/genai_config.json").read_text())["search"]
    assert (search["do_sample"], search["temperature"], search["top_k"]) == (True, 50.0, 50)
    answers, logits = served(python, tmp_path / "out", "cpu", [[[4, 9]]] * 8)
    first_tokens = {answer[0] for (answer,) in answers if answer}
    assert len(first_tokens) > 1 and first_tokens <= set(logits[0].topk(50).indices.tolist())


def sampling_with_min_p():
    model = llama()
    model.generation_config.update(do_sample=True, min_p=0.1)
    return model


def branching():
    model = llama(num_hidden_layers=1)
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, x: x * 2 if x.shape[1] > 8 else x)
    return model


def counting():
    model = llama(num_hidden_layers=1)
    model.model.embed_tokens.register_buffer("calls", torch.zeros(()))
    model.model.embed_tokens.register_forward_hook(lambda module, inputs, x: x + module.calls.add_(1) * 1e-9)
    return model


LATENT = {"num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "v_head_dim": 8}
LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "intermediate_size": 32, "first_k_dense_replace": 2}


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (tiny.gemma3, "is for full attention"),
        (tiny.mamba2, "is for full attention"),
        (tiny.llama, "needs a stop token"),
        (sampling_with_min_p, "samples with min_p=0.1"),
        (lambda: tiny.from_config("deepseek_v3", **LATENT, eos_token_id=STOP), "different shapes"),
        pytest.param(branching, "depends on the number of tokens", marks=pytest.mark.slow),
        pytest.param(counting, r"keeps '.*calls' from call to call", marks=pytest.mark.slow),
    ],
)
def test_another_model_is_refused(build, cause, tmp_path):
    with pytest.raises(kl.UsageError, match=cause):
        export_for_genai(build().eval(), None, 32, UNOPTIMISED, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_it_does_not_export_old_weights_after_new_ones_were_loaded(tmp_path):
    model = llama(num_hidden_layers=1)
    loaded = uncompiled(model, tmp_path).model
    loaded.load_weights = lambda weights, prefix: None
    llm = CompiledLLM(loaded, model, None, UNOPTIMISED)
    llm.load_weights({})
    with pytest.raises(kl.UsageError, match="load_weights has not changed that"):
        llm.export(tmp_path / "out", "onnxruntime-genai")


def test_it_switches_off_the_optimisers_that_the_runner_does():
    assert tuple(_DISABLED_OPTIMIZERS.split(";")) == kl_ort.DISABLED_OPTIMIZERS
