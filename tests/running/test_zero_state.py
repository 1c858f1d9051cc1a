"""State that starts as zeros has no file in the bundle."""

import numpy as np
import torch

import kernel_lens as kl


class Sums(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2, 3))
        self.register_buffer("signed", -torch.zeros(2, 3))

    def forward(self, x):
        self.total.add_(x)
        self.signed.mul_(x)
        return self.total + self.signed


def test_zeros_are_not_stored_and_come_back(tmp_path):
    x = torch.full((2, 3), 2.0)
    compiled = kl.compile(Sums(), (x,), backends=["reference", "onnx"])
    assert [name for name in compiled.bundle.manifest.files if name.startswith("state/")] == ["state/1.bin"]
    compiled.verify(Sums(), (x,), backends="reference")

    compiled.run(x, "reference")
    compiled.reset_state(row=1)
    assert compiled.run(x, "reference").tolist() == [[4.0] * 3, [2.0] * 3]
    compiled.reset_state()
    state = compiled.get_state("reference")
    assert not state["total"].any() and np.signbit(state["signed"]).all()

    repository = compiled.export(tmp_path, "triton-server", backend="onnx")
    assert (repository / "custom_model_onnx/initial_state/0.bin").read_bytes() == bytes(24)
