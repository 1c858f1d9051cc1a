"""The corpus through a host that follows TensorRT's plugin life cycle: on the reference driver, and on a GPU."""

import functools
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import triton
from trt_testing import build_on_rtx, run_worker
from trt_testing.cases import ALL, EXAMPLE, OTHER, as_tuple, compile_case, to_numpy, without_tensorrt
from trt_testing.graphs import attributes_of, evaluate, setting, stored_graph
from trt_testing.plugin_host import Host, PluginFailure
from trt_testing.simulated import load_cublas, on_reference_driver, simulated

import kl_trt
from arrays import compare
from kl_core import ONNX_DOMAIN, BackendError, get_gpu

# Types, and writes over an input. None of these is left to the slow tests.
ALWAYS = ("every_type", "bfloat_products", "top_indices", "twice_in_place")
SLOW_TO_COMPILE = ("mixed_precision_generated", "half_products_generated")
QUICK = [name for name in ALL if name not in SLOW_TO_COMPILE]


@functools.cache
@without_tensorrt()
def bundle_of(name):
    return compile_case(name, "cuda" if torch.cuda.is_available() else "cpu").bundle


@functools.cache
def host_of(name, api):
    bundle = bundle_of(name)
    return Host(on_reference_driver(bundle.file(setting(bundle, api, "library")), bundle)[1], api)


def check_case(name, api):
    with simulated(bundle_of(name), api) as (model, _):
        for sizes in (EXAMPLE, OTHER):
            module, inputs = ALL[name](*sizes, "cpu")
            given = tuple(tensor.clone() for tensor in inputs)
            model.reset_state()
            found = [*as_tuple(model.run(given)), *given]
            with torch.no_grad():
                expected = [*as_tuple(module.reference(*inputs)), *inputs]
            for at, (array, wanted) in enumerate(zip(found, expected, strict=True)):
                compare(to_numpy(array), to_numpy(wanted), f"{api}, {sizes}, tensor {at}")


@pytest.mark.parametrize("name", [name for name in ALL if name not in ALWAYS])
@pytest.mark.slow(keep_every=8)
def test_numbers_on_the_reference_driver(name):
    for api in ("v3", "v2"):
        check_case(name, api)


@pytest.mark.parametrize("name", ALWAYS)
def test_what_tensorrt_8_lacks(name):
    check_case(name, "v2")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bool_and_uint8", "twice_in_place", "joined_and_cut", "tuned_matmul"])
def test_the_newer_interface_on_the_gpu(name):
    """No TensorRT 10 is needed. These have no type that travels as words at the graph's edges."""
    bundle, (module, inputs) = bundle_of(name), ALL[name](*OTHER, "cpu")
    with get_gpu(0).current():
        host = Host(bundle.file(setting(bundle, "v3", "library")), "v3", gpu=True)
        found = evaluate(stored_graph(bundle, "v3"), [to_numpy(tensor).copy() for tensor in inputs], host)
    with torch.no_grad():
        expected = as_tuple(module.reference(*inputs))
    for array, wanted in zip(found, expected, strict=False):
        compare(array, to_numpy(wanted), name)


def test_float16_products_go_to_cublas_in_each_layout():
    nodes = stored_graph(bundle_of("half_products"), "v2", "cublas_graph").graph.node
    assert not any(node.op_type in ("Gemm", "MatMul") for node in nodes)
    check_case("half_products", "v2")


def test_a_product_without_cublas_says_so(monkeypatch):
    load_cublas()
    monkeypatch.setenv("KERNEL_LENS_TRT_CUBLAS", "0")
    with simulated(bundle_of("bfloat_products"), "v2") as (model, _), pytest.raises(BackendError, match="libcublasLt"):
        model.runner()
    graph = stored_graph(bundle_of("bfloat_products"), "v2", "cublas_graph")
    with pytest.raises(PluginFailure, match="it needs cuBLAS"):
        evaluate(graph, [np.zeros((2, 3, 8), np.int32)], host_of("bfloat_products", "v2"))


def test_a_damaged_plugin_loads_and_refuses_to_run(monkeypatch):
    host = host_of("twice_in_place", "v2")
    monkeypatch.setattr(host, "lost_bytes", 1)
    with pytest.raises(PluginFailure, match="the engine is damaged"):
        host.run(*first_launch("twice_in_place", "v2"), [np.ones((2, 3), np.float32)])


