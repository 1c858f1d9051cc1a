"""Models that torchao has quantised. Their weights are subclasses of tensors, which hold the real ones."""

import pytest
import torch
from torch import nn

import kernel_lens as kl
from comparing import assert_matches
from generated import operators, randn
from support import ON_GPU, device_of

ao = pytest.importorskip("torchao.quantization")

ANYWHERE = {
    "int8": lambda: ao.Int8WeightOnlyConfig(),
    "int8 in groups": lambda: ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(64)),
    "float8": lambda: ao.Float8WeightOnlyConfig(),
    "int4 in bytes": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
}
ON_A_GPU = {
    "int8 with activations": lambda: ao.Int8DynamicActivationInt8WeightConfig(),
    "float8 by rows": lambda: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
    "float8 by tensor": lambda: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerTensor()),
    "int4": lambda: ao.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d"),
    "float8 by blocks": lambda: ao.Float8DynamicActivationFloat8WeightConfig(
        granularity=(ao.PerBlock([1, 128]), ao.PerBlock([128, 128]))
    ),
}
CASES = [
    *((name, "reference") for name in ANYWHERE),
    *(pytest.param(name, "onnx", marks=ON_GPU.marks) for name in ANYWHERE | ON_A_GPU),
]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name, backend", CASES)
@pytest.mark.slow(keep_every=3)
def test_a_quantised_layer(name, backend, dynamic, monkeypatch):
    monkeypatch.setenv("KERNEL_LENS_TUNE", "0")
    device = device_of(backend)
    model = nn.Sequential(nn.Linear(1024, 256), nn.ReLU()).to(device, torch.bfloat16).eval()
    config = (ANYWHERE | ON_A_GPU)[name]()
    config.set_inductor_config = False  # It would change PyTorch's settings for the later tests.
    ao.quantize_(model, config)
    x, other = (randn(2, rows, 1024, dtype=torch.bfloat16).to(device) for rows in (10, 37))
    shapes = ({1: torch.export.Dim("rows", min=9, max=40)},) if dynamic else None
    compiled = kl.compile(model, (x,), backends=[backend], dynamic_shapes=shapes)
    with torch.no_grad():
        for given in (x, other)[: 1 + dynamic]:
            assert_matches(compiled(given), model(given))
    compiled.verify(model)
    assert "Gemm" not in operators(compiled)
    assert (compiled.path / "weights.bin").stat().st_size < 1.1 * 1024 * 256
