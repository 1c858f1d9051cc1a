"""Convolutions: dense, grouped, depthwise and transposed."""

from torch import nn

from sweep_cases.tensors import bf16, f16, f32, last

CASES = {
    "conv_transposed_1d": lambda: (nn.ConvTranspose1d(256, 128, 16, 8, 4), f16(4, 256, 6400)),
    "conv_transposed_2d_last": lambda: (nn.ConvTranspose2d(256, 128, 4, 2, 1), last(bf16(8, 256, 64, 64))),
    "conv_transposed_3d": lambda: (nn.ConvTranspose3d(64, 32, 2, 2), f16(1, 64, 64, 64, 64)),
    "conv_depthwise_31": lambda: (nn.Conv2d(256, 256, 31, 1, 15, groups=256), f16(16, 256, 28, 28)),
    "conv_32_groups_last": lambda: (nn.Conv2d(256, 256, 3, 1, 1, groups=32), last(f16(32, 256, 28, 28))),
    "conv_transposed_2d_float32": lambda: (nn.ConvTranspose2d(128, 64, 3, 2, 1, 1), f32(8, 128, 64, 64)),
    "conv_transposed_depthwise": lambda: (nn.ConvTranspose2d(64, 64, 4, 2, 1, groups=64), f16(8, 64, 128, 128)),
    "conv_3x3": lambda: (nn.Conv2d(128, 128, 3, 1, 1), f16(8, 128, 128, 128)),
    "conv_3x3_last": lambda: (nn.Conv2d(512, 512, 3, 1, 1), last(bf16(1, 512, 128, 128))),
    "conv_3x3_float32": lambda: (nn.Conv2d(64, 64, 3, 1, 1), f32(32, 64, 56, 56)),
    "conv_3x3_small_image": lambda: (nn.Conv2d(1280, 1280, 3, 1, 1), last(f16(2, 1280, 8, 8))),
    "conv_3x3_to_rgb": lambda: (nn.Conv2d(128, 3, 3, 1, 1), f16(1, 128, 512, 512)),
    "conv_1x1": lambda: (nn.Conv2d(256, 1024, 1), f16(32, 256, 28, 28)),
    "conv_stem": lambda: (nn.Conv2d(3, 64, 7, 2, 3), f16(32, 3, 224, 224)),
    "conv_patches": lambda: (nn.Conv2d(3, 1024, 14, 14), bf16(32, 3, 224, 224)),
    "conv_dilated": lambda: (nn.Conv2d(512, 256, 3, 1, 12, 12), last(f16(4, 512, 64, 64))),
    "conv_4_groups": lambda: (nn.Conv2d(256, 256, 3, 1, 1, groups=4), f16(16, 256, 56, 56)),
    "conv_depthwise_7_last": lambda: (nn.Conv2d(192, 192, 7, 1, 3, groups=192), last(f16(32, 192, 28, 28))),
    "conv_depthwise_3_strided": lambda: (nn.Conv2d(96, 96, 3, 2, 1, groups=96), f32(32, 96, 112, 112)),
    "conv_1d": lambda: (nn.Conv1d(128, 128, 7, 1, 9, 3), f16(4, 128, 51200)),
    "conv_1d_16_groups": lambda: (nn.Conv1d(768, 768, 128, 1, 64, groups=16), f16(8, 768, 500)),
    "conv_1d_depthwise": lambda: (nn.Conv1d(4096, 4096, 4, 1, 3, groups=4096), bf16(2, 4096, 2048)),
    "conv_1d_long_filter": lambda: (nn.Conv1d(1, 1, 1025), f32(8, 1, 160000)),
    "conv_3d": lambda: (nn.Conv3d(32, 32, 3, 1, 1), f16(1, 32, 96, 96, 96)),
}
