"""The benchmark's workloads. Each returns (module, inputs) on the GPU."""

import torch
import triton
import triton.language as tl

from corpus.patterns import run_affine, run_matmul


class Chain(torch.nn.Module):
    def __init__(self, launches):
        super().__init__()
        self.launches = launches

    def forward(self, x):
        for _ in range(self.launches):
            x = run_affine(x, None, -1.01, block=1024)
        return x


class Matmul(torch.nn.Module):
    def forward(self, a, b):
        return run_matmul(a, b)


@triton.jit
def add_rms_norm(x, delta, weight, total, out, WIDTH: tl.constexpr):
    c = tl.arange(0, WIDTH)
    i = tl.program_id(0) * WIDTH + c
    v = tl.load(x + i).to(tl.float32) + tl.load(delta + i)
    tl.store(total + i, v)
    tl.store(out + i, v * tl.rsqrt(tl.sum(v * v) / WIDTH + 1e-6) * tl.load(weight + c))


@triton.jit
def swiglu(gate, up, out, row_stride, width, BLOCK: tl.constexpr):
    r, c = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + r * row_stride + c).to(tl.float32)
    tl.store(out + r * width + c, g * tl.sigmoid(g) * tl.load(up + r * row_stride + c))


@triton.jit
def causal_attention(q, k, v, out, seq, in_row, out_row, D: tl.constexpr, BLOCK: tl.constexpr):
    head, first = tl.program_id(1) * D + tl.arange(0, D)[None, :], tl.program_id(2) * seq
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    query = tl.load(q + (first + rows) * in_row + head, mask=rows < seq, other=0)
    peak, mass = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, D), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BLOCK, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        at, inside = (first + cols[:, None]) * in_row + head, cols[:, None] < seq
        score = tl.dot(query, tl.trans(tl.load(k + at, mask=inside, other=0))) * D**-0.5
        score = tl.where(cols[None, :] <= rows, score, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(score, 1))
        p, decay = tl.exp(score - new_peak[:, None]), tl.exp(peak - new_peak)
        total = tl.dot(p.to(query.dtype), tl.load(v + at, mask=inside, other=0), total * decay[:, None])
        peak, mass = new_peak, mass * decay + tl.sum(p, 1)
    tl.store(out + (first + rows) * out_row + head, total / mass[:, None], mask=rows < seq)


class Norm(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = torch.nn.Parameter(1 + 0.1 * torch.randn(width))

    def forward(self, x, delta):
        total, out = torch.empty_like(x), torch.empty_like(x)
        add_rms_norm[(x.shape[0] * x.shape[1],)](x, delta, self.weight, total, out, x.shape[2])
        return total, out


class Layer(torch.nn.Module):
    """Pre-norm decoder layer. The kernels read views of fused projections in place."""

    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = Norm(width), Norm(width)
        self.qkv, self.proj, self.gate_up, self.down = (
            torch.nn.Linear(i * width, o * width, bias=False) for i, o in ((1, 3), (1, 1), (1, 6), (3, 1))
        )

    def forward(self, x, delta):
        batch, seq, width = x.shape
        x, h = self.norm1(x, delta)
        q, k, v = self.qkv(h).chunk(3, -1)
        mixed = torch.empty_like(x)
        grid = (triton.cdiv(seq, 64), width // 64, batch)
        causal_attention[grid](q, k, v, mixed, seq, q.stride(1), width, D=64, BLOCK=64)
        x, h = self.norm2(x, self.proj(mixed))
        gate, up = self.gate_up(h).chunk(2, -1)
        h = x.new_empty(gate.shape)
        swiglu[batch * seq, 3 * width // 1024](gate, up, h, gate.stride(1), 3 * width, BLOCK=1024)
        return x, self.down(h)


class Decoder(torch.nn.Module):
    def __init__(self, layers=8, width=1024):
        super().__init__()
        self.layers = torch.nn.ModuleList(Layer(width) for _ in range(layers))

    def forward(self, x):
        delta = x
        for layer in self.layers:
            x, delta = layer(x, delta)
        return x + delta


def _on_gpu(make, dtype, *shapes):
    def build():
        torch.manual_seed(0)
        module = make().to("cuda", dtype).eval().requires_grad_(False)
        return module, tuple(torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes)

    return build


WORKLOADS = {
    "one_launch": _on_gpu(lambda: Chain(1), torch.float32, (4096,)),
    "chain_64": _on_gpu(lambda: Chain(64), torch.float32, (4096,)),
    "stream_1gb": _on_gpu(lambda: Chain(1), torch.float32, (1 << 28,)),
    "matmul_4096": _on_gpu(Matmul, torch.float16, (4096, 4096), (4096, 4096)),
    "decoder_1x16": _on_gpu(Decoder, torch.float16, (1, 16, 1024)),
    "decoder_8x512": _on_gpu(Decoder, torch.float16, (8, 512, 1024)),
}
