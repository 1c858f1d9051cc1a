"""Liger Kernel and FLA, unmodified: each call is right."""

import os

import pytest
import torch

import kernel_lens as kl
from comparing import assert_matches, clones, dynamic_shapes
from corpus import libraries, workloads
from corpus.registry import CASES
from support import check

os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "0")

NAMES = [name for name, case in CASES.items() if case.build.__module__ == libraries.__name__]


def narrowest(compiled, module, inputs):
    """Triton multiplies float32 matrices in TF32, which has the digits of float16."""
    kinds = {tensor.dtype for tensor in (*inputs, *module.parameters())}
    tf32 = any(".tf32" in ptx.read_text() for ptx in compiled.path.glob("kernels/*.ptx"))
    return torch.bfloat16 if torch.bfloat16 in kinds else torch.float16 if tf32 else None


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow(keep_every=4)
def test_it_compiles_with_no_gpu(name):
    pytest.importorskip("fla" if name.startswith("fla") else "liger_kernel")
    compiled = kl.compile(*CASES[name](2, 80, "cpu"), name=name, backends=["reference"], arch="sm_90")
    assert compiled.kernels and all(kernel.variant.binary.arch == "sm_90" for kernel in compiled.kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_static_and_dynamic(name, monkeypatch):
    """One test does both, since tuning a library's kernels takes most of the time."""
    pytest.importorskip("fla" if name.startswith("fla") else "liger_kernel")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    case = CASES[name]
    module, inputs = case(2, 80)
    compiled = kl.compile(module, inputs, name=name, backends=["onnx"])
    for turn in range(4):
        rolled = [tensor if tensor.ndim == 1 else tensor.roll(turn) for tensor in inputs]  # Offsets must ascend.
        check(compiled, module, rolled, "onnx", narrowest(compiled, module, inputs))
    print("static is right")
    compiled = kl.compile(module, inputs, name=name, backends=["onnx"], dynamic_shapes=dynamic_shapes(case.axes))
    for sizes in [(3, 203), (2, 80)] * 2:
        check(compiled, module, case(*sizes)[1], "onnx", narrowest(compiled, module, inputs))


@pytest.mark.gpu
def test_packed_sequences_are_checked_at_other_counts_of_tokens_and_sequences(caplog):
    """The check's second shape has 201 tokens in 4 sequences."""
    pytest.importorskip("fla")
    module, inputs = CASES["fla_chunk_gated_delta_varlen"](2, 80)
    shapes = [{1: torch.export.Dim("tokens", max=512)}] * 5 + [{0: torch.export.Dim("offsets", min=3, max=5)}]
    compiled = kl.compile(module, inputs, backends=["onnx"], dynamic_shapes=tuple(shapes))
    assert "was not compared" not in caplog.text
    tokens = [tensor[:, :201].contiguous() for tensor in CASES["fla_chunk_gated_delta_varlen"](3, 80)[1][:5]]
    for offsets in ([0, 30, 54, 160, 201], [0, 0, 54, 54, 201]):
        check(compiled, module, [*tokens, torch.tensor(offsets)], "onnx", torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_workloads(name):
    module, inputs = workloads.WORKLOADS[name]()
    compiled = kl.compile(module, inputs, name=name, backends=["onnx"])
    for _ in range(4):
        assert_matches(compiled.run(inputs), module(*clones(inputs)))
    assert compiled.runner().why_not_replayed is None
