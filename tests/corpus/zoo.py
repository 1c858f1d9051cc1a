"""Small models of common architectures, with random weights. run_zoo.py compiles and checks them."""

import copy
import os
import runpy
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "0")
os.environ.setdefault("HF_HUB_OFFLINE", "1")

import torch
from torch.export import Dim

import kernel_lens as kl
from corpus.layers import Gelu, QuantLinear, suppress, with_gelu
from corpus.measures import difference, eager, micros

GPU = torch.cuda.is_available()
REFERENCE = "--reference" in sys.argv
DEVICE = "cuda" if GPU else "cpu"
F16, BF16 = (torch.float32,) * 2 if REFERENCE else (torch.float16, torch.bfloat16)
VOCAB = 512
BATCH, SEQ = Dim("batch", min=1, max=8), Dim("seq", min=2, max=256)
BS = {0: BATCH, 1: SEQ}
ZOO = {}


@dataclass
class Case:
    model: torch.nn.Module
    make: Callable  # sizes -> inputs
    dynamic: Any
    sizes: tuple = ((2, 24), (3, 77))
    check: Callable | None = None  # (compiled, model) -> (ok, detail), in place of the second shape
    replacements: dict | None = None


def model(function):
    ZOO[function.__name__] = function
    return function


class Call(torch.nn.Module):
    """The wrapper that nearly every case needs: `function(inner, *inputs)` as a module."""

    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, *inputs):
        return self.function(self.inner, *inputs)


def ready(module, dtype):
    with torch.no_grad():
        for p in module.parameters():
            if p.ndim == 1 and p.is_floating_point():
                p.add_(0.1 * torch.randn_like(p))
    return module.to(DEVICE, dtype).eval().requires_grad_(False)


def randn(*shape, dtype=F16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def padded(batch, seq, left=True):
    mask = torch.arange(seq, device=DEVICE) < seq - 2 * torch.arange(batch, device=DEVICE)[:, None]
    return torch.randint(3, VOCAB, (batch, seq), device=DEVICE), (mask.flip(1) if left else mask).long()


def small(**extra):
    sizes = {"vocab_size": VOCAB, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2 if GPU else 1}
    return sizes | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0} | extra


def causal(lm, dtype=BF16):
    """Logits of a left-padded batch, with no cache. Padding's own logits mean nothing, so they are zeroed."""

    def logits(lm, ids, mask):
        return lm(ids, attention_mask=mask, use_cache=False).logits * mask[..., None]

    return Case(Call(ready(lm, dtype), logits), padded, (BS, BS))


# 1. A chat model that generates.


