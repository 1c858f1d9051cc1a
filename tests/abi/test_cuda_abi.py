"""Uses the cuda.h that Triton ships, unless KL_TEST_CUDA_INCLUDE lists other folders."""

import importlib.util
import os
from pathlib import Path

import pytest

import kl_codegen
from abi import probe


def folders():
    triton = importlib.util.find_spec("triton")
    if triton is None or os.environ.get("KL_TEST_CUDA_INCLUDE"):
        return probe.header_folders("KL_TEST_CUDA_INCLUDE", "cuda.h")
    return [pytest.param(Path(triton.origin).parent / "backends/nvidia/include", id="triton")]


with_headers = pytest.mark.parametrize("real", folders())

CONSTANTS = {
    "kAttributeCooperative": "CU_LAUNCH_ATTRIBUTE_COOPERATIVE",
    "kAttributeCluster": "CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION",
    "kAttributeClusterPolicy": "CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE",
    "kAttributeProgrammatic": "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION",
    "kClusterSpread": "CU_CLUSTER_SCHEDULING_POLICY_SPREAD",
    "kFunctionDynamicShared": "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES",
    "kFunctionNonPortableCluster": "CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED",
    "kDeviceMajor": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
    "kDeviceMinor": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
    "kDeviceMostShared": "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
    "kPointerDevice": "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL",
    "kPromoteL2By128": "CU_TENSOR_MAP_L2_PROMOTION_L2_128B",
    "kHostPortable": "CU_MEMHOSTALLOC_PORTABLE",
    "kHostMapped": "CU_MEMHOSTALLOC_DEVICEMAP",
    "kCaptureRelaxed": "CU_STREAM_CAPTURE_MODE_RELAXED",
}
FIELDS = {
    ("LaunchAttribute", "CUlaunchAttribute"): {
        "id": "id",
        "value[0]": "value.cooperative",
        **{f"value[{index}] ": f"value.clusterDim.{axis}" for index, axis in enumerate("xyz")},
    },
    ("LaunchConfig", "CUlaunchConfig"): {
        **{f"{part}[{at}]": f"{part}Dim{axis}" for part in ("grid", "block") for at, axis in enumerate("XYZ")},
        "shared_bytes": "sharedMemBytes",
        "stream": "hStream",
        "attributes": "attrs",
        "attribute_count": "numAttrs",
    },
    ("EncodedMap", "CUtensorMap"): {"words": "opaque"},
}
PREAMBLE = """
#include "kl_driver.h"
#include "cuda.h"
using kl::EncodedMap, kl::LaunchConfig;
"""


def mismatches(ours, real, folder):
    checks = ["KL_DRIVER_CALLS(SAME_STATUS_CALL)", "KL_STREAM_CALLS(SAME_STATUS_CALL)"]
    checks += [f"SAME(kl::{name}, {CONSTANTS[name]})" for name in probe.constants(ours / "kl_driver.h")]
    for (mine, theirs), fields in FIELDS.items():
        checks.append(f"SAME(sizeof(kl::{mine}), sizeof({theirs}))")
        checks.append(f"SAME(alignof(kl::{mine}) % alignof({theirs}), 0)")
        for field, other in fields.items():
            checks.append(f"SAME(offsetof(kl::{mine}, {field}), offsetof({theirs}, {other}))")
            checks.append(f"SAME(sizeof(kl::{mine}{{}}.{field}), sizeof({theirs}{{}}.{other}))")
    return probe.mismatches(PREAMBLE, checks, [ours, real], folder)


@with_headers
def test_declarations_match(real, tmp_path):
    assert mismatches(kl_codegen.INCLUDE_DIR, real, tmp_path) == []


@with_headers
@pytest.mark.parametrize(
    ("old", "new", "culprit"),
    [
        ("grid[3], block[3]", "block[3], grid[3]", "LaunchConfig"),
        ("kAttributeCluster = 4", "kAttributeCluster = 3", "kAttributeCluster"),
        ("uint64_t, uint64_t, size_t, void*", "uint64_t, uint64_t, int, void*", "cuMemcpyDtoDAsync"),
    ],
)
def test_a_change_is_found(real, tmp_path, old, new, culprit):
    found = mismatches(probe.edited_copy(kl_codegen.INCLUDE_DIR, tmp_path, "kl_driver.h", old, new), real, tmp_path)
    assert found
    assert all(culprit in line for line in found)
