"""`nn.TransformerEncoder` gives what its fast path gives, at the padded positions too."""

import pytest
import torch
from torch import nn

import kernel_lens as kl
from generated import randn
from support import both_backends, check, device_of

MASKS = {
    "at the ends": [[0, 0, 0, 0], [0, 0, 1, 1]],
    "a whole row": [[0, 0, 0, 1], [1, 1, 1, 1]],
    "in front, which the fast path does not take": [[1, 0, 0, 0], [0, 0, 0, 1]],
}


@both_backends
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("has_norm", [False, True])
def test_padding(has_norm, backend):
    torch.manual_seed(0)
    norm = nn.LayerNorm(8) if has_norm else None
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1, norm)
    if has_norm:
        nn.init.normal_(norm.bias)
    encoder = encoder.to(device_of(backend)).eval()

    def forward(x, padding):
        return encoder(x, src_key_padding_mask=padding)

    cases = [(randn(2, 4, 8, dtype=torch.float32), torch.tensor(mask).bool()) for mask in MASKS.values()]
    compiled = kl.compile(forward, tuple(tensor.to(device_of(backend)) for tensor in cases[0]), backends=backend)
    for inputs in cases:
        check(compiled, forward, inputs, backend)
