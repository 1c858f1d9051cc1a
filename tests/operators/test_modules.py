"""PyTorch's own layers, autocast, and modules that keep state by assigning to their attributes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import kernel_lens as kl
from comparing import dynamic_shapes
from support import both_backends, check, device_of

BATCH_AND_SEQ = {0: "batch", 1: "seq"}


class Model(nn.Module):
    def __init__(self, step, **parts):
        super().__init__()
        self.step = step
        for name, part in parts.items():
            (self.register_buffer if isinstance(part, torch.Tensor) else self.add_module)(name, part)

    def forward(self, *inputs):
        return self.step(self, *inputs)


def compare(model, calls, backend="reference", dtype=None, **options):
    """The first call is the example."""
    model = model.eval().to(device_of(backend))
    twin, example = copy.deepcopy(model), tuple(tensor.to(device_of(backend)) for tensor in calls[0])
    compiled = kl.compile(model, example, backends=[backend], **options)
    for inputs in calls:
        check(compiled, twin, inputs, backend, dtype)


@both_backends
@pytest.mark.parametrize("example", [(2, 10), (1, 1)], ids=str)
@pytest.mark.slow(keep_every=2)
def test_a_transformer_layer(example, backend):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(12, 2, 16, batch_first=True)
    model = Model(lambda self, x, padding: self.layer(x, src_key_padding_mask=padding), layer=layer)
    calls = [
        (torch.randn(batch, seq, 12), torch.arange(seq) > torch.arange(batch)[:, None] + 2)
        for batch, seq in [example, (3, 7), (1, 5), (4, 1)]
    ]
    compare(model, calls, backend, dynamic_shapes=dynamic_shapes([BATCH_AND_SEQ] * 2))


def test_a_test_on_a_size_as_a_flag_of_attention():
    def step(self, x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=x.shape[1] > 1 and self.training)

    calls = [(torch.randn(2, seq, 4),) for seq in (5, 1)]
    compare(Model(step), calls, dynamic_shapes=dynamic_shapes([BATCH_AND_SEQ]))


def test_the_cpus_choice_of_library_narrows_nothing():
    def step(self, x):
        return self.lstm(self.conv(x).flatten(2))[0]

    model = Model(step, conv=nn.Conv2d(2, 3, 3), lstm=nn.LSTM(4, 5, batch_first=True))
    compare(model, [(torch.randn(n, 2, 4, 4),) for n in (2, 3, 20)], dynamic_shapes=dynamic_shapes([{0: "seq"}]))
    assert torch.backends.mkldnn.enabled


@both_backends
def test_autocast_narrows_attention(backend):
    def step(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return F.scaled_dot_product_attention(x, x, self.linear(x))

    compare(Model(step, linear=nn.Linear(8, 8)), [(torch.randn(2, 2, 5, 8),)], backend)


def test_autocast_around_compile_leaves_exempt_work_on_weights_alone():
    def step(self, x):
        with torch.autocast("cpu", enabled=False):
            return x @ (self.weight @ self.weight)

    with torch.autocast("cpu", torch.bfloat16):
        compare(Model(step, weight=torch.randn(8, 8)), [(torch.randn(3, 8),)])


def returns_the_old(self, x):
    old, self.a = self.a, self.a + x
    return old


def delays(self, x):
    old, self.a = self.a, x * 2
    return old


def shifts(self, x):
    y = self.a + 2 * self.b
    self.a, self.b = x * 1, self.a
    return y


def swaps(self, x):
    self.a, self.b = self.b.add_(x), self.a
    return self.a + 2 * self.b


def joins(self, x):
    y = self.a.add_(x) + self.b
    self.b = self.a
    return y


def leaves_its_twin(self, x):
    self.a = self.a + x
    return self.a + self.b


@both_backends
@pytest.mark.parametrize("step", [returns_the_old, delays, shifts, swaps])
def test_an_assignment_leaves_the_old_tensor_alone(step, backend):
    compare(Model(step, a=torch.randn(4), b=torch.randn(4)), [(torch.randn(4),) for _ in range(5)], backend)


@pytest.mark.parametrize("step", [joins, leaves_its_twin])
def test_an_assignment_that_changes_what_is_shared_is_refused(step):
    a = torch.randn(4)
    with pytest.raises(kl.TraceError, match="depends on the one before"):
        compare(Model(step, a=a, b=a if step is leaves_its_twin else a * 2), [(torch.randn(4),)])
