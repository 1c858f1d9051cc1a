"""Quantised checkpoints load with their weights still packed, and compile to the numbers of the widened model."""

import pytest
import torch
from typer.testing import CliRunner

import kernel_lens as kl
from comparing import assert_matches
from generated import operators, randn
from kernel_lens._cli import app
from kernel_lens._llm.extra import load_llm
from support import both_backends, device_of

transformers = pytest.importorskip("transformers")

from safetensors.torch import load_file, save_file  # noqa: E402

from corpus import language_models as tiny  # noqa: E402
from kernel_lens._llm.loading.load import load_checkpoint  # noqa: E402
from quantised_checkpoints import FORMATS, save_quantised, set_quantisation  # noqa: E402

# 192 is no multiple of float8's blocks of 128.
SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 1}
IDS = torch.tensor([[5, 6, 7, 90, 3]])


@pytest.fixture(autouse=True)
def _by_rule(monkeypatch):
    monkeypatch.setenv("KERNEL_LENS_TUNE", "0")


def llama(**options):
    return tiny.llama(**SIZES | options).half()


def experts(kind="qwen3_moe"):
    """Eleven experts, so that their names do not sort as their numbers do."""
    counts = {"num_experts": 11, "moe_intermediate_size": 128} if kind == "qwen3_moe" else {"num_local_experts": 11}
    return tiny.from_config(kind, **tiny.HEADS | SIZES | counts, num_experts_per_tok=2).half()


def loaded(folder):
    return load_checkpoint(str(folder), liger=False, dtype=None)[0]


def assert_same_weights(model, wanted):
    weights = dict(wanted.named_parameters())
    assert "model.layers.0.self_attn.q_proj.weight" in weights
    for name, weight in weights.items():
        owner, _, attribute = name.rpartition(".")
        if not attribute.startswith("weight_"):  # A library's scales and zero points.
            assert torch.equal(getattr(model.get_submodule(owner), attribute), weight), name


def bytes_of(module):
    return sum(tensor.nbytes for tensor in module.state_dict().values())


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_gives_the_weights_that_it_stands_for(name, tmp_path):
    packed, plain = map(loaded, save_quantised(llama(attention_bias=True), FORMATS[name], tmp_path))
    assert_same_weights(packed, plain)
    assert bytes_of(packed.model.layers) < 0.6 * bytes_of(plain.model.layers)
    assert not any(module.training for module in packed.modules())


@pytest.mark.parametrize(
    "kind, name", [("qwen3_moe", "gptq in activation order"), ("qwen3_moe", "awq"), ("mixtral", "float8 by blocks")]
)
def test_experts_are_joined_as_transformers_joins_them(kind, name, tmp_path):
    packed, plain = map(loaded, save_quantised(experts(kind), FORMATS[name], tmp_path))
    assert_same_weights(packed, plain)
    assert bytes_of(packed.model.layers) < 0.6 * bytes_of(plain.model.layers)


def test_float8_weights_are_those_that_transformers_widens(tmp_path):
    folder, _ = save_quantised(llama(intermediate_size=256), FORMATS["float8 by blocks"], tmp_path)
    widened = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=widened)
    assert_same_weights(loaded(folder), theirs)