def llama(dtype=F16, full=False):
    """SmolLM2-135M's config: whole, or cut to two layers. With no GPU it is shrunk further."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers import LlamaConfig, LlamaForCausalLM

    apply_liger_kernel_to_llama()
    smol = {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 64,
    }
    depth = {"num_hidden_layers": 30, "vocab_size": 49152} if full else {}
    config = small(**(smol if GPU else {}), **depth, tie_word_embeddings=True)
    return ready(LlamaForCausalLM(LlamaConfig(**config)), dtype)


class Step(torch.nn.Module):
    """Prefill and decode in one graph, on a fixed cache held as state. `start` is where the new tokens go, and
    `mask` covers the whole cache."""

    def __init__(self, lm, batch, length):
        from transformers import StaticCache, StaticLayer

        super().__init__()
        self.lm, config = lm, lm.config
        self.cache = StaticCache(config=config, max_cache_len=length)
        self.cache.layers[:] = [StaticLayer(length) for _ in self.cache.layers]
        self.cache.early_initialization(batch, config.num_key_value_heads, config.head_dim, lm.dtype, lm.device)
        for i, layer in enumerate(self.cache.layers):
            for name in ("keys", "values", "cumulative_length"):
                self.register_buffer(f"{name}{i}", getattr(layer, name), persistent=False)

    def forward(self, ids, mask, start):
        for layer in self.cache.layers:
            layer.cumulative_length.copy_(start[0])
        places = torch.arange(ids.shape[1], device=ids.device) + start
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, places]
        options = {"attention_mask": mask, "position_ids": positions, "use_cache": True, "logits_to_keep": 1}
        return self.lm(ids, past_key_values=self.cache, **options).logits[:, -1]


def static_cache(lm, length=128, batch=2):
    def make(seq):
        ids, mask = padded(batch, seq)
        start = torch.zeros(1, dtype=torch.long, device=DEVICE)
        return ids, torch.nn.functional.pad(mask, (0, length - seq), value=1), start

    def generate(compiled, step):
        ids, mask, start = make(11)
        worst = 0.0
        for _ in range(8 if GPU else 2):
            theirs = eager(step, (ids, mask, start))
            worst = max(worst, difference(compiled(ids, mask, start), theirs))
            ids, start = theirs.argmax(-1, keepdim=True), start + ids.shape[1]
        detail = f"prefill 11 then decode: error {worst:.1e}"
        if GPU:
            bound = compiled.bind((ids, mask, start))
            ours, base = micros(lambda: compiled(ids, mask, start)), micros(lambda: step(ids, mask, start))
            detail += f", a token {ours} us, bound {micros(bound)} us, eager {base} us"
        return worst < 0.04, detail

    axes = ({1: Dim("seq", min=1, max=64)}, None, None)
    return Case(Step(lm, batch, length), make, axes, ((16,), (11,)), generate)


@model
def llama_padded():
    return causal(llama(BF16))


@model
def llama_static_cache():
    return static_cache(llama())


@model
def llama_static_cache_8k():
    """Against llama_static_cache: does a token's time follow the cache's capacity?"""
    return static_cache(llama(), length=8192)


@model
def smollm2_full():
    return static_cache(llama(BF16, full=True), length=1024)


@model
def llama_past_inputs():
    """Optimum's layout: the cache goes in and comes out, one step longer."""
    from transformers import DynamicCache

    lm = llama()
    config = lm.config

    def step(lm, ids, mask, past):
        cache = DynamicCache(config=config)
        for i, (k, v) in enumerate(past):
            cache.update(k, v, i)
        places = torch.arange(ids.shape[1], device=ids.device) + past[0][0].shape[2]
        options = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, places]}
        logits = lm(ids, past_key_values=cache, use_cache=True, logits_to_keep=1, **options).logits[:, -1]
        return logits, [(layer.keys, layer.values) for layer in cache.layers]

    def make(batch, seq, past):
        shape = (batch, config.num_key_value_heads, past, config.head_dim)
        cache = [(randn(*shape), randn(*shape)) for _ in range(config.num_hidden_layers)]
        return padded(batch, seq)[0], padded(batch, seq + past)[1], cache

    def generate(compiled, step):
        ids, mask, past = make(3, 11, 1)
        mask[:, 0] = 0  # A dynamic size cannot be 0, so the cache starts with one masked entry.
        worst, times = 0.0, []
        for _ in range(12 if GPU else 2):
            theirs, start = eager(step, (ids, mask, past)), time.perf_counter()
            ours = compiled(ids, mask, past)
            ids = ours[0].argmax(-1, keepdim=True).cpu().to(DEVICE)
            times.append(round(1e6 * (time.perf_counter() - start)))
            real = mask[:, None, :, None]  # What attention gives for a padded query is unspecified.
            kept = [(logits, [[t * real for t in pair] for pair in cache]) for logits, cache in (ours, theirs)]
            worst, past = max(worst, difference(*kept)), ours[1]
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        base = micros(lambda: step(ids, mask, past)) if GPU else None
        return worst < 0.04, f"prefill 11 then decode: error {worst:.1e}, tokens {times[-3:]} us, eager {base} us"

    kv = {0: BATCH, 2: Dim("past", min=1, max=256)}
    axes = ({0: BATCH, 1: Dim("seq", min=1, max=256)}, {0: BATCH, 1: Dim("total", min=2, max=512)})
    axes += ([(kv, kv)] * config.num_hidden_layers,)
    return Case(Call(lm, step), make, axes, ((2, 16, 5), (3, 1, 40)), generate)


@model
def llama_long_prefill():
    """scaled_dot_product_attention at 2,048 tokens: see the time against eager's."""
    last = Call(llama(), lambda lm, ids: lm(ids, use_cache=False, logits_to_keep=1).logits)
    return Case(last, lambda n: padded(1, n)[:1], ({1: Dim("seq", min=2, max=4096)},), ((64,), (2048,)))


# 2. Other architectures.


@model
def qwen3():
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3
    from transformers import Qwen3Config, Qwen3ForCausalLM

    apply_liger_kernel_to_qwen3()
    return causal(Qwen3ForCausalLM(Qwen3Config(**small())))


def gemma():
    from liger_kernel.transformers import apply_liger_kernel_to_gemma3_text
    from transformers import Gemma3ForCausalLM, Gemma3TextConfig

    apply_liger_kernel_to_gemma3_text()
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 32}
    return Gemma3ForCausalLM(Gemma3TextConfig(**small(**layers)))


@model
def gemma3():
    return causal(gemma())


@model
def gemma3_static_cache():
    """A sliding layer counts in a Python integer, so it is swapped for a full one. The mask keeps the window."""
    return static_cache(ready(gemma(), BF16))


