"""Pooling, resizing, sampling and the rearranging of pixels."""

import torch
import torch.nn.functional as F
from torch import nn

from sweep_cases.tensors import f16, f32, last


def resize(size, mode, **options):
    return lambda x: F.interpolate(x, size, mode=mode, **options)


def sample(mode="bilinear", padding="zeros"):
    return lambda x, grid: F.grid_sample(x, grid, mode, padding, align_corners=False)


def flow(batch, side):
    """A grid that moves each pixel a little, as optical flow does."""
    noise = 0.02 * f32(batch, side, side, 2)
    line = torch.linspace(-1, 1, side, device=noise.device)
    return torch.stack(torch.meshgrid(line, line, indexing="xy"), -1) + noise


def unpool(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)


CASES = {
    "resize_bilinear": lambda: (resize(1024, "bilinear"), f16(1, 100, 256, 256)),
    "grid_sample_flow": lambda: (sample(), f32(8, 64, 256, 256), flow(8, 256)),
    "pool_max_large_window": lambda: (nn.MaxPool2d(13, 1, 6), f16(16, 512, 20, 20)),
    "pool_adaptive_uneven": lambda: (nn.AdaptiveAvgPool2d(6), f16(8, 512, 65, 65)),
    "resize_bilinear_last": lambda: (resize(256, "bilinear", align_corners=True), last(f16(4, 256, 64, 64))),
    "resize_bilinear_down": lambda: (resize(224, "bilinear"), f32(64, 3, 720, 1280)),
    "resize_nearest": lambda: (resize(256, "nearest"), f16(2, 512, 128, 128)),
    "resize_bicubic": lambda: (resize(1024, "bicubic"), f32(4, 3, 300, 300)),
    "resize_antialiased": lambda: (resize(224, "bicubic", antialias=True), f32(8, 3, 1080, 1920)),
    "resize_trilinear": lambda: (resize(96, "trilinear"), f16(1, 32, 48, 48, 48)),
    "resize_linear": lambda: (resize(48000, "linear"), f32(4, 80, 600)),
    "grid_sample_bicubic": lambda: (sample("bicubic", "reflection"), f32(8, 3, 512, 512), flow(8, 512)),
    "grid_sample_3d": lambda: (sample(), f32(1, 16, 64, 64, 64), f32(1, 64, 64, 64, 3).tanh()),
    "pool_max": lambda: (nn.MaxPool2d(3, 2, 1), f16(32, 64, 112, 112)),
    "pool_max_last": lambda: (nn.MaxPool2d(3, 2, 1), last(f16(32, 64, 112, 112))),
    "pool_max_3d": lambda: (nn.MaxPool3d(2), f16(2, 32, 96, 96, 96)),
    "pool_max_and_unpool": lambda: (unpool, f32(8, 64, 128, 128)),
    "pool_average_large_window": lambda: (nn.AvgPool2d(31, 1, 15), f32(8, 1, 352, 352)),
    "pool_average_1d": lambda: (nn.AvgPool1d(25, 1, 12), f32(32, 512, 720)),
    "pool_global_last": lambda: (nn.AdaptiveAvgPool2d(1), last(f16(32, 96, 112, 112))),
    "pool_adaptive_max": lambda: (nn.AdaptiveMaxPool2d(7), f16(64, 256, 30, 30)),
    "pixel_shuffle": lambda: (nn.PixelShuffle(2), f16(4, 256, 128, 128)),
    "pixel_unfold": lambda: (nn.Unfold(3, padding=1), f16(8, 64, 64, 64)),
    "pixel_fold": lambda: (nn.Fold(64, 3, padding=1), f32(8, 576, 4096)),
}
