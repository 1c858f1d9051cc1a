"""A model survives Ctrl-C at each point of a call."""

import contextlib
import itertools
import random
import signal

import numpy as np
import pytest
import torch
import triton.language as tl
from torch.export import Dim
from triton.runtime import JITFunction, interpreter

import kernel_lens as kl
from interrupting import at_each_point
from kl_core import holding_ctrl_c
from kl_trace._compat.patches import Patches
from support import ON_GPU, both_backends, device_of

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
LARGEST = 4096


class Model(torch.nn.Module):
    """It has a check, a product that cuBLAS makes, state, and a method that reads on the host."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(32.0).view(4, 8))
        self.register_buffer("square", torch.eye(8) * 2)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, index):
        self.calls += 1
        return self.table[index] @ self.square

    def staged(self, index):
        self.calls += 1
        return self.table[index[index > 0]] @ self.square


@pytest.fixture(scope="module")
def path_for():
    made = {}

    def get(backend):
        if backend not in made:
            example = (torch.ones(8, dtype=torch.int64, device=device_of(backend)),)
            method = kl.Method(example, dynamic_shapes=({0: Dim("n", min=2, max=LARGEST)},))
            methods = dict.fromkeys(["forward", "staged"], method)
            made[backend] = kl.compile(Model().to(device_of(backend)), methods=methods, backends=[backend])
        return made[backend].path

    return get


def full(size, index, backend="onnx"):
    return torch.full((size,), index, device=device_of(backend))


def assert_works(model, size, method="forward", backend="onnx", calls=3):
    expected = (2 * torch.arange(8.0, 16, device=device_of(backend))).expand(size, 8)
    before = model.get_state()["calls"]
    for _ in range(calls):
        assert torch.equal(model.methods[method](full(size, 1, backend)), expected)
    assert model.get_state()["calls"] == before + calls


def with_a_bad_index(call):
    def ignoring_the_fault():
        try:
            call()
        except kl.RunError as error:
            assert "index 9 is out of range" in error.cause

    return ignoring_the_fault


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("method", "is_bound", "earlier"),
    [*(("forward", False, n) for n in (0, 1, 2, 6)), ("forward", True, 1), ("forward", True, 2), ("staged", False, 1)],
)
def test_plain_runs_captures_and_replays(path_for, method, is_bound, earlier):
    turns, model, size, held = itertools.count(), None, 0, []

    def prepare():
        nonlocal model, size
        if (size := next(turns) % 60 + 2) == 2:  # Few enough shapes for each to be captured.
            model = kl.load(path_for("onnx"))
            assert_works(model, LARGEST, method, calls=1)
        held[:] = [full(size, 1) for _ in range(earlier)]
        for index in held:
            model.methods[method](index)
        bad = full(size, 9)
        return model.bind((bad,)) if is_bound else with_a_bad_index(lambda: model.methods[method](bad))

    def verify():
        assert_works(model, size, method)
        assert model.runner(method=method).why_not_replayed is None

    assert at_each_point(prepare, verify, step=3 if method == "staged" else 1) > 10


@both_backends
@pytest.mark.slow
def test_the_first_call(path_for, backend):
    path, model = path_for(backend), None

    def prepare():
        nonlocal model
        model = kl.load(path)
        return with_a_bad_index(lambda: model(full(5, 9, backend)))

    def verify():
        with model:
            assert_works(model, 5, backend=backend, calls=3 if backend == "onnx" else 1)

    assert at_each_point(prepare, verify, step=11) > 10


@pytest.mark.parametrize("backend", [ON_GPU])
def test_real_signals_at_random_moments(path_for, backend):
    """Sizes grow and recur, so the signals meet plain runs, growing memory, captures and replays."""
    model, rng = kl.load(path_for(backend)), random.Random(0)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for turn in range(300):
            inputs = [full(rng.randrange(2, 4 + 13 * turn), 1) for _ in range(3)]
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 3e-3))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    model(rng.choice(inputs))
                signal.getitimer(signal.ITIMER_REAL)
            assert_works(model, len(inputs[0]))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.fixture(autouse=True)
def ctrl_c_raises():
    """A process that a script starts in the background ignores SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def snapshot():
    """The attributes that the interpreter patches. The builder's grid is no patch: each launch sets it anew."""
    owners = (tl, tl.core, tl.tensor, JITFunction, interpreter.interpreter_builder)
    return [{name: value for name, value in vars(owner).items() if not name.startswith("grid_")} for owner in owners]


def test_a_signal_just_before_the_patches_are_undone_leaves_none(path_for, monkeypatch):
    model = kl.load(path_for("reference"))
    assert_works(model, 5, backend="reference", calls=1)
    before = snapshot()
    undo = Patches.__exit__

    def interrupted(patches, *error):
        signal.raise_signal(signal.SIGINT)
        return undo(patches, *error)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Patches, "__exit__", interrupted)
        model(full(5, 1, "reference"))
    assert snapshot() == before
    assert_works(model, 5, backend="reference", calls=1)


def test_a_signal_that_numpy_swallows_is_raised_all_the_same():
    class Interrupted:
        def __index__(self):
            signal.raise_signal(signal.SIGINT)
            return 1

    with pytest.raises(KeyboardInterrupt), holding_ctrl_c() as ctrl_c:
        ctrl_c.letting_through(lambda: np.empty((Interrupted(), 2)))


def test_signals_leave_none_of_the_interpreters_patches_on_triton(path_for):
    model, rng = kl.load(path_for("reference")), random.Random(0)
    assert_works(model, 5, backend="reference", calls=1)
    before = snapshot()
    previous = signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        for _ in range(60):
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 2e-2))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    model(full(5, 1, "reference"))
                signal.getitimer(signal.ITIMER_REAL)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert snapshot() == before
    assert_works(model, 5, backend="reference", calls=1)
