"""Attention, with masks, biases, few queries and wide heads."""

import torch
import torch.nn.functional as F
from torch import nn

from sweep_cases.tensors import Varying, below, bf16, f16, f32


def attend(**options):
    return lambda *inputs: F.scaled_dot_product_attention(*inputs, **options)


def qkv(make, *shape):
    return make(*shape), make(*shape), make(*shape)


def grouped_queries(batch, queries, keys):
    return bf16(batch, 32, queries, 128), bf16(batch, 8, keys, 128), bf16(batch, 8, keys, 128)


def from_packed(packed):
    """The heads are views of one projection's result."""
    return F.scaled_dot_product_attention(*packed.permute(2, 0, 3, 1, 4).unbind())


class Deformable(nn.Module):
    """Deformable DETR's attention, which samples four feature maps at learnt places."""

    LEVELS = (100, 100), (50, 50), (25, 25), (13, 13)

    def __init__(self):
        super().__init__()
        self.value, self.out, self.offset, self.share = (nn.Linear(256, width) for width in (256, 256, 256, 128))

    def forward(self, x, points):
        batch, count, _ = x.shape
        values = self.value(x).view(batch, count, 8, 32).split([h * w for h, w in self.LEVELS], 1)
        grid = 2 * (points[:, :, None, None, None] + self.offset(x).view(batch, count, 8, 4, 4, 2) * 0.02) - 1
        taps = []
        for level, (value, (height, width)) in enumerate(zip(values, self.LEVELS, strict=True)):
            image = value.flatten(2).transpose(1, 2).reshape(batch * 8, 32, height, width)
            places = grid[:, :, :, level].transpose(1, 2).flatten(0, 1)
            taps.append(F.grid_sample(image, places, align_corners=False))
        share = self.share(x).view(batch, count, 8, 16).softmax(-1).transpose(1, 2).reshape(batch * 8, 1, count, 16)
        mixed = (torch.stack(taps, -2).flatten(-2) * share).sum(-1)
        return self.out(mixed.view(batch, 256, count).transpose(1, 2))


CASES = {
    "attention_128": lambda: (attend(), *qkv(bf16, 1, 24, 4608, 128)),
    "attention_128_causal": lambda: (attend(is_causal=True), *qkv(bf16, 1, 32, 8192, 128)),
    "attention_512": lambda: (attend(), *qkv(bf16, 1, 1, 16384, 512)),
    "attention_bias": lambda: (attend(), *qkv(f16, 1, 12, 4096, 64), f16(1, 12, 4096, 4096)),
    "attention_deformable": lambda: (Deformable(), f16(2, 13294, 256), f16(2, 13294, 2).sigmoid()),
    "attention_64_packed": lambda: (from_packed, f16(32, 197, 3, 12, 64)),
    "attention_40": lambda: (attend(), *qkv(f16, 2, 8, 4096, 40)),
    "attention_256_causal": lambda: (attend(is_causal=True), *qkv(bf16, 1, 8, 4096, 256)),
    "attention_float32": lambda: (attend(), *qkv(f32, 8, 12, 512, 64)),
    "attention_padding_mask": lambda: (attend(), *qkv(f16, 16, 12, 512, 64), below(8, 16, 1, 1, 512) > 0),
    "attention_windows": lambda: (attend(), *qkv(f16, 2048, 4, 49, 32), f16(1, 4, 49, 49)),
    "attention_few_keys": lambda: (attend(), f16(8, 8, 4096, 80), f16(8, 8, 77, 80), f16(8, 8, 77, 80)),
    "attention_one_query": lambda: (attend(enable_gqa=True), *grouped_queries(8, 1, 8192)),
    "attention_dynamic": lambda: (from_packed, Varying(bf16(2, 2048, 3, 16, 128), 1)),
}
