"""Recurrent layers over a dynamic length."""

import pytest
import torch

import kernel_lens as kl
from comparing import assert_matches
from generated import randn
from support import both_backends, device_of

STEPS, BATCH = torch.export.Dim("steps", min=1, max=50), torch.export.Dim("batch", min=1, max=4)
LAYERS = {
    "lstm": lambda: torch.nn.LSTM(3, 5, num_layers=2, bidirectional=True),
    "wide_gru": lambda: torch.nn.GRU(3, 70, bias=False).half(),
    "relu": lambda: torch.nn.RNN(3, 1, nonlinearity="relu"),
    "tanh": lambda: torch.nn.RNN(3, 4, batch_first=True),
}


@both_backends
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow(keep_every=4)
def test_outputs_and_last_states(name, backend, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    layer = LAYERS[name]().to(device := device_of(backend)).eval().requires_grad_(False)
    dtype, count = layer.weight_hh_l0.dtype, layer.num_layers * (1 + layer.bidirectional)

    def inputs(steps, batch):
        x = randn(*((batch, steps) if layer.batch_first else (steps, batch)), 3, dtype=dtype).to(device)
        state = randn(count, batch, layer.hidden_size, dtype=dtype).to(device)
        return x, (state, state.flip(0) * 2) if name == "lstm" else state

    axes = {0: BATCH, 1: STEPS} if layer.batch_first else {0: STEPS, 1: BATCH}
    shapes = (axes, ({1: BATCH},) * 2 if name == "lstm" else {1: BATCH})
    compiled = kl.compile(layer, inputs(4, 2), backends=backend, dynamic_shapes=shapes)
    for sizes in ((1, 1), (7, 3)):
        assert_matches(compiled(*inputs(*sizes)), layer(*inputs(*sizes)))
