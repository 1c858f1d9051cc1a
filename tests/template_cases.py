"""For each template of the generator, a function that reaches it at sizes which fill no block.

A case takes a device, and returns the function with its weights there, and its inputs on the CPU.
"""

import torch
import torch.nn.functional as F
from torch import nn

from generated import randn

TEMPLATE_CASES = {}
FLOAT8 = torch.float8_e4m3fn


def case(name, *templates):
    def register(build):
        TEMPLATE_CASES[name] = build, set(templates)
        return build

    return register


def single(*shape):
    return randn(*shape, dtype=torch.float32)


@case("sort", "Sort", "Merge")
def _sort(device):
    return lambda short, long: (short.sort(0), long.sort(descending=True)), [single(37, 5), randn(3, 4501)]


@case("topk", "Sort", "Reduction")
def _topk(device):
    return lambda short, long: (short.topk(3), long.topk(7)), [single(5, 61), randn(3, 5003)]


@case("scans", "Scan", "ShareTotals")
def _scans(device):
    def forward(short, long):
        return short.cumsum(1), long.cumsum(1), long.view(-1, 3).cumprod(0), short.cummax(0)

    return forward, [single(7, 203), single(3, 70_001)]


@case("fourier", "Fourier", "Elementwise")
def _fourier(device):
    def forward(rows, columns):
        return torch.fft.rfft(rows).abs(), torch.fft.ifft(columns, dim=0).abs()

    return forward, [single(7, 400), single(35, 11)]


@case("sampling", "Sampling")
def _sampling(device):
    def forward(planes, pixels, grid):
        channels_last = pixels.permute(0, 3, 1, 2)
        return (
            F.grid_sample(planes, grid * 2, align_corners=False),
            F.grid_sample(channels_last, grid * 2, padding_mode="border", align_corners=True),
            F.interpolate(planes, size=(23, 9), mode="bicubic"),
            F.interpolate(channels_last, size=(9, 23), mode="bilinear"),
        )

    return forward, [single(3, 5, 13, 17), single(3, 13, 17, 12), single(3, 19, 21, 2)]


def _recurrent(device, *layers):
    layers = [layer.to(device).eval().requires_grad_(False) for layer in layers]
    inputs = [randn(7, 19, 5, dtype=layer.weight_hh_l0.dtype) for layer in layers]
    return lambda *xs: [layer(x) for layer, x in zip(layers, xs, strict=True)], inputs


@case("small recurrences", "ByTensorCores", "ByMultiplyAdds")
def _small_recurrences(device):
    return _recurrent(device, nn.LSTM(5, 21, bidirectional=True).half(), nn.GRU(5, 13))


@case("sliced recurrence", "SlicedRecurrence")
def _sliced_recurrence(device):
    return _recurrent(device, nn.LSTM(5, 203, bidirectional=True).half())


@case("segments", "Segments")
def _segments(device):
    table = single(11, 141).to(device)

    def forward(ids, offsets):
        return [F.embedding_bag(ids, table, offsets, mode=mode) for mode in ("mean", "max")]

    return forward, [torch.arange(203) % 11, torch.tensor([0, 0, 3, 70, 202])]


@case("histograms", "Histogram")
def _histograms(device):
    return lambda x: (x.histc(37, -1, 1), x.histc(1501, -2, 2)), [single(9001)]


@case("suppression", "Suppression")
def _suppression(device):
    def forward(corners):
        return torch.ops.kernel_lens.non_maximum_suppression(torch.cat([corners, corners + 1], 1), 0.3)

    return forward, [single(203, 2)]


@case("grouped matmul", "GroupedProduct")
def _grouped_matmul(device):
    weights = randn(5, 40, 72).to(device)

    def forward(x, ends):
        return F.grouped_mm(F.grouped_mm(x, weights.mT, offs=ends), weights, offs=ends)

    return forward, [randn(203, 72), torch.tensor([1, 1, 70, 202, 203], dtype=torch.int32)]


@case("matmul", "Matmul")
def _matmul(device):
    return lambda left, right: (left @ right).relu(), [randn(3, 203, 72), randn(3, 72, 88)]


@case("packed weights", "RepackedProduct", "Product")
def _packed_weights(device):
    packed, scales = torch.randint(0, 256, (200, 192), dtype=torch.uint8).to(device), randn(200, 6, 1).to(device)
    codes = torch.randint(-128, 128, (301, 100), dtype=torch.int8).to(device)

    def forward(few, many):
        nibbles = torch.stack([packed & 15, packed >> 4], -1).view(200, 6, 64)
        weight = ((nibbles.half() - 8) * scales).flatten(1)
        return F.linear(few, weight), F.linear(many, weight), F.linear(many[:, :100], codes.half() / 64)

    return forward, [randn(3, 384), randn(67, 384)]


@case("8-bit products", "ByteProduct")
def _byte_products(device):
    floats, scales = randn(208, 400).to(FLOAT8).to(device), torch.ones(1, 208, device=device)
    integers = torch.randint(-128, 128, (136, 400), dtype=torch.int8).to(device)

    def scaled(x):
        return torch._scaled_mm(x.to(FLOAT8), floats.T, x[:, :1].float() * 2, scales, out_dtype=torch.bfloat16)

    def forward(few, many):
        return scaled(few).float(), scaled(many).float(), torch._int_mm(many.to(torch.int8), integers.T)

    return forward, [randn(3, 400), randn(131, 400)]


@case("transposed convolutions", "Convolution")
def _transposed_convolutions(device):
    line, square = randn(24, 20, 5).to(device), randn(24, 20, 4, 4).to(device)

    def forward(x):
        return F.conv_transpose1d(x.flatten(2), line, stride=3, padding=1), F.conv_transpose2d(x, square, None, 2, 1)

    return forward, [randn(3, 24, 13, 11)]


@case("grouped convolutions", "Convolution", "MergedGroups")
def _grouped_convolutions(device):
    narrow, wide = randn(96, 4, 3, 3).to(device), randn(120, 32, 3, 3).to(device)

    def forward(pixels):
        x = pixels.permute(0, 3, 1, 2)
        return F.conv2d(x, narrow, padding=1, groups=24), F.conv2d(x, wide, None, 2, 1, groups=3)

    return forward, [randn(3, 13, 11, 96)]


def _long_attention(head):
    def forward(q, k, v):
        attend = F.scaled_dot_product_attention
        return attend(q, k, v), attend(k, k, v, is_causal=True)

    return lambda device: (forward, [randn(1, 3, length, head) for length in (203, 1101, 1101)])


for size in (40, 128):
    case(f"TMA attention with heads of {size}", "Attention")(_long_attention(size))


@case("a step that gathers its keys", "Attention")
def _paged_step(device):
    def forward(q, pool, slots):
        keys = F.embedding(slots.clamp(0, 332), pool).unflatten(2, (3, 40)).transpose(1, 2)
        return F.scaled_dot_product_attention(q, keys, keys, enable_gqa=True)

    return forward, [randn(3, 6, 1, 40), randn(333, 120), torch.randint(333, (3, 301))]
