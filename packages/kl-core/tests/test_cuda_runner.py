"""The order of runs, the choice of shapes to replay, and failed captures, against a stand-in driver.

`./dev tests` runs them on cuda-bindings 12.9 and on 13.
"""

import ast
import ctypes
import dataclasses
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import handmade
import stand_in_cuda
from kl_core import (
    CudaRunner,
    DeviceArray,
    InputError,
    RunError,
    UsageError,
    cuda_call,
)
from kl_core._cuda import graph_capture
from kl_core._run import shape_cache
from stand_in_cuda import Status
from stand_in_model import SIGNATURE, STREAMS, Model, replay


def captures(executor):
    return [size for _, size, captured in executor.runs if captured]


def test_new_addresses_are_replayed_without_a_capture(model, executor, driver):
    for _ in range(40):
        model(8)
    assert [captured for *_, captured in executor.runs] == [False, False, True, True]
    assert driver.counts["cuGraphLaunch"] == 38 and len(driver.executables) == 4


@pytest.mark.parametrize("green", [False, True])
def test_captures_are_made_in_a_green_context_where_there_is_one(model, driver, green):
    driver.failing = {} if green else {"cuGreenCtxCreate": Status.CUDA_ERROR_NOT_SUPPORTED}
    model(8), model(8), model(8)
    assert [driver.counts[f"cu{kind}StreamCreate"] for kind in ("GreenCtx", "")] == [green, not green]


def test_runs_on_any_streams_keep_the_order_of_the_calls(model):
    rng = random.Random(0)
    arrays = {
        stream: [DeviceArray.from_numpy(np.ones(n, "f4"), stream=stream) for n in (3, 5, 9)] for stream in STREAMS
    }
    for _ in range(200):
        x = rng.choice(arrays[rng.choice(STREAMS)])
        model.expect(model.runner.run((x,)), np.ones(x.shape))


class Foreign:
    """An array that names the stream of its producer."""

    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


class LikeJax(Foreign):
    """Its interface names no stream, and only DLPack waits."""

    def __init__(self, array):
        super().__init__(array)
        self.__cuda_array_interface__.update(stream=None, data=(array.address, True))
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


KINDS = pytest.mark.parametrize("kind", [Foreign, LikeJax, lambda array: array], ids=["interface", "dlpack", "ours"])


@KINDS
@pytest.mark.parametrize("bound", [False, True])
def test_a_run_waits_for_the_producer_of_its_input(model, driver, kind, bound):
    for turn in range(5):
        x = DeviceArray.from_numpy(np.zeros(8, "f4"), stream=21)
        driver.put(21, lambda address=x.address, turn=turn: stand_in_cuda.at(address, 8, "f4").fill(turn + 1))
        result = model.runner.bind((kind(x),), stream=22)() if bound else model.runner.run((kind(x),), stream=22)
        model.expect(result, np.full(8, turn + 1))
        model.check()


@KINDS
@pytest.mark.parametrize("bound", [False, True])
def test_an_input_lives_until_it_has_been_read_and_no_longer(model, driver, kind, bound):
    for turn in range(5):
        x, freed = DeviceArray.from_numpy(np.full(8, turn, "f4"), stream=21), threading.Event()
        weakref.finalize(x, freed.set)
        result = model.runner.bind((kind(x),), stream=22)() if bound else model.runner.run((kind(x),), stream=22)
        model.expect(result, np.full(8, turn))
        del x
        DeviceArray.from_numpy(np.full(8, 1000, "f4"), stream=21)
        model.check()
        assert freed.wait(60)


def test_a_capture_follows_a_plain_run_of_its_shape_on_its_thread(model, executor):
    with ThreadPoolExecutor(3) as pool, ThreadPoolExecutor(1) as other:
        for turn in range(30):
            (other if turn % 2 else pool).submit(model, 9 - turn % 5).result()
    pairs = [(first, second) for first, second in zip(executor.runs, executor.runs[1:], strict=False) if second[2]]
    assert len(pairs) == 10 and all(first[:2] == second[:2] for first, second in pairs)


def test_shapes_in_random_order_do_not_push_each_other_out(model, executor, driver):
    sizes, rng = [size for size in range(1, 1202) if size != 13], random.Random(0)
    model(4096)
    for _ in range(2):
        for size in rng.sample(sizes, len(sizes)):
            x = DeviceArray.from_numpy(np.ones(size, "f4"))
            for _ in range(3):
                model.expect(model.runner.run((x,)), np.ones(size))
            del model.results[:2]
            model.check()
    assert len(set(captures(executor))) == shape_cache.MAX_SHAPES and len(captures(executor)) == 2 * len(driver.graphs)
    assert executor.prepared == shape_cache.MAX_SHAPES + 1


@pytest.mark.parametrize("step_type", [stand_in_cuda.Step, stand_in_cuda.ReshapingStep])
def test_a_frequent_shape_takes_the_place_of_the_rarest(model, executor, step_type):
    executor.max_steps, executor.step_type = 3, step_type
    for size, count in ((9, 50), (8, 2), (7, 50), (6, 50), (5, 1)):
        for _ in range(count):
            model(size)
    assert captures(executor) == [9, 9, 8, 8, 7, 7, 6, 6] and len(executor.steps) == 4
    executor.runs.clear()
    for size in (9, 8, 7, 6):
        model(size)
    assert [size for _, size, _ in executor.runs] == [8]


