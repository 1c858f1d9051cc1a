"""Each pass alone: what it does to a tape, and that the tape still gives eager's results."""

import logging

import pytest
import torch

import kernel_lens as kl
from kernels import scaled
from kl_core import WEIGHTS, Expr
from kl_trace._capture.tracer import Tracer
from kl_trace._example import Example
from kl_trace._interpreter.tape import run_tape
from kl_trace._ir.tape import Operation, Write
from kl_trace._kernels.archs import choose_archs
from kl_trace._kernels.compiler import Compiler
from kl_trace._passes.batch_norms import fold_batch_norms
from kl_trace._passes.constants import fold_constants
from kl_trace._passes.dead_code import remove_dead_code
from kl_trace._passes.in_place import scatter_in_place
from kl_trace._passes.repeats import remove_repeats
from kl_trace._sizes.declare import declare
from support import Function, assert_matches, check, clones, compile_function


def after(apply, function, *inputs):
    """The tape after the pass, which must do to its inputs and results what `function` does."""
    module = function if isinstance(function, torch.nn.Module) else Function(function)
    example = Example(module, inputs)
    compiler = Compiler(choose_archs("sm_90", example.device))
    tape = apply(Tracer(example, declare(module, example, None, 1), compiler, generates=True).trace({}, {}).tape)
    ours, theirs = clones(inputs), clones(inputs)
    with torch.no_grad():
        assert_matches([run_tape(tape, ours, {}, Expr.of), ours], [module(*theirs), theirs])
    return tape


def operators(tape):
    return [event.op.overloadpacket.__name__ if isinstance(event, Operation) else "write" for event in tape.events]


def stored_bytes(tape):
    read = {
        ref.storage
        for event in tape.events
        if isinstance(event, Operation)
        for ref in event.args
        if hasattr(ref, "storage")
    }
    return sum(tape.storages[storage].data.nbytes for storage in read if tape.storages[storage].data is not None)


def test_dead_code_goes_and_updates_stay():
    def forward(x, y):
        (x.exp() + 1).mul_(2)
        y[0] = x[1].sin()
        return x.cos()

    assert operators(after(remove_dead_code, forward, torch.randn(3), torch.randn(3))) == ["sin", "write", "cos"]


def test_repeated_work_is_done_once():
    tape = after(remove_repeats, lambda x: sum(x.cos().exp() * layer for layer in (2, 3, 2.5)), torch.randn(3))
    assert [operators(tape).count(name) for name in ("cos", "exp", "mul")] == [1, 1, 3]


def test_work_is_repeated_where_something_has_changed():
    def forward(x):
        first, changed = x.cos(), x.sin()
        changed += 1
        unchanged = x.sin()
        x.mul_(2)
        return first, x.cos(), changed, unchanged, x.long() + 1, x.long() + True

    found = operators(after(remove_repeats, forward, torch.randn(3)))
    assert [found.count(name) for name in ("cos", "sin", "_to_copy")] == [2, 2, 1]


@pytest.mark.parametrize("affine", [False, True])
def test_a_batch_norm_becomes_one_multiply_add(affine):
    norm = torch.nn.BatchNorm2d(4096, affine=affine).eval()
    for tensor in (norm.running_mean, norm.running_var, *norm.parameters()):
        tensor.data.uniform_(0.5, 2)
    tape = after(lambda tape: fold_constants(fold_batch_norms(tape)), norm, torch.randn(2, 4096, 3, 2))
    assert operators(tape) == ["addcmul"]


def test_work_on_weights_alone_is_done_at_compile_time():
    weight, low, high = torch.randn(256, 256).half(), torch.randn(256, 4), torch.randn(4, 256)

    def forward(x):
        table = torch.zeros(256)
        table[1::2] = torch.arange(128).sin()
        return x @ (weight.float() + low @ high).half().T.contiguous() + table

    tape = after(fold_constants, forward, torch.randn(2, 256).half())
    assert operators(tape) == ["write", "mm", "add"] and stored_bytes(tape) == weight.nbytes


def test_folding_makes_no_weight_larger():
    codes, scales, tied = torch.randint(-9, 9, (256, 256), dtype=torch.int8), torch.rand(256), torch.randn(256, 256)
    tape = after(fold_constants, lambda x: (x @ (codes * scales)) @ tied @ (tied * 2), torch.randn(2, 256))
    assert operators(tape).count("mul") == 2
    assert stored_bytes(tape) == codes.nbytes + scales.nbytes + tied.nbytes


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


def test_folding_holds_no_intermediate_past_its_last_use(monkeypatch):
    from kl_trace._ir.constants import Constants

    weights, held, apply = [torch.randn(64, 128) for _ in range(6)], [], Constants.apply

    def watched(constants, event):
        apply(constants, event)
        held.append(sum(tensor.dtype == torch.float64 for tensor in constants.memory.values()))

    def fold(tape):
        with monkeypatch.context() as patch:
            patch.setattr(Constants, "apply", watched)
            return fold_constants(tape)

    after(fold, lambda x: [x * weight.double().sin().exp().float() for weight in weights], torch.randn(128))
    assert len(held) == 24 and max(held) == 2


def test_state_is_not_folded():
    module = Function(lambda x: x * module.count.add_(1).exp())
    module.register_buffer("count", torch.zeros(()))
    compiled = kl.compile(module, torch.ones(2), backends=["reference"], optimize=True)
    assert_matches([compiled(torch.ones(2)) for _ in range(3)], [module(torch.ones(2)) for _ in range(3)])


def test_a_scatter_writes_into_its_target():
    def forward(cache, places, new):
        cache[:, 1].index_copy_(1, places, new)
        return cache.index_put((places,), new.sum())

    tape = after(scatter_in_place, forward, torch.randn(5, 2, 6), torch.tensor([4, 1]), torch.randn(5, 2))
    assert not any(isinstance(event, Write) for event in tape.events)
    assert [event.outputs[0].storage == 0 for event in tape.events] == [True, False, False]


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
    assert "optimize=True would run its 3 operators as 1 kernels" in caplog.text


@pytest.mark.parametrize("function", [torch.argmax, torch.asinh, lambda x: x.cumprod(0)])
def test_unless_an_operator_is_unfaithful_on_the_cpu_or_missing(function):
    compiled = compile_function(function, [torch.ones(9)])
    assert len(compiled.generated_kernels) == 1
    check(compiled, function, [torch.randn(9)])


@pytest.mark.parametrize("optimize", ["yes", 1, None])
def test_an_unknown_setting_is_refused(optimize):
    with pytest.raises(kl.UsageError, match=r'(?s)optimize=.*"auto", True or False'):
        compile_function(torch.sin, [torch.ones(2)], optimize=optimize)
