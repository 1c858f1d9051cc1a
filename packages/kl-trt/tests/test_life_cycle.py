"""The corpus through a host that follows TensorRT's plugin life cycle: on the reference driver, and on a GPU."""

import ctypes
import functools
import json
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import triton
from trt_testing import run_worker
from trt_testing.cases import ALL, EXAMPLE, NEEDS_V3, OTHER, as_tuple, compile_case, to_numpy
from trt_testing.graphs import attributes_of, evaluate, setting, stored_graph, without_plugins
from trt_testing.plugin_host import Host, PluginFailure

import kl_trt
from kernel_lens._reference.driver import attach_driver
from kl_codegen import find_compiler
from kl_core import ONNX_DOMAIN, get_gpu

TESTING = Path(__file__).with_name("trt_testing")
TOLERANCES = {"float32": 1e-5, "float16": 4e-3}


@functools.cache
def bundle_of(name):
    return compile_case(name, "cuda" if torch.cuda.is_available() else "cpu").bundle


@functools.cache
def on_reference_driver(name, api, folder):
    """A copy of the library, since a driver is swapped for good."""
    bundle, library = bundle_of(name), folder / f"{name}_{api}.so"
    library.write_bytes(bundle.file(setting(bundle, api, "library")).read_bytes())
    return attach_driver(library, bundle), Host(library, api)


def check_case(name, api, host, graph="graph"):
    bundle = bundle_of(name)
    model, signature = stored_graph(bundle, api, graph), bundle.manifest.signature
    for sizes in (EXAMPLE, OTHER):
        module, inputs = ALL[name](*sizes, "cpu")
        found = evaluate(model, [to_numpy(tensor).copy() for tensor in inputs], host)
        with torch.no_grad():
            expected = [*as_tuple(module.reference(*inputs)), *(inputs[u.target] for u in signature.updates)]
        for array, wanted in zip(found, map(to_numpy, expected), strict=True):
            tolerance = TOLERANCES.get(wanted.dtype.name, 0)
            np.testing.assert_allclose(array, wanted, tolerance, tolerance * np.abs(wanted).max(), strict=True)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.slow(keep_every=8)
def test_numbers_on_the_reference_driver(name, tmp_path_factory):
    for api in ["v3"] if name in NEEDS_V3 else ["v3", "v2"]:
        driver, host = on_reference_driver(name, api, tmp_path_factory.getbasetemp())
        try:
            check_case(name, api, host)
        finally:
            driver.raise_pending()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALL)
def test_numbers_on_the_gpu(name):
    bundle = bundle_of(name)
    with get_gpu(0).current():
        check_case(name, "v3", Host(bundle.file(setting(bundle, "v3", "library")), "v3", gpu=True))


@pytest.fixture(scope="module")
def host_with_cublas(tmp_path_factory):
    """The reference driver claims to be CUDA 99, so the plugin takes the stand-in before any real cuBLAS."""
    file, source = tmp_path_factory.mktemp("cublas") / "libcublasLt.so.99", TESTING / "cublas_on_host.cpp"
    options = ["-std=c++17", "-O2", "-shared", "-fPIC", f"-Wl,-soname,{file.name}"]
    subprocess.run([*find_compiler(), *options, source, "-o", file], check=True)
    ctypes.CDLL(str(file))
    return on_reference_driver("half_products", "v2", tmp_path_factory.getbasetemp())[1]


def products():
    nodes = stored_graph(bundle_of("half_products"), "v2", "cublas_graph").graph.node
    assert not any(node.op_type in ("Gemm", "MatMul") for node in nodes)
    return [node for node in nodes if node.op_type == "KernelLensProduct"]


def test_products_on_the_reference_driver(host_with_cublas):
    assert {attributes_of(node)["transposed"] for node in products()} == {"00", "01", "10", "11"}
    check_case("half_products", "v2", host_with_cublas, "cublas_graph")


@pytest.mark.gpu
def test_products_on_the_gpu():
    bundle = bundle_of("half_products")
    with get_gpu(0).current():
        host = Host(bundle.file(setting(bundle, "v2", "library")), "v2", gpu=True)
        check_case("half_products", "v2", host, "cublas_graph")


