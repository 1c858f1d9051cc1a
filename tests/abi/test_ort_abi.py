"""KL_TEST_ORT_INCLUDE lists folders with ONNX Runtime's headers, of any versions from 1.18 on."""

import re

import pytest

import kl_ort
from abi import probe
from kl_core import DTYPES

with_headers = pytest.mark.parametrize("real", probe.header_folders("KL_TEST_ORT_INCLUDE", "onnxruntime_c_api.h"))

CONSTANTS = {
    "kFail": "ORT_FAIL",
    "kInvalidArgument": "ORT_INVALID_ARGUMENT",
    "kUint8": "ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8",
    "kLogErrors": "ORT_LOGGING_LEVEL_ERROR",
    "kCublasHandle": "cublas_handle_t",
}
TYPE_NAMES = {"float32": "FLOAT", "float64": "DOUBLE"}
PREAMBLE = """
#include "onnxruntime_c_api.h"
#include "core/providers/cuda/cuda_resource.h"
#include "kl_ort_abi.h"
using kl::ort::Allocator;
using kl::ort::Status;
#define SAME_CALL(name, slot, Result, ...)                      \\
  same(#name ": slot", slot * sizeof(void*), offsetof(OrtApi, name)); \\
  same_type<Result (*)(__VA_ARGS__), decltype(OrtApi::name)>(#name ": signature");
"""


def mismatches(ours, real, folder):
    header = ours / "kl_ort_abi.h"
    checks = [
        "KL_ORT_CALLS(SAME_CALL)",
        "SAME(kl::ort::kApiVersion <= ORT_API_VERSION, true)",
        # The adapter answers 0 to both.
        "SAME(0, INPUT_OUTPUT_REQUIRED)",
        "SAME(0, OrtMemTypeDefault)",
        "SAME(0, OrtDeviceAllocator)",
        *(f"SAME(kl::ort::{name}, {CONSTANTS[name]})" for name in probe.constants(header) if "Version" not in name),
    ]
    for name, dtype in DTYPES.items():
        checks.append(
            f"SAME({dtype.onnx}, ONNX_TENSOR_ELEMENT_DATA_TYPE_{TYPE_NAMES.get(name, name).upper().replace('_', '')})"
        )
    for struct in probe.structs(header):
        if struct.name != "Api":
            mine, theirs = f"kl::ort::{struct.name}", f"Ort{struct.name}"
            if struct.name != "Allocator":  # Later versions add to it, and read only what its version has.
                checks.append(f"SAME_LAYOUT({mine}, {theirs})")
            checks += [f"SAME_FIELD({mine}, {theirs}, {field})" for field in struct.fields]
    return probe.mismatches(PREAMBLE, checks, [ours, real, *real.parents[:2]], folder)


@with_headers
def test_declarations_match(real, tmp_path):
    assert mismatches(kl_ort.INCLUDE_DIR, real, tmp_path) == []


@with_headers
def test_a_moved_slot_is_found(real, tmp_path):
    ours = probe.edited_copy(kl_ort.INCLUDE_DIR, tmp_path, "kl_ort_abi.h", "(GetDimensions, 62", "(GetDimensions, 63")
    assert mismatches(ours, real, tmp_path) == ["MISMATCH GetDimensions: slot"]


@with_headers
def test_a_moved_callback_is_found(real, tmp_path):
    first, second = "  void* KernelCompute;\n", "  void (*KernelDestroy)(void*);\n"
    ours = probe.edited_copy(kl_ort.INCLUDE_DIR, tmp_path, "kl_ort_abi.h", first + second, second + first)
    found = mismatches(ours, real, tmp_path)
    assert [re.search(r"Kernel\w+", line)[0] for line in found] == ["KernelDestroy", "KernelCompute"]


def test_the_check_reads_every_field():
    header = kl_ort.INCLUDE_DIR / "kl_ort_abi.h"
    lines = header.read_text().partition("struct ApiBase")[2].splitlines()
    fields = [field for struct in probe.structs(header) if struct.name != "Api" for field in struct.fields]
    assert len(fields) == sum(line.startswith("  ") for line in lines)
