"""Compile a Triton matmul, run it, compare it with PyTorch, and load it again."""

import torch
import triton
import triton.language as tl

import kernel_lens as kl


@triton.jit
def matmul(a, b, c, M, N, K, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, K, BLOCK):
        k = start + tl.arange(0, BLOCK)
        left = tl.load(a + rows * K + k[None, :], mask=(rows < M) & (k[None, :] < K), other=0)
        right = tl.load(b + k[:, None] * N + columns, mask=(k[:, None] < K) & (columns < N), other=0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * N + columns, total, mask=(rows < M) & (columns < N))


class Matmul(torch.nn.Module):
    def forward(self, a, b):
        (M, K), N = a.shape, b.shape[1]
        c = torch.empty(M, N, device=a.device, dtype=torch.float32)
        matmul[triton.cdiv(M, 64), triton.cdiv(N, 64)](a, b, c, M, N, K, BLOCK=64)
        return c


def main():
    device, backend = ("cuda", "onnx") if torch.cuda.is_available() else ("cpu", "reference")
    print("Running on the GPU with ONNX Runtime." if device == "cuda" else "No GPU: running on the reference backend.")
    a, b = (torch.randn(shape, device=device).half() for shape in [(128, 96), (96, 80)])

    rows = torch.export.Dim("rows", min=1, max=1024)
    compiled = kl.compile(Matmul(), (a, b), name="my_fast_matmul", backends=[backend], dynamic_shapes=({0: rows}, None))
    torch.testing.assert_close(compiled.run((a, b)), a.float() @ b.float(), rtol=1e-4, atol=1e-4)
    print("The compiled model matches PyTorch.")

    with kl.load("my_fast_matmul") as loaded:
        torch.testing.assert_close(loaded.run((a[:37], b)), a[:37].float() @ b.float(), rtol=1e-4, atol=1e-4)
        print(f"So does the one loaded from {loaded.path}, at another shape.")


if __name__ == "__main__":
    main()