@pytest.mark.parametrize("shapes", [[(2, 3), (4, 5)], [(2, 3, 4), (3, 4, 5)], [(2, 0), (0, 5)]], ids=str)
def test_operands_that_do_not_fit_are_refused(shapes, host_with_cublas):
    attributes = {**attributes_of(products()[0]), "transposed": "00", "node": "%s%n"}
    with pytest.raises(PluginFailure, match=r"matrix product %s%n: .* other types, formats or shapes"):
        host_with_cublas.run("KernelLensProduct", attributes, [np.ones(shape, np.float16) for shape in shapes])


def test_a_product_without_cublas_says_so(host_with_cublas, monkeypatch):
    monkeypatch.setenv("KERNEL_LENS_TRT_CUBLAS", "0")
    with pytest.raises(PluginFailure, match="it needs cuBLAS"):
        host_with_cublas.run("KernelLensProduct", attributes_of(products()[0]), [np.ones((2, 2), np.float16)] * 2)


def test_a_damaged_plugin_loads_and_refuses_to_run(tmp_path_factory, monkeypatch):
    _, host = on_reference_driver("twice_in_place", "v2", tmp_path_factory.getbasetemp())
    monkeypatch.setattr(host, "lost_bytes", 1)
    with pytest.raises(PluginFailure, match="the engine is damaged"):
        host.run(*first_launch("twice_in_place", "v2"), [np.ones((2, 3), np.float32)])


@pytest.mark.parametrize("name", NEEDS_V3)
def test_the_older_interface_is_refused_by_type(name):
    assert f"is {NEEDS_V3[name]}, which TensorRT 8.6 and 9 cannot carry" in setting(bundle_of(name), "v2", "refused")


def first_launch(name, api):
    node = next(node for node in stored_graph(bundle_of(name), api).graph.node if node.domain == ONNX_DOMAIN)
    return node.op_type, attributes_of(node)


@pytest.mark.parametrize("api", ["v2", "v3"])
def test_a_size_outside_the_range_is_refused(api, tmp_path_factory):
    _, host = on_reference_driver("twice_in_place", api, tmp_path_factory.getbasetemp())
    with pytest.raises(PluginFailure, match=r"kernel affine.*seq is outside the compiled range 1\.\.64"):
        host.run(*first_launch("twice_in_place", api), [np.zeros((2, 65), np.float32)])
    assert host.library.kl_trt_take_failure() is None


@pytest.mark.parametrize("api", ["v2", "v3"])
def test_only_a_builder_s_plugins_skip_their_launch_and_only_when_told(api, tmp_path_factory, monkeypatch):
    _, host = on_reference_driver("twice_in_place", api, tmp_path_factory.getbasetemp())

    def launches(in_builder):
        (found,) = host.run(*first_launch("twice_in_place", api), [np.ones((2, 3), np.float32)], in_builder=in_builder)
        return bool((found == 2).all())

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
    assert [attributes_of(node)["aliased"] for node in nodes] == ["0", "1"]


def test_the_parser_accepts_the_standard_part_of_each_graph(runtime_folder, tmp_path):
    folder = runtime_folder("rtx")
    for name in ALL:
        part = without_plugins(stored_graph(bundle_of(name), "v3"))
        if part.graph.output:
            onnx.save(part, tmp_path / f"{name}.onnx")
    graphs = list(tmp_path.glob("*.onnx"))
    assert graphs
    assert json.loads(run_worker("rtx", "parse", *graphs, path=folder)[0].splitlines()[-1]) == {}


@pytest.mark.parametrize("runtime", ["lean10", "lean11"])
def test_the_lean_runtimes_create_each_plugin(runtime, runtime_folder):
    folder, bundles = runtime_folder(runtime), [bundle_of(name) for name in ALL]
    output, _ = run_worker("registry", "tensorrt_lean_bindings", *(bundle.path for bundle in bundles), path=folder)
    assert json.loads(output)["answers"] == [
        [spec.op_type, "1", setting(bundle, "v3", "namespace"), len(spec.outputs)]
        for bundle in bundles
        for spec in bundle.manifest.kernels
    ]


def test_the_bridge_kernel_assembles(tmp_path):
    header = (kl_trt.INCLUDE_DIR / "kl_trt_bridge.h").read_text()
    (tmp_path / "bridge.ptx").write_text(header.partition('R"ptx(')[2].partition(')ptx"')[0])
    ptxas = Path(triton.__file__).parent / "backends/nvidia/bin/ptxas"
    subprocess.run([ptxas, "-arch=sm_90", "bridge.ptx", "-o", "bridge.cubin"], cwd=tmp_path, check=True)
    assert b"kl_bridge" in (tmp_path / "bridge.cubin").read_bytes()