def first_launch(name, api):
    node = next(node for node in stored_graph(bundle_of(name), api).graph.node if node.domain == ONNX_DOMAIN)
    return node.op_type, attributes_of(node)


@pytest.mark.parametrize("api", ["v2", "v3"])
def test_a_size_outside_the_range_is_refused(api):
    host = host_of("twice_in_place", api)
    with pytest.raises(PluginFailure, match=r"kernel affine.*seq is outside the compiled range 1\.\.64"):
        host.run(*first_launch("twice_in_place", api), [np.zeros((2, 65), np.float32)])
    assert host.library.kl_trt_take_failure() is None


@pytest.mark.parametrize("api", ["v2", "v3"])
def test_only_a_builder_s_plugins_skip_their_launch_and_only_when_told(api, monkeypatch):
    host = host_of("twice_in_place", api)

    def launches(in_builder):
        (found,) = host.run(*first_launch("twice_in_place", api), [np.ones((2, 3), np.float32)], in_builder=in_builder)
        return bool((found.view(np.float32) == 2).all())

    assert launches(in_builder=True)
    host.library.kl_trt_dry_build(1)
    try:
        assert [launches(in_builder=True), launches(in_builder=False)] == [False, True]
    finally:
        host.library.kl_trt_dry_build(-1)
    monkeypatch.setenv("KERNEL_LENS_TRT_DRY_BUILD", "1")
    assert [launches(in_builder=True), launches(in_builder=False)] == [False, True]


def test_a_second_launch_overwrites_the_first_one_s_output():
    nodes = [node for node in stored_graph(bundle_of("twice_in_place"), "v3").graph.node if node.domain == ONNX_DOMAIN]
    assert [attributes_of(node)["aliased"] for node in nodes] == ["0", "1", "0"]


@pytest.mark.parametrize("api", ["v2", "v3"])
def test_no_kernel_sees_a_part_of_a_larger_tensor(api):
    nodes = stored_graph(bundle_of("joined_and_cut"), api).graph.node
    launches = [node for node in nodes if node.domain and "Copy" not in node.op_type]
    parts = {name for node in nodes if node.op_type == "Concat" for name in node.input}
    parts |= {node.output[0] for node in nodes if node.op_type == "Slice"}
    for node in [node for node in nodes if node.op_type == "Reshape"] * 2:
        parts |= {node.input[0], node.output[0]} if parts & {node.input[0], node.output[0]} else set()
    assert len(launches) == 4
    assert parts.isdisjoint(name for node in launches for name in (*node.input, *node.output))


@pytest.mark.parametrize("names", [QUICK, pytest.param(SLOW_TO_COMPILE, marks=pytest.mark.slow)], ids=["quick", "slow"])
def test_tensorrt_rtx_builds_each_engine(names, runtime_folder):
    found = build_on_rtx(runtime_folder("rtx"), map(bundle_of, names))
    assert len(found) >= len(names)
    assert [one for one in found if not one.get("bytes")] == []


@pytest.mark.parametrize("runtime", ["lean10", "lean11"])
def test_the_lean_runtimes_create_each_plugin(runtime, runtime_folder):
    folder, bundles = runtime_folder(runtime), [bundle_of(name) for name in QUICK]
    output, _ = run_worker("registry", "tensorrt_lean_bindings", *(bundle.path for bundle in bundles), path=folder)
    nodes = [(bundle, node) for bundle in bundles for node in stored_graph(bundle, "v3").graph.node if node.domain]
    expected = {(node.op_type, "1", setting(bundle, "v3", "namespace"), len(node.output)) for bundle, node in nodes}
    assert expected <= set(map(tuple, json.loads(output)["answers"]))


def test_the_bridge_kernel_assembles(tmp_path):
    header = (kl_trt.INCLUDE_DIR / "kl_trt_bridge.h").read_text()
    (tmp_path / "bridge.ptx").write_text(header.partition('R"ptx(')[2].partition(')ptx"')[0])
    ptxas = Path(triton.__file__).parent / "backends/nvidia/bin/ptxas"
    subprocess.run([ptxas, "-arch=sm_90", "bridge.ptx", "-o", "bridge.cubin"], cwd=tmp_path, check=True)
    assert b"kl_bridge" in (tmp_path / "bridge.cubin").read_bytes()
