"""Linear layers with quantised weights. The unpacked ones are far faster than eager, so compare them by their time."""

import functools

import torch
from torch import nn

from corpus.quantised import Float8Linear, Int4Linear, Int8Linear
from sweep_cases.tensors import DEVICE, below, bf16


def layer(kind, rows, inputs, outputs):
    quantised = kind(nn.Linear(inputs, outputs, bias=False, device=DEVICE, dtype=torch.bfloat16).requires_grad_(False))
    return lambda x: quantised(x), bf16(rows, inputs)


def packed_by_pytorch(rows):
    packed = torch._convert_weight_to_int4pack(below(256, 14336, 2048, dtype=torch.uint8), 8)
    scales_and_zeros = bf16(32, 14336, 2) / 100
    return lambda x: torch._weight_int4pack_mm(x, packed, 128, scales_and_zeros), bf16(rows, 4096)


def integers(rows):
    weight = below(127, 14336, 4096, dtype=torch.int8)
    return lambda x: torch._int_mm(x, weight.T), below(127, rows, 4096, dtype=torch.int8)


def float8_with_fast_sums(rows):
    weight, scale = Float8Linear.quantised(bf16(14336, 4096))

    def forward(x, own):
        return torch._scaled_mm(x, weight.T, own, scale.T, out_dtype=torch.bfloat16, use_fast_accum=True)

    return forward, *Float8Linear.quantised(bf16(rows, 4096))


_KINDS = {"int4": Int4Linear, "int8": Int8Linear, "float8": Float8Linear}
_SHAPES = {"one_row": (1, 4096, 28672), "16_rows": (16, 14336, 4096), "large": (2048, 4096, 14336)}

CASES = {
    **{
        f"quantised_{name}_{shape}": functools.partial(layer, kind, *sizes)
        for name, kind in _KINDS.items()
        for shape, sizes in _SHAPES.items()
    },
    "quantised_int4pack_one_row": lambda: packed_by_pytorch(1),
    "quantised_int4pack_100_rows": lambda: packed_by_pytorch(100),
    "quantised_int_mm": lambda: integers(2048),
    "quantised_float8_fast": lambda: float8_with_fast_sums(2048),
}
