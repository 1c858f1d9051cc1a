"""Forward calls into liger-kernel 0.8.7 and fla-core 0.6.2, unmodified. Running them needs a GPU.

Use batch >= 2 and 16 <= seq <= 4096, then batch 1 as an edge. `dynamic` was read from their source.
Set LIGER_FUSED_MOE_AUTOTUNE=0 to spare liger_moe about 100 compilations.
"""

import torch

from corpus.registry import BS, case


def _ready(module, dtype="bfloat16", requires_grad=False):
    """Jitter vector parameters (all-ones/zeros would hide swapped arguments), cast, freeze."""
    with torch.no_grad():
        for p in module.parameters():
            if p.ndim <= 1:
                p.add_(0.1 * torch.randn_like(p))
    if dtype is not None:
        module = module.to(getattr(torch, dtype))
    return module.requires_grad_(requires_grad)


def _randn(*shape, dtype="bfloat16"):
    return torch.randn(shape).to(getattr(torch, dtype))


def _log_gate(*shape, dtype="float32"):
    """Mild decay in log space, so that state carried across chunks matters."""
    return (torch.nn.functional.logsigmoid(torch.randn(shape)) / 16).to(getattr(torch, dtype))


def _mlp_config(**extra):
    from types import SimpleNamespace

    return SimpleNamespace(hidden_size=256, intermediate_size=768, hidden_act="silu", **extra)


def _angles(seq, half):
    return torch.arange(seq)[:, None] * 10000.0 ** (-torch.arange(half) / half)


def _delta_inputs(batch, seq):
    q, k, v = (_randn(batch, seq, 4, 64) for _ in range(3))
    return q, k, v, _log_gate(batch, seq, 4), _randn(batch, seq, 4).sigmoid()


@case(1, [BS], "batch, seq", "autograd.Function, ensure_contiguous, device context, dead RSTD output")
def liger_rms_norm(batch, seq):
    from liger_kernel.transformers import LigerRMSNorm

    return _ready(LigerRMSNorm(768)), (_randn(batch, seq, 768),)


@case(1, [BS], "batch, seq", "backend dispatcher under torch.compiler.disable, capability probe")
def liger_layer_norm(batch, seq):
    from liger_kernel.transformers import LigerLayerNorm

    return _ready(LigerLayerNorm(512, bias=True), "float32"), (_randn(batch, seq, 512, dtype="float32"),)


@case(1, [BS], "batch, seq", "ATen matmuls around a launch, chunk() views made contiguous, float arg")
def liger_phi3_swiglu_mlp(batch, seq):
    from liger_kernel.transformers import LigerPhi3SwiGLUMLP

    return _ready(LigerPhi3SwiGLUMLP(_mlp_config())), (_randn(batch, seq, 256),)


@case(1, [BS], "batch, seq", "int64 input, 2-D cdiv grid")
def liger_embedding(batch, seq):
    from liger_kernel.transformers.experimental.embedding import LigerEmbedding

    return _ready(LigerEmbedding(1000, 256), "float32"), (torch.randint(1000, (batch, seq)),)


@case(2, [BS], "batch, seq", "autotune (18 configs), grid lambda, None pointer, libdevice")
def liger_dyt(batch, seq):
    from liger_kernel.transformers import LigerDyT

    return _ready(LigerDyT(768, beta=False)), (_randn(batch, seq, 768),)


@case(2, [BS], "batch, seq while 8*batch*seq < 32768", "kernel CHOICE depends on the row count")
def liger_rms_norm_per_head(batch, seq):
    from liger_kernel.transformers import LigerRMSNorm

    return _ready(LigerRMSNorm(64)), (_randn(batch, seq, 8, 64),)


@case(
    2,
    [BS, {0: "seq"}, {0: "seq"}],
    "batch, seq",
    "two strided, offset views of one buffer as inputs; partial rotary; early return on 0 tokens",
)
def liger_strided_rope(batch, seq):
    from liger_kernel.ops.rope import LigerStridedRopeFunction

    class PackedRope(torch.nn.Module):
        def forward(self, qkv, cos, sin):
            return LigerStridedRopeFunction.apply(qkv[:, :, :4], qkv[:, :, 4:6], cos, sin, 32, 1)

    angles = _angles(seq, 16)
    return PackedRope(), (_randn(batch, seq, 8, 64), angles.cos().bfloat16(), angles.sin().bfloat16())


@case(
    3,
    [{0: "batch", 2: "seq", 3: "seq"}],
    "batch; seq per power-of-2 bucket",
    "next_power_of_2(dynamic dim) sets BLOCK_SIZE and num_warps",
)
def liger_softmax_over_seq(batch, seq):
    from liger_kernel.transformers import LigerSoftmax

    return LigerSoftmax(), (_randn(batch, 2, seq, seq, dtype="float32"),)


