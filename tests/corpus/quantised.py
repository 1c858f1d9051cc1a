"""Quantised models of deployed sizes, with random weights. A plain twin of an int4 model has torchao's int4."""

import functools

import torch
from torch import nn

from corpus.media import flux
from corpus.models import DEVICE, DecodeStep, Prefill, _llama_8b_layers, _swap, _tokens

FLOAT8 = torch.float8_e4m3fn


class Float8Linear(nn.Module):
    """Both operands are float8, with a scale for each of their rows."""

    def __init__(self, linear):
        super().__init__()
        weight, scale = self.quantised(linear.weight)
        self.register_buffer("weight", weight)
        self.register_buffer("scale", scale.view(1, -1))

    @staticmethod
    def quantised(matrix):
        matrix = matrix.float()
        scale = matrix.abs().amax(1, keepdim=True).clamp(min=1e-12) / torch.finfo(FLOAT8).max
        return (matrix / scale).to(FLOAT8), scale

    def forward(self, x):
        rows, scale = self.quantised(x.flatten(0, -2))
        return torch._scaled_mm(rows, self.weight.T, scale, self.scale, out_dtype=x.dtype).unflatten(0, x.shape[:-1])


class Int8Linear(nn.Module):
    """Only the weights are quantised, with a scale for each output."""

    def __init__(self, linear):
        super().__init__()
        scale = linear.weight.abs().amax(1, keepdim=True) / 127
        self.register_buffer("weight", (linear.weight.float() / scale).round().clamp(-127, 127).to(torch.int8))
        self.register_buffer("scale", scale)

    def forward(self, x):
        return nn.functional.linear(x, self.weight.to(x.dtype) * self.scale)


class Int4Linear(nn.Module):
    """A byte has two neighbouring weights, and 128 weights share a scale. Ordinary operators unpack them."""

    def __init__(self, linear):
        super().__init__()
        groups = linear.weight.unflatten(1, (-1, 128))
        scale = groups.abs().amax(2, keepdim=True) / 7
        pairs = ((groups.float() / scale).round() + 8).to(torch.uint8).view(len(groups), -1, 2)
        self.register_buffer("packed", pairs[..., 0] + 16 * pairs[..., 1])
        self.register_buffer("scale", scale)

    def forward(self, x):
        codes = torch.stack([self.packed & 15, self.packed >> 4], -1).view(len(self.packed), -1, 128)
        return nn.functional.linear(x, ((codes.to(x.dtype) - 8) * self.scale).flatten(1))


def llama8b_float8_2048(plain=False):
    llama = _llama_8b_layers(plain)
    _swap(llama.model, nn.Linear, Float8Linear)
    return Prefill(llama), (_tokens(8192, 1, 2048),)


def flux_float8(plain=False):
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    model, inputs = flux(plain)
    quantize_(model, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False))
    return model, inputs


def decoding_step(layer, rows, plain=False):
    llama = _llama_8b_layers(plain)
    if plain and layer is Int4Linear:
        from torchao.quantization import Int4WeightOnlyConfig, quantize_

        quantize_(llama.model, Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d", set_inductor_config=False))
    elif layer is not None:
        _swap(llama.model, nn.Linear, layer)
    return DecodeStep(llama, rows, 2048), (_tokens(8192, rows, 1), torch.full((rows, 1), 1024, device=DEVICE))


_LAYERS = {"bfloat16": None, "int4": Int4Linear, "int8": Int8Linear, "float8": Float8Linear}
QUANTISED_MODELS = {build.__name__: build for build in (llama8b_float8_2048, flux_float8)} | {
    f"llama8b_{name}_decode_{rows}": functools.partial(decoding_step, layer, rows)
    for name, layer in _LAYERS.items()
    for rows in (1, 8)
}
# Rounding an activation to float8 magnifies each earlier rounding, so such a model is judged against its original.
BEFORE_FLOAT8 = {
    "llama8b_float8_2048": lambda: Prefill(_llama_8b_layers(plain=False)),
    "flux_float8": lambda: flux()[0],
    **{f"llama8b_float8_decode_{rows}": lambda rows=rows: decoding_step(None, rows)[0] for rows in (1, 8)},
}
