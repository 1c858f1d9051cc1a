"""Elementwise work, casts and copies."""

import torch
import torch.nn.functional as F

from sweep_cases.tensors import below, bf16, f16, f32, f64, last

CASES = {
    "elementwise_add": lambda: (torch.add, f16(8192, 4096), f16(8192, 4096)),
    "elementwise_add_transposed": lambda: (lambda x, y: x + y.t(), f16(4096, 4096), f16(4096, 4096)),
    "elementwise_broadcast_odd": lambda: (torch.mul, f16(64, 255, 37, 37), f16(255, 1, 1)),
    "elementwise_gelu": lambda: (F.gelu, bf16(8192, 4096)),
    "elementwise_special": lambda: (lambda x, y: torch.atan2(x, y).erfc(), f32(4096, 2048), f32(4096, 2048)),
    "elementwise_float64": lambda: (torch.sin, f64(4096, 2048)),
    "elementwise_integers": lambda: (lambda x, y: x % (y + 1), below(1 << 40, 1 << 22), below(1000, 1 << 22)),
    "elementwise_bytes": lambda: (lambda x: x.permute(0, 3, 1, 2) / 255, below(256, 32, 512, 512, 3).byte()),
    "copy_transpose": lambda: (lambda x: x.t().contiguous(), f16(8191, 4097)),
    "copy_from_last": lambda: (lambda x: x.contiguous(), last(f16(16, 96, 112, 112))),
    "copy_cat_narrow": lambda: (lambda *parts: torch.cat(parts, 1), f32(1 << 21, 3), f32(1 << 21, 1), f32(1 << 21, 2)),
    "copy_cat_many": lambda: (lambda x: torch.cat(x.split(64, 1)[::-1], 1), f16(8192, 2048)),
    "copy_pad_reflect": lambda: (lambda x: F.pad(x, (3, 3, 3, 3), "reflect"), f16(8, 64, 256, 256)),
    "copy_roll": lambda: (lambda x: x.roll((-3, -3), (1, 2)), f16(64, 56, 56, 96)),
    "copy_flip": lambda: (lambda x: x.flip(-1), f16(8192, 4096)),
    "copy_triangle": lambda: (torch.tril, f32(16, 1024, 1024)),
}
