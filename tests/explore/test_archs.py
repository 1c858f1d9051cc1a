"""Each arch gets the kernels that it would get alone, and a cubin fits every GPU that accepts it."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import kernel_lens as kl
from generated import randn
from kl_trace._kernels.archs import choose_archs
from support import check, compile_function

# What one block may have, by the CUDA programming guide's table of compute capabilities.
A100, L4, H100 = 166_912, 101_376, 232_448


@triton.jit
def product(a, b, c, K: tl.constexpr, DEPTH: tl.constexpr):
    """128 rows times 128 columns. Before sm_90, each stage but one takes 512 bytes times `DEPTH`."""
    side, step = tl.arange(0, 128), tl.arange(0, DEPTH)
    total = tl.zeros((128, 128), tl.float32)
    for start in range(0, K, DEPTH):
        left = tl.load(a + side[:, None] * K + start + step[None, :])
        total = tl.dot(left, tl.load(b + (start + step[:, None]) * 128 + side[None, :]), total)
    tl.store(c + side[:, None] * 128 + side[None, :], total.to(tl.float16))


OPERANDS = [randn(128, 512), randn(512, 128)]


def multiplying(kernel, **options):
    def forward(a, b):
        c = a.new_empty(128, 128)
        kernel[(1,)](a, b, c, a.shape[1], **options)
        return c

    return forward


def tuned(*stages):
    configs = [triton.Config({"DEPTH": 64}, num_warps=8, num_stages=count) for count in stages]
    return multiplying(triton.autotune(configs, key=[])(product))


def most_shared(compiled, arch):
    return max(binary.shared_bytes for binary in compiled.bundle.manifest.binaries if binary.arch == arch)


@pytest.mark.parametrize(
    ("names", "limit"),
    [("sm_80 sm_86 sm_87 sm_89 sm_120 sm_121", L4), ("sm_90 sm_100 sm_103 sm_110", H100), ("sm_75", 65_536)],
)
def test_an_arch_has_the_limit_of_the_smallest_gpu_that_accepts_its_cubins(names, limit):
    assert {arch.shared_bytes for arch in choose_archs(names.split(), torch.device("cpu"))} == {limit}


def cubins(compiled, arch):
    """The cubins of each generated launch for one arch."""
    return [
        [variant.binary.digest for variant in kernel.variants if variant.binary.arch == arch]
        for kernel in compiled.generated_kernels
    ]


def test_generated_kernels_for_sm_80_fit_an_l4_and_those_for_sm_90_use_an_h100(caplog):
    def forward(x, weight, q):
        return F.gelu(x @ weight.T), F.scaled_dot_product_attention(q, q, q)

    inputs = [randn(1024, 1024), randn(1536, 1024), randn(1, 2, 256, 256)]
    compiled = compile_function(forward, inputs, arch=["sm_80", "sm_90"], optimize=True)
    assert 48 << 10 < most_shared(compiled, "sm_80") <= L4 < most_shared(compiled, "sm_90")
    assert "cannot run" not in caplog.text and len(compiled.graphs) == 1
    assert cubins(compiled, "sm_90") == cubins(compile_function(forward, inputs, arch="sm_90", optimize=True), "sm_90")


@pytest.mark.parametrize(("arch", "stages"), [("sm_80", "3"), ("sm_87", "3"), ("sm_90", "6")])
def test_an_autotuner_gets_a_config_that_fits_all(arch, stages, caplog):
    compiled = compile_function(tuned(6, 5, 3), OPERANDS, arch=arch)
    assert compiled.kernels[0].variant.constants["num_stages"] == stages and "cannot run" not in caplog.text
    check(compiled, torch.matmul, OPERANDS)


@pytest.mark.parametrize("forward", [multiplying(product, DEPTH=64, num_warps=8, num_stages=5), tuned(7, 5, 8)])
def test_a_kernel_for_the_a100_alone_compiles_and_the_other_cards_are_named(forward, caplog):
    compiled = compile_function(forward, OPERANDS, arch="sm_80")
    assert L4 < most_shared(compiled, "sm_80") <= A100
    (warning,) = [message for message in caplog.messages if "cannot run" in message]
    assert all(word in warning for word in ("'product'", "sm_86", "sm_89", "L4")) and "sm_87" not in warning
    with pytest.raises(kl.TraceError, match=f"not usable on sm_89.*may have {L4}"):
        compile_function(forward, OPERANDS, arch="sm_89")


def test_a_gpu_takes_its_own_cubin_before_an_older_one():
    (kernel,) = compile_function(tuned(3), OPERANDS, arch=["sm_80", "sm_89"]).kernels
    assert [kernel.spec.select(gpu, {}).binary.arch for gpu in ("sm_80", "sm_86", "sm_89")] == [
        "sm_80",
        "sm_80",
        "sm_89",
    ]


@pytest.mark.gpu
def test_the_check_passes_where_the_fastest_config_gives_way(caplog):
    here = "sm_{}{}".format(*torch.cuda.get_device_capability())
    compiled = compile_function(tuned(6, 5, 2), OPERANDS, "onnx", arch=["sm_80", here])
    assert most_shared(compiled, "sm_80") <= L4 and "not compared" not in caplog.text
    check(compiled, torch.matmul, OPERANDS, "onnx")
