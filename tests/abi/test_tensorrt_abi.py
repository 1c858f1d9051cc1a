"""KL_TEST_TRT_INCLUDE lists folders with TensorRT's headers, of any versions from 8.6 on."""

import re

import pytest

import kl_trt
from abi import probe

with_headers = pytest.mark.parametrize("real", probe.header_folders("KL_TEST_TRT_INCLUDE", "NvInferRuntime.h"))

CONSTANTS = {
    **{f"k{name}": f"DataType::k{name.upper()}" for name in ("Float", "Half", "Int8", "Int32", "Fp8", "Int64")},
    **{f"k{name}": f"DimensionOperation::k{name.upper()}" for name in ("Sum", "Prod", "Max", "Min", "Sub")},
    **{f"k{name}": f"DimensionOperation::k{name.upper()}" for name in ("Equal", "Less")},
    **{f"k{name}Div": f"DimensionOperation::k{name.upper()}_DIV" for name in ("Floor", "Ceil")},
    **{f"k{name}Capability": f"PluginCapabilityType::k{name.upper()}" for name in ("Core", "Build", "Runtime")},
    "kBFloat": "DataType::kBF16",
    "kLinear": "TensorFormat::kLINEAR",
    "kCharField": "PluginFieldType::kCHAR",
    "kDynamicExt": "PluginVersion::kV2_DYNAMICEXT",
    "kCpp": "APILanguage::kCPP",
    "kBuildPhase": "TensorRTPhase::kBUILD",
}
TEMPLATES = ("Dims", "PluginTensorDesc", "VExprBuilder", "IExprBuilder")
# The headers need only these two names from CUDA's.
CUDA_TYPES = "#pragma once\ntypedef struct CUstream_st* cudaStream_t;\ntypedef struct CUevent_st* cudaEvent_t;\n"


def version_of(real):
    text = (real / "NvInferVersion.h").read_text()
    return tuple(int(re.search(rf"#define \w*_{part}\w* (\d+)", text)[1]) for part in ("MAJOR", "MINOR"))


def pickers():
    """`pick<n>` chooses the overload with n parameters."""
    for count in range(11):
        types = [f"A{index}" for index in range(count)]
        template = f"template <{', '.join(f'class {name}' for name in ('R', 'C', *types))}>"
        for qualifier in ("", "const"):
            yield f"{template} auto pick{count}(R (C::*m)({', '.join(types)}) {qualifier}) {{ return m; }}"


def mismatches(ours, real, folder):
    version = version_of(real)
    api = "v3" if version >= (10, 0) else "v2"
    headers = [ours / "kl_trt_abi.h", ours / f"kl_trt_{api}_abi.h"]
    checks = []
    for name in (name for header in headers for name in probe.constants(header)):
        if api == "v3" or name not in ("kBFloat", "kInt64"):
            checks.append(f"SAME(ours::{name}, nvinfer1::{CONSTANTS[name]})")
    for struct in (struct for header in headers for struct in probe.structs(header)):
        name = struct.name
        if name == "Allocated" or (name == "IPluginV3OneBuildV2" and version < (10, 3)):
            continue
        mine = f"ours::{name}{'<ours::Extent>' * (name in TEMPLATES)}"
        theirs = f"nvinfer1::{'apiv::' * (name == 'VExprBuilder')}{name}"
        checks.append(f"SAME_LAYOUT({mine}, {theirs})")
        checks += [f"SAME_FIELD({mine}, {theirs}, {field})" for field in struct.fields]
        for method, count in struct.methods:
            both = ", ".join(f"pick{count}(&{owner}::{method})" for owner in (mine, theirs))
            checks.append(f'same_method("{name}::{method}", {both})')
        if struct.methods and name != "VExprBuilder":  # TensorRT implements that one, and may add to it.
            checks.append(f"SAME(slot_count<{mine}>(), slot_count<{theirs}>())")
        if api == "v3" and name.startswith("IPlugin"):
            checks.append(f'same("{name}: interface", identity<{mine}>(), identity<{theirs}>())')
    (folder / "cuda_runtime_api.h").write_text(CUDA_TYPES)
    preamble = f"""
        #include "NvInferRuntime.h"
        #include "kl_trt_{api}_abi.h"
        namespace ours {{ using namespace kl::trt; using namespace kl::trt::{api}; }}
        template <class T> std::string identity() {{
          alignas(T) char unused[sizeof(T)];
          auto info = reinterpret_cast<T*>(unused)->T::getInterfaceInfo();
          return info.kind + std::to_string(info.major) + "." + std::to_string(info.minor);
        }}
    """
    return probe.mismatches("\n".join([preamble, *pickers()]), checks, [ours, real, folder], folder)


@with_headers
def test_declarations_match(real, tmp_path):
    assert mismatches(kl_trt.INCLUDE_DIR, real, tmp_path) == []


@with_headers
def test_a_moved_slot_is_found(real, tmp_path):
    api = "v3" if version_of(real) >= (10, 0) else "v2"
    first, second = (
        "  virtual const char* getPluginName() const = 0;\n",
        "  virtual const char* getPluginVersion() const = 0;\n",
    )
    ours = probe.edited_copy(kl_trt.INCLUDE_DIR, tmp_path, f"kl_trt_{api}_abi.h", first + second, second + first)
    found = mismatches(ours, real, tmp_path)
    assert [line.partition("::")[2] for line in found] == ["getPluginVersion: slot", "getPluginName: slot"]


@with_headers
def test_a_moved_field_is_found(real, tmp_path):
    first, second = "  int32_t type;\n", "  int32_t format;\n"
    ours = probe.edited_copy(kl_trt.INCLUDE_DIR, tmp_path, "kl_trt_abi.h", first + second, second + first)
    found = mismatches(ours, real, tmp_path)
    assert len(found) == 2
    assert all("PluginTensorDesc" in line for line in found)


@pytest.mark.parametrize("file", ["kl_trt_abi.h", "kl_trt_v2_abi.h", "kl_trt_v3_abi.h"])
def test_the_check_reads_every_declaration(file):
    header = kl_trt.INCLUDE_DIR / file
    text, found = re.sub(r"//.*", "", header.read_text()), probe.structs(header)
    assert len(found) == len(re.findall(r"\bstruct ", text))
    assert sum(len(struct.methods) for struct in found) == len(re.findall(r"virtual [^~]", text))
    assert sum(len(struct.fields) for struct in found) == len(re.findall(r"^  [^ (][^(\n]*;$", text, re.M))
    assert set(probe.constants(header)) <= set(CONSTANTS)
