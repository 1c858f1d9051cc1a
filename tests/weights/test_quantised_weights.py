"""Quantised weights are repacked again from new codes and scales."""

import pytest
import torch
from torch import nn

import kernel_lens as kl
from comparing import assert_matches
from corpus import quantised
from support import both_backends, device_of


def by_torchao(make_config):
    def quantise(layer):
        ao = pytest.importorskip("torchao.quantization")
        config = make_config(ao)
        config.set_inductor_config = False  # It would change PyTorch's settings for the later tests.
        ao.quantize_(model := nn.Sequential(layer), config)
        return model

    return quantise


SCHEMES = {
    "int4": quantised.Int4Linear,
    "int8": quantised.Int8Linear,
    "float8": quantised.Float8Linear,
    "torchao int8": by_torchao(lambda ao: ao.Int8WeightOnlyConfig()),
    "torchao float8": by_torchao(lambda ao: ao.Float8WeightOnlyConfig()),
    "torchao int4": by_torchao(lambda ao: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))),
    "torchao int4 with zero points": by_torchao(
        lambda ao: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC)
    ),
}


@both_backends
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.slow(keep_every=3)
def test_a_quantised_layer_takes_a_fine_tune(scheme, backend, monkeypatch):
    monkeypatch.setenv("KERNEL_LENS_TUNE", "0")

    def make(shift):
        layer = nn.Linear(256, 128).to(device_of(backend), torch.bfloat16).requires_grad_(False)
        layer.weight[:8].normal_(shift, 0.02)  # This moves the range of the zero points.
        return SCHEMES[scheme](layer).eval()

    x = torch.randn(3, 256).to(device_of(backend), torch.bfloat16)
    model = kl.compile(make(0), (x,), backends=backend)
    model(x)
    model.load_weights((tuned := make(0.04)).state_dict())
    with torch.no_grad():
        assert_matches(model(x), tuned(x))


def test_codes_that_the_repacked_form_cannot_hold_are_refused():
    def make(high):
        layer = quantised.Int8Linear(nn.Linear(256, 128).bfloat16().requires_grad_(False))
        layer.weight.random_(0, high)
        return layer

    x = torch.randn(3, 256).bfloat16()
    model = kl.compile(make(9), (x,), backends="reference")  # Its codes get four bits.
    model.load_weights((tuned := make(16)).state_dict())
    with pytest.raises(kl.InputError, match="'weight' lack a property"):
        model.load_weights(make(17).state_dict())
    assert_matches(model(x), tuned(x))
