"""`compile_causal_lm`, against the `generate` of `transformers`."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import kernel_lens as kl
import kl_llm
from comparing import assert_matches
from kernel_lens._cli import app
from kl_llm import LLM
from support import ON_GPU, device_of

transformers = pytest.importorskip("transformers")

from corpus import language_models as tiny  # noqa: E402
from uncompiled import assert_generates_alike, uncompiled  # noqa: E402

TESTS = Path(__file__).parents[1]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPERTS = tiny.HEADS | {"num_hidden_layers": 1, "num_experts": 12, "num_experts_per_tok": 2}
EXPERTS |= {"moe_intermediate_size": 32, "experts_implementation": "eager"}
OTHERS = {
    "learned_positions": lambda: tiny.from_config("gpt2", num_attention_heads=4),
    "all_sliding": lambda: tiny.from_config("mistral", **tiny.HEADS, sliding_window=tiny.WINDOW),
    "eager_attention": lambda: tiny.from_config("gemma2", **tiny.HEADS, sliding_window=4, attn_implementation="eager"),
    "convolutions": lambda: tiny.from_config("lfm2", **tiny.HEADS, layer_types=["conv", "full_attention"]),
    "local_attention": tiny.gpt_neo,
    "layers_without_state": lambda: tiny.from_config(
        "nemotron_h",
        **tiny.HEADS,
        hybrid_override_pattern="M-*",
        mamba_num_heads=4,
        mamba_head_dim=16,
        n_groups=1,
        ssm_state_size=8,
        chunk_size=8,
        num_hidden_layers=3,
    ),
}


def python(*arguments):
    path = os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-P", *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe", "gemma3", "qwen3_5", "mamba2", "lora", "int4", *OTHERS])
@pytest.mark.slow(keep_every=5)
def test_an_architecture_generates_alike_before_it_is_compiled(name, tmp_path):
    if name == "lora":
        pytest.importorskip("peft")
    model = (tiny.ARCHITECTURES | OTHERS)[name]()
    assert_generates_alike(uncompiled(model, tmp_path), model, tiny.prompts(2, 16, 1), 3)


@pytest.mark.parametrize("name", tiny.FAMILIES)
@pytest.mark.slow(keep_every=3)
def test_a_family_generates_alike_before_it_is_compiled(name, tmp_path):
    pytest.importorskip("fla.models" if name.startswith("fla") else "torch")
    model = tiny.FAMILIES[name]()
    assert_generates_alike(uncompiled(model, tmp_path), model, tiny.prompts(11, 1), 2)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow(keep_every=2)
def test_greedy_tokens_depend_on_no_neighbour_order_prefix_or_full_cache(seed):
    draw, model = random.Random(seed), tiny.llama(num_hidden_layers=1).eval()
    stems = tiny.prompts(34, 34)
    prompts = [[*draw.choice(stems)[: draw.choice([13, 14, 30, 31])], draw.randrange(99)] for _ in range(7)]
    wanted = [tiny.generated(model, prompt, 5)[0] for prompt in prompts]
    options = {"max_batch": 3, "max_length": 48, "prefill_chunk": 16, "backends": "reference", "optimize": False}
    path = kl.compile_causal_lm(model, **options).model.path
    with kl_llm.load(path) as llm:
        assert llm.generate(prompts, 5) == wanted and llm.statistics.reused_tokens
    with kl_llm.load(path, cache_tokens=48) as llm:
        order = draw.sample(range(len(prompts)), len(prompts))
        assert llm.generate([prompts[at] for at in order], 5) == [wanted[at] for at in order]
        assert llm.generate([stems[0][:14], stems[1][:14], stems[1][:13]], 5) == [
            tiny.generated(model, prompt, 5)[0] for prompt in (stems[0][:14], stems[1][:14], stems[1][:13])
        ]


@pytest.mark.parametrize("backend", [pytest.param("reference", marks=pytest.mark.slow), ON_GPU])
def test_new_weights_replace_the_old_ones_and_what_they_left_in_the_cache(backend, tmp_path):
    model, (prompt,) = tiny.llama(num_hidden_layers=1).to(device_of(backend)).eval(), tiny.prompts(20)
    options = {"max_batch": 1, "max_length": 32, "prefill_chunk": 32, "optimize": backend != "reference"}
    with kl.compile_causal_lm(model, backends=backend, **options) as llm:
        old = llm.generate(prompt, 3)
        with torch.no_grad():
            for weight in model.parameters():
                weight.add_(torch.randn_like(weight) / 4)
        wanted = tiny.generated(model, prompt, 3)[0]
        llm.load_weights(model.state_dict())
        assert llm.generate(prompt, 3) == wanted != old and not llm.statistics.reused_tokens
        llm.export(tmp_path / "new")
    with kl_llm.load(tmp_path / "new") as llm:
        assert llm.generate(prompt, 3) == wanted


def test_a_repetition_penalty_and_stop_tokens_come_from_the_generation_config(tmp_path):
    model, prompts = tiny.llama(vocab_size=12).eval(), [[1, 2, 3, 4], [5]]
    plain = [tiny.generated(model, prompt, 6)[0] for prompt in prompts]
    model.generation_config.repetition_penalty = 3.0
    penalised = [tiny.generated(model, prompt, 6)[0] for prompt in prompts]
    model.generation_config.eos_token_id = penalised[0][4]
    wanted = [tiny.generated(model, prompt, 6)[0] for prompt in prompts]
    llm = uncompiled(model, tmp_path)
    assert plain != penalised != wanted == llm.generate(prompts, 6) == llm.generate(prompts[::-1], 6)[::-1]


def test_experts_are_grouped_at_every_size_and_the_model_keeps_its_setting(tmp_path):
    model, used = tiny.qwen3_moe(), set()
    setting = model.config._experts_implementation
    experts = model.model.layers[0].mlp.experts
    experts.register_forward_pre_hook(lambda module, _: used.add(module.config._experts_implementation))
    uncompiled(model, tmp_path)
    assert used == {"grouped_mm"} and model.config._experts_implementation == setting


def with_setting(**settings):
    model = tiny.llama()
    model.generation_config.update(**settings)
    return model


def ignoring_positions():
    model = tiny.llama()
    model.model.rotary_emb.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {"position_ids": torch.arange(args[0].shape[1])[None]}), with_kwargs=True
    )
    return model


@pytest.mark.parametrize(
    ("build", "options", "cause"),
    [
        (lambda: torch.nn.Linear(2, 2), {}, "got a Linear"),
        (lambda: tiny.llama().model, {}, "got a LlamaModel"),
        (
            lambda: tiny.from_config("bert", num_attention_heads=4),
            {},
            r"(?s)got a BertLMHeadModel.*kernel_lens.compile\(",
        ),
        (lambda: tiny.from_config("bloom", n_head=4), {}, "takes no position_ids"),
        (lambda: tiny.llama(attention_chunk_size=4), {}, "its logits differ"),
        (lambda: tiny.with_own_attention(masks=False), {}, "must apply its attention_mask"),
        (tiny.llama, {"max_batch": 1025}, "Give at most 1024"),
        (ignoring_positions, {}, r"its logits differ by \d+% at position \d+ from those with its own cache"),
        (lambda: tiny.llama(attn_implementation="flex_attention"), {}, "cannot take the mask"),
        (lambda: tiny.llama().to("meta"), {}, "weights are on meta"),
        (lambda: with_setting(num_beams=2), {}, "sets num_beams=2"),
        (lambda: with_setting(suppress_tokens=[3]), {}, r"sets suppress_tokens=\[3\]"),
        (tiny.llama, {"tokenizer": "gpt2"}, "got a str"),
        (tiny.llama, {"max_batch": 0}, "max_batch=0"),
        (tiny.llama, {"max_length": 2**44}, "does not fit in memory"),
    ],
)
def test_what_cannot_be_served_is_refused(build, options, cause):
    with pytest.raises((kl.UsageError, kl.TraceError), match=cause):
        kl.compile_causal_lm(build().eval(), backends="reference", **options)


def command(*arguments, code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


@pytest.mark.slow
def test_a_folder_is_compiled_and_answers(tmp_path):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(tiny.VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}w1 {{ m.content }} {% endfor %}{{ 'w2' if add_generation_prompt }}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    model = tiny.llama(num_hidden_layers=1).eval()
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "tiny")
    command(
        "compile", tmp_path / "tiny", "-b", "reference", "--max-batch", 3, "--max-length", 16, "-o", tmp_path / "out"
    )
    for options, ids in ((["--system", "w5"], [1, 5, 1, 7, 9, 2]), (["--raw"], [7, 9])):
        answer = command("generate", tmp_path / "out", "w7 w9", "-n", 2, *options).stdout
        assert answer == f" {tokenizer.decode(tiny.generated(model, ids, 2)[0])}\n"
    assert "exceed max_length=16" in command("generate", "tiny", "w7", "-n", 16, code=1).stderr
    with LLM(kl.load("tiny")) as llm:
        assert_generates_alike(llm, model, tiny.prompts(9, 2, 1), 3)
        one, again, other = (llm.generate([[4], [4]], 2, temperature=9.0, seed=seed) for seed in (1, 1, 2))
        assert one == again != other and one[0] != one[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("compile {folder}", "cannot be loaded"),
        ("compile {folder} --dtype int8", "--dtype int8 is unknown"),
        ("compile {folder} --dynamic", "do not apply to a language model"),
        ("compile module:function --liger", "--liger is for a language model"),
        ("generate absent Hello", "neither a model"),
    ],
)
def test_a_mistake_on_the_command_line_gets_its_cause(arguments, cause, tmp_path):
    assert cause in command(*arguments.format(folder=tmp_path).split(), code=1).stderr


def test_a_checkpoint_is_told_from_a_damaged_bundle(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert "is a checkpoint" in command("generate", str(tmp_path), "Hello", code=1).stderr


def test_smollm2_with_liger_starts_its_answer_as_generate_does(empty_cache):
    """Generated matmuls would take the interpreter minutes for each token, so they stay with the runtime."""
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32, use_kernels=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    except OSError as error:
        pytest.skip(f"needs {SMOLLM2}: {error}")
    prompt = "The capital of France is"
    wanted = tokenizer.decode(tiny.generated(model, tokenizer.encode(prompt), 2)[0])
    del model
    options = "--liger -b reference --dtype float32 --no-optimize --max-batch 1 --max-length 16 --name smol"
    python("-m", "kernel_lens", "compile", SMOLLM2, *options.split())
    assert command("generate", "smol", prompt, "--raw", "-n", 2).stdout == f"{wanted}\n"
    assert {"_triton_rope", "_swiglu_forward_kernel"} < {kernel.name for kernel in kl.load("smol").kernels}
    command("cache", "remove", "smol")


def check_export(name, dtype, folder, backend):
    python("-m", "corpus.language_models", name, dtype, folder, backend)
    found = json.loads(python(TESTS / "production" / "serve_llm.py", folder, backend).splitlines()[-1])
    expected = json.loads((folder / "expected.json").read_text())
    if dtype == "float32":
        assert found["tokens"] == expected["tokens"] and found["streamed"] == expected["tokens"][0]
    else:
        assert_matches(torch.tensor(found["logits"]), torch.tensor(expected["logits"]), getattr(torch, dtype))
    assert found["sampled"][0] == found["sampled"][1] != found["sampled"][2]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_an_export_generates_alike_without_torch(name, dtype, tmp_path):
    pytest.importorskip({"lora": "peft", "liger_llama": "liger_kernel", "qwen3_5": "fla"}.get(name, "torch"))
    check_export(name, dtype, tmp_path, "onnx")


@pytest.mark.gpu
@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_an_export_of_a_family_generates_alike(name, tmp_path):
    pytest.importorskip("fla.models" if name.startswith("fla") else "torch")
    check_export(name, "float32", tmp_path, "onnx")


@pytest.mark.slow
def test_experts_that_loop_are_refused_with_a_remedy_that_works():
    model, ids = tiny.from_config("qwen3_moe", **EXPERTS).eval(), torch.tensor(tiny.prompts(9, 9))
    options = {"kwargs": {"use_cache": False}, "backends": ["reference"]}
    with torch.no_grad():
        wanted = model(ids[1:]).logits
    with pytest.raises(kl.TraceError, match=r'Fix: Call model.set_experts_implementation\("grouped_mm"\)'):
        kl.compile(model, (ids[:1],), **options)
    model.set_experts_implementation("grouped_mm")
    assert_matches(kl.compile(model, (ids[:1],), **options)(ids[1:], use_cache=False).logits, wanted)
