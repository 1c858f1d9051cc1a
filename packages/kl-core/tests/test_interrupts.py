"""A model survives Ctrl-C at each point of each kind of call, against a stand-in driver."""

import contextlib
import os
import signal
import threading

import numpy as np
import pytest

import stand_in_cuda
from interrupting import at_each_point
from kl_core import CudaRunner, DeviceArray, RunError
from kl_core._interrupts import uninterrupted
from stand_in_model import make_checking

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def ones(stream, value=1):
    return DeviceArray.from_numpy(np.full(8, value, "f4"), stream=stream)


def running(runner, x):
    return lambda: runner.run((x,))


def from_another_stream(runner, x):
    return lambda: runner.run((x,), stream=22)


def from_the_host(runner, x):
    values = x.numpy()
    return lambda: runner.run((values,))


def bound(runner, x):
    return runner.bind((x,))


def binding(runner, x):
    return lambda: runner.bind((x,))()


def warming(runner, x):
    return lambda: runner.warm_up([x.shape])


# By the kind of call: how it is made, and how many calls at that shape come before it.
CALLS = {
    "load": (running, None),
    "plain": (running, 0),
    "capture": (running, 1),
    "instantiate": (running, 2),
    "patch": (running, 6),
    "foreign": (from_another_stream, 6),
    "numpy": (from_the_host, 6),
    "bound capture": (bound, 1),
    "bound instantiate": (bound, 2),
    "bind": (binding, 2),
    "warm up": (warming, 0),
}


@pytest.mark.parametrize("step", [7, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("checks", [False, True])
@pytest.mark.parametrize("kind", CALLS)
def test_later_calls_are_right(model, driver, kind, checks, step):
    make_call, earlier = CALLS[kind]
    held = []

    def prepare():
        model.runner.close()
        driver.counts.clear()
        executor = stand_in_cuda.Executor(driver)
        if checks:
            make_checking(executor)
        model.runner = CudaRunner(model.runner.bundle, executor.open)
        if earlier is not None:
            model.runner.run((np.ones(9, "f4"),))
        held[:] = [ones(21) for _ in range(earlier or 0)]
        for x in held:
            model.runner.run((x,))
        call = make_call(model.runner, ones(21, -3))

        def ignoring_its_fault():
            with contextlib.suppress(RunError) if checks else contextlib.nullcontext():
                call()

        return ignoring_its_fault

    def verify():
        # A replay is on the caller's stream, which the uploads below would flush whether or not it is in order.
        seen = model.runner.read_state(0).view("i8")[0] if kind in ("patch", "foreign") else None
        # These take the memory of the interrupted call, whose run must not write it any more.
        others = [ones(stream, 5) for stream in (21, 21, 22)]
        inputs = [ones(stream) for stream in (0, 21, 22, 21, 0, 21)]
        results = [model.runner.run((x,)) for x in inputs]
        counts = [result.numpy() - 2 for result in reversed(results)][::-1]
        before = 0 if earlier is None else 1 + earlier
        assert counts[0][0] in (before, before + (kind != "warm up"))
        assert seen in (None, counts[0][0])
        assert all((count == counts[0][0] + turn).all() for turn, count in enumerate(counts))
        assert all((other.numpy() == 5).all() for other in others)
        assert driver.counts["cuGraphLaunch"] and not driver.captures

    assert at_each_point(prepare, verify, step) > 10


def test_a_signal_is_raised_once_the_work_has_ended():
    steps, handled = [], threading.Semaphore(0)

    def handle(*_):
        handled.release()
        raise KeyboardInterrupt

    def work():
        for _ in range(2):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while not handled.acquire(timeout=0.5):  # It came just before the main thread blocked.
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            steps.append("step")

    previous = signal.signal(signal.SIGINT, handle)
    try:
        with pytest.raises(KeyboardInterrupt):
            uninterrupted(work)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert steps == ["step", "step"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_gets_a_worker_of_its_own():
    uninterrupted(lambda: None)
    if (child := os.fork()) == 0:
        signal.alarm(60)
        uninterrupted(lambda: os._exit(7))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
