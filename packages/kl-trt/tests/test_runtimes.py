"""Against the real TensorRT libraries that work without a GPU."""

import dataclasses
import json
import os
import sys

import pytest
from trt_testing import build_on_rtx, run_worker
from trt_testing.graphs import bundle_of, setting
from trt_testing.samples import SAMPLES

import handmade
import kl_trt
from kl_core import BackendError

MATMUL = "(float[n,4] x, float[n] unused, float[4,3] w) => (float[n,3] y) { y = MatMul(x, w) }"


@pytest.fixture(params=["lean10", "lean11", "other"])
def runtime(request, runtime_folder):
    """A module's name, and how to start a worker that can import it."""
    if request.param != "other":
        return "tensorrt_lean_bindings", {"path": runtime_folder(request.param)}
    if not os.environ.get("KL_TEST_TRT_PYTHON"):
        pytest.skip("needs KL_TEST_TRT_PYTHON, an interpreter with a full TensorRT")
    return "tensorrt", {"python": os.environ["KL_TEST_TRT_PYTHON"]}


def test_two_models_with_one_op_name_share_a_registry(runtime, tmp_path):
    text = "(float[n] x) => (float[n] y) { y = kernel_lens.Scale(x) }"
    more = "(float[n] x) => (float[n] y) { h = kernel_lens.Scale(x)\n y = kernel_lens.Other(h) }"
    alone = text, [handmade.spec("first")]
    models = [alone, (more, [dataclasses.replace(handmade.spec("second"), op_type="Other"), handmade.spec()]), alone]
    bundles = [bundle_of(graph, tmp_path / str(at), kernels=specs) for at, (graph, specs) in enumerate(models)]
    module, how = runtime
    found = json.loads(run_worker("registry", module, *(bundle.path for bundle in bundles), **how)[0])
    first, second, _ = (setting(bundle, found["api"], "namespace") for bundle in bundles)
    assert first != second
    expected = [("Scale", first), ("Other", second), ("Scale", second), ("Scale", first)]
    assert found["answers"] == [[op_type, "1", namespace, 1] for op_type, namespace in expected]


def test_the_executor_s_calls_exist_and_its_engines_are_cached(runtime, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNEL_LENS_TRT_TENSOR_MIB", "0")
    bundle = bundle_of("(float[n] x) => (float[n] y) { y = Neg(x) }", tmp_path / "bundle", high=4096)
    bundle_profile = json.loads(setting(bundle, "v3", "profile"))
    assert bundle_profile["high"] == {"n": 5}
    module, how = runtime
    output, _ = run_worker("executor", module, bundle.path, KERNEL_LENS_CACHE_DIR=str(tmp_path / "cache"), **how)
    assert output.endswith("passed\n")


def test_the_rewritten_samples_build(runtime_folder, tmp_path):
    bundles = [bundle_of(text, tmp_path / name, "v3") for name, text in SAMPLES.items()]
    found = build_on_rtx(runtime_folder("rtx"), bundles)
    assert len(found) == len(SAMPLES)
    assert [one for one in found if not one.get("bytes")] == []


def test_the_builder_follows_the_manifest(runtime_folder, tmp_path):
    bundles = [bundle_of(MATMUL, tmp_path / str(tf32), "v3", matmul_tf32=tf32) for tf32 in (False, True)]
    found = build_on_rtx(runtime_folder("rtx"), bundles)
    assert [(one["tf32"], one["aliasing"]) for one in found] == [(False, True), (True, True)]


def test_a_builder_s_failure_names_the_operator_and_does_not_blame_memory(runtime_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("kl_trt._passes.graph.require_buildable", lambda *_: None)
    unknown = bundle_of("(float[3,3] x) => (float y) { y = Det(x) }", tmp_path / "unknown", "v3")
    integers = "(int32[3,3] x) => (int32[3,3] y) { y = BitwiseXor(x, x) }"
    found = build_on_rtx(runtime_folder("rtx"), [unknown, bundle_of(integers, tmp_path / "integers", "v3")])
    assert "could not parse the graph" in found[0]["error"]
    assert "Det" in found[0]["error"]
    assert [("optimize=True" in one["remedy"], "memory" in one["remedy"]) for one in found] == [(True, False)] * 2


def test_a_host_without_tensorrt_is_told_what_to_install(tmp_path, monkeypatch):
    bundle = bundle_of(MATMUL, tmp_path)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    with pytest.raises(BackendError, match="pip install tensorrt"):
        kl_trt.load(bundle.path).runner()
