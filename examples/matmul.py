"""An autotuned matmul over strided operands, with grouped tiles and a fused activation."""

import torch
import triton
import triton.language as tl

import kernel_lens as kl

CONFIGS = [
    triton.Config({"BM": m, "BN": n, "BK": k, "GROUP": 8}, num_warps=warps, num_stages=3)
    for m, n, k, warps in [(64, 64, 32, 4), (128, 128, 64, 8), (32, 64, 64, 2)]
]


@triton.jit
def leaky_relu(x):
    return tl.maximum(x, 0.01 * x)


@triton.autotune(CONFIGS, key=["M", "N", "K"])
@triton.jit
def matmul(
    a, b, c, M, N, K, a_strides, b_strides,
    ACTIVATION: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs share columns of b, which then stay in the L2 cache.
    tile_row, tile_column = tl.swizzle2d(
        tl.program_id(0) // tl.cdiv(N, BN), tl.program_id(0) % tl.cdiv(N, BN), tl.cdiv(M, BM), tl.cdiv(N, BN), GROUP
    )
    rows, columns = tile_row * BM + tl.arange(0, BM)[:, None], tile_column * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        across, down = start + tl.arange(0, BK)[None, :], start + tl.arange(0, BK)[:, None]
        left = tl.load(a + rows * a_strides[0] + across * a_strides[1], mask=(rows < M) & (across < K), other=0)
        right = tl.load(b + down * b_strides[0] + columns * b_strides[1], mask=(down < K) & (columns < N), other=0)
        total = tl.dot(left, right, total)
    if ACTIVATION == "leaky_relu":
        total = leaky_relu(total)
    tl.store(c + rows * N + columns, total, mask=(rows < M) & (columns < N))


class Dense(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(outputs, inputs) * inputs**-0.5)

    def forward(self, x):
        a, b = x.flatten(0, -2), self.weight.t()
        (M, K), N = a.shape, b.shape[1]
        c = a.new_empty(M, N)

        def grid(meta):
            return (triton.cdiv(M, meta["BM"]) * triton.cdiv(N, meta["BN"]),)

        matmul[grid](a, b, c, M, N, K, a.stride(), b.stride(), ACTIVATION="leaky_relu")
        return c.unflatten(0, x.shape[:-1])


def main():
    device, backend = ("cuda", "onnx") if torch.cuda.is_available() else ("cpu", "reference")
    model = Dense(96, 160).to(device).half().requires_grad_(False)
    axes = {0: torch.export.Dim("batch", min=1, max=16), 1: torch.export.Dim("seq", min=1, max=512)}
    compiled = kl.compile(model, torch.randn(2, 64, 96).to(model.weight), "dense", [backend], dynamic_shapes=(axes,))
    for shape in [(2, 64, 96), (3, 37, 96), (1, 1, 96)]:
        x = torch.randn(shape).to(model.weight)
        expected = torch.nn.functional.leaky_relu(x.float() @ model.weight.float().t())
        torch.testing.assert_close(compiled(x), expected.half())
        print(f"{shape}: matches PyTorch on {backend}")


if __name__ == "__main__":
    main()
