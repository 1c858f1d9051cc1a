"""The models of these tests. As a script, it exports one with an example: models.py FOLDER EXAMPLE.npz"""

import sys

import numpy as np
import torch
import triton
import triton.language as tl

import kernel_lens as kl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FEATURES, MAX_ROWS = 32, 64


@triton.jit
def scale(x, out, n, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) * factor, mask=i < n)


def scaled(x, factor):
    out = torch.empty_like(x)
    scale[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), factor, BLOCK=1024)
    return out


class Scaled(torch.nn.Module):
    """A PyTorch layer and then a kernel. `factor` ends up in the plugin's code."""

    def __init__(self, factor=2.0, width=48):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.factor = torch.nn.Linear(FEATURES, width), factor
        self.requires_grad_(False).to(DEVICE)

    def forward(self, x):
        return scaled(self.linear(x), self.factor)

    def expected(self, x):
        """In numpy and double precision, so that it shares nothing with what it checks."""
        weight, bias = (tensor.double().cpu().numpy() for tensor in (self.linear.weight, self.linear.bias))
        return ((x @ weight.T + bias) * self.factor).astype(np.float32)

    def compile(self, name, *backends, **options):
        example = torch.from_numpy(rows(8)).to(DEVICE)
        shapes = ({0: torch.export.Dim("rows", min=1, max=MAX_ROWS)},)
        return kl.compile(self, (example,), name=name, backends=list(backends), dynamic_shapes=shapes, **options)


def rows(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, FEATURES), np.float32)


def factor_of(model):
    """The whole-numbered factor that a compiled `Scaled` applies. It fails if the model does anything else."""
    result, unscaled = model.run((rows(5),)), Scaled(1.0).expected(rows(5))
    factor = round(float(np.median(result / unscaled)))
    np.testing.assert_allclose(result / factor, unscaled, rtol=1e-5, atol=1e-5)
    return factor


def export_with_example(folder, example):
    module = Scaled()
    module.compile("served", "onnx").export(folder)
    np.savez(example, x=rows(37), expected=module.expected(rows(37)))


if __name__ == "__main__":
    export_with_example(*sys.argv[1:])
