"""Image, video and speech models, in the form of models.py."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn

from corpus.models import DEVICE, _ready

HALF, BF16 = torch.float16, torch.bfloat16


def _randn(*shape, dtype=HALF):
    return torch.randn(*shape, device=DEVICE, dtype=dtype)


def _build(make):
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return make()


class Call(nn.Module):
    def __init__(self, model, call):
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


@triton.jit
def activation(x, out, n, KIND: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + i, mask=i < n).to(tl.float32)
    if KIND == "silu":
        v = v * tl.sigmoid(v)
    elif KIND == "gelu":
        v = 0.5 * v * (1 + tl.erf(v * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        v = v * tl.sigmoid(1.5957691216057308 * (v + 0.044715 * v * v * v))
    else:
        v = tl.where(v > 0, v, 0.01 * v)
    tl.store(out + i, v, mask=i < n)


class Act(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind

    def forward(self, x):
        out = torch.empty_like(x)
        activation[(triton.cdiv(x.numel(), 2048),)](x, out, x.numel(), KIND=self.kind, BLOCK=2048)
        return out


@triton.jit
def group_sums(x, sums, size, PARTS: tl.constexpr, BLOCK: tl.constexpr):
    group, part = tl.program_id(0), tl.program_id(1)
    first, second = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(part * BLOCK, size, PARTS * BLOCK):
        i = start + tl.arange(0, BLOCK)
        v = tl.load(x + group * size + i, mask=i < size, other=0.0).to(tl.float32)
        first += v
        second += v * v
    tl.store(sums + (group * PARTS + part) * 2, tl.sum(first))
    tl.store(sums + (group * PARTS + part) * 2 + 1, tl.sum(second))


@triton.jit
def group_norm_silu(
    x, sums, weight, bias, out, pixels, channels, per_group, eps, PARTS: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0)
    parts = sums + ((row // per_group) * PARTS + tl.arange(0, PARTS)) * 2
    mean = tl.sum(tl.load(parts)) / (pixels * per_group)
    scale = tl.rsqrt(tl.sum(tl.load(parts + 1)) / (pixels * per_group) - mean * mean + eps)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + row * pixels + i, mask=i < pixels).to(tl.float32)
    channel = row % channels
    v = (v - mean) * scale * tl.load(weight + channel).to(tl.float32) + tl.load(bias + channel).to(tl.float32)
    tl.store(out + row * pixels + i, v * tl.sigmoid(v), mask=i < pixels)


class GroupNormSilu(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.weight, self.bias, self.groups, self.eps = norm.weight, norm.bias, norm.num_groups, norm.eps

    def forward(self, x):
        x = x.contiguous()
        batch, channels, pixels = x.shape[0], x.shape[1], x.shape[2] * x.shape[3]
        per_group, out = channels // self.groups, torch.empty_like(x)
        sums = x.new_empty(batch * self.groups, 16, 2, dtype=torch.float32)
        group_sums[(batch * self.groups, 16)](x, sums, per_group * pixels, PARTS=16, BLOCK=2048)
        grid = (batch * channels, triton.cdiv(pixels, 2048))
        group_norm_silu[grid](
            x, sums, self.weight, self.bias, out, pixels, channels, per_group, self.eps, PARTS=16, BLOCK=2048
        )
        return out


class SiluOfTime(nn.Module):
    """A resnet block has one activation for images and for the time embedding. The norms now hold the first."""

    def forward(self, x):
        return F.silu(x) if x.dim() == 2 else x


def _fuse_group_norms(model):
    for block in list(model.modules()):
        if type(block).__name__ == "ResnetBlock2D":
            block.norm1, block.norm2, block.nonlinearity = (
                GroupNormSilu(block.norm1),
                GroupNormSilu(block.norm2),
                SiluOfTime(),
            )


def sd15_unet(plain=False):
    """Stable Diffusion 1.5's UNet, one guided step at 512 x 512, with a Triton group norm + SiLU."""
    from diffusers import UNet2DConditionModel

    unet = _build(lambda: UNet2DConditionModel(sample_size=64, cross_attention_dim=768))
    if not plain:
        _fuse_group_norms(unet)
    inputs = _randn(2, 4, 64, 64), torch.tensor([500.0], device=DEVICE), _randn(2, 77, 768)
    return _ready(Call(unet, lambda m, x, t, text: m(x, t, text, return_dict=False)[0]), HALF), inputs