@pytest.mark.parametrize("name", [name for name in FORMATS if name.startswith("compressed")])
def test_compressed_weights_are_those_that_the_library_widens(name, tmp_path):
    pytest.importorskip("compressed_tensors")
    folder, _ = save_quantised(llama(), FORMATS[name], tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    theirs(IDS)  # Its first call widens the weights.
    assert_same_weights(loaded(folder), theirs)


def compile_and_compare(packed, plain, backend, *, dynamic):
    """Compile a part of a loaded model, and compare it with the same part of the widened one."""
    device = device_of(backend)
    packed, plain = packed.to(device), plain.to(device)
    first, *others = (randn(1, rows, 128).to(device) for rows in (5, 1, 37))
    shapes = ({1: torch.export.Dim("rows", max=40)},) if dynamic else None
    compiled = kl.compile(packed, (first,), backends=[backend], dynamic_shapes=shapes)
    with torch.no_grad():
        for x in (first, *others) if dynamic else (first,):
            assert_matches(compiled(x), plain(x))
    assert not {"Gemm", "MatMul"} & set(operators(compiled))
    assert (compiled.path / "weights.bin").stat().st_size < bytes_of(packed) + 65536
    return compiled


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", FORMATS)
@both_backends
@pytest.mark.slow(keep_every=22)
def test_each_format_is_unpacked_inside_its_products(name, dynamic, backend, tmp_path):
    folders = save_quantised(llama(intermediate_size=768), FORMATS[name], tmp_path)
    packed, plain = (loaded(folder).model.layers[0].mlp for folder in folders)
    compiled = compile_and_compare(packed, plain, backend, dynamic=dynamic)
    assert operators(compiled)["launch"] == 3
    assert all("flipped" in kernel.get_kernel_source() for kernel in compiled.generated_kernels)


@pytest.mark.parametrize("name, dynamic", [("gptq", True), ("float8 by blocks", False)])
@both_backends
@pytest.mark.slow
def test_experts_stay_packed(name, dynamic, backend, tmp_path):
    models = [loaded(folder) for folder in save_quantised(experts(), FORMATS[name], tmp_path)]
    for model in models:
        model.set_experts_implementation("grouped_mm")
    compile_and_compare(*(model.model.layers[0].mlp for model in models), backend, dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
@both_backends
@pytest.mark.slow
def test_the_float8_layer_of_transformers(dynamic, backend):
    """It is what `use_optimized_inference=True` makes of a compressed-tensors checkpoint."""
    from transformers.integrations.compressed_tensors import CompressedTensorsFP8Linear, quantize_fp8_per_row

    device = device_of(backend)
    layer = CompressedTensorsFP8Linear(128, 256).requires_grad_(False).eval()
    layer.weight.copy_(torch.randn(256, 128))
    layer.weight_scale.uniform_(0.5, 1)
    layer.to(device)
    first, other = (randn(rows, 128, dtype=torch.bfloat16).to(device) for rows in (16, 37))
    shapes = ({0: torch.export.Dim("rows", max=40)},) if dynamic else None
    compiled = kl.compile(layer, (first,), backends=[backend], dynamic_shapes=shapes, validate=backend == "onnx")
    for x in (first, other)[: 1 + dynamic]:
        codes, scales = quantize_fp8_per_row(x)
        product = codes.float() @ layer.weight.float().T
        assert_matches(compiled(x), (product * scales[:, None] * layer.weight_scale).bfloat16())


@pytest.mark.slow
def test_a_layer_that_compressed_tensors_has_loaded(tmp_path):
    pytest.importorskip("compressed_tensors")
    folder, _ = save_quantised(llama(), FORMATS["compressed int4"], tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model(IDS)
    layer, x = model.model.layers[0].mlp, randn(5, 128)
    assert_matches(kl.compile(layer, (x,), backends=["reference"])(x), layer(x).detach())


@pytest.mark.parametrize("name", ["awq", "float8 by blocks"])
@both_backends
@pytest.mark.slow
def test_the_command_line_compiles_a_folder(name, backend, tmp_path):
    folder, plain = save_quantised(llama(), FORMATS[name], tmp_path)
    options = ["-b", backend, "--name", "packed", "--max-batch", "1", "--max-length", "8"]
    result = CliRunner().invoke(app, ["compile", str(folder), *options], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    wanted, _ = tiny.generated(loaded(plain).to(device_of(backend)), [5, 6, 7], 2)
    assert load_llm("packed", backend).generate([5, 6, 7], 2, temperature=0) == wanted


@pytest.mark.slow
def test_a_torchao_checkpoint_is_left_to_transformers(tmp_path):
    ao = pytest.importorskip("torchao.quantization")
    llama().save_pretrained(tmp_path / "plain")
    config = transformers.TorchAoConfig(ao.Int8WeightOnlyConfig(set_inductor_config=False))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "plain", quantization_config=config)
    model.save_pretrained(tmp_path / "quantised")
    layer, x = loaded(tmp_path / "quantised").model.layers[0].mlp, randn(5, 128)
    compiled = kl.compile(layer, (x,), backends=["reference"])
    assert_matches(compiled(x), model.model.layers[0].mlp(x).detach())
    assert (compiled.path / "weights.bin").stat().st_size < 1.5 * 3 * 128 * 192


COMPRESSED = FORMATS["compressed int4"][1]
NVFP4 = COMPRESSED["config_groups"]["group_0"] | {"format": "nvfp4-pack-quantized"}


@pytest.mark.parametrize(
    "settings, cause",
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "with bitsandbytes, which"),
        ({"quant_method": "unheard-of"}, "with unheard-of, which"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "gptq in the format marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "awq in the format gemv"),
        (COMPRESSED | {"config_groups": {"group_0": NVFP4}}, "in the format nvfp4-pack-quantized"),
        (COMPRESSED | {"transform_config": {"config_groups": {"u": {}}}}, "with transforms"),
        ({"quant_method": "awq", "group_size": 32}, r"layer model.layers.0.mlp.down_proj has 192 inputs.*qweight"),
    ],
)
def test_another_scheme_is_refused_by_name(settings, cause, tmp_path):
    folder, _ = save_quantised(llama(), FORMATS["gptq"], tmp_path)
    set_quantisation(folder, settings)
    with pytest.raises(kl.UsageError, match=cause):
        loaded(folder)


@pytest.mark.parametrize(
    "part, change, cause",
    [
        ("qzeros", None, "up_proj has no qzeros"),
        ("qweight", None, "lack model.layers.0.mlp.up_proj.weight"),
        ("qweight", lambda words: words[:12], "up_proj has 3 bits for each weight"),
        ("g_idx", lambda groups: groups + 1, "in one of its 4 groups"),
        ("bias", lambda bias: bias + 1, "no place for model.layers.0.mlp.up_proj.bias"),
    ],
)
def test_a_layer_that_does_not_fit_is_refused(part, change, cause, tmp_path):
    folder, _ = save_quantised(llama(), FORMATS["gptq"], tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensor = tensors.pop(name := f"model.layers.0.mlp.up_proj.{part}")
    save_file(tensors | ({name: change(tensor)} if change else {}), folder / "model.safetensors")
    with pytest.raises(kl.UsageError, match=cause):
        loaded(folder)
