"""Models of the sizes that people deploy, with random weights. Each builder returns (module, inputs).

`plain=True` gives the same architecture with no Triton kernel: what a user would hand to `torch.compile` instead.
Liger's patches are global, so build one model a process.
"""

import torch
import triton
import triton.language as tl
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def _ready(module, dtype):
    return module.to(DEVICE, dtype).eval().requires_grad_(False)


def _swap(module, kind, make):
    for parent in list(module.modules()):
        for name, child in parent.named_children():
            if isinstance(child, kind):
                setattr(parent, name, make(child))


def _llama(plain, **sizes):
    from transformers import AutoModelForCausalLM, LlamaConfig

    if not plain:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama()
    config = LlamaConfig(num_attention_heads=32, num_key_value_heads=8, **sizes)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        llama = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return llama.eval().requires_grad_(False)


def _llama_1b(plain):
    return _llama(
        plain, vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16,
        max_position_embeddings=8192, tie_word_embeddings=True,
    )  # fmt: skip


def _llama_8b(plain):
    return _llama(
        plain, vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32,
        max_position_embeddings=8192,
    )  # fmt: skip


def _llama_8b_layers(plain):
    """Three of the 32 layers of Llama 8B, with a small vocabulary."""
    return _llama(
        plain, vocab_size=8192, hidden_size=4096, intermediate_size=14336, num_hidden_layers=3,
        max_position_embeddings=16384,
    )  # fmt: skip


def _qwen3_moe(plain):
    """The layers of Qwen3-30B-A3B, with four of its 48: 6 GB, of which a token reads a sixth."""
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    if not plain:
        from liger_kernel.transformers import apply_liger_kernel_to_qwen3_moe

        apply_liger_kernel_to_qwen3_moe(swiglu=False)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(
            Qwen3MoeConfig(num_hidden_layers=4, head_dim=128), dtype=torch.bfloat16
        )
    return model.eval().requires_grad_(False)


class Prefill(nn.Module):
    def __init__(self, llama):
        super().__init__()
        self.llama = llama

    def forward(self, ids):
        return self.llama(ids, use_cache=False, logits_to_keep=1).logits


class DecodeStep(nn.Module):
    """One token at `position`, over a cache of `capacity` whose earlier entries are random."""

    def __init__(self, llama, batch, capacity):
        from transformers import StaticCache

        super().__init__()
        config, self.llama = llama.config, llama
        self.cache = StaticCache(config, max_cache_len=capacity)
        self.cache.early_initialization(batch, config.num_key_value_heads, config.head_dim, llama.dtype, llama.device)
        for i, layer in enumerate(self.cache.layers):
            self.register_buffer(f"keys_{i}", layer.keys.normal_())
            self.register_buffer(f"values_{i}", layer.values.normal_())
            self.register_buffer(f"length_{i}", layer.cumulative_length)

    def forward(self, ids, position):
        for layer in self.cache.layers:
            layer.cumulative_length.copy_(position[0, 0])
        return self.llama(ids, position_ids=position, past_key_values=self.cache, use_cache=True).logits


def _tokens(vocabulary, *shape):
    return torch.randint(vocabulary, shape, device=DEVICE)


def llama_prefill_2048(plain=False):
    return Prefill(_llama_1b(plain)), (_tokens(128256, 1, 2048),)


def llama_prefill_128(plain=False):
    return Prefill(_llama_1b(plain)), (_tokens(128256, 1, 128),)


def llama8b_prefill_8192(plain=False):
    return Prefill(_llama_8b_layers(plain)), (_tokens(8192, 1, 8192),)


def llama_decode(plain=False):
    position = torch.full((1, 1), 1024, device=DEVICE)
    return DecodeStep(_llama_1b(plain), 1, 2048), (_tokens(128256, 1, 1), position)


class Encode(nn.Module):
    def __init__(self, bert):
        super().__init__()
        self.bert = bert

    def forward(self, ids, mask):
        return self.bert(ids, attention_mask=mask).last_hidden_state


def bert_32x256(plain=False):
    """BERT-base with a padding mask, and Liger's LayerNorm."""
    from liger_kernel.transformers import LigerLayerNorm
    from transformers import BertConfig, BertModel

    torch.manual_seed(0)
    bert = BertModel(BertConfig(), add_pooling_layer=False)
    if not plain:
        _swap(bert, nn.LayerNorm, lambda old: LigerLayerNorm(768, old.eps, bias=True))
    mask = (torch.arange(256) < torch.randint(128, 257, (32, 1))).long().to(DEVICE)
    return _ready(Encode(bert), torch.float16), (_tokens(30522, 32, 256), mask)