def sd_vae_decoder(plain=False):
    """The decoder of SD, SDXL, SD3 and Flux, to 1024 x 1024, with a Triton group norm + SiLU."""
    from diffusers.models.autoencoders.vae import Decoder

    decoder = _build(lambda: Decoder(4, 3, ("UpDecoderBlock2D",) * 4, (128, 256, 512, 512), layers_per_block=2))
    if not plain:
        _fuse_group_norms(decoder)
    return _ready(decoder, BF16), (_randn(1, 4, 128, 128, dtype=BF16),)


def flux(plain=False):
    """Flux.1 at 1024 x 1024, with 2 + 4 of its 19 + 38 blocks, and a Triton GELU in the single ones."""
    from diffusers import FluxTransformer2DModel

    model = _build(lambda: FluxTransformer2DModel(num_layers=2, num_single_layers=4).to(BF16))
    if not plain:
        for block in model.single_transformer_blocks:
            block.act_mlp = Act("gelu_tanh")
    at = torch.arange(4096, device=DEVICE)
    inputs = (
        _randn(1, 4096, 64, dtype=BF16), _randn(1, 512, 4096, dtype=BF16), _randn(1, 768, dtype=BF16),
        torch.tensor([0.5], device=DEVICE, dtype=BF16), torch.stack([at * 0, at // 64, at % 64], -1).to(BF16),
        torch.zeros(512, 3, device=DEVICE, dtype=BF16),
    )  # fmt: skip
    return _ready(Call(model, lambda m, *a: m(*a, return_dict=False)[0]), BF16), inputs


def sam_encoder(plain=False):
    """SAM ViT-B's image encoder at 1024 x 1024, with windows, relative positions and a Triton GELU."""
    from transformers import SamVisionConfig, SamVisionModel

    model = _build(lambda: SamVisionModel(SamVisionConfig(initializer_range=0.02)))
    for name, weight in model.named_parameters():
        if "rel_pos" in name:
            nn.init.normal_(weight, std=0.02)
    if not plain:
        for layer in model.vision_encoder.layers:
            layer.mlp.act = Act("gelu")
    return _ready(Call(model, lambda m, x: m(x).last_hidden_state), HALF), (_randn(1, 3, 1024, 1024),)


def hifigan(plain=False):
    """HiFi-GAN V1 on 4 x 9 seconds of speech. A Triton SiLU on the spectrogram stands for the custom kernel."""
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    config = SpeechT5HifiGanConfig(
        upsample_rates=[8, 8, 2, 2], upsample_kernel_sizes=[16, 16, 4, 4], normalize_before=False
    )
    model = _build(lambda: SpeechT5HifiGan(config))
    for conv in model.modules():
        if isinstance(conv, (nn.Conv1d, nn.ConvTranspose1d)):
            conv.reset_parameters()
    return _ready(nn.Sequential(nn.SiLU() if plain else Act("silu"), model), HALF), (_randn(4, 800, 80),)


class UNet3d(nn.Module):
    def __init__(self, widths, act):
        super().__init__()

        def conv(a, b, stride=1):
            return nn.Sequential(nn.Conv3d(a, b, 3, stride, 1), nn.InstanceNorm3d(b, affine=True), nn.LeakyReLU())

        pairs = list(zip((4, *widths[:-1]), widths, strict=True))
        self.down = nn.ModuleList(
            nn.Sequential(conv(a, b, 2 if i else 1), conv(b, b)) for i, (a, b) in enumerate(pairs)
        )
        self.grow = nn.ModuleList(nn.ConvTranspose3d(b, a, 2, 2) for a, b in pairs[:0:-1])
        self.up = nn.ModuleList(nn.Sequential(conv(2 * a, a), conv(a, a)) for a, _ in pairs[:0:-1])
        self.down[-1][-1][-1], self.head = act, nn.Conv3d(widths[0], 4, 1)

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(x := down(x))
        for grow, up, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = up(torch.cat([grow(x), skip], 1))
        return self.head(x)


def unet3d(plain=False):
    """nnU-Net on a patch of 128^3, with a Triton leaky ReLU at its bottom."""
    unet = _build(lambda: UNet3d((32, 64, 128, 256, 320), nn.LeakyReLU() if plain else Act("leaky")))
    return _ready(unet, HALF), (_randn(1, 4, 128, 128, 128),)


MEDIA_MODELS = {build.__name__: build for build in (sd15_unet, sd_vae_decoder, flux, sam_encoder, hifigan, unet3d)}
