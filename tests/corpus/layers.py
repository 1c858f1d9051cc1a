"""Layers with Triton kernels of their own, to put into stock models."""

import torch
import triton
import triton.language as tl


@triton.jit
def _gelu(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + i, mask=i < n).to(tl.float32)
    tl.store(out + i, v * tl.sigmoid(1.702 * v), mask=i < n)


class Gelu(torch.nn.Module):
    def forward(self, x):
        x = x.contiguous()
        out = torch.empty_like(x)
        _gelu[(triton.cdiv(x.numel(), 1024),)](x, out, x.numel(), BLOCK=1024)
        return out


def with_gelu(module):
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if type(child).__name__ in ("GELUActivation", "GELU", "ReLU", "SiLUActivation"):
                setattr(parent, name, Gelu())
    return module


@triton.jit
def _dequant_matmul(x, q, scales, out, M, N, K, BITS: tl.constexpr, B: tl.constexpr):
    m, n = tl.program_id(0) * B + tl.arange(0, B), tl.program_id(1) * B + tl.arange(0, B)
    total = tl.zeros((B, B), tl.float32)
    for group in range(K // B):
        k = group * B + tl.arange(0, B)
        a = tl.load(x + m[:, None] * K + k[None, :], mask=m[:, None] < M, other=0.0)
        if BITS == 4:
            w = ((tl.load(q + (k[:, None] // 8) * N + n[None, :]) >> (k[:, None] % 8 * 4)) & 15) - 8
        else:
            w = tl.load(q + k[:, None] * N + n[None, :])
        total += tl.dot(a, w.to(a.dtype) * tl.load(scales + group * N + n)[None, :])
    tl.store(out + m[:, None] * N + n[None, :], total, mask=m[:, None] < M)


class QuantLinear(torch.nn.Module):
    def __init__(self, k, n, bits):
        super().__init__()
        self.bits, dtype = bits, torch.int32 if bits == 4 else torch.int8
        rows, limit = k // 8 if bits == 4 else k, torch.iinfo(dtype)
        self.register_buffer("q", torch.randint(limit.min, limit.max, (rows, n), dtype=dtype))
        self.register_buffer("scales", (0.5 + torch.rand(k // 32, n)) * 0.1 / 2**bits)

    def forward(self, x):
        flat, n = x.reshape(-1, x.shape[-1]).contiguous(), self.q.shape[1]
        out = flat.new_empty(flat.shape[0], n)
        grid = (triton.cdiv(flat.shape[0], 32), n // 32)
        _dequant_matmul[grid](flat, self.q, self.scales, out, flat.shape[0], n, flat.shape[1], self.bits, 32)
        return out.view(*x.shape[:-1], n)


@triton.jit
def suppress(boxes, keep, n, threshold, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    x0, y0 = tl.load(boxes + 4 * j, j < n, 0.0), tl.load(boxes + 4 * j + 1, j < n, 0.0)
    x1, y1 = tl.load(boxes + 4 * j + 2, j < n, 0.0), tl.load(boxes + 4 * j + 3, j < n, 0.0)
    alive = (j < n).to(tl.int32)
    for i in range(n):
        a0, b0 = tl.load(boxes + 4 * i), tl.load(boxes + 4 * i + 1)
        a1, b1 = tl.load(boxes + 4 * i + 2), tl.load(boxes + 4 * i + 3)
        w = tl.maximum(tl.minimum(x1, a1) - tl.maximum(x0, a0), 0.0)
        both = w * tl.maximum(tl.minimum(y1, b1) - tl.maximum(y0, b0), 0.0)
        iou = both / ((x1 - x0) * (y1 - y0) + (a1 - a0) * (b1 - b0) - both + 1e-9)
        alive = tl.where((tl.sum(tl.where(j == i, alive, 0)) > 0) & (j > i) & (iou > threshold), 0, alive)
    tl.store(keep + j, alive, j < n)
