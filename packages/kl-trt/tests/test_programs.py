"""Whole models through the executor: on a simulated TensorRT, and built by TensorRT-RTX."""

import functools

import pytest
import torch
from trt_testing import build_on_rtx
from trt_testing.cases import Counter, compile_module, without_tensorrt
from trt_testing.graphs import bundle_of, stored_graph
from trt_testing.simulated import simulated

import kernel_lens as kl
from comparing import Function, assert_matches
from corpus import patterns, quantised
from kl_core import WEIGHTS
from kl_trace import running_on


@functools.cache
@without_tensorrt()
def counter():
    torch.manual_seed(0)
    module, count = Counter(), torch.export.Dim("count", min=1, max=16)
    methods = {
        "add": kl.Method((torch.tensor([1, 2, 3]),), dynamic_shapes=({0: count},)),
        "score": kl.Method((torch.ones(16).bfloat16(),)),
    }
    return module, kl.compile(module, methods=methods, name="trt_counter", backends="tensorrt", optimize=True).bundle


@pytest.mark.parametrize("api", ["v2", "v3"])
def test_methods_share_one_copy_of_the_weights_and_one_state(api):
    module, bundle = counter()
    module.seen.zero_()
    with simulated(bundle, api) as (model, backend):
        for method, given in (("add", [5]), ("add", [7, 39, 0, 8]), ("score", torch.randn(16).bfloat16())):
            inputs = (torch.as_tensor(given),)
            assert_matches(model.run(inputs, method=method), getattr(module, method)(*inputs))
        first, second = (list(executor.weights.values()) for executor in backend.executors)
        assert len(first) == 1 and first == second
        assert [executor.aliases for executor in backend.executors] == [True, False]
    assert all(WEIGHTS.encode() not in source.graph.read_bytes() for source in backend.sources)


@pytest.mark.parametrize("api", ["v2", "v3"])
def test_an_engine_takes_and_gives_a_scalar_as_a_vector(api, tmp_path):
    bundle = bundle_of("(float[n] x, float k) => (float y) { p = Mul(x, k)\n y = ReduceSum<keepdims=0>(p) }", tmp_path)
    graph = stored_graph(bundle, api).graph
    assert [len(value.type.tensor_type.shape.dim) for value in (*graph.input, *graph.output)] == [1, 1, 1]
    assert bundle.built("tensorrt").settings["scalar_rank"] == "1"
    with simulated(bundle, api) as (model, _):
        assert_matches(model.run((torch.ones(3), torch.tensor(2.0))), torch.tensor(6.0))


@functools.cache
@without_tensorrt()
def channels_last(dtype):
    x = torch.randn(2, 3, 4, 6).to(dtype).contiguous(memory_format=torch.channels_last)
    module = Function(lambda x: patterns.run_affine(x, None, 2.0).sum(1))
    return x, compile_module(module, (x,), "trt_channels_last", plugin_api="v2").bundle


@pytest.mark.parametrize(("dtype", "portable"), [(torch.bfloat16, False), (torch.float32, True)])
@pytest.mark.slow(keep_every=2)
def test_the_runner_binds_inputs_in_memory_order_and_other_hosts_in_the_user_s(dtype, portable):
    x, bundle = channels_last(dtype)
    assert ("v2.graph" in bundle.built("tensorrt").settings) == portable
    with simulated(bundle, "v2") as (model, backend):
        for given in (x, x.contiguous()):
            assert_matches(model.run((given,)), (x * 2).sum(1))
    assert b"Transpose" not in backend.sources[0].graph.read_bytes()


def test_tensorrt_rtx_builds_graphs_whose_weights_are_inputs(runtime_folder):
    assert [bool(one.get("bytes")) for one in build_on_rtx(runtime_folder("rtx"), [counter()[1]])] == [True, True]


@pytest.mark.parametrize("api", ["v2", "v3"])
@pytest.mark.slow
def test_a_bfloat16_llama_generates_with_its_cache_in_place(api, runtime_folder):
    pytest.importorskip("transformers")
    from corpus import language_models as tiny
    from kl_llm import LLM

    model, prompts = tiny.llama().bfloat16().eval(), tiny.prompts(9, 2)
    with without_tensorrt():
        sizes = {"max_batch": 2, "max_length": 16, "prefill_chunk": 8}
        compiled = kl.compile_causal_lm(model, backends="tensorrt", **sizes)
    bundle = compiled.model.bundle
    with running_on(torch.device("cpu")):
        tokens, logits = zip(*(tiny.generated(model, prompt, 3) for prompt in prompts), strict=True)
    with simulated(bundle, api) as (loaded, backend):
        llm = LLM(loaded)
        assert_matches(torch.from_numpy(llm.logits(prompts)), torch.stack(logits), torch.bfloat16)
        assert llm.generate(prompts, 3) == list(tokens)
        assert all(executor.aliases for executor in backend.executors if executor.signature.updates)
    assert all(one.get("bytes") for one in build_on_rtx(runtime_folder("rtx"), [bundle]))


@pytest.mark.parametrize("api", ["v2", "v3"])
@pytest.mark.slow(keep_every=2)
def test_quantised_layers(api, runtime_folder):
    kinds = quantised.Int4Linear, quantised.Int8Linear, quantised.Float8Linear
    layers = [kind(torch.nn.Linear(256, 256).bfloat16().requires_grad_(False)) for kind in kinds]
    module, x = Function(lambda x: tuple(layer(x) for layer in layers)), torch.randn(3, 256).bfloat16()
    with without_tensorrt():
        bundle = compile_module(module, (x,), "trt_quantised").bundle
    with simulated(bundle, api) as (model, _):
        assert_matches(model.run((x,)), module(x))
    assert all(one.get("bytes") for one in build_on_rtx(runtime_folder("rtx"), [bundle]))