@triton.jit
def gelu(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    v = tl.load(x + i, mask=i < n).to(tl.float32)
    tl.store(out + i, 0.5 * v * (1 + tl.erf(v * 0.7071067811865476)), mask=i < n)


class Gelu(nn.Module):
    def forward(self, x):
        out = torch.empty_like(x)
        gelu[(triton.cdiv(x.numel(), 2048),)](x, out, x.numel(), BLOCK=2048)
        return out


def bert_float32_8x128(plain=False):
    """BERT-base in float32, with a padding mask and a Triton activation."""
    from transformers import BertConfig, BertModel
    from transformers.activations import GELUActivation

    torch.manual_seed(0)
    bert = BertModel(BertConfig(), add_pooling_layer=False)
    if not plain:
        _swap(bert, GELUActivation, lambda _: Gelu())
    mask = torch.ones(8, 128, dtype=torch.long, device=DEVICE)
    mask[:, -3:] = 0
    return _ready(Encode(bert), torch.float32), (_tokens(30522, 8, 128), mask)


def vit_32(plain=False):
    """ViT-B/16 with a Triton activation."""
    import timm

    torch.manual_seed(0)
    vit = timm.create_model("vit_base_patch16_224")
    if not plain:
        _swap(vit, nn.GELU, lambda _: Gelu())
    return _ready(vit, torch.float16), (torch.randn(32, 3, 224, 224, device=DEVICE, dtype=torch.float16),)


def resnet_32(plain=False):
    """ResNet-50 in channels-last order, with a Triton activation in its stem."""
    import timm

    torch.manual_seed(0)
    resnet = timm.create_model("resnet50", zero_init_last=False)
    resnet.act1 = nn.GELU() if plain else Gelu()
    images = torch.randn(32, 3, 224, 224, device=DEVICE)
    with torch.no_grad():
        for _ in range(30):  # Fit the batch norms' statistics, or the activations overflow float16.
            resnet.to(DEVICE).train()(images)
    return _ready(resnet, torch.float16).to(memory_format=torch.channels_last), (images.half(),)


class DeltaLayer(nn.Module):
    def __init__(self, width, heads):
        from fla.modules import FusedRMSNormGated

        super().__init__()
        self.heads, self.norm1, self.norm2 = heads, nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkvz, self.gates, self.out = (
            nn.Linear(width, 4 * width),
            nn.Linear(width, 2 * heads),
            nn.Linear(width, width),
        )
        self.conv = nn.Conv1d(3 * width, 3 * width, 4, groups=3 * width, padding=3, bias=False)
        self.gated_norm = FusedRMSNormGated(width // heads)
        self.gate_up, self.down = nn.Linear(width, 6 * width, bias=False), nn.Linear(3 * width, width, bias=False)

    def forward(self, x):
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        _, seq, width = x.shape
        h = self.norm1(x)
        qkv, z = self.qkvz(h).split([3 * width, width], -1)
        qkv = nn.functional.silu(self.conv(qkv.transpose(1, 2))[..., :seq]).transpose(1, 2)
        q, k, v, z = (t.unflatten(-1, (self.heads, -1)) for t in (*qkv.chunk(3, -1), z))
        decay, beta = self.gates(h).chunk(2, -1)
        decay = -nn.functional.softplus(decay.float())
        mixed, _ = chunk_gated_delta_rule(q, k, v, g=decay, beta=beta.sigmoid(), use_qk_l2norm_in_kernel=True)
        x = x + self.out(self.gated_norm(mixed, z).flatten(-2))
        gate, up = self.gate_up(self.norm2(x)).chunk(2, -1)
        return x + self.down(nn.functional.silu(gate) * up)


def gated_delta_2x2048(plain=False):
    """Six linear-attention layers on FLA's kernels. It has no plain form."""
    torch.manual_seed(0)
    layers = nn.Sequential(*(DeltaLayer(2048, 16) for _ in range(6)))
    return _ready(layers, torch.bfloat16), (torch.randn(2, 2048, 2048, device=DEVICE, dtype=torch.bfloat16),)


MODELS = {
    build.__name__: build
    for build in (
        llama_prefill_2048,
        llama_prefill_128,
        llama_decode,
        bert_32x256,
        vit_32,
        resnet_32,
        gated_delta_2x2048,
        llama8b_prefill_8192,
        bert_float32_8x128,
    )
}
