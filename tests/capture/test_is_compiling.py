"""What code hears from `torch.compiler.is_compiling()` in a trace, and `torch.cond`."""

import importlib.util
import threading

import pytest
import torch
from torch import cond
from torch.compiler import is_compiling, is_exporting

import kernel_lens as kl
from comparing import assert_matches
from kernels import scaled
from support import check, compile_function

X = torch.randn(5)


def test_code_that_can_be_traced_as_in_eager_is():
    def model(x):
        return x.clamp(max=100) if is_compiling() else x + 0

    check(compile_function(model, [X]), model, [X * 1000])


def test_only_the_tracing_thread_is_compiling():
    def elsewhere():
        answers = []
        thread = threading.Thread(target=lambda: answers.append(is_compiling()))
        thread.start()
        thread.join()
        return answers[0]

    def model(x):
        assert is_compiling() or x.isfinite().all()
        return x + 1, is_compiling(), is_exporting(), elsewhere()

    assert compile_function(model, [X])(X)[1:] == (True, False, False)
    assert is_compiling() is False


def test_code_that_would_skip_its_kernel_keeps_it():
    compiled = compile_function(lambda x: x * 2 if is_compiling() else scaled(x), [X])
    assert [kernel.name for kernel in compiled.kernels] == ["scale"]


def test_a_branch_for_compilers_that_cannot_be_traced_is_not_taken():
    check(compile_function(lambda x: x.nonzero() if is_compiling() else x + 1, [X]), lambda x: x + 1, [X])


def test_a_library_hears_true_only_if_it_needs_to(tmp_path):
    def installed(name):
        file = tmp_path / "site-packages" / f"{name}.py"
        file.parent.mkdir(exist_ok=True)
        file.write_text("import torch\ndef asks():\n    return torch.compiler.is_compiling()\n")
        spec = importlib.util.spec_from_file_location(name, file)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    checking, other = installed("checking"), installed("other")

    def model(x):
        assert checking.asks() or x.isfinite().all()
        return x + 1, checking.asks(), other.asks()

    assert compile_function(model, [X])(X)[1:] == (True, False)


def test_cond_is_a_branch(caplog):
    def model(x):
        x = cond(True, torch.sin, torch.cos, (x,))
        return cond(x.shape[0] > 3, lambda y: y + 1, lambda y: y - 1, (x,))

    compiled = compile_function(model, [X], dynamic_shapes=({0: torch.export.Dim("n", min=4, max=9)},))
    check(compiled, model, [torch.randn(8)])
    compiled = compile_function(lambda x: cond(x.sum() > 0, torch.sin, torch.cos, (x,)), [X])
    check(compiled, torch.sin, [X.abs()])
    check(compiled, torch.cos, [-X.abs()])


def test_the_static_cache_wrapper_of_transformers():
    transformers = pytest.importorskip("transformers")
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    config = transformers.MistralConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    model = transformers.MistralForCausalLM(config).eval()
    model.generation_config.cache_implementation = "static"
    wrapper = TorchExportableModuleWithStaticCache(model, batch_size=1, max_cache_len=8)
    calls = [{"input_ids": torch.tensor([[3 + at]]), "cache_position": torch.tensor([at])} for at in range(3)]
    compiled = kl.compile(wrapper, (), kwargs=calls[0], backends=["reference"], optimize=False)
    with torch.no_grad():
        for call in calls:
            assert_matches(compiled(call["input_ids"], None, call["cache_position"]), wrapper(**call))
