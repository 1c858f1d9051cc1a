"""The check that rows are independent, and each sequence's state. NumPy functions stand in for compiled models."""

import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

import handmade
from kl_core import DTYPES, RANDOM_STATE, BackendError, Domain, Expr, InputError, LoadedModel, TensorInfo, UsageError
from kl_core.triton_server._sequences import Sequences

pytestmark = pytest.mark.usefixtures("empty_cache")

WIDTH, MAX_BATCH = 200, 7
NOISE = np.random.default_rng(0)


def export(function, folder, dtype="float32", result=None, **options):
    shape = (handmade.N, Expr.of(WIDTH))
    signature = dataclasses.replace(
        handmade.manifest().signature,
        inputs=(TensorInfo("x", "x", dtype, shape),),
        results=(TensorInfo("y", "output", result or dtype, shape),),
        states=(),
        updates=(),
        domain=Domain(handmade.DOMAIN.symbols),
    )

    def load(bundle):
        def run(inputs, kwargs, stream):
            with np.errstate(invalid="ignore"):
                y = function(inputs[0].astype("f8")).astype(DTYPES[result or dtype].numpy())
            return bundle.manifest.signature.returns.build([y])

        return SimpleNamespace(run=run, close=lambda: None)

    backend = SimpleNamespace(name="onnx", check=list, load=load)
    model = LoadedModel(handmade.publish(signature=signature, kernels=(), launches=()), backend)
    return model.export(folder / "models", "triton-server", max_batch_size=MAX_BATCH, **options)


def quantised(x):
    step = np.abs(x).max() / 2000
    return np.round(x / step) * step


def leaks(x, source, target):
    y = x.copy()
    if len(x) > max(source, target):
        y[target, 0] += x[source, 0] / 100
    return y


def numbered(x):
    return np.concatenate([np.arange(len(x))[:, None], x[:, 1:]], 1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("function", "finding"),
    [
        (lambda x: x - x.mean(0), "changes with the other rows"),
        (lambda x: x.cumsum(0), "changes with the other rows"),
        (quantised, "changes with the other rows"),
        (lambda x: leaks(x, 6, 4), "changes with the other rows"),
        (lambda x: np.log(x) + np.log(x).max(0) * np.log(x).sum(1, keepdims=True), "changes with the other rows"),
        (numbered, "changes with its place"),
        (lambda x: np.where(np.arange(WIDTH) % 9, x / len(x), -1e30), "not the same alone as in a batch of 3"),
        (lambda x: x + (len(x) > 5), "not the same alone as in a batch of 7"),
        (lambda x: x[:1], r"3 rows give 'output' the shape \(1, 200\)"),
        (lambda x: x * np.nan, "no value of 'output' is finite"),
    ],
)
def test_rows_that_depend_on_their_batch_are_refused(function, finding, dtype, tmp_path):
    with pytest.raises(UsageError, match=finding):
        export(function, tmp_path, dtype)
    assert not (tmp_path / "models").exists()


def test_integer_results_are_compared_too(tmp_path):
    with pytest.raises(UsageError, match="changes with the other rows"):
        export(lambda x: x.argsort(0), tmp_path, result="int64")
    assert export(lambda x: x.argsort(1), tmp_path, result="int64").exists()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(1, keepdims=True),
        np.log,
        lambda x: np.maximum(x - 1, 0) * (1 + len(x) * 1e-6),  # As another kernel rounds.
        lambda x: x * NOISE.normal(1, 1e-6, x.shape),  # As atomics do.
        lambda x: np.where(x > 0, x, -np.inf),
    ],
)
def test_independent_rows_pass(function, tmp_path):
    assert (export(function, tmp_path) / "sample_onnx/config.pbtxt").read_text().startswith("max_batch_size: 7")


def test_a_check_that_cannot_run_says_how_to_go_on(tmp_path):
    with pytest.raises(BackendError, match=r"must run here. No backend named 'other'(.|\n)*check_rows=False"):
        export(np.sin, tmp_path, check_rows="other")


class Counter:
    def __init__(self):
        self.state = {"count": 0, RANDOM_STATE: 0}

    def get_state(self, backend):
        return dict(self.state)

    def set_state(self, state, backend):
        self.state |= state


def call(sequences, model, key, starts=False):
    with sequences.turn(key, starts=starts, ends=False):
        model.state = {name: value + 1 for name, value in model.state.items()}
    return model.state["count"], model.state[RANDOM_STATE]


def test_sequences_have_their_own_state_and_share_random_numbers():
    model = Counter()
    sequences = Sequences(model, None, most=2, idle_s=60)
    calls = [("a", True), ("a", False), ("b", True), ("a", False), ("a", True), ("b", False)]
    assert [call(sequences, model, *one) for one in calls] == [(1, 1), (2, 2), (1, 3), (3, 4), (1, 5), (2, 6)]


def test_only_sequences_that_the_server_has_dropped_are_forgotten(monkeypatch):
    clock, model = SimpleNamespace(monotonic=lambda: 0), Counter()
    monkeypatch.setattr("kl_core.triton_server._sequences.time", clock)
    sequences = Sequences(model, None, most=2, idle_s=60)
    for key in "abc":  # The server cancelled one of them, and did not say which.
        call(sequences, model, key, starts=True)
    assert call(sequences, model, "a")[0] == 2
    clock.monotonic = lambda: 61
    assert call(sequences, model, "a")[0] == 3
    with pytest.raises(InputError, match="no state for the sequence 'b'"):
        call(sequences, model, "b")
    assert call(sequences, model, "c")[0] == 2
