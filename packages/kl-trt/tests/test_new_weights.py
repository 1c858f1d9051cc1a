"""New weights never meet an engine that holds the old ones."""

import dataclasses

import pytest
import torch
from trt_testing.cases import without_tensorrt
from trt_testing.simulated import simulated

import kernel_lens as kl
from comparing import assert_matches
from kl_core import Bundle


class Scorer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)
        self.register_buffer("levels", torch.arange(4, dtype=torch.uint8))

    def forward(self, x, at):
        return self.layer(x) + torch.where(at > 0, self.levels, self.levels.flip(0)).float()


def test_an_engine_is_built_again_and_an_export_has_no_old_one(tmp_path):
    module, inputs = Scorer(), (torch.randn(2, 4), torch.randn(4))
    with without_tensorrt():
        compiled = kl.compile(module, inputs, backends="tensorrt", optimize=False, plugin_api="v3")
    # This host cannot build an engine, so the bundle gets one as `build` lists it.
    folder, manifest = compiled.export(tmp_path / "old"), compiled.bundle.manifest
    (folder / "tensorrt/old.engine").write_bytes(b"old weights")
    record = manifest.backends["tensorrt"]
    record = dataclasses.replace(record, weights=dataclasses.replace(record.weights, files=("tensorrt/old.engine",)))
    bundle = Bundle.seal(folder, dataclasses.replace(manifest, backends={"tensorrt": record}))
    assert len(record.weights.copied) == 2
    with simulated(bundle, "v3") as (model, backend):
        assert_matches(model.run(inputs), module(*inputs).detach())
        model.load_weights((module := Scorer()).state_dict())
        assert_matches(model.run(inputs), module(*inputs).detach())
        assert len(backend.sources) == 2
        assert not list(model.export(tmp_path / "new").rglob("*.engine"))
        with pytest.raises(kl.InputError, match="has built the values of 'levels' into its graph"):
            model.load_weights({"levels": torch.ones(4, dtype=torch.uint8)})


def test_a_single_number_cannot_become_an_infinity_that_tensorrt_would_lose():
    module = torch.nn.Module()
    module.register_buffer("offset", torch.ones(1))
    module.forward = lambda x: x + module.offset
    with without_tensorrt():
        compiled = kl.compile(module, torch.randn(4), backends="tensorrt", optimize=False)
    with pytest.raises(kl.InputError, match="has built the values of 'offset' into its graph"):
        compiled.load_weights({"offset": torch.tensor([-torch.inf])})
