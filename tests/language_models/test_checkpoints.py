"""A checkpoint, saved as users save theirs, gives the clean one's answer or an error that names the cause."""

import codecs
import json
import shutil

import pytest
import torch
from typer.testing import CliRunner

import kernel_lens as kl
from kernel_lens._cli import app
from kernel_lens._llm.checkpoint import names_checkpoint
from kernel_lens._llm.extra import load_llm
from kernel_lens._llm.quantise import quantise
from support import both_backends, device_of

transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

from corpus import language_models as tiny  # noqa: E402
from kernel_lens._llm.loading.load import load_checkpoint  # noqa: E402
from uncompiled import uncompiled  # noqa: E402

TEMPLATE = "{% for m in messages %}\n{{ m.role[0] }}:{{ m.content }}\n{% endfor %}\na:"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 99\n"
TOKENIZER, COUNT = tiny.byte_tokenizer(chat_template=TEMPLATE), 3


@pytest.fixture
def model():
    made = tiny.llama(vocab_size=256).eval()
    made.lm_head.weight.data[94:] = 0  # It answers in ASCII.
    return made


@pytest.fixture
def folder(model, tmp_path):
    for part in (model, TOKENIZER):
        part.save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


def expected(model, content="hi"):
    prompt = TOKENIZER.encode(f"u:{content}\na:")
    return TOKENIZER.decode(tiny.generated(model, prompt, COUNT)[0])


def loaded(folder):
    model, tokenizer = load_checkpoint(str(folder), liger=False, dtype=None)
    return uncompiled(model, folder.parent / "bundle", tokenizer)


def answer(folder):
    return loaded(folder).generate([{"role": "user", "content": "hi"}], COUNT, temperature=0)


def command(*arguments, code=0, stdin=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), input=stdin, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def refusal_of(source):
    return command("compile", source, "-b", "reference", code=1).stderr.partition("Error: ")[2]


def rewrite(file, change):
    file.write_bytes(change(file.read_bytes()))


def update(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def change_weights(file, change):
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    save_file(change(weights), file, {"format": "pt"})


def save_adapter(folder, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj", "up_proj"], init_lora_weights=False, lora_alpha=64, **options)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)
    tuned = peft.get_peft_model(base, config).eval()
    tuned.save_pretrained(folder.parent / "adapter")
    return tuned, folder.parent / "adapter"


@both_backends
def test_an_adapter_is_compiled_and_answers_a_prompt_on_stdin(backend, model, folder):
    update(folder / "generation_config.json", do_sample=True, temperature=9.0, min_p=0.05)
    tuned, adapter = save_adapter(folder, task_type="CAUSAL_LM")
    optimize = "--no-optimize" if backend == "reference" else "--optimize"
    command("compile", adapter, "-b", backend, optimize, "--max-batch", 1, "--max-length", 32)
    greedy = ("generate", "adapter", "-n", COUNT, "--temperature", 0)
    assert command(*greedy, "-", stdin="hi").stdout == f"{expected(tuned)}\n" != f"{expected(model)}\n"
    saved_on_windows = codecs.BOM_UTF8 + "é\r\nb\r\n".encode()
    assert command(*greedy, stdin=saved_on_windows).stdout == f"{expected(tuned, 'é' + chr(10) + 'b')}\n"
    assert command("generate", "adapter", "hi", "-n", COUNT, "--seed", 1).stdout != f"{expected(tuned)}\n"
    for stdin, cause in (("é".encode("cp1252"), "not UTF-8"), ("\n", "is empty"), ("a" * 10**7, "does not fit")):
        assert cause in command(*greedy, stdin=stdin, code=1).stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_generation_config_keeps_its_stop_tokens_in_any_encoding(encoding, model, folder):
    file, wanted = folder / "generation_config.json", expected(model)
    file.write_text(json.dumps({"eos_token_id": [255, *TOKENIZER.encode(wanted[1])]}), encoding=encoding)
    assert answer(folder) == wanted[0]


@pytest.mark.parametrize("change", [lambda data: codecs.BOM_UTF8 + data, lambda data: data.replace(b"\n", b"\r\n")])
def test_a_chat_template_saved_on_windows_gives_the_same_prompt(change, model, folder):
    rewrite(folder / "chat_template.jinja", change)
    assert answer(folder) == expected(model)


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: name.replace("layers.1.", "layers.1._orig_mod."),
    ],
)
def test_weights_saved_from_a_wrapped_module_are_loaded(rename, model, folder):
    change_weights(folder / "model.safetensors", lambda weights: {rename(name): one for name, one in weights.items()})
    assert answer(folder) == expected(model)


