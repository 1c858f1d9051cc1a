"""Matrix products and distances."""

import torch
import torch.nn.functional as F
from torch import nn

from sweep_cases.tensors import Varying, bf16, f16, f32, f64, steps


def experts(x, weights, ends):
    return torch._grouped_mm(x, weights.mT, ends)


CASES = {
    "matmul_float32": lambda: (nn.Linear(768, 3072), f32(1024, 768)),
    "matmul_gelu": lambda: (nn.Sequential(nn.Linear(768, 3072), nn.GELU()), f16(8192, 768)),
    "matmul_large": lambda: (nn.Linear(4096, 14336, bias=False), bf16(2048, 4096)),
    "matmul_one_row": lambda: (nn.Linear(4096, 14336), bf16(1, 4096)),
    "matmul_48_rows": lambda: (nn.Linear(14336, 4096), bf16(48, 14336)),
    "matmul_odd": lambda: (nn.Linear(1001, 3003), f16(2047, 1001)),
    "matmul_deep": lambda: (lambda x, y: (x.t() @ y).relu(), f16(262144, 64), f16(262144, 64)),
    "matmul_narrow": lambda: (nn.Linear(16, 3), f32(1 << 21, 16)),
    "matmul_dynamic": lambda: (nn.Sequential(nn.Linear(2048, 8192), nn.SiLU()), Varying(bf16(1024, 2048), 0)),
    "matmul_batched": lambda: (lambda x, y: x @ y.mT * 0.125, f16(96, 512, 64), f16(96, 512, 64)),
    "matmul_batched_tiny": lambda: (torch.bmm, f32(60000, 4, 4), f32(60000, 4, 4)),
    "matmul_vector_transposed": lambda: (lambda x, y: x.t() @ y, f32(8192, 4096), f32(8192)),
    "matmul_float64": lambda: (torch.mm, f64(1024, 1024), f64(1024, 1024)),
    "matmul_experts": lambda: (experts, bf16(8192, 2048), bf16(32, 768, 2048), steps(32, 256, 256, torch.int32)),
    "matmul_bilinear": lambda: (F.bilinear, f32(1024, 128), f32(1024, 128), f32(32, 128, 128)),
    "distance_euclidean": lambda: (torch.cdist, f32(4096, 128), f32(4096, 128)),
    "distance_manhattan": lambda: (lambda x, y: torch.cdist(x, y, 1), f32(900, 64), f32(1000, 64)),
}