def test_shapes_that_were_frequent_long_ago_give_way(model, executor, monkeypatch):
    monkeypatch.setattr(shape_cache, "_HALF_LIFE", 64)
    executor.max_steps = 1
    for size in [9] * 1000 + [8] * 500:
        model(size)
    assert captures(executor) == [9, 9, 8, 8]


def test_the_plans_of_rare_shapes_are_bounded(model, monkeypatch):
    monkeypatch.setattr(shape_cache, "MAX_PLANS", 10)
    bound = model.runner.bind((DeviceArray.from_numpy(np.ones(200, "f4")),))
    for size in range(20, 120):
        model.runner.run((np.ones(size, "f4"),))
    model.calls = 100
    model.expect(bound(), np.ones(200))
    assert len(model.runner._sessions[0]._shapes._alive) == 11


@pytest.mark.parametrize("moves", [False, True])
def test_graphs_go_when_the_runtime_may_have_moved_a_buffer(model, executor, moves):
    for size in (8, 8, 8, 5, 8):
        model(size)
    executor.moves = int(moves)
    for size in (3 if moves else 9, 8, 8):
        model(size)
    assert captures(executor) == [8] * 4


FAILURES = {
    "cuGraphInstantiate": Status.CUDA_ERROR_OUT_OF_MEMORY,
    "cuStreamBeginCapture": Status.CUDA_ERROR_ILLEGAL_STATE,
    "invalidated": Status.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
    "cuGraphGetNodes": Status.CUDA_ERROR_NOT_SUPPORTED,
}


@pytest.mark.parametrize("failure", [*FAILURES, "raises", "allocates"])
def test_a_failed_capture_runs_plainly_and_is_tried_again(model, executor, driver, failure, caplog):
    driver.failing, executor.under_capture = {failure: FAILURES[failure]} if failure in FAILURES else {}, failure
    for _ in range(60):
        model(8)
    assert driver.counts["cuStreamBeginCapture"] == 3 and not driver.counts["cuGraphLaunch"]
    assert model.runner.why_not_replayed in caplog.text and caplog.text.count("WARNING") == 1
    driver.failing, executor.under_capture = {}, None
    for _ in range(60):
        model(8)
    assert model.runner.why_not_replayed is None and driver.counts["cuGraphLaunch"] > 20


def test_no_memory_for_the_second_capture_is_not_for_ever(model, executor, driver):
    bound = model.runner.bind((DeviceArray.from_numpy(np.ones(8, "f4")),))
    driver.failing["cuMemAlloc"] = Status.CUDA_ERROR_OUT_OF_MEMORY
    bound(), bound(), bound()
    assert driver.counts["cuGraphLaunch"] == 1
    driver.failing.clear()
    model.calls = 3
    for _ in range(20):
        model(8)
    assert driver.counts["cuGraphLaunch"] > 10 and model.runner.why_not_replayed is None


def test_a_graph_that_cannot_move_serves_addresses_that_recur(model, driver):
    driver.failing["cuGraphExecKernelNodeSetParams"] = Status.CUDA_ERROR_INVALID_VALUE
    for _ in range(5):
        model(8)
    bound = model.runner.bind((DeviceArray.from_numpy(np.ones(8, "f4")),))
    for _ in range(10):
        model.expect(bound(), np.ones(8))
        model.check()
    assert driver.counts["cuGraphLaunch"] == 8


def test_a_captured_upload_and_its_callback_need_the_host_no_more(driver):
    """The upload takes two kernels, and lies between two launches that use its target."""
    x, first, second = (DeviceArray.from_numpy(np.ones(200, "f4")) for _ in range(3))
    calls, pinned = DeviceArray.from_numpy(np.zeros(1, "i8")), cuda_call("cuMemHostAlloc", 800, 0)
    stand_in_cuda.at(pinned, 200, "f4")[:] = np.arange(200)
    free = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda address: ctypes.memset(address, 0xFF, 800))
    callback = SimpleNamespace(fn=ctypes.cast(free, ctypes.c_void_p).value, userData=pinned)

    def enqueue():
        driver.launch(21, x.address, calls.address, first.address, 200)
        cuda_call("cuMemcpyHtoDAsync", x.address, pinned, 800, 21)
        driver.record(21, stand_in_cuda.Node("HOST", params=callback))
        driver.launch(21, x.address, calls.address, second.address, 200)

    graph = graph_capture.capture(enqueue, 21, 0)
    assert np.isnan(stand_in_cuda.at(pinned, 200, "f4")).all()
    replay(driver, graph, 21)
    assert (first.numpy() == 2).all() and (second.numpy() == 2 * np.arange(200) + 1).all()


