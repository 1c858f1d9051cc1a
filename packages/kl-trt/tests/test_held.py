"""The host holds the tensors that launches update, and the engine has only stand-ins for them."""

import copy
import functools
import importlib.util
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from trt_testing import build_on_rtx
from trt_testing.cases import compile_module, without_tensorrt
from trt_testing.graphs import stored_graph
from trt_testing.simulated import Context, simulated

import kernel_lens as kl
from comparing import Function, assert_matches
from kl_trt import _build


class Paged(torch.nn.Module):
    """It updates a list of inputs with a dynamic first axis, and a state of bools. The count's update is a copy."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("used", torch.zeros(64, dtype=torch.bool))

    def forward(self, x, at, caches):
        self.calls += 1
        self.used[at] = True
        for cache in caches:
            cache[at] = x.to(cache.dtype)
            x = x + cache[at - 1]
        # The sum is a launch that takes the first cache only for its size, after that has been written.
        return (x * self.calls + self.used[at - 1, None]).cumsum(0)


def paged_inputs(pages, at, device="cpu"):
    caches = [torch.randint(9, (pages, 6), device=device).to(dtype) for dtype in (torch.bfloat16, torch.float32)]
    return torch.randint(9, (len(at), 6), device=device).float(), torch.tensor(at, device=device), caches


def compile_paged(device, **options):
    count, pages = torch.export.Dim("count", min=1, max=8), torch.export.Dim("pages", min=2, max=64)
    shapes = ({0: count}, {0: count}, [{0: pages}] * 2)
    inputs = paged_inputs(10, [1, 4, 7], device)
    return compile_module(Paged().to(device), inputs, "trt_paged", dynamic_shapes=shapes, optimize=True, **options)


@functools.cache
@without_tensorrt()
def paged():
    return compile_paged("cpu", plugin_api="v3").bundle


def assert_like_eager(run, module, inputs):
    own = copy.deepcopy(inputs)
    assert_matches([run(inputs), inputs], [module(*own), own])


def test_launches_update_the_callers_memory():
    module = Paged()
    with simulated(paged(), "v3") as (model, backend):
        for pages, at in ((10, [1, 4, 7]), (64, [63, 2]), (2, [1])):
            assert_like_eager(model.run, module, paged_inputs(pages, at))
        assert backend.executors[0].aliases and sorted(backend.executors[0].writes) == [2, 3, 5]
    graph = stored_graph(paged(), "v3", "runner_graph").graph
    shapes = [[dim.dim_param or dim.dim_value for dim in one.type.tensor_type.shape.dim] for one in graph.output[1:]]
    assert shapes == [["pages", 1], ["pages", 1], [1], [1]]


def test_tensorrt_rtx_builds_the_graph_with_stand_ins_and_the_one_without(runtime_folder):
    assert [bool(one.get("bytes")) for one in build_on_rtx(runtime_folder("rtx"), [paged()])] == [True, True]


def on_another_thread(run):
    with ThreadPoolExecutor() as pool:
        assert "the host gave no address" in str(pool.submit(run).exception())
    return True


@pytest.mark.parametrize(
    ("execute", "writes"), [(lambda run: True, 0), (lambda run: run() and run(), 6), (on_another_thread, 0)]
)
def test_a_runtime_that_runs_the_plugins_otherwise_gives_an_error(execute, writes, monkeypatch):
    real = Context.execute_async_v3
    monkeypatch.setattr(Context, "execute_async_v3", lambda *given: execute(lambda: real(*given)))
    with simulated(paged(), "v3") as (model, _), pytest.raises(kl.RunError, match=f"queued {writes} of 3 writes"):
        model.run(paged_inputs(10, [1, 4, 7]))


@triton.jit
def add_to(target, source, N: tl.constexpr):
    i = tl.arange(0, N)
    tl.store(target + i, tl.load(target + i) + tl.load(source + i))


def added(target, source):
    add_to[(1,)](target, source, 16)
    return target


FUNCTIONS = {
    "a_reader_that_the_next_write_needs": (lambda add, a, b: (add(a, add(b * 2, add(a, b))), b + 1)[1], True),
    "a_reader_that_nothing_orders": (lambda add, a, b: (add(b * 2, add(a, b)), add(a, b))[0], False),
    "tensorrts_own_layer_reads": (lambda add, a, b: add(a, b) * 2, False),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.slow(keep_every=2)
def test_a_tensor_is_held_only_if_its_readers_are_launches_in_order(name):
    function, is_held = FUNCTIONS[name]
    module, inputs = Function(functools.partial(function, added)), (torch.randn(16), torch.randn(16))
    with without_tensorrt():
        compiled = compile_module(module, inputs, "trt_order", optimize=False, plugin_api="v3")
    assert compiled.bundle.manifest.signature.updates[0].in_place
    with simulated(compiled.bundle, "v3") as (model, backend):
        assert_like_eager(model.run, functools.partial(function, torch.Tensor.add_), inputs)
        assert backend.executors[0].writes == ({0: 2} if is_held else {})


@pytest.mark.gpu
@pytest.mark.skipif(not importlib.util.find_spec("tensorrt"), reason="needs TensorRT")
def test_the_installed_tensorrt_runs_it_and_replays_it(monkeypatch):
    """Holding needs nothing of either interface, so it is turned on for whichever this TensorRT has."""
    monkeypatch.setenv("KERNEL_LENS_TUNE", "0")
    monkeypatch.setattr(_build, "_HOLDING", ("v2", "v3"))
    compiled, module = compile_paged("cuda"), Paged().cuda()
    assert any(name.endswith(".runner_engine") for name in compiled.bundle.manifest.files)
    for pages, at in ((10, [1, 4, 7]), (64, [63, 2])):
        inputs = paged_inputs(pages, at, "cuda")
        for _ in range(5):
            assert_like_eager(functools.partial(compiled.run, backend="tensorrt"), module, inputs)