@case(
    3,
    [BS, BS, {1: "seq"}, {1: "seq"}],
    "seq; batch only if the unused constexpr `bs` is dropped",
    "in-place on graph inputs via transpose-of-transpose, outputs alias inputs, seq==1 branch",
    mutates=(0, 1),
)
def liger_rope_inplace(batch, seq):
    from liger_kernel.transformers import liger_rotary_pos_emb

    class Rope(torch.nn.Module):
        def forward(self, q, k, cos, sin):
            return liger_rotary_pos_emb(q.transpose(1, 2), k.transpose(1, 2), cos, sin)

    angles = _angles(seq, 32).repeat(1, 2)[None]
    q, k = _randn(batch, seq, 8, 64), _randn(batch, seq, 2, 64)
    return Rope(), (q, k, angles.cos().bfloat16(), angles.sin().bfloat16())


@case(
    3,
    [{0: "batch", 2: "seq", 3: "seq"}],
    "seq per power-of-2 bucket; batch goes through a tensor",
    "int(torch.prod(torch.tensor(shape))), kernel parameter named num_warps, conv2d between launches",
)
def liger_multi_token_attention(batch, seq):
    from liger_kernel.transformers import LigerMultiTokenAttention

    module = _ready(LigerMultiTokenAttention(2, 2, 3, padding=1), "float32")
    return module, (_randn(batch, 2, seq, seq, dtype="float32"),)


@case(
    3,
    [BS],
    "none: batch*seq is a constexpr the kernels use",
    "4 launches, constexpr strides, 0-d parameters, dummy empty((1,)), needs_input_grad branch",
)
def liger_mhc(batch, seq):
    from liger_kernel.transformers import LigerMHC

    inner = torch.nn.Linear(256, 256, dtype=torch.bfloat16)
    module = _ready(LigerMHC(inner, hc=4, c=256, phi_dtype=torch.bfloat16), None)
    return module, (_randn(batch, seq, 4, 256),)


@case(
    3,
    [BS],
    "batch only if the unused constexpr batch_size is dropped; seq is a used constexpr",
    "input-free launch into torch.zeros, num_warps/num_stages passed positionally as constexprs",
)
def liger_neighborhood_attention(batch, seq):
    from liger_kernel.transformers.fused_neighborhood_attention import LigerFusedNeighborhoodAttention

    module = _ready(LigerFusedNeighborhoodAttention(256, 4, kernel_size=7), "float32")
    return module, (_randn(batch, seq, 256, dtype="float32"),)


@case(
    4,
    [BS],
    "batch, seq within one branch of get_bucket_m (batch*seq <256, <4096, rest)",
    "host TMA descriptors, Config.pre_hook edits block_shape, shape-bucket autotune key, is_cuda",
)
def liger_tma_mlp(batch, seq):
    from liger_kernel.transformers import LigerMLP

    return _ready(LigerMLP(_mlp_config())), (_randn(batch, seq, 256),)


@case(
    4,
    [BS, BS],
    "batch, seq, given a data-dependent scalar argument",
    ".item() as kernel arg, assert on tensor values, None args, str constexpr, skipped rows rely on zeros",
)
def liger_cross_entropy(batch, seq):
    from liger_kernel.transformers import LigerCrossEntropyLoss

    class TokenLoss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.loss = LigerCrossEntropyLoss(reduction="mean")

        def forward(self, logits, target):
            return self.loss(logits.flatten(0, 1), target.flatten())

    module = TokenLoss()
    target = torch.randint(1000, (batch, seq))
    target[torch.rand(batch, seq) < 0.2] = -100
    return module, (_randn(batch, seq, 1000, dtype="float32"), target)


@case(
    4,
    [BS, BS, BS],
    "none in practice: data-dependent grid and allocation",
    ".item() of a kernel output sizes buffers and grids, atomics into empty(), in-place across launches",
)
def liger_moe(batch, seq):
    from liger_kernel.transformers import LigerExperts

    module = LigerExperts(_mlp_config(num_experts=8, moe_intermediate_size=256))
    for p in module.parameters():  # the library leaves these uninitialised
        torch.nn.init.normal_(p, std=0.05)
    module = _ready(module)
    scores, experts = torch.randn(batch, seq, 8).topk(2)
    return module, (_randn(batch, seq, 256), experts, scores.softmax(-1).bfloat16())


@case(
    1,
    [BS, BS],
    "batch, seq",
    "input_guard, heuristics over autotune, all-keyword launch, 5 None args, dynamic autotune key NB",
)
def fla_rms_norm_gated(batch, seq):
    from fla.modules import FusedRMSNormGated

    return _ready(FusedRMSNormGated(256)), (_randn(batch, seq, 256), _randn(batch, seq, 256))


