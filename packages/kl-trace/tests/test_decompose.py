"""Capture records operators whole, and the first pass takes apart those that the goal has no form for."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from kl_core import TraceError
from kl_trace._ir.tape import Operation
from kl_trace._ir.verifier import verify_tape
from kl_trace._passes import decompose
from tracing import GENERATING, Recording

PLAIN = dataclasses.replace(GENERATING, generates=False)


def operators(tape):
    return [event.op.overloadpacket.__name__ for event in tape.events if isinstance(event, Operation)]


def attention(x):
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


WHOLE = {
    "scaled_dot_product_attention": attention,
    "grid_sampler_2d": lambda x: F.grid_sample(x, x[..., :2], align_corners=False),
    "fourier": lambda x: torch.fft.rfft(x).real,
    "median": lambda x: x.median(1).values,
    "softplus": F.softplus,
    "stack": lambda x: torch.stack([x, x], 2),
}


@pytest.mark.parametrize("name", WHOLE)
def test_an_operator_is_recorded_whole_and_gives_the_same_in_parts(name):
    inputs = [torch.randn(2, 3, 5, 8).transpose(1, 2)]
    recording = Recording(WHOLE[name], inputs)
    assert name in operators(recording.tape)
    recording.check(WHOLE[name], inputs)
    recording.tape, _ = recording.decomposed()
    verify_tape(recording.tape, "decomposing", None)
    recording.check(WHOLE[name], inputs)


def test_one_tape_serves_both_goals():
    recording = Recording(attention, [torch.randn(2, 3, 5, 8)])
    generated, plain = (operators(recording.decomposed(goal)[0]) for goal in (GENERATING, PLAIN))
    assert generated == ["scaled_dot_product_attention"]
    assert plain.count("bmm") == 2 and "scaled_dot_product_attention" not in plain


def test_what_only_the_generator_takes_is_refused_with_its_line():
    recording = Recording(WHOLE["fourier"], [torch.randn(2, 8)])
    with pytest.raises(TraceError, match=r"(?s)test_decompose.py:\d+ calls fourier.*without optimize=False"):
        recording.decomposed(PLAIN)


def test_what_a_decomposition_asks_about_sizes_is_required():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gru = torch.nn.GRU(4, 4)

        def forward(self, x):
            return self.gru(x)[0]

    recording = Recording(Layer().eval(), [torch.randn(3, 2, 4)], [{0: torch.export.Dim("steps", min=2, max=9)}])
    assert recording.decomposed(GENERATING)[1] == []
    assert "steps == 3" in recording.decomposed(PLAIN)[1]


def test_equal_layers_are_decomposed_once(monkeypatch):
    def forward(x):
        for _ in range(5):
            x = F.softplus(x)
        return x

    calls, record_steps = [], decompose.record_steps
    monkeypatch.setattr(decompose, "record_steps", lambda *given: calls.append(given[1].op) or record_steps(*given))
    tape, _ = Recording(forward, [torch.randn(3)]).decomposed()
    assert calls.count(torch.ops.aten.softplus.default) == 1 and operators(tape).count("log1p") == 5
