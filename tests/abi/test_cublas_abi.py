"""KL_TEST_CUBLAS_INCLUDE lists folders with cublasLt.h, and with the CUDA headers that it includes."""

import pytest

import kl_codegen
import kl_trt
from abi import probe

with_headers = pytest.mark.parametrize("real", probe.header_folders("KL_TEST_CUBLAS_INCLUDE", "cublasLt.h"))

CONSTANTS = {
    "kFloat": "CUDA_R_32F",
    "kHalf": "CUDA_R_16F",
    "kComputeFloat": "CUBLAS_COMPUTE_32F",
    "kReduceInComputeType": "CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE",
    **{f"kTranspose{side}": f"CUBLASLT_MATMUL_DESC_TRANS{side}" for side in "AB"},
    "kBatchCount": "CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT",
    "kBatchStride": "CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET",
    "kMaxWorkspace": "CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES",
    "kReductions": "CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK",
    **{f"kAlignment{side}": f"CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_{side}_BYTES" for side in "ABCD"},
}
PREAMBLE = """
#include "kl_cublas.h"
#include "cublasLt.h"
using kl::cublas::Choice;
"""


def mismatches(ours, real, folder):
    checks = ["KL_CUBLAS_CALLS(SAME_STATUS_CALL)", "SAME(true, CUBLAS_OP_T)", "SAME(false, CUBLAS_OP_N)"]
    checks += [f"SAME(kl::cublas::{name}, {CONSTANTS[name]})" for name in probe.constants(ours / "kl_cublas.h")]
    checks += ["SAME_LAYOUT(Choice, cublasLtMatmulHeuristicResult_t)"]
    checks += ["SAME(offsetof(Choice, algo), offsetof(cublasLtMatmulHeuristicResult_t, algo))"]
    return probe.mismatches(PREAMBLE, checks, [ours, kl_codegen.INCLUDE_DIR, real], folder)


@with_headers
def test_declarations_match(real, tmp_path):
    assert mismatches(kl_trt.INCLUDE_DIR, real, tmp_path) == []


@with_headers
def test_a_change_is_found(real, tmp_path):
    ours = probe.edited_copy(kl_trt.INCLUDE_DIR, tmp_path, "kl_cublas.h", "kComputeFloat = 68", "kComputeFloat = 64")
    (found,) = mismatches(ours, real, tmp_path)
    assert "kComputeFloat" in found