def test_separate_parts_and_old_buffers_are_left_out(model, folder):
    names = ("v_head.summary.weight", "model.visual.proj.weight", "model.layers.0.self_attn.masked_bias")
    change_weights(folder / "model.safetensors", lambda weights: weights | {name: torch.ones(2) for name in names})
    assert answer(folder) == expected(model)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda weights: {f"policy.{name}": one for name, one in weights.items()}, "no place for policy.lm_head"),
        (lambda weights: {name: one for name, one in weights.items() if "lm_" not in name}, "lack lm_head.weight."),
        (lambda weights: weights | {"model.layers.0.mlp.up_proj.bias": torch.ones(128)}, "no place for model.layers.0"),
        (lambda weights: weights | {"model.layers.2.mlp.up_proj.weight": torch.ones(2)}, "no place for model.layers.2"),
        (lambda weights: weights | {"lm_head.weight": torch.ones(300, 64)}, "lm_head.weight has the shape (300, 64)"),
    ],
)
def test_weights_that_do_not_match_are_named(change, cause, folder):
    change_weights(folder / "model.safetensors", change)
    assert cause in refusal_of(folder)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("model.safetensors", lambda _: LFS_POINTER, "is a pointer of Git LFS"),
        ("model.safetensors", lambda data: data[:-9], "cannot be read"),
        ("tokenizer.json", lambda _: LFS_POINTER, "is a pointer of Git LFS"),
        ("tokenizer_config.json", lambda data: codecs.BOM_UTF8 + data, "cannot be read: Unexpected UTF-8 BOM"),
        ("config.json", lambda data: data[:-9], "cannot be read"),
        ("chat_template.jinja", lambda data: data.decode().encode("utf-16"), "cannot be read: 'utf-8' codec"),
        ("generation_config.json", lambda _: b'{"eos_token_id": 2,}', "cannot be read as JSON"),
        ("generation_config.json", lambda _: b"", "cannot be read as JSON"),
        ("generation_config.json", lambda _: b"[]", "holds no JSON object"),
        ("generation_config.json", lambda _: b'{"max_new_tokens": 0}', "has a setting that is not valid"),
    ],
)
def test_a_damaged_file_is_named(name, change, cause, folder):
    rewrite(folder / name, change)
    assert f"{folder / name} {cause}" in refusal_of(folder)


def test_a_folder_without_a_tokenizer_takes_only_ids(tmp_path):
    """`AutoTokenizer` gives this family an empty tokenizer, and no error."""
    model = tiny.from_config("qwen2", **tiny.HEADS).eval()
    model.save_pretrained(folder := tmp_path / "saved")
    llm = loaded(folder)
    assert llm.generate([1, 2], 1) == tiny.generated(model, [1, 2], 1)[0]
    with pytest.raises(kl.InputError, match="without a tokenizer"):
        llm.generate("hi")
    (folder / "tokenizer_config.json").write_text("{}")
    assert "tokenizer has no vocabulary" in refusal_of(folder)


def test_an_adapters_own_tokenizer_and_generation_config_come_first(folder):
    _, adapter = save_adapter(folder)
    tiny.byte_tokenizer(chat_template="its own").save_pretrained(adapter)
    (adapter / "generation_config.json").write_text('{"eos_token_id": 7}')
    config = loaded(adapter).config
    assert (config.chat_template, config.stop_tokens) == ("its own", [7])


def test_an_adapter_that_does_not_match_or_has_lost_its_base_is_refused(folder):
    _, adapter = save_adapter(folder)
    change_weights(adapter / "adapter_model.safetensors", lambda weights: dict(list(weights.items())[1:]))
    assert "do not match its adapter_config.json: they lack" in refusal_of(adapter)
    shutil.rmtree(folder)
    assert "Set base_model_name_or_path" in refusal_of(adapter)


@pytest.mark.parametrize(
    ("kind", "architecture"),
    [
        ("bert", "BertForMaskedLM"),
        ("bert", "BertModel"),
        ("t5", "T5ForConditionalGeneration"),
        ("bart", "BartForConditionalGeneration"),
        ("vit", "ViTForImageClassification"),
        ("gpt2", "GPT2ForSequenceClassification"),
    ],
)
def test_a_model_that_is_not_causal_is_told_how_to_compile(kind, architecture, tmp_path):
    transformers.AutoConfig.for_model(kind, architectures=[architecture]).save_pretrained(tmp_path)
    refusal = refusal_of(tmp_path)
    assert f"is a {architecture}, and not a causal" in refusal and "kernel-lens compile file.py:function" in refusal


def test_a_name_without_an_owner_is_a_checkpoints_unless_a_module_has_it():
    assert all(map(names_checkpoint, ["gpt2", "gpt2-medium", "openai-community/gpt2", "Qwen2.5-0.5B"]))
    assert not any(map(names_checkpoint, ["", "support", "support:make", "models/make.py", "models/make.py:make"]))


@both_backends
@pytest.mark.parametrize("scheme", ["int4", "int8", "float8"])
@pytest.mark.slow(keep_every=3)
def test_a_checkpoint_is_quantised_as_torchao_does_it(scheme, backend, tmp_path):
    pytest.importorskip("torchao")
    dtype = torch.float32 if backend == "reference" else torch.bfloat16
    model = tiny.llama(vocab_size=256, hidden_size=128, intermediate_size=256, num_hidden_layers=1).eval().to(dtype)
    model.save_pretrained(tmp_path)
    command(
        "compile", tmp_path, "--quantize", scheme, "-b", backend, "--name", scheme, "--max-batch", 1, "--max-length", 8
    )
    llm = load_llm(scheme, backend)
    before = model.to(device_of(backend)).model.layers[0].mlp.up_proj.weight.clone()
    quantise(model, scheme)
    assert not torch.equal(model.model.layers[0].mlp.up_proj.weight.dequantize(), before)
    assert llm.generate([5, 6, 7], 1, temperature=0) == tiny.generated(model, [5, 6, 7], 1)[0]


def test_an_unknown_scheme_is_refused_before_loading(tmp_path):
    assert "float8, int8, int4" in command("compile", tmp_path, "--quantize", "int3", code=1).stderr
