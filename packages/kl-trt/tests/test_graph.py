"""The graph that TensorRT parses computes what the bundle's own does."""

import dataclasses

import numpy as np
import onnx
import pytest
import torch
from trt_testing.cases import compile_module
from trt_testing.graphs import attributes_of, bundle_of, evaluate, setting, stored_graph
from trt_testing.samples import SAMPLES, inputs_for

import handmade
import kernel_lens as kl
from comparing import Function
from corpus import patterns
from kl_core import GRAPH, BackendError, Buffer, BuildError, Launch
from kl_trt._api import V2, V3
from kl_trt._engine.parts import Parts


@pytest.mark.parametrize("api", ["v2", "v3"])
@pytest.mark.parametrize("name", SAMPLES)
def test_rewrites_keep_the_numbers(name, api, tmp_path):
    bundle = bundle_of(SAMPLES[name], tmp_path, api)
    model = stored_graph(bundle, api)
    onnx.checker.check_model(model, full_check=True)
    for size in (5, 11):
        arrays = inputs_for(bundle, size)
        expected = evaluate(onnx.load(bundle.file(GRAPH)), arrays)
        for found, wanted in zip(evaluate(model, arrays), expected, strict=True):
            tolerance = {"float32": 1e-5, "float16": 2e-3}.get(wanted.dtype.name, 0)
            np.testing.assert_allclose(found, np.atleast_1d(wanted), rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize("name", SAMPLES)
def test_the_v2_graph_has_nothing_that_its_parser_skips(name, tmp_path):
    for node in stored_graph(bundle_of(SAMPLES[name], tmp_path, "v2"), "v2").graph.node:
        names = {attribute.name for attribute in node.attribute}
        assert names.isdisjoint({"start", "end", "num_outputs", "value_int", "value_ints", "noop_with_empty_axes"})
        assert node.op_type not in ("CastLike", "InstanceNormalization", "ReduceLogSumExp")
        assert not node.op_type.startswith("Reduce") or node.op_type == "ReduceSum" or len(node.input) == 1


@pytest.mark.parametrize(
    ("inputs", "product", "taken"),
    [
        ("float16[2,n,4] a, float16[2,4,n] b", "MatMul(a, b)", True),
        ("float16[n,4] a, float16[n,4] b", "Gemm<transA=1>(a, b)", True),
        ("float16[n,4] a, float16[4,4] b", "Gemm(a, b, a)", False),
        ("float16[n,4] a, float16[4,4] b", "Gemm<alpha=2.0>(a, b)", False),
        ("float16[n,2,4] a, float16[1,4,4] b", "MatMul(a, b)", False),
        ("float16[n,2,4] a, float16[4,4] b", "MatMul(a, b)", False),
        ("float16[n,0] a, float16[0,4] b", "MatMul(a, b)", False),
        ("float[n,4] a, float[4,4] b", "MatMul(a, b)", False),
    ],
)
def test_only_plain_float16_products_go_to_cublas(inputs, product, taken, tmp_path):
    text = f"({inputs}) => (float y) {{ p = {product}\n wide = Cast<to=1>(p)\n y = ReduceSum<keepdims=0>(wide) }}"
    settings = bundle_of(text, tmp_path, kernels=[handmade.spec()]).built("tensorrt").settings
    assert [key for key in settings if "cublas" in key] == ["v2.cublas_graph"] * taken


def test_uint8_is_left_only_at_the_edges(tmp_path):
    graph = stored_graph(bundle_of(SAMPLES["uint8"], tmp_path), "v3").graph
    edges = {"x", "a", "c"}
    assert {v.name for v in graph.value_info if v.type.tensor_type.elem_type == onnx.TensorProto.UINT8} <= edges
    assert all(node.op_type == "Cast" for node in graph.node if edges & {*node.input, *node.output})


def test_log_sum_exp_does_not_overflow(tmp_path):
    model = stored_graph(bundle_of(SAMPLES["log_sum_exp"], tmp_path), "v3")
    with np.errstate(divide="ignore"):
        (found,) = evaluate(model, [np.array([[1000, 1000, 1000], [-np.inf] * 3], np.float32)])
    np.testing.assert_allclose(found, [1000 + np.log(3), -np.inf], rtol=1e-6)


@pytest.mark.parametrize(
    ("api", "text", "message"),
    [
        ("auto", "(double[4] x) => (double[4] y) { y = Neg(x) }", "input 'x', which .* reads, is float64"),
        ("auto", "(float[4] x) => (int16[4] y) { y = Cast<to=5>(x) }", "Cast node 'node_0' is int16"),
        (
            "v3",
            "(float[4] x) => (float[4] y) { d = Cast<to=11>(x)\n y = Cast<to=1>(d) }",
            "Cast node 'node_0' is float64",
        ),
        ("v2", "(int64[4] x) => (float[4] y) { y = Cast<to=1>(x) }", "input 'x', which .* reads, is int64"),
        ("v2", "(float[4] x) => (float[4] y) { d = Cast<to=7>(x)\n y = Cast<to=1>(d) }", "Cast node 'node_0' is int64"),
        (
            "v2",
            "(int32[4] x) => (float[4] y) { d = Cast<to=7>(x)\n e = Mul(d, d)\n y = Cast<to=1>(e) }",
            "operand of the graph's Cast node 'node_2', which may not fit 32 bits",
        ),
        (
            "v2",
            "(float[n] x) => (float[1] y) <int64[1] k = {4294967296}>"
            "{ s = Shape(x)\n e = Add(s, k)\n y = Cast<to=1>(e) }",
            "too large for 32 bits",
        ),
        (
            "v2",
            '(float[4] x, float[1] u) => (float[4] y) <int64[1,1] i = {2}> { y = ScatterND<reduction="add">(x, i, u) }',
            "ScatterND node 'node_0' with a reduction",
        ),
        ("v3", "(uint8[4] x) => (uint8[4] y) <int64 k = {0}> { y = CumSum(x, k) }", "CumSum node 'node_0' in uint8"),
        ("v2", "(int32[4] x) => (int32[4] y) { y = Sign(x) }", "Sign node 'node_0' on integers"),
        ("v2", "(float[4] x) => (float[4] y) <float k = {0}> { y = Mul(x, k) }", "Mul node 'node_0' by 0"),
        ("v3", "(int8[4] x) => (float[4] y) { y = Cast<to=1>(x) }", "operand of the graph's Cast node .* is int8"),
        ("v3", "(int32[4] x) => (int32[4] y) { y = BitwiseXor(x, x) }", "cannot build the graph's BitwiseXor"),
        ("v3", "(float[1,1,1,1,1,1,1,1,2] x) => (float[1,1,1,1,1,1,1,1,2] y) { y = Neg(x) }", "allows 8 dimensions"),
    ],
)
def test_what_tensorrt_lacks_is_refused_by_name(api, text, message, tmp_path):
    with pytest.raises(BuildError, match=message) as raised:
        bundle_of(text, tmp_path, api)
    assert 'backend "onnx"' in raised.value.remedy


@pytest.mark.parametrize(("last", "exact"), [("Cast<to=1>", False), ("Cast<to=6>", True)])
def test_int64_positions_are_refused_only_where_32_bits_could_differ(last, exact, tmp_path):
    text = f"""(float[n] x) => ({"int32" if exact else "float"}[n] y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64 stride = {{1000000}}> {{
        size = Size(x)
        positions = Range(zero, size, one)
        scaled = Mul(positions, stride)
        y = {last}(scaled)
    }}"""
    assert "v2.graph" in bundle_of(text, tmp_path / "small", high=2000).built("tensorrt").settings
    assert ("v2.graph" in bundle_of(text, tmp_path / "large", high=3000).built("tensorrt").settings) == exact


def test_a_kernel_s_type_is_refused_with_its_line(tmp_path):
    spec = handmade.spec()
    spec = dataclasses.replace(spec, buffers=(spec.buffers[0], dataclasses.replace(spec.buffers[1], dtype="float64")))
    text = "(float[n] x) => (double[n] y) { h = kernel_lens.Scale(x)\n y = Neg(h) }"
    with pytest.raises(BuildError, match=r"tensor 'y' of kernel 'scale' \(model.py:9\), which .* reads, is float64"):
        bundle_of(text, tmp_path, kernels=[spec], launches=[Launch("node_0", "Scale", "model.py:9")])


def test_auto_leaves_out_the_interface_that_cannot_carry_the_model(tmp_path):
    bundle = bundle_of("(int64[4] x) => (int64[4] y) { y = Neg(x) }", tmp_path)
    assert Parts.of(bundle, V3).portable.plain == "tensorrt/model_v3.onnx"
    with pytest.raises(BackendError, match=r"is int64, which TensorRT 8.6 and 9 cannot carry"):
        Parts.of(bundle, V2)


def test_a_bundle_for_the_other_interface_says_so(tmp_path):
    with pytest.raises(BackendError, match='plugin_api="v3"'):
        Parts.of(bundle_of(SAMPLES["one_axis"], tmp_path, "v2"), V3)


def test_only_a_spare_output_of_a_launch_is_aliased(tmp_path):
    spec = handmade.spec()
    spec = dataclasses.replace(
        spec, buffers=(Buffer("x", "float32", (handmade.N,), 0, 0), Buffer("y", "float32", (handmade.N,), 1, None))
    )
    text = """(float[n] x) => (float[n] d, float[n] e) <float[n] a, float[n] b, float[n] c> {
        a = kernel_lens.Scale(x, x)
        b = kernel_lens.Scale(a, x)
        c = kernel_lens.Scale(b, b)
        d = kernel_lens.Scale(c, x)
        e = kernel_lens.Scale(d, x)
    }"""
    bundle = bundle_of(text, tmp_path, kernels=[spec])
    for api, expected in (("v3", "01000"), ("v2", "00000")):
        nodes = [attributes_of(node) for node in stored_graph(bundle, api).graph.node]
        assert "".join(node["aliased"] for node in nodes) == expected
        assert {node["plugin_namespace"] for node in nodes} == {setting(bundle, api, "namespace")}
        assert [node["node"] for node in nodes] == [f"node_{index}" for index in range(5)]
    # With no aliasing, `b` is written over `a`. So its reader takes `a`, and `b` only to wait for it.
    inputs = [list(node.input) for node in stored_graph(bundle, "v2").graph.node]
    assert inputs == [["x", "x"], ["a", "x"], ["a", "a", "b"], ["c", "x"], ["d", "x"]]


def test_a_plain_graph_that_tensorrt_cannot_build_is_generated(caplog):
    module, inputs = Function(lambda x: x.bfloat16().float() + 1), (torch.randn(6, 6),)
    assert compile_module(module, inputs, "trt_generated", plugin_api="v2").generated_kernels
    assert "compiled with optimize=True" in caplog.text
    with pytest.raises(kl.BuildError, match=r"(?s)is bfloat16.*optimize=True"):
        compile_module(module, inputs, "trt_generated", plugin_api="v2", optimize=False)


@pytest.mark.slow
def test_a_backend_that_refuses_generated_kernels_gets_the_plain_graph(caplog):
    """A generated kernel would hand its int64 result to the standard operator."""
    module = Function(lambda x: patterns.run_affine(x, None, 2.0).gt(0).long().topk(2).values.int())
    inputs = (torch.randn(6, 6),)
    assert compile_module(module, inputs, "trt_plain", plugin_api="v2").generated_kernels == []
    assert "compiled with optimize=False" in caplog.text
    with pytest.raises(kl.KernelLensError, match="int64"):
        compile_module(module, inputs, "trt_plain", plugin_api="v2", optimize=True)
