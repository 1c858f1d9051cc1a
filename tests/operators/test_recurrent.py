"""Recurrent layers, over fixed and dynamic lengths."""

import ctypes

import pytest
import torch
from torch import nn

import kernel_lens as kl
from comparing import assert_matches
from generated import force, narrow_below, operators, randn, source
from kl_trace._generate.templates.base import TileConfig
from kl_trace._generate.templates.sliced_recurrence import SlicedRecurrence
from kl_trace._interpreter.kernel import InterpretedKernel
from kl_trace._operators import recurrence
from support import both_backends, device_of

STEPS, BATCH = torch.export.Dim("steps", min=1, max=50), torch.export.Dim("batch", min=1, max=4)
LAYERS = {
    "lstm": lambda: nn.LSTM(3, 5, num_layers=2, bidirectional=True),
    "wide_gru": lambda: nn.GRU(3, 136, bias=False).half(),
    "float32_lstm": lambda: nn.LSTM(3, 100),
    "half_lstm": lambda: nn.LSTM(3, 20, bidirectional=True).half(),
    "relu": lambda: nn.RNN(3, 1, nonlinearity="relu"),
    "tanh": lambda: nn.RNN(3, 4, batch_first=True),
}


@pytest.fixture(autouse=True)
def exact_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def sliced(monkeypatch):
    """Small layers get the kernel of large ones."""
    monkeypatch.setattr(recurrence, "small_template", lambda *_: None)


def ready(layer, backend):
    return layer.to(device_of(backend)).eval().requires_grad_(False)


def inputs(layer, steps, batch):
    weight = layer.weight_hh_l0
    x = randn(*((batch, steps) if layer.batch_first else (steps, batch)), layer.input_size, dtype=weight.dtype)
    state = randn(layer.num_layers * (1 + layer.bidirectional), batch, layer.hidden_size, dtype=weight.dtype)
    x, state = x.to(weight.device), state.to(weight.device)
    return x, (state, state.flip(0) * 2) if isinstance(layer, nn.LSTM) else state


def compile_dynamic(layer, backend):
    axes = {0: BATCH, 1: STEPS} if layer.batch_first else {0: STEPS, 1: BATCH}
    shapes = (axes, ({1: BATCH},) * 2 if isinstance(layer, nn.LSTM) else {1: BATCH})
    return kl.compile(layer, inputs(layer, 4, 2), backends=backend, dynamic_shapes=shapes)


def compile_fixed(layer, given, backend):
    return kl.compile(layer, given, backends=backend, optimize=True, validate=False)


@both_backends
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.slow(keep_every=6)
def test_outputs_and_last_states(name, backend):
    layer = ready(LAYERS[name](), backend)
    compiled = compile_dynamic(layer, backend)
    for sizes in ((1, 1), (7, 3)):
        assert_matches(compiled(*inputs(layer, *sizes)), layer(*inputs(layer, *sizes)))


@both_backends
@pytest.mark.parametrize(
    ("make", "batch", "config"),
    [
        (lambda: nn.LSTM(3, 21, bidirectional=True, batch_first=True).half(), 17, TileConfig(4, (64, 16, 16))),
        (lambda: nn.GRU(3, 24), 1, TileConfig(4, (32, 16, 16), 2)),
        (lambda: nn.RNN(3, 1, nonlinearity="relu", bidirectional=True).bfloat16(), 2, TileConfig(4, (64, 16, 16), 2)),
    ],
)
@pytest.mark.slow(keep_every=2)
def test_slices_of_a_layer(make, batch, config, backend, sliced, monkeypatch):
    force(monkeypatch, SlicedRecurrence, config)
    layer = ready(make(), backend)
    given = inputs(layer, 3, batch)
    compiled = compile_fixed(layer, given, backend)
    assert "ticket" in source(compiled)
    for _ in range(3):  # The third call is a replay.
        assert_matches(compiled(*given), layer(*given))