def test_a_run_takes_its_place_in_the_callers_own_capture(model, driver):
    x, last = (DeviceArray.from_numpy(np.ones(8, "f4"), stream=21) for _ in range(2))
    own_calls = DeviceArray.from_numpy(np.zeros(1, "i8"))
    bound = model.runner.bind((x,), stream=21)
    y = bound()
    driver.finish()
    cuda_call("cuStreamBeginCapture", 21, 0)
    driver.launch(21, x.address, own_calls.address, x.address, 8)
    bound()
    driver.launch(21, y.address, own_calls.address, last.address, 8)
    replay(driver, cuda_call("cuStreamEndCapture", 21), 21)
    assert (last.numpy() == 2 * (2 * 2 + 1) + 1).all()


def driver_calls(source):
    """The name and the number of arguments of each call that spells both out, and whether `cuda_call` makes it."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and not any(isinstance(argument, ast.Starred) for argument in node.args):
            if getattr(node.func, "id", None) == "cuda_call" and isinstance(node.args[0], ast.Constant):
                yield node.args[0].value, len(node.args) - 1, True
            elif (name := getattr(node.func, "attr", "")).startswith("cu") and name[2].isupper():
                yield name, len(node.args), False


def test_every_call_in_the_packages_fits_the_installed_bindings(driver):
    """Also those that no test reaches without a GPU."""
    files = Path(__file__).parents[2].glob("*/src/**/*.py")
    calls = {call for file in files if "cuda_" in (text := file.read_text()) for call in driver_calls(text)}
    assert len(calls) > 50
    driver.failing = dict.fromkeys(dir(stand_in_cuda.real), Status.CUDA_ERROR_UNKNOWN)
    del driver.failing["cuInit"]
    for name, count, by_cuda_call in calls:
        if by_cuda_call:
            with pytest.raises(RunError, match=f"{name} failed"):
                cuda_call(name, *range(count))
        else:
            assert stand_in_cuda.result_count(name, count)


def test_after_warming_up_nothing_is_captured_and_the_state_is_kept(model, executor, driver):
    model(3)
    model.runner.warm_up([{"n": 5}, (20,), [(50,)], np.empty(7)])
    model.runner.stop_capturing()
    executor.runs.clear()
    for size in [5, 20, 50, 7, 6] * 50:
        model(size)
    assert {run[1:] for run in executor.runs} == {(6, False)} and model.runner.why_not_replayed is None
    with pytest.raises(UsageError, match="Warm up before"):
        model.runner.warm_up([{"n": 6}])
    model(51), model(5)
    assert "stop_capturing" in model.runner.why_not_replayed and not captures(executor)


@pytest.mark.parametrize(
    ("shapes", "error", "text"),
    [
        ([{"m": 5}], UsageError, r"such as \{'n': 80\}"),
        ([{"n": 5.5}], UsageError, "cannot read"),
        ([5], UsageError, "cannot read"),
        (None, UsageError, "cannot read"),
        ([{"n": 13}], InputError, "not supported"),
        ([(5, 5)], InputError, "rank"),
        ([{"n": size} for size in range(20, 90)], UsageError, "keeps the graphs of 64"),
    ],
)
def test_warm_up_names_what_it_cannot_take(model, shapes, error, text):
    with pytest.raises(error, match=text):
        model.runner.warm_up(shapes)


def test_graphs_share_state_and_the_order_of_runs(driver, tmp_path):
    other = dataclasses.replace(handmade.manifest(), signature=SIGNATURE, method="second")
    bundle = handmade.seal(tmp_path, signature=SIGNATURE, more_graphs=(other,))
    runners = [CudaRunner(graph, stand_in_cuda.Executor(driver).open) for graph in bundle.graphs()]
    runners[1].write_state(0, 0, np.zeros(8, np.uint8))
    model, rng = Model(None), random.Random(0)
    arrays = [DeviceArray.from_numpy(np.ones(4, "f4"), stream=stream) for stream in STREAMS]
    for _ in range(60):
        model.expect(rng.choice(runners).run((rng.choice(arrays),)), np.ones(4))
    assert runners[0].read_state(0).view("i8") == 60
    runners[0].close()
    model.expect(runners[1].run((arrays[1],)), np.ones(4))
    model.check()
    runners[1].close()
    assert driver.counts["cuStreamDestroy"] == 1


def test_spare_outputs_add_up_to_little_as_sizes_grow(driver):
    for size in range(1 << 18, 1 << 22, 1 << 15):
        DeviceArray((size,), "float32")
    assert sum(block.nbytes for block in driver.memory.values()) < 2 * 4 * (1 << 22)


def test_closing_during_runs_gives_right_results_or_a_clear_error(model):
    started, x = threading.Barrier(4), np.zeros(8, "f4")

    def serve():
        seen = [model.runner.run((x,))[0]]
        started.wait()
        with pytest.raises(UsageError, match="closed"):
            while True:
                seen.append(model.runner.run((x,))[0])
        return seen

    with ThreadPoolExecutor(3) as pool:
        served = [pool.submit(serve) for _ in range(3)]
        started.wait()
        model.runner.close()
        seen = sorted(value for future in served for value in future.result())
    assert seen == list(range(len(seen)))