def qwen3_moe(liger_experts=False, **options):
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3_moe
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    apply_liger_kernel_to_qwen3_moe(swiglu=liger_experts)
    config = Qwen3MoeConfig(**small(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=64), **options)
    return causal(Qwen3MoeForCausalLM(config))


@model
def moe_liger():
    return qwen3_moe(liger_experts=True)


@model
def moe_default():
    """transformers' default experts, grouped_mm."""
    return qwen3_moe()


@model
def moe_eager():
    return qwen3_moe(experts_implementation="eager")


@model
def moe_eager_with_remedy():
    case = moe_eager()
    case.model.inner.set_experts_implementation("grouped_mm")
    return case


@model
def moe_batched():
    """batched_mm copies an expert's weights for each token."""
    return qwen3_moe(experts_implementation="batched_mm")


@model
def mixtral_batched():
    from liger_kernel.transformers import apply_liger_kernel_to_mixtral
    from transformers import MixtralConfig, MixtralForCausalLM

    apply_liger_kernel_to_mixtral(swiglu=False)
    config = MixtralConfig(**small(num_local_experts=4), experts_implementation="batched_mm")
    return causal(MixtralForCausalLM(config), F16)


HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 64, "linear_value_head_dim": 64}


@model
def qwen3_5():
    """transformers takes FLA's gated delta rule when FLA is installed. The result lists the kernels."""
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3_5
    from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

    apply_liger_kernel_to_qwen3_5()
    case = causal(Qwen3_5ForCausalLM(Qwen3_5TextConfig(**small(**HYBRID))))
    case.sizes = ((2, 80), (3, 100))
    return case


@model
def qwen3_5_cache():
    """The model branches on `seq == 1`, so prefill and decode are two bundles. They share the cache as inputs."""
    from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig, StaticCache

    lm = ready(Qwen3_5ForCausalLM(Qwen3_5TextConfig(**small(**HYBRID))), BF16)

    def step(lm, ids, start, conv, recurrent, keys, values):
        cache = StaticCache(config=lm.config, max_cache_len=128)
        linear, full = cache.layers
        linear.conv_states[0], linear.recurrent_states[0], linear.conv_kernel_size[0] = conv, recurrent, 4
        linear.is_conv_states_initialized[0] = linear.is_recurrent_states_initialized[0] = True
        linear.has_previous_state[0] = full.is_initialized = True
        full.keys, full.values, full.cumulative_length, full.device = keys, values, start[0].clone(), ids.device
        places = (torch.arange(ids.shape[1], device=ids.device) + start)[None]
        mask = ids.new_ones(1, 128)
        masks = {"linear_attention": None, "full_attention": (mask.cumsum(1) - 1 <= places.T)[None, None]}
        options = {"attention_mask": masks, "position_ids": places, "use_cache": True, "logits_to_keep": 1}
        return lm(ids, past_key_values=cache, **options).logits[:, -1]

    def zeros(*shape, dtype=BF16):
        return torch.zeros(shape, dtype=dtype, device=DEVICE)

    def make(seq):
        cache = zeros(1, 384, 4), zeros(1, 2, 64, 64, dtype=torch.float32), zeros(1, 2, 128, 32), zeros(1, 2, 128, 32)
        return padded(1, seq)[0], zeros(1, dtype=torch.long), *cache

    def generate(prefill, step):
        decode = kl.compile(step, make(1), name="qwen3_5_decode", backends=["onnx"])
        ids, start, *ours = make(70)
        theirs, worst = copy.deepcopy(ours), 0.0
        for compiled in [prefill] + 5 * [decode]:
            with torch.no_grad():
                logits = step(ids, start, *theirs)
            worst = max(worst, difference((compiled(ids, start, *ours), ours), (logits, theirs)))
            ids, start = logits.argmax(-1, keepdim=True), start + ids.shape[1]
        return worst < 0.04, f"prefill 70 then decode in a second bundle: error {worst:.1e}"

    return Case(Call(lm, step), make, ({1: Dim("seq", min=1, max=100)}, *[None] * 5), ((80,), (1,)), generate)


@model
def qwen3_next():
    from transformers import Qwen3NextConfig, Qwen3NextForCausalLM

    experts = {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
    }
    config = Qwen3NextConfig(**small(**HYBRID, **experts), experts_implementation="batched_mm")
    case = causal(Qwen3NextForCausalLM(config))
    case.sizes = ((2, 80), (3, 100))
    return case


def mamba():
    from transformers import Mamba2Config, Mamba2ForCausalLM

    sizes = {"hidden_size": 128, "num_heads": 4, "head_dim": 64, "state_size": 16, "n_groups": 1, "chunk_size": 32}
    return Mamba2ForCausalLM(Mamba2Config(vocab_size=VOCAB, num_hidden_layers=1, **sizes))