@pytest.mark.slow
def test_slices_with_64_bit_indices(sliced, monkeypatch):
    narrow_below(monkeypatch, 600)
    layer = ready(nn.LSTM(3, 18, bidirectional=True), "reference")
    compiled = compile_dynamic(layer, "reference")
    assert "tl.program_id(0).to(tl.int64)" in source(compiled)
    assert_matches(compiled(*inputs(layer, 5, 3)), layer(*inputs(layer, 5, 3)))


def test_a_launch_leaves_its_counters_at_zero(sliced, monkeypatch):
    """The tuner repeats a launch on the same buffers. The counters are the kernel's first parameter."""
    launch = InterpretedKernel.launch
    left = []

    def watched(kernel, grid, params, buffers):
        launch(kernel, grid, params, buffers)
        if "ticket" in kernel._kernel.src:
            address = ctypes.cast(params, ctypes.POINTER(ctypes.POINTER(ctypes.c_uint64)))[0][0]
            (counters,) = (buffer for buffer in buffers if buffer.start == address)
            left.append(set(ctypes.string_at(address, len(counters))))

    layer = ready(nn.GRU(3, 18, bidirectional=True), "reference")
    given = inputs(layer, 4, 1)
    compiled = compile_fixed(layer, given, "reference")
    monkeypatch.setattr(InterpretedKernel, "launch", watched)
    assert_matches(compiled(*given), layer(*given))
    assert left == [{0}]


@both_backends
@pytest.mark.parametrize("is_sliced", [False, True])
def test_a_nan_stays_in_its_sequence_when_only_the_last_state_is_used(is_sliced, backend, request):
    class Last(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[1][0]

    if is_sliced:
        request.getfixturevalue("sliced")
    layer = ready(Last(3, 5), backend)
    x = inputs(layer, 12, 3)[0]
    x[1, 0, 0], x[2, 1, 0] = torch.nan, torch.inf
    found = compile_fixed(layer, (x,), backend)(x)
    assert_matches(found, layer(x))
    assert found[0, :, 0].isnan().tolist() == [True, False, False]


def test_a_fixed_length_is_not_unrolled():
    layer = ready(nn.LSTM(3, 4, bidirectional=True), "reference")
    assert len(compile_fixed(layer, inputs(layer, 200, 1), "reference").generated_kernels) <= 4


@both_backends
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.slow(keep_every=2)
def test_a_fixed_length_keeps_a_plain_graph(kind, backend):
    layer = ready(kind(3, 4, bidirectional=True), backend)
    given = inputs(layer, 3, 2)
    compiled = kl.compile(layer, given, backends=backend, optimize=False, validate=False)
    assert "launch" not in operators(compiled)
    assert_matches(compiled(*given), layer(*given))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "units", "batch", "dtype"),
    [
        (nn.LSTM, 512, 16, torch.float16),
        (nn.LSTM, 128, 3, torch.float16),
        (nn.LSTM, 128, 1, torch.float32),
        (nn.RNN, 100, 301, torch.bfloat16),
        (nn.LSTM, 650, 70, torch.float32),
        (nn.GRU, 2048, 1, torch.bfloat16),
        (nn.GRU, 64, 256, torch.float32),
    ],
)
def test_real_sizes(kind, units, batch, dtype):
    """Many more programs than the GPU holds at a time. A race between them would change the bits of some call."""
    layer = ready(kind(64, units, bidirectional=True).to(dtype), "onnx")
    given = inputs(layer, 100, batch)
    compiled = compile_fixed(layer, given, "onnx")
    first = compiled(*given)
    assert_matches(first, layer(*given))
    for _ in range(20):
        assert torch.equal(compiled(*given)[0], first[0])


@pytest.mark.gpu
def test_a_large_float32_layer_uses_tf32_where_cudnn_may(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    layer = ready(nn.LSTM(64, 512), "onnx")
    given = inputs(layer, 20, 8)
    compiled = compile_fixed(layer, given, "onnx")
    assert "round_to_tf32(hidden)" in source(compiled)
    assert_matches(compiled(*given), layer(*given), torch.float16)  # TF32 has as many digits.
