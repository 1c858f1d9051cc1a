"""What `optimize=` does to a whole model."""

import logging

import pytest
import torch

import kernel_lens as kl
from comparing import Function, assert_matches
from kernels import scaled
from kl_core import WEIGHTS
from support import check, compile_function


@pytest.mark.parametrize("optimize", [False, True])
def test_quantised_weights_stay_quantised_in_the_bundle(optimize):
    layers = [(torch.randint(-9, 9, (256, 256), dtype=torch.int8), torch.rand(256, 1) / 99) for _ in range(3)]

    def forward(x):
        for codes, scales in layers:
            x = torch.nn.functional.linear(x, codes.float() * scales)
        return x

    compiled = compile_function(forward, [torch.randn(1, 256)], optimize=optimize)
    assert (compiled.path / WEIGHTS).stat().st_size < 1.1 * 3 * 256 * 256
    check(compiled, forward, [torch.randn(1, 256)])


def test_state_is_not_folded():
    module = Function(lambda x: x * module.count.add_(1).exp())
    module.register_buffer("count", torch.zeros(()))
    compiled = kl.compile(module, torch.ones(2), backends=["reference"], optimize=True)
    assert_matches([compiled(torch.ones(2)) for _ in range(3)], [module(torch.ones(2)) for _ in range(3)])


def test_launches_keep_their_ids(monkeypatch, capsys):
    def forward(x):
        scaled(x + 1)
        return scaled(scaled(x.sin()).cos()) + 1

    monkeypatch.setenv("KERNEL_LENS_PRINT_TAPE", "1")
    compiled = compile_function(forward, [torch.ones(4)])
    assert [kernel.number for kernel in compiled.kernels] == [1, 2]
    assert [kernel.number for kernel in compiled.generated_kernels] == [3, 4, 5]
    traced, *_, generated = capsys.readouterr().err.split("The tape after ")[1:]
    assert "aten.sin" in traced and "launch 0" in traced
    assert (
        generated.startswith("generate_kernels") and "launch 3: fused_sin" in generated and "launch 0" not in generated
    )


def test_a_model_with_no_launch_keeps_a_plain_graph(caplog):
    with caplog.at_level(logging.INFO, "kernel_lens"):
        compiled = compile_function(lambda x: (x * 2).softmax(-1).sin(), [torch.ones(2, 9)])
    assert not compiled.bundle.manifest.kernels
    assert "optimize=True (--optimize) would run its 3 operators as 1 kernels" in caplog.text


@pytest.mark.parametrize("function", [torch.argmax, torch.asinh, lambda x: x.cumprod(0)])
def test_unless_an_operator_is_unfaithful_on_the_cpu_or_missing(function):
    compiled = compile_function(function, [torch.ones(9)])
    assert len(compiled.generated_kernels) == 1
    check(compiled, function, [torch.randn(9)])


@pytest.mark.parametrize("optimize", ["yes", 1, None])
def test_an_unknown_setting_is_refused(optimize):
    with pytest.raises(kl.UsageError, match=r'(?s)optimize=.*"auto", True or False'):
        compile_function(torch.sin, [torch.ones(2)], optimize=optimize)