@model
def mamba2():
    """transformers' plain PyTorch scan, as it runs where mamba_ssm is absent."""
    case = causal(mamba())
    case.sizes = ((2, 80), (3, 100))
    return case


@model
def bert():
    from transformers import BertConfig, BertModel

    encoder = ready(with_gelu(BertModel(BertConfig(**small()))), F16)
    call = Call(encoder, lambda m, ids, mask: m(ids, attention_mask=mask, return_dict=False))
    return Case(call, lambda b, s: padded(b, s, left=False), (BS, BS))


@model
def whisper_encoder():
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    frames = 1500 if GPU else 16
    sizes = {"d_model": 384, "encoder_layers": 2, "encoder_attention_heads": 6, "encoder_ffn_dim": 1536}
    sizes = sizes if GPU else {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 64}
    encoder = ready(with_gelu(WhisperEncoder(WhisperConfig(max_source_positions=frames, **sizes))), F16)
    call = Call(encoder, lambda m, x: m(x).last_hidden_state)
    return Case(call, lambda b: (randn(b, 80, 2 * frames),), ({0: BATCH},), ((2,), (3,)))


@model
def vit():
    from transformers import ViTConfig, ViTForImageClassification

    net = ready(with_gelu(ViTForImageClassification(ViTConfig(**small(image_size=64), num_labels=10))), BF16)
    call = Call(net, lambda m, x: m(x).logits)
    return Case(call, lambda b: (randn(b, 3, 64, 64, dtype=BF16),), ({0: BATCH},), ((2,), (5,)))


@model
def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=16, hidden_sizes=[32, 64], depths=[1, 1], num_labels=10)
    call = Call(ready(with_gelu(ResNetForImageClassification(config)), F16), lambda m, x: m(x).logits)
    axes = {0: BATCH, 2: Dim("height", min=32, max=256), 3: Dim("width", min=32, max=256)}
    return Case(call, lambda b, h, w: (randn(b, 3, h, w),), (axes,), ((2, 64, 48), (3, 75, 97)))


def detections(post):
    def make(n):
        corner = torch.rand(n, 2, device=DEVICE)
        return torch.cat([corner, corner + 0.2], 1), torch.rand(n, device=DEVICE)

    boxes = {0: Dim("boxes", min=32, max=512)}
    return Case(Call(None, post), make, (boxes, boxes), ((64,), (201,)))


def survivors(boxes, scores):
    scores, order = scores.sort(descending=True)
    boxes, keep = boxes[order], torch.empty_like(order, dtype=torch.int32)
    suppress[(1,)](boxes, keep, boxes.shape[0], 0.5, BLOCK=512)
    return boxes, scores, (keep > 0) & (scores > 0.3)


@model
def nms_variable():
    """The only value-dependent size is the result's, after the last launch."""

    def post(_, boxes, scores):
        boxes, scores, keep = survivors(boxes, scores)
        return boxes[keep], scores[keep]

    return detections(post)


@model
def nms_padded():
    def post(_, boxes, scores):
        boxes, scores, keep = survivors(boxes, scores)
        best, index = torch.where(keep, scores, 0).topk(16)
        return boxes[index] * (best > 0)[:, None], best, keep.sum()

    return detections(post)


@model
def nms_torchvision():
    from torchvision.ops import nms

    return detections(lambda _, boxes, scores: nms(boxes, scores, 0.5))


@model
def nms_torchvision_with_remedy():
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "nms.py"))
    return replace(nms_torchvision(), replacements={torch.ops.torchvision.nms: example["nms"]})


@model
def lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=8, target_modules=["q_proj", "v_proj", "up_proj"], init_lora_weights=False)
    return causal(get_peft_model(llama(BF16), config))


def quantised(bits):
    lm = llama()
    for parent in list(lm.model.layers.modules()):
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.Linear):
                setattr(parent, name, QuantLinear(child.in_features, child.out_features, bits))
    return causal(lm, F16)


@model
def int4():
    return quantised(4)


@model
def int8():
    return quantised(8)


def flex(attention):
    def attend(_, q, k, v):
        return Gelu()(attention(q, k, v, score_mod=lambda s, b, h, i, j: torch.where(i >= j, s, -float("inf"))))

    axes = {0: BATCH, 2: SEQ}
    return Case(
        Call(None, attend), lambda b, s: tuple(randn(b, 4, s, 64) for _ in range(3)), (axes,) * 3, ((2, 128), (3, 200))
    )


@model
def flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    return flex(flex_attention)


@model
def flex_attention_compiled():
    from torch.nn.attention.flex_attention import flex_attention

    return flex(torch.compile(flex_attention))
