"""Fused causal attention behind an `autograd.Function`, reading its tiles through TMA descriptors."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import kernel_lens as kl


@triton.jit
def attend(q, k, v, out, log_mass, seq, scale, HEAD: tl.constexpr, BLOCK: tl.constexpr):
    first, head = tl.program_id(0) * BLOCK, tl.program_id(1)
    rows = first + tl.arange(0, BLOCK)
    query = q.load([head, first, 0]).reshape(BLOCK, HEAD)
    peak, mass = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, HEAD), tl.float32)
    for start in range(0, first + BLOCK, BLOCK):
        scores = tl.dot(query, k.load([head, start, 0]).reshape(BLOCK, HEAD).T) * scale
        scores = tl.where(start + tl.arange(0, BLOCK)[None, :] <= rows[:, None], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        values = v.load([head, start, 0]).reshape(BLOCK, HEAD)
        total = tl.dot(weights.to(values.dtype), values, total * fade[:, None])
        peak, mass = higher, mass * fade + tl.sum(weights, 1)
    out.store([head, first, 0], (total / mass[:, None]).to(query.dtype).reshape(1, BLOCK, HEAD))
    tl.store(log_mass + head * seq + rows, peak + tl.log(mass), mask=rows < seq)


class Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        assert q.is_cuda
        batch, heads, seq, width = q.shape
        out, log_mass = torch.empty_like(q), q.new_empty(q.shape[:-1], dtype=torch.float32)
        tiles = (TensorDescriptor.from_tensor(t.flatten(0, 1), [1, 64, width]) for t in (q, k, v, out))
        attend[triton.cdiv(seq, 64), batch * heads](*tiles, log_mass, seq, width**-0.5, HEAD=width, BLOCK=64)
        ctx.save_for_backward(q, k, v, out, log_mass)
        return out


class Attention(torch.nn.Module):
    def forward(self, q, k, v):
        return Attend.apply(q, k, v)


def main():
    device, backend = ("cuda", "onnx") if torch.cuda.is_available() else ("cpu", "reference")

    def inputs(batch, seq):
        return tuple(torch.randn(batch, 2, seq, 64, device=device).half() for _ in range(3))

    axes = {0: torch.export.Dim("batch", min=1, max=8), 2: torch.export.Dim("seq", min=1, max=4096)}
    compiled = kl.compile(Attention(), inputs(2, 128), "attention", [backend], dynamic_shapes=(axes,) * 3)
    for batch, seq in [(2, 128), (1, 203), (3, 1)]:
        q, k, v = inputs(batch, seq)
        expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True)
        torch.testing.assert_close(compiled(q, k, v).float(), expected, rtol=2e-3, atol=2e-3)
        print(f"batch {batch}, seq {seq}: matches PyTorch on {backend}")


if __name__ == "__main__":
    main()
