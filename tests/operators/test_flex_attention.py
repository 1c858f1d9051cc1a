"""`flex_attention`, against its definition on whole matrices."""

import math

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import kernel_lens as kl
from comparing import assert_matches
from generated import randn
from support import both_backends, compile_function, device_of

TABLE = randn(4, 80, dtype=torch.float32)
# Each takes tensors that broadcast too. True if our attention kernel can run it.
MODS = {
    "causal": (lambda s, b, h, i, j: torch.where(i > j, s, -math.inf), True),
    "biased": (lambda s, b, h, i, j: b + s - TABLE.to(h.device)[h, (i - j).abs()], True),
    "capped": (lambda s, b, h, i, j: (s / 2).tanh() * 2, False),
    "doubled": (lambda s, b, h, i, j: s + s, False),
    "floored": (lambda s, b, h, i, j: torch.where(i > j, s, 0.0), False),
}


def operands(length):
    return [randn(2, heads, length, width) for heads, width in ((4, 16), (2, 16), (2, 32))]


def is_near(b, h, i, j):
    return (i - j).abs() < 9


def definition(mod, q, k, v):
    k, v = (t.double().repeat_interleave(2, 1) for t in (k, v))
    scores = q.double() @ k.mT / 4
    places = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = mod(scores, *places).masked_fill(~is_near(*places), -math.inf)
    return (scores.softmax(-1).nan_to_num() @ v).to(q.dtype)


@both_backends
@pytest.mark.parametrize("name", MODS)
@pytest.mark.slow(keep_every=3)
def test_a_score_mod_with_a_block_mask(name, backend):
    mod, is_fused = MODS[name]

    def forward(q, k, v):
        mask = create_block_mask(is_near, None, None, q.shape[2], k.shape[2], device=q.device)
        return flex_attention(q, k, v, mod, mask, enable_gqa=True)

    shapes = ({2: torch.export.Dim("seq", min=2, max=80)},) * 3 if name == "causal" else None
    compiled = compile_function(forward, operands(20), backend, dynamic_shapes=shapes, optimize=True)
    assert any("attention" in kernel.name for kernel in compiled.generated_kernels) == is_fused
    for length in (20, 71) if shapes else (20,):
        found = compiled(*(t.to(device_of(backend)) for t in operands(length)))
        assert_matches(found.cpu(), definition(mod, *operands(length)))


def test_more_than_the_result_is_refused():
    with pytest.raises(kl.TraceError, match=r"test_flex_attention\.py:\d+ asks flex_attention for more"):
        compile_function(lambda q, *_: flex_attention(q, q, q, return_lse=True), operands(4))