@case(2, [BS], "batch, seq", "strided chunk() views; behaviour changes with torch.compiler.is_compiling()")
def fla_swiglu_views(batch, seq):
    from fla.modules.activations import swiglu

    class Gated(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.proj = torch.nn.Linear(256, 1024)

        def forward(self, x):
            gate, up = self.proj(x).chunk(2, dim=-1)
            return swiglu(gate, up)

    return _ready(Gated()), (_randn(batch, seq, 256),)


@case(
    2,
    [BS] * 5 + [{0: "batch"}],
    "batch, seq",
    "8 heuristics, many None args, do_not_specialize, state in and out, GPU-dependent tile",
)
def fla_recurrent_gated_delta(batch, seq):
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    class Recurrent(torch.nn.Module):
        def forward(self, q, k, v, g, beta, state):
            return fused_recurrent_gated_delta_rule(
                q,
                k,
                v,
                g=g,
                beta=beta,
                initial_state=state,
                output_final_state=True,
                use_qk_l2norm_in_kernel=True,
            )

    return Recurrent(), (*_delta_inputs(batch, seq), _randn(batch, 4, 64, 64, dtype="float32"))


@case(
    3,
    [{0: "batch"}, {0: "batch"}],
    "batch > 1 (seq is ignored)",
    "decode step: cache input updated in place and returned, autotune restore_value",
    mutates=(1,),
)
def fla_conv_decode_step(batch, seq):
    from fla.modules import ShortConvolution

    class Decode(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = ShortConvolution(512, 4)

        def forward(self, x, cache):
            return self.conv.step(x, None, cache, output_final_state=True)

    return _ready(Decode()), (_randn(batch, 1, 512), _randn(batch, 512, 4))


@case(
    3,
    [BS] * 3,
    "seq > 32; batch only if the unused constexpr B is dropped",
    "GQA flash attention, shared-memory probe, clamped next_power_of_2(seq), custom_fwd",
)
def fla_parallel_attn(batch, seq):
    from fla.ops.attn import parallel_attn

    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return parallel_attn(q, k, v)

    return Attention(), (_randn(batch, seq, 4, 64), _randn(batch, seq, 2, 64), _randn(batch, seq, 2, 64))


@case(
    3,
    [BS, BS],
    "seq per bucket of cdiv(seq, SM count); batch only if the unused constexpr B is dropped",
    "forward caches cos/sin in module attributes, SM count in a constexpr, zeros_like + slice copy + partial write",
)
def fla_rotary(batch, seq):
    from fla.modules import RotaryEmbedding

    class Rotary(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rotary = RotaryEmbedding(32)  # half of the head is passed through

        def forward(self, q, k):
            return self.rotary(q, k, max_seqlen=4096)

    return Rotary(), (_randn(batch, seq, 4, 64), _randn(batch, seq, 4, 64))


@case(
    3,
    [BS] * 5,
    "seq only: the gate cumsum kernel uses batch as a constexpr",
    "7 launches, prune_configs_by, large scratch sized by cdiv(seq, 64), new_zeros state",
)
def fla_chunk_gated_delta(batch, seq):
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    class Chunked(torch.nn.Module):
        def forward(self, q, k, v, g, beta):
            return chunk_gated_delta_rule(q, k, v, g, beta, output_final_state=True, use_qk_l2norm_in_kernel=True)

    return Chunked(), _delta_inputs(batch, seq)


@case(
    4,
    [BS] * 3,
    "batch, seq",
    "tuple-of-tensors arg with one tensor 6 times, data_ptr() % 16, pointer select in kernel, empty(0) output",
)
def fla_attnres(batch, seq):
    from fla.ops.attnres import fused_attnres

    class Mix(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.query = torch.nn.Parameter(torch.zeros(256))
            self.gain = torch.nn.Parameter(torch.ones(256))

        def forward(self, a, b, c):
            return fused_attnres(self.query, [a, b, c], self.gain)

    return _ready(Mix()), tuple(_randn(batch, seq, 256) for _ in range(3))


@case(
    4,
    [{1: "tokens"}] * 5 + [{0: "offsets"}],
    "tokens = batch*seq, offsets = batch+1, given unbacked sizes",
    "cu_seqlens: repeat_interleave gives a data-dependent grid, len(tensor), identity-keyed tensor_cache",
)
def fla_chunk_gated_delta_varlen(batch, seq):
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    class Packed(torch.nn.Module):
        def forward(self, q, k, v, g, beta, cu_seqlens):
            return chunk_gated_delta_rule(
                q,
                k,
                v,
                g,
                beta,
                cu_seqlens=cu_seqlens,
                output_final_state=True,
                use_qk_l2norm_in_kernel=True,
            )

    offsets = torch.arange(batch + 1) * seq
    offsets[1:-1] -= seq // 3  # ragged: short first sequence, long last one
    return Packed(), (*_delta_inputs(1, batch * seq), offsets)
