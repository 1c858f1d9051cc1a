"""Tiny causal models of each kind of layer, with random weights, and what `transformers` generates from them.

Liger's patches are global, so build that model in its own process: language_models.py NAME DTYPE FOLDER BACKEND
"""

import json
import sys
from pathlib import Path

import tokenizers
import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

VOCABULARY = 200
WINDOW = 8
# Wide weights, so that the tokens depend on attention and on positions.
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.15}
SIZES |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
HEADS = {"intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


def from_config(kind, **options):
    torch.manual_seed(0)
    # Importing FLA registers its own Mambas under the names of those of transformers.
    known = getattr(transformers, CONFIG_MAPPING_NAMES[kind]) if kind in CONFIG_MAPPING_NAMES else None
    return transformers.AutoModelForCausalLM.from_config(
        (known or transformers.CONFIG_MAPPING[kind])(**SIZES | options)
    )


def llama(**options):
    return from_config("llama", **HEADS | options)


def qwen3():
    return from_config("qwen3", **HEADS)


def qwen3_moe():
    return from_config("qwen3_moe", **HEADS, num_experts=6, num_experts_per_tok=2, moe_intermediate_size=32)


def gemma3():
    layers = ["sliding_attention", "full_attention"]
    return from_config("gemma3_text", **HEADS, layer_types=layers, sliding_window=WINDOW, tie_word_embeddings=False)


def qwen3_5():
    """It launches FLA's kernels where FLA is installed."""
    linear = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    linear |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    return from_config(
        "qwen3_5_text", **HEADS | {"head_dim": 32}, **linear, layer_types=["linear_attention", "full_attention"]
    )


def mamba2():
    return from_config("mamba2", num_heads=4, head_dim=32, state_size=16, n_groups=1, chunk_size=8, num_hidden_layers=1)


def gpt_neo(**options):
    """Its local layers have a mask of their own, which takes the last key for the newest."""
    layers = {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": WINDOW}
    return from_config("gpt_neo", **layers | {"num_heads": 4, "max_position_embeddings": 160} | options)


def lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=8, target_modules=["q_proj", "v_proj", "up_proj"], init_lora_weights=False)
    return get_peft_model(llama(), config)


def int4():
    from corpus.layers import QuantLinear

    model = llama()
    for parent in list(model.model.layers.modules()):
        for name, child in parent.named_children():
            if isinstance(child, torch.nn.Linear):
                layer = QuantLinear(child.in_features, child.out_features, 4)
                layer.scales *= 5
                setattr(parent, name, layer)
    return model


def liger_llama():
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama()
    return llama()


def llama4(**options):
    sizes = {"num_local_experts": 4, "intermediate_size_mlp": 128, "attention_chunk_size": WINDOW}
    return from_config("llama4_text", **HEADS, **sizes, no_rope_layers=[1, 0], **options)


def with_own_attention(*, additive=False, masks=True):
    """A Llama whose attention is a registered function with a Triton kernel in it."""
    from kernels import scale

    def attend(module, query, key, value, attention_mask, scaling, **_):
        key, value = (one.repeat_interleave(module.num_key_value_groups, 1) for one in (key, value))
        scores = (query @ key.mT).contiguous()
        scaled = torch.empty_like(scores)
        scale[((scores.numel() + 1023) // 1024,)](scores, scaled, scores.numel(), scaling, BLOCK=1024)
        if attention_mask is None or not masks:
            queries, keys = (torch.arange(-size, 0, device=query.device) for size in scores.shape[-2:])
            scaled = scaled.masked_fill(keys > queries[:, None], -torch.inf)
        else:
            scaled = scaled + attention_mask if additive else scaled.masked_fill(~attention_mask, -torch.inf)
        return (scaled.softmax(-1) @ value).transpose(1, 2).contiguous(), None

    name = f"own_{additive}_{masks}"
    transformers.AttentionInterface.register(name, attend)
    return llama(attn_implementation=name)


def from_fla(kind, **options):
    """One of FLA's own model classes, which have a cache class of their own."""
    import fla.models  # noqa: F401 (it registers them)

    return from_config(kind, **{"num_hidden_layers": 1, "initializer_range": 0.05, "hidden_ratio": 2} | options)


_ROPE = {"rope_theta": 1e4, "factor": 2.0}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
_MAMBA = {"mamba_d_ssm": 128, "mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16}
_SHARED = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2, "laurel_rank": 8}
_SHARED |= {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 16, "num_hidden_layers": 4}
# Families that each need something of their own from the cache.
FAMILIES = {
    "longrope": lambda: from_config(
        "phi3", **HEADS, original_max_position_embeddings=256, rope_parameters=_ROPE | _LONG_ROPE
    ),
    "dynamic_rope": lambda: llama(rope_parameters=_ROPE | {"rope_type": "dynamic"}),
    "llama4": llama4,
    "falcon_h1": lambda: from_config("falcon_h1", **HEADS, **_MAMBA, num_hidden_layers=1),
    "falcon": lambda: from_config("falcon", num_attention_heads=4),
    "opt": lambda: from_config("opt", num_attention_heads=4, ffn_dim=128, word_embed_proj_dim=64, init_std=0.15),
    "mamba": lambda: from_config("mamba", state_size=8),
    "jamba": lambda: from_config(
        "jamba", **HEADS, attn_layer_period=2, attn_layer_offset=1, num_experts=4, use_mamba_kernels=False
    ),
    "gemma3n": lambda: from_config(
        "gemma3n_text", **HEADS, **_SHARED, sliding_window=WINDOW, activation_sparsity_pattern=[0.95, 0.0, 0.0, 0.0]
    ),
    "own_attention": with_own_attention,
    "own_additive_attention": lambda: with_own_attention(additive=True),
    "fla_gla": lambda: from_fla("gla", num_heads=2, expand_k=1),
    "fla_gated_deltanet": lambda: from_fla("gated_deltanet", num_heads=2, head_dim=32, expand_v=1),
    "fla_rwkv7": lambda: from_fla("rwkv7", head_dim=32),
    "fla_kda": lambda: from_fla("kda", num_heads=2, head_dim=32),
}
ARCHITECTURES = {
    build.__name__: build
    for build in (llama, liger_llama, qwen3, qwen3_moe, gemma3, qwen3_5, mamba2, gpt_neo, lora, int4)
}


def byte_tokenizer(**options):
    """Each byte is a token, and the first 94 are printable ASCII."""
    bytewise = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {character: token for token, character in enumerate(sorted(bytewise.alphabet()))}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    made.pre_tokenizer, made.decoder = bytewise(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=made, **options)


def prompts(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


def generated(model, prompt, count):
    """The greedy tokens of `generate` for one prompt alone, and the logits of the first."""
    ids = torch.tensor([prompt], device=model.device)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    with torch.compiler.set_stance("force_eager"):  # Some models have functions under torch.compile.
        result = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)
    return result.sequences[0, len(prompt) :].tolist(), result.logits[0][0].float()


def export(name, dtype, folder, backend):
    """Writes a bundle, and beside it a ragged batch with the tokens and logits that `transformers` gives it."""
    import kernel_lens as kl
    from kl_trace import running_on

    device = torch.device("cpu" if backend == "reference" else "cuda")
    torch.backends.cudnn.allow_tf32 = False
    model = (ARCHITECTURES | FAMILIES)[name]().to(device, getattr(torch, dtype)).eval()
    llm = kl.compile_causal_lm(model, name=name, max_batch=4, max_length=160, backends=backend, prefill_chunk=24)
    llm.export(folder / "bundle")
    ragged, count = (prompts(50, 2, 1, 17, 5), 12) if device.type == "cuda" else (prompts(27, 2, 1), 2)
    with running_on(device):
        tokens, logits = zip(*(generated(model, prompt, count) for prompt in ragged), strict=True)
        # Eager reads a prompt with FLA's chunked kernel alone, which is further from float32 than a bundle's steps are.
        if name == "qwen3_5" and dtype != "float32":
            logits = [generated(model.float(), prompt, 1)[1] for prompt in ragged]
    expected = {"prompts": ragged, "tokens": tokens, "logits": torch.stack(logits).tolist()}
    (folder / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    export(sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4])
