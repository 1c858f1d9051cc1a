"""Real engines in the process that compiled them, on torch's tensors."""

import importlib.util
import runpy
from pathlib import Path

import pytest
import torch
from trt_testing.cases import ALL, OTHER, Counter, as_tuple, compile_case

import kernel_lens as kl
from comparing import Function, assert_matches
from corpus import patterns

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not importlib.util.find_spec("tensorrt"), reason="needs TensorRT")]

BUILDING = "Building the TensorRT engine of"


def test_the_first_example_of_the_readme(tmp_path, caplog):
    model = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "quickstart.py"))["Matmul"]()
    a, b = (torch.randn(shape, device="cuda").half() for shape in [(128, 96), (96, 80)])
    compiled = kl.compile(model, (a, b), name="my_fast_matmul", backends=["onnx", "tensorrt"])
    assert any(name.endswith(".engine") for name in compiled.bundle.manifest.files)
    compiled.export(tmp_path / "deploy")
    for loaded in (compiled, kl.load(tmp_path / "deploy")):
        for backend in ["onnx", "tensorrt"] * 4:
            a = torch.randn_like(a)
            assert_matches(loaded.run((a, b), backend=backend), model(a, b))
        assert loaded.runner("tensorrt").why_not_replayed is None
    assert "not compared" not in caplog.text
    assert BUILDING not in caplog.text


def test_words_keep_every_bit():
    compiled, (module, inputs) = compile_case("every_type", "cuda"), ALL["every_type"](*OTHER, "cuda")
    for _ in range(4):
        for found, wanted in zip(compiled.run(inputs), as_tuple(module.reference(*inputs)), strict=True):
            assert torch.equal(found.flatten().view(torch.uint8), wanted.flatten().view(torch.uint8))


def test_methods_share_weights_and_state():
    module, count = Counter().cuda(), torch.export.Dim("count", min=1, max=16)
    x, ids = torch.randn(16, device="cuda").bfloat16(), torch.randperm(40, device="cuda")
    methods = {"add": kl.Method((ids[:3].clone(),), dynamic_shapes=({0: count},)), "score": kl.Method((x,))}
    compiled = kl.compile(module, methods=methods, name="trt_counter", backends="tensorrt", optimize=True)
    for part in ids.split(4):
        assert_matches(compiled.run((part.clone(),), method="add"), module.add(part))
        assert_matches(compiled.run((x,), method="score"), module.score(x))


def test_an_input_in_another_order():
    x = torch.randn(2, 3, 4, 6, device="cuda").contiguous(memory_format=torch.channels_last)
    module = Function(lambda x: patterns.run_affine(x, None, 2.0).sum(1))
    compiled = kl.compile(module, (x,), name="trt_channels_last", backends="tensorrt")
    for given in [x, x.contiguous()] * 3:
        assert_matches(compiled.run((given,)), (x * 2).sum(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_llama_generates(dtype):
    """In bfloat16 a near tie may fall either way, so only the first logits are compared."""
    pytest.importorskip("transformers")
    from corpus import language_models as tiny

    model, prompts = tiny.llama().to("cuda", dtype).eval(), tiny.prompts(30, 2, 1)
    llm = kl.compile_causal_lm(model, max_batch=4, max_length=64, backends="tensorrt", prefill_chunk=24)
    tokens, logits = zip(*(tiny.generated(model, prompt, 12) for prompt in prompts), strict=True)
    assert_matches(torch.from_numpy(llm.logits(prompts)), torch.stack(logits).cpu(), dtype)
    generated = llm.generate(prompts, 12)
    assert generated == (list(tokens) if dtype == torch.float32 else llm.generate(prompts[::-1], 12)[::-1])
