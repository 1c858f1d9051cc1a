"""Reductions, softmax, norms and scans."""

import torch
from torch import nn

from sweep_cases.tensors import Varying, below, bf16, f16, f32, last

CASES = {
    "scan_one_row": lambda: (lambda x: x.cumsum(0), f32(1 << 23)),
    "scan_rows": lambda: (lambda x: x.cumsum(1), f32(64, 128256)),
    "scan_short_rows": lambda: (lambda x: x.cumsum(1), f32(1 << 19, 16)),
    "scan_columns": lambda: (lambda x: x.cumsum(0), f32(8192, 1024)),
    "scan_integers": lambda: (lambda x: x.cumsum(0), below(2, 65536, 8)),
    "scan_product": lambda: (lambda x: x.cumprod(1), 1 + 0.01 * f32(65536, 192)),
    "scan_maximum": lambda: (lambda x: tuple(x.cummax(1)), f32(256, 16384)),
    "scan_logsumexp": lambda: (lambda x: x.logcumsumexp(1), f32(1024, 4096)),
    "norm_instance_3d": lambda: (nn.InstanceNorm3d(32, affine=True), f16(1, 32, 128, 128, 128)),
    "norm_group": lambda: (nn.GroupNorm(32, 128), bf16(1, 128, 512, 512)),
    "norm_group_last": lambda: (nn.GroupNorm(32, 320), last(f16(8, 320, 64, 64))),
    "norm_layer": lambda: (nn.LayerNorm(768), f16(16384, 768)),
    "norm_layer_short": lambda: (nn.LayerNorm(24), f16(1 << 19, 24)),
    "norm_layer_dynamic": lambda: (nn.LayerNorm(1024), Varying(f32(8192, 1024), 0)),
    "norm_rms": lambda: (nn.RMSNorm(8192), bf16(4096, 8192)),
    "norm_batch": lambda: (nn.BatchNorm2d(256), f16(32, 256, 56, 56)),
    "softmax_rows": lambda: (nn.Softmax(-1), f16(96, 577, 577)),
    "softmax_long_rows": lambda: (nn.LogSoftmax(-1), f32(4, 262144)),
    "softmax_channels": lambda: (nn.Softmax(1), f32(4, 21, 512, 512)),
    "reduce_all": lambda: (lambda x: x.abs().sum(), f32(1 << 25)),
    "reduce_short_rows": lambda: (lambda x: x.sum(1), f32(1 << 22, 3)),
    "reduce_columns": lambda: (lambda x: x.mean(0), f16(65536, 512)),
    "reduce_few_columns": lambda: (lambda x: x.amax(0), f32(1 << 22, 3)),
    "reduce_variance": lambda: (lambda x: torch.var_mean(x, (0, 2, 3)), f32(32, 64, 112, 112)),
    "reduce_argmax": lambda: (lambda x: x.argmax(1), f32(8, 1 << 20)),
    "reduce_any": lambda: (lambda x: x.any(1), below(4096, 8192, 4096) == 0),
}
