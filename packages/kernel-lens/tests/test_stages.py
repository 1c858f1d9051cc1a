"""`verify` tells a fault of the optimiser from one of the trace. Each is planted."""

import pytest
import torch

import kernel_lens as kl
from kernels import scaled
from kl_trace._generate import writer
from kl_trace._generate.ops import Op
from kl_trace._ir.operators import about
from support import both_backends, device_of

ROWS = ({0: torch.export.Dim("rows", max=9)},)


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(6))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        hidden = scaled((x * self.gain).sin())
        return hidden.cos() + self.calls


def verified(backend, other=None):
    module, x = Layers().to(device_of(backend)), torch.randn(4, 6, device=device_of(backend))
    compiled = kl.compile(module, x, backends=[backend], dynamic_shapes=ROWS, validate=False)
    return compiled, compiled.verify(other or module, x, across_range=False, check=False).checks[0]


@both_backends
@pytest.mark.parametrize(("broken", "launch", "suspect"), [(Op.SIN, 0, 0), (Op.COS, None, -1)])
def test_a_fault_of_the_optimiser(broken, launch, suspect, backend, monkeypatch):
    monkeypatch.setitem(writer.FORMS, broken, "libdevice.tanh")
    compiled, check = verified(backend)
    kernel = compiled.generated_kernels[suspect]
    assert (check.status, check.stage, check.launch) == ("differs", "optimiser", launch)
    assert f"Its kernels there are {kernel.name!r} (launch {kernel.number})" in check.detail
    assert kernel.lines[0] in check.detail and "test_stages.py:" in kernel.lines[0]


@both_backends
def test_a_fault_of_the_trace(backend, monkeypatch):
    monkeypatch.setattr(about(torch.ops.aten.cos.default), "traced_as", torch.tanh)
    _, check = verified(backend)
    assert (check.status, check.stage) == ("differs", "trace")


@pytest.mark.slow
def test_another_module_is_not_blamed_on_either():
    _, check = verified("reference", Layers())
    assert (check.status, check.stage) == ("differs", None) and "other weights" in check.detail


def test_a_right_model_has_no_stage():
    assert verified("reference")[1] == kl.Check("reference", {"rows": 4}, "agrees")
