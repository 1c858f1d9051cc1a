"""Calls are replayed from CUDA graphs, and nothing that a caller does can tell."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kernel_lens as kl
from comparing import assert_matches, dynamic_shapes
from corpus import patterns
from kernels import Accumulator, Mixed, scaled
from kl_core._cuda import graph_cache
from kl_core._run import device_session, shape_cache
from support import compile_function

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def module():
    return Mixed().cuda()


@pytest.fixture(scope="module")
def path(module):
    shapes = dynamic_shapes([{0: "seq"}])
    return kl.compile(module, rows(8), name="replay", backends=["onnx"], dynamic_shapes=shapes).path


@pytest.fixture
def model(path):
    with kl.load(path) as loaded:
        yield loaded


@pytest.fixture
def enqueues(monkeypatch):
    """One entry for each time that the runtime itself ran, plainly or to be captured."""
    calls, real = [], device_session.DeviceSession._enqueue
    monkeypatch.setattr(device_session.DeviceSession, "_enqueue", lambda *arguments: calls.append(real(*arguments)))
    return calls


def rows(count):
    return torch.randn(count, 32, device="cuda")


def delay():
    torch.cuda._sleep(20_000_000)


def test_new_contents_at_one_address(model, module, enqueues):
    x = rows(8)
    for _ in range(30):
        assert_matches(model.run(x.normal_()), module.reference(x))
    assert len(enqueues) == 4  # Two plain runs, a capture, and one at other addresses.


def test_new_addresses_need_no_capture_and_results_stay(model, module, enqueues):
    inputs = [rows(8) for _ in range(100)]
    assert_matches([model.run(x) for x in inputs], [module.reference(x) for x in inputs])
    assert len(enqueues) == 4  # Two plain runs, a capture, and one at other addresses.


@pytest.mark.parametrize("name", ["host_descriptors", "device_descriptors", "slices_of_one_buffer"])
def test_descriptors_and_offsets_follow_new_addresses(name):
    module, (x,) = getattr(patterns, name)(2, 80)
    x = x.cuda()
    compiled = kl.compile(module, x, backends=["onnx"])
    inputs = [torch.randn_like(x) for _ in range(20)] * 3
    assert_matches([compiled.run(x) for x in inputs], [module.reference(x) for x in inputs])


def test_addresses_of_any_alignment(model, module):
    memory = torch.randn(4096, device="cuda")
    for start in [0, 4, 1, 64, 12, 3] * 4:
        x = memory[start : start + 256].view(8, 32)
        assert_matches(model.run(x), module.reference(x))


def test_more_shapes_than_the_cache_holds(model, module, monkeypatch):
    monkeypatch.setattr(shape_cache, "MAX_SHAPES", 5)
    rng = random.Random(0)
    inputs = [
        x for _ in range(40) for x in [rows(rng.randint(1, 512))] * rng.randint(1, 2 * graph_cache._MAX_EXECUTABLES)
    ]
    assert_matches([model.run(x) for x in inputs], [module.reference(x) for x in inputs])
    assert len(model.runner()._sessions[0]._shapes.residents) == 5


@pytest.mark.parametrize("named", [False, True])
def test_each_call_is_ordered_on_its_stream_and_never_waits(model, module, named):
    streams, x = [torch.cuda.Stream(), torch.cuda.default_stream(), torch.cuda.Stream()], rows(8)
    for turn in range(12):
        stream, fresh = streams[turn % 3], rows(8)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            delay()
            x.copy_(fresh)
            result = None if named else model.run(x)
        result = model.run(x, stream=stream) if named else result
        assert turn < 9 or not stream.query()
        with torch.cuda.stream(stream):
            assert_matches(result, module.reference(fresh))


def test_threads_on_their_own_streams(model, module):
    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            inputs = [rows(1 + (seed + turn) % 5) for turn in range(200)]
            assert_matches([model.run(x) for x in inputs], [module.reference(x) for x in inputs])

    with ThreadPoolExecutor(6) as pool:
        assert len(list(pool.map(work, range(6)))) == 6


def test_state_is_updated_in_the_order_of_the_calls():
    x, streams = torch.randn(32, device="cuda"), [torch.cuda.Stream() for _ in range(2)]
    compiled, total = kl.compile(Accumulator().cuda(), x, backends=["onnx"]), torch.ones_like(x)
    torch.cuda.synchronize()
    results = []
    for turn in range(10):
        with torch.cuda.stream(streams[turn % 2]):
            if turn % 2 == 0:
                delay()
            results.append(compiled.run(x))
    torch.cuda.synchronize()
    for result in results:
        total = total * 0.5 + x
        assert_matches(result, total * 2)


def test_inside_the_callers_own_capture(model, module):
    x, graph = rows(8), torch.cuda.CUDAGraph()
    model.run(x)
    with torch.cuda.graph(graph):
        result = model.run(x + 1) - 1
    for count in (8, 300, 8):
        model.run(rows(count))
        x.normal_()
        graph.replay()
        assert_matches(result, module.reference(x + 1) - 1)


def test_the_bound_form(model, module, enqueues):
    x, out = rows(8), torch.empty(8, 96, device="cuda")
    bound = model.bind(x, outputs=out)
    model.run(rows(8))
    for turn in range(20):
        x.normal_()
        assert bound() is out
        assert_matches(out, module.reference(x))
        if turn == 10:
            model.run(rows(500))
    assert len(enqueues) == 8  # The larger shape ran once, and the bound call was captured again.
    assert len(model.runner()._sessions[0]._shapes._alive) == 2
    with pytest.raises(kl.InputError, match="contiguous"):
        model.bind(torch.randn(32, 8, device="cuda").t())
    model.close()
    with pytest.raises(kl.UsageError, match="closed"):
        bound()


class OnlyDlpack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


class OnlyInterface:
    def __init__(self, tensor):
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__


@pytest.mark.parametrize("kind", [OnlyDlpack, OnlyInterface, "cupy"])
def test_arrays_of_other_libraries_are_not_copied(kind, capfd, monkeypatch):
    kind = pytest.importorskip("cupy").from_dlpack if kind == "cupy" else kind
    x = rows(8)
    compiled = compile_function(scaled, [x], "onnx")
    for _ in range(6):
        assert_matches(torch.from_dlpack(compiled.run(kind(x.normal_()))), x * 2)
    monkeypatch.setenv("KERNEL_LENS_DEBUG", "1")
    result = torch.from_dlpack(kl.load(compiled.path).run(kind(x)))
    assert f" x={x.data_ptr():#x} out={result.data_ptr():#x} " in capfd.readouterr().err


def test_device_arrays_on_any_stream(model, module):
    side = torch.cuda.Stream()
    pairs = []
    for turn in range(30):
        x = rows(8 + turn % 2)
        given = kl.DeviceArray.from_numpy(x.cpu().numpy(), stream=side.cuda_stream if turn % 3 == 0 else 0)
        pairs.append((model.run(given), module.reference(x)))
    for ours, theirs in pairs:
        assert_matches(torch.from_numpy(ours.numpy()).cuda(), theirs)


def test_a_node_on_the_cpu_is_reported_and_runs_plainly(caplog):
    compiled = compile_function(lambda x: scaled(x).atan(), [rows(8)], "onnx", optimize=False)
    for x in (rows(8) for _ in range(4)):
        assert_matches(compiled.run(x), (x * 2).atan())
    assert "Atan" in compiled.runner().why_not_replayed
    assert "on the CPU: Atan" in caplog.text


def test_a_failed_capture_falls_back_to_plain_runs():
    compiled = compile_function(lambda x: scaled(x).atan(), [rows(8)], "onnx", optimize=False)
    compiled.run(rows(8))
    compiled.runner()._sessions[0]._why_never = None  # As if the trip to the host had gone unnoticed.
    for x in (rows(8) for _ in range(4)):
        assert_matches(compiled.run(x), (x * 2).atan())
    assert "under capture" in compiled.runner().why_not_replayed


def test_an_input_that_nothing_reads_is_no_hindrance():
    def model(x, ignored):
        return x.exp(), ignored

    compiled = compile_function(model, [rows(8), rows(2)], "onnx")
    for _ in range(4):
        inputs = rows(8), rows(2)
        assert_matches(compiled.run(inputs), model(*inputs))
    assert compiled.runner().why_not_replayed is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_products_with_no_launch_are_replayed(dtype):
    module = torch.nn.Sequential(torch.nn.Linear(32, 2048), torch.nn.ReLU(), torch.nn.Linear(2048, 8)).to("cuda", dtype)
    compiled = compile_function(module, [rows(8).to(dtype)], "onnx")
    assert not compiled.kernels and not compiled.generated_kernels
    for x in (rows(8).to(dtype) for _ in range(4)):
        assert_matches(compiled.run(x), module(x).detach())
    assert compiled.runner().why_not_replayed is None


def test_a_view_that_is_gathered_is_replayed():
    compiled = compile_function(lambda x: x.diagonal().exp(), [rows(8)], "onnx")
    for x in (rows(8) for _ in range(4)):
        assert_matches(compiled.run(x), x.diagonal().exp())
    assert compiled.runner().why_not_replayed is None
