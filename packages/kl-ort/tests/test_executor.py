"""The executor and the backend's `build`, on graphs that are written by hand. They need neither a tracer nor a GPU."""

import dataclasses
import shutil

import numpy as np
import onnx
import pytest

import kl_core
from kl_core import BuildRequest, Bundle, Domain, Expr, Manifest, Signature, SizeSource, Symbol, TensorInfo, Tree
from kl_ort import OrtBackend, SessionExecutor
from kl_ort._graph_needs import may_convolve, may_use_cublas, unread_inputs
from kl_ort._workspace import finder_of


def bundle_of(body, folder):
    """`body` computes `y` from `x` and `z`, which all have the shape [1, 1, n]."""
    tensors = {name: TensorInfo(name, name, "float32", tuple(map(Expr.of, (1, 1, "n")))) for name in "xzy"}
    head = '<ir_version: 9, opset_import: ["": 18]> model (float[1,1,n] x, float[1,1,n] z) => (float[1,1,n] y)'
    (folder / "onnx").mkdir(parents=True)
    onnx.save(onnx.parser.parse_model(f"{head} {body}"), folder / kl_core.GRAPH)
    (folder / kl_core.WEIGHTS).touch()
    signature = Signature(
        inputs=(tensors["x"], tensors["z"]),
        results=(tensors["y"],),
        args=Tree("tuple", children=(Tree("tensor", 0), Tree("tensor", 1))),
        kwargs=Tree("dict"),
        returns=Tree("tensor", 0),
        example={"n": 4},
        domain=Domain((Symbol("n", 1, 64),)),
        sources=(SizeSource("n", 0, 2),),
    )
    manifest = Manifest("sample", signature, (), (), ("sm_90",))
    record = OrtBackend().build(BuildRequest(folder, folder / "onnx", manifest, for_this_host=False))
    Bundle.seal(folder, dataclasses.replace(manifest, backends={"onnx": record}))
    return Bundle.open(folder)


def run(step, x, z):
    y = np.zeros_like(x)
    step.enqueue([array.ctypes.data for array in (x, z, y)])
    return y


def test_a_step_runs_on_the_callers_memory_at_each_shape(tmp_path):
    executor = SessionExecutor(bundle_of("{ y = Sub(x, z) }", tmp_path / "model"), None, None)
    step = executor.prepare([(1, 1, 4)] * 3)
    for length in (4, 9, 4):
        x, z = np.random.default_rng(length).random((2, 1, 1, length), np.float32)
        step.reshape([x.shape] * 3)
        np.testing.assert_array_equal(run(step, x, z), x - z)


@pytest.mark.parametrize(
    ("body", "cublas", "convolves", "unread"),
    [
        ("{ y = Sub(x, z) }", False, False, set()),
        ("<float[1,1] w = {2}> { y = MatMul(w, z) }", True, False, {0}),
        ("<float[1,1,1] w = {2}> { y = Conv(x, w) }", True, True, {1}),
    ],
)
def test_build_records_what_the_graph_needs(body, cublas, convolves, unread, tmp_path):
    record = bundle_of(body, tmp_path / "model").built("onnx")
    assert (may_use_cublas(record), may_convolve(record), unread_inputs(record)) == (cublas, convolves, unread)


@pytest.mark.parametrize(("node", "added"), [("Sub", []), ("MatMul", ["FindCublas"])])
def test_a_graph_with_a_product_and_no_launch_gets_a_node_that_finds_cublas(node, added, tmp_path):
    bundle = bundle_of(f"<float[1,1] w = {{2}}> {{ y = {node}(w, z) }}", tmp_path / "model")
    stored = bundle.file(kl_core.GRAPH).read_bytes()
    plain, loaded = map(onnx.load_from_string, (stored, stored + finder_of(bundle)))
    onnx.checker.check_model(loaded)
    assert [one.op_type for one in loaded.graph.node] == [node, *added]
    assert (loaded.graph.input, loaded.graph.output) == (plain.graph.input, plain.graph.output)


def test_a_later_session_is_not_made_from_another_bundles_files(tmp_path):
    executor = SessionExecutor(bundle_of("{ y = Sub(x, z) }", tmp_path / "model"), None, None)
    executor._session_per_step = True  # As on a GPU, for a convolution with dynamic shapes.
    executor.prepare([(1, 1, 4)] * 3)
    shutil.move(tmp_path / "model", tmp_path / "old")
    bundle_of("{ y = Add(x, z) }", tmp_path / "model")
    with pytest.raises(kl_core.BundleError, match="was replaced"):
        executor.prepare([(1, 1, 5)] * 3)
