"""Each pass alone: what it does to a tape, and that the tape still gives eager's results."""

import pytest
import torch

from kl_trace._ir.tape import Operation, Write
from kl_trace._ir.verifier import verify_tape
from kl_trace._passes.constants import fold_constants
from kl_trace._passes.dead_code import remove_dead_code
from kl_trace._passes.in_place import may_work_in_place, scatter_in_place
from kl_trace._passes.repeats import remove_repeats
from tracing import Recording


def after(apply, function, *inputs):
    """The tape after the pass, which must do to its inputs and results what `function` does."""
    recording = Recording(function, inputs)
    recording.tape = apply(recording.tape)
    verify_tape(recording.tape, apply.__name__, may_work_in_place if apply is scatter_in_place else None)
    recording.check(function, inputs)
    return recording.tape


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
    inputs = [torch.randn(2, 4096, 3, 2)]
    recording = Recording(norm, inputs)
    recording.tape = fold_constants(recording.decomposed()[0])
    recording.check(norm, inputs)
    assert operators(recording.tape) == ["addcmul"]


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


def test_a_scatter_writes_into_its_target():
    def forward(cache, places, new):
        cache[:, 1].index_copy_(1, places, new)
        return cache.index_put((places,), new.sum())

    tape = after(scatter_in_place, forward, torch.randn(5, 2, 6), torch.tensor([4, 1]), torch.randn(5, 2))
    assert not any(isinstance(event, Write) for event in tape.events)
    assert [event.outputs[0].storage == 0 for event in tape.events] == [True, False, False]


@pytest.mark.parametrize(("budget", "left"), [(1 << 20, []), (1 << 10, ["resample", "add"])])
def test_a_resized_table_is_stored_within_a_budget_and_its_broadcast_is_not(budget, left, monkeypatch):
    monkeypatch.setattr("kl_trace._passes.constants._ALL_RESAMPLED_BYTES", budget)
    table = torch.randn(1, 32, 7, 7)

    def forward(x):
        resized = torch.nn.functional.interpolate(table, size=(32, 32), mode="bilinear") + 1
        return x * resized.repeat(2, 1, 1, 1)

    assert operators(after(fold_constants, forward, torch.randn(2, 32, 32, 32))) == [*left, "repeat", "mul"]
