"""Where memory is short, the check at the end of `compile` runs the bundle on the module's own weights."""

import weakref

import pytest
import torch
from torch import nn

import kernel_lens as kl
from kl_core import WEIGHTS, GpuWeights
from kl_trace._capture.real_runs import preserved
from kl_trace._verify import lending


@pytest.fixture(autouse=True)
def short_of_memory(monkeypatch):
    monkeypatch.setattr(lending, "is_short_of_memory", lambda weight_bytes, device: True)


def layers(width):
    return torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(2))).half().eval()


def test_a_weight_is_lent_only_if_the_bundle_has_its_bytes(monkeypatch):
    monkeypatch.setattr(lending, "_ALIGNMENT", 1)
    monkeypatch.setattr(lending, "_PIECE_BYTES", 1000)
    module, cpu = layers(64), torch.device("cpu")
    bundle = kl.compile(module, (torch.randn(1, 64).half(),), backends="reference", optimize=True, arch="sm_90").bundle
    (lent,) = lending.on_own_weights(bundle, module, cpu).lent.values()
    stored = bundle.file(WEIGHTS).read_bytes()
    assert {address: stored[offset : offset + size] for (offset, size), address in lent.items()} == {
        weight.data_ptr(): weight.detach().numpy().tobytes() for weight in module.parameters()
    }
    module[0].weight.data[-1, -1] += 1
    (lent,) = lending.on_own_weights(bundle, module, cpu).lent.values()
    assert list(lent.values()) == [module[1].weight.data_ptr()]


class OwnParameter(nn.Parameter):
    pass


@pytest.mark.parametrize("kind", [nn.Parameter, OwnParameter])
def test_a_run_of_the_module_frees_no_memory_that_may_be_lent(kind):
    layer = nn.Linear(4, 4)
    layer.weight = kind(torch.ones(4, 4))
    storage = weakref.ref(layer.weight.untyped_storage())
    with preserved(layer):
        layer.weight.data = layer.weight.data.clone()
        assert storage() is not None
    assert layer.weight.untyped_storage() is storage()


@pytest.mark.gpu
def test_the_check_runs_on_the_modules_weights_and_the_model_on_its_own(monkeypatch):
    monkeypatch.setenv("KERNEL_LENS_TUNE", "0")  # Timing may choose a product that stores its weight transposed.
    used, upload = [], GpuWeights.upload

    def noting(*given):
        addresses = upload(*given)
        used.extend(addresses.values())
        return addresses

    monkeypatch.setattr(GpuWeights, "upload", noting)
    module, x = layers(1024).cuda(), torch.randn(1, 1024).half().cuda()
    own = {weight.data_ptr() for weight in module.parameters()}
    with torch.no_grad():
        expected = module(x)
    compiled = kl.compile(module, (x,), backends="onnx", optimize=True)
    assert own <= set(used)
    used.clear()
    torch.testing.assert_close(compiled(x), expected, atol=2e-3, rtol=2e-3)
    assert used and own.isdisjoint(used)
