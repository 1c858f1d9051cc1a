"""A failed check reaches the call that caused it and no other, against a stand-in driver."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import handmade
from kl_core import DeviceArray, IndexFaults, RunError, cuda_call
from kl_core._run import fault_words
from stand_in_cuda import Status, at
from stand_in_model import STREAMS, make_checking, replay


@pytest.fixture
def model(model, executor):
    make_checking(executor)
    return model


def filled(value, stream=0):
    return DeviceArray.from_numpy(np.full(8, value, "f4"), stream=stream)


def fail(model, call, value):
    with pytest.raises(RunError, match=f"index {value} is out of range for embedding"):
        call()
    model.calls += 1


@pytest.mark.parametrize("stream", STREAMS)
@pytest.mark.parametrize("movable", [True, False])
def test_plain_captured_and_replayed_calls_raise_their_own_fault(model, driver, stream, movable):
    driver.failing = {} if movable else {"cuGraphExecKernelNodeSetParams": Status.CUDA_ERROR_INVALID_VALUE}
    for turn in range(1, 12):
        fail(model, lambda turn=turn: model.runner.run((filled(-turn, stream),)), -turn)
        model(8, stream)
        model.check()
    assert driver.counts["cuGraphLaunch"] > 10


def test_a_replay_is_waited_for_only_as_far_as_its_check(model, driver):
    x = filled(1, 21)
    for _ in range(4):
        model.expect(model.runner.run((x,)), np.ones(8))
    assert not driver.is_idle(21)


def test_a_model_with_no_check_never_waits(model, executor, driver):
    executor.faults, x = None, filled(1)
    model.expect(model.runner.run((x,)), np.ones(8))
    driver.counts.clear()
    for _ in range(10):
        model.expect(model.runner.run((x,)), np.ones(8))
    assert not [name for name in driver.counts if "Synchronize" in name or "EventRecordNode" in name]


def test_threads_get_only_their_own_faults(model):
    def serve(value):
        x = filled(value, STREAMS[value % 3])
        try:
            model.runner.run((x,))
        except RunError as error:
            return error.cause
        return None

    values = [value if value % 4 else -value for value in range(1, 200)]
    with ThreadPoolExecutor(4) as pool:
        for value, cause in zip(values, pool.map(serve, values), strict=True):
            assert cause is None if value > 0 else f"index {value} " in cause


def test_a_bound_call_keeps_its_fault_until_it_is_asked(model, driver):
    x = filled(1)
    bound, other = model.runner.bind((x,)), model.runner.bind((filled(1),))
    for turn in range(1, 6):
        for value in (-turn, 1):
            x.upload(np.full(8, value, "f4"))
            bound()
        other()
        model.calls += 3
        model(8)
        other.check()
        with pytest.raises(RunError, match=f"index -{turn} "):
            bound.check()
        bound.check()


def test_a_bound_call_neither_waits_nor_records_an_event(model, driver):
    model.runner.warm_up([{"n": 8}])
    model.runner.stop_capturing()
    bound = model.runner.bind((filled(-1),))
    driver.counts.clear()
    for _ in range(5):
        bound()
    assert driver.counts["cuGraphLaunch"] == 5
    assert not [name for name in driver.counts if "Synchronize" in name or "EventRecordNode" in name]
    model.calls += 5
    model(8)


def test_the_word_of_a_dropped_bound_call_is_lent_again_without_its_fault(model, driver, monkeypatch):
    monkeypatch.setattr(fault_words, "_WORDS_IN_A_BLOCK", 2)
    bad, good = filled(-1), filled(1)
    for _ in range(6):
        model.runner.bind((bad,))()
        bound = model.runner.bind((good,))
        bound()
        bound.check()
        del bound
    assert driver.counts["cuMemHostAlloc"] == 2


@pytest.mark.parametrize("is_bound", [False, True])
def test_a_fault_in_the_callers_own_graph_is_kept_for_that_caller(model, driver, is_bound):
    x = filled(1, 21)
    bound = model.runner.bind((x,))
    call, ask = (bound, bound.check) if is_bound else (lambda: model.runner.run((x,)), model.runner.check_captured)
    call(), call()
    driver.finish()
    cuda_call("cuStreamBeginCapture", 21, 0)
    kept = call()
    graph = cuda_call("cuStreamEndCapture", 21)
    at(x.address, 8, "f4")[:] = -4
    replay(driver, graph, 21)
    assert (kept.numpy() == -8 + 2).all()
    model.calls = 3
    model(8)
    with pytest.raises(RunError, match="index -4 "):
        ask()
    ask()


@pytest.mark.parametrize(
    ("entry", "text"),
    [
        ("gather at a.py:3, on an axis of size n", "the index -5 is out of range for gather at a.py:3"),
        (
            "The mask at a.py:3 has {value} places, and {0} {other}.",
            "The mask at a.py:3 has -5 places, and {0} {other}.",
        ),
        ("The assertion at a.py:3 failed.", "'sample': The assertion at a.py:3 failed."),
    ],
)
def test_the_error_shows_the_manifests_entry(entry, text):
    faults = IndexFaults(dataclasses.replace(handmade.manifest(), index_checks=("first", entry)), None, None)
    faults.word.value = -5 << 16 | 2
    with pytest.raises(RunError) as raised:
        faults.raise_pending()
    assert text in raised.value.cause
