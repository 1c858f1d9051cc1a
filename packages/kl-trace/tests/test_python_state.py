"""State in Python objects: a cache compiles, what keeps changing is refused, and both are left as found."""

import array
import collections
import contextlib
import ctypes
import datetime
import functools
import io
import itertools
import os
import random
import sys
import threading
import time
import types
from time import monotonic

import numpy as np
import pytest
import torch

from comparing import dynamic_shapes
from kernels import scaled
from kl_core import TraceError
from kl_trace._capture.tracer import Tracer
from tracing import Recording, write

UNSTEADY = "depends on the one before"


class Holder(torch.nn.Module):
    def __init__(self, step, state=None):
        super().__init__()
        self.step, self.state = step, state

    def forward(self, x):
        return self.step(self, x)


def record(module):
    return Recording(module, [torch.ones(3)])


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


def tally():
    class Tally:
        count = 0

    return Tally


def bump(owner):
    owner.count += 1
    return owner.count


def bump_first(items):
    items[0] += 1
    return int(items[0])


def grow(items):
    items.append(0)
    return len(items)


def closure():
    count = 0

    def advance():
        nonlocal count
        count += 1
        return count

    return advance


def with_default():
    return lambda items=[0]: bump_first(items)


def call(function):
    return function()


def nested(depth):
    return functools.reduce(lambda inner, _: types.SimpleNamespace(inner=inner), range(depth), [0])


def innermost(state):
    return state if isinstance(state, list) else innermost(state.inner)


def with_count(tensor):
    tensor.count = 0
    return tensor


# How to make the state, and how to advance it. No value comes near 1000 in a few calls.
STATES = {
    "attribute": (lambda: types.SimpleNamespace(count=0), bump),
    "class": (tally, bump),
    "class of an instance": (lambda: tally()(), lambda state: bump(type(state))),
    "slots": (Slotted, bump),
    "nested": (lambda: {"a": [({"b": [0]},)]}, lambda state: bump_first(state["a"][0][0]["b"])),
    "growing list": (list, grow),
    "numpy": (lambda: np.zeros(4)[::2], bump_first),
    "bytearray": (lambda: bytearray(1), bump_first),
    "array": (lambda: array.array("i", [0]), bump_first),
    "count": (itertools.count, next),
    "cycle": (lambda: itertools.cycle(range(20)), next),
    "list iterator": (lambda: iter(list(range(20))), next),
    "map": (lambda: map(abs, range(20)), next),
    "Random": (lambda: random.Random(0), lambda state: state.random()),
    "method of Random": (lambda: random.Random(0).random, call),
    "numpy Generator": (lambda: np.random.default_rng(0), lambda state: state.random()),
    "RandomState": (lambda: np.random.RandomState(0), lambda state: state.rand()),
    "closure": (closure, call),
    "default argument": (with_default, call),
    "large dict": (lambda: dict.fromkeys(range(20_000), 0), bump_first),
    "large list": (lambda: [0] * 20_000, bump_first),
    "in a large tuple": (lambda: (*range(20_000), [0]), lambda state: bump_first(state[-1])),
    "large numpy": (lambda: np.zeros(3 << 20), bump_first),
    "numpy objects": (lambda: np.array([0, None]), bump_first),
    "deep": (lambda: nested(40), lambda state: bump_first(innermost(state))),
    "ctypes": (lambda: (ctypes.c_int * 1)(), bump_first),
    "file": (lambda: io.BytesIO(bytes(range(20))), lambda state: state.read(1)[0]),
    "attribute of a tensor": (lambda: with_count(torch.zeros(1)), bump),
    "partial": (lambda: functools.partial(bump_first, [0]), call),
}


@pytest.mark.parametrize("name", STATES)
def test_state_that_matters_late_is_refused_and_put_back(name):
    make, advance = STATES[name]
    module = Holder(lambda self, x: x * 2 if advance(self.state) < 1000 else x * 3, make())
    with pytest.raises(TraceError, match=UNSTEADY):
        record(module)
    assert advance(module.state) == advance(make())


def endless():
    while True:
        yield from range(100)


def test_a_generator_is_refused():
    module = Holder(lambda self, x: x * (next(self.state) < 50), endless())
    with pytest.raises(TraceError, match=f"{UNSTEADY}, through 'state'"):
        record(module)
    assert next(module.state) == 0


def rebuilds_deep_state(self, x):
    count = innermost(self.state)[0] + 1
    self.state = nested(20)
    innermost(self.state)[0] = count
    return x * (count < 1000)


def test_deep_state_that_each_call_builds_anew_is_refused():
    with pytest.raises(TraceError, match=UNSTEADY):
        record(Holder(rebuilds_deep_state, nested(20)))


@pytest.mark.parametrize("size", [None, 4])
def test_a_counter_inside_a_functools_cache_is_refused(size):
    counter = functools.lru_cache(size)(lambda: [0])
    with pytest.raises(TraceError, match=UNSTEADY):
        Recording(lambda x: x * (bump_first(counter()) < 1000), [torch.ones(3)])


def test_a_counter_in_the_environment_is_refused_and_put_back(monkeypatch):
    def forward(x):
        os.environ["CALLS"] = str(int(os.environ["CALLS"]) + 1)
        return x * (int(os.environ["CALLS"]) < 1000)

    monkeypatch.setenv("CALLS", "0")
    with pytest.raises(TraceError, match=f"{UNSTEADY}.*environ"):
        Recording(forward, [torch.ones(3)])
    assert os.environ["CALLS"] == "0"


def test_a_file_may_be_read_but_not_written_too(tmp_path):
    def count(x):
        file.write_text(str(int(file.read_text()) + 1))
        return x * (int(file.read_text()) < 1000)

    (file := tmp_path / "calls").write_text("2")
    with pytest.raises(TraceError, match="writes the file 'calls', which the model also reads"):
        Recording(count, [torch.ones(3)])
    Recording(lambda x: x * int(file.read_text()), [torch.ones(3)]).check(lambda x: x * 2, [torch.randn(3)])


CLOCKS = {
    "deadline": lambda: time.time() > 4e9,
    "minutes": lambda: divmod(time.time(), 60)[0] > 0,
    "imported": lambda: (monotonic() - 5) / 60 < 0,
    "rounded": lambda: int(time.time_ns() // 10**15),
    "hour": lambda: time.localtime().tm_hour < 12,
    "datetime": lambda: datetime.datetime.now().year,
}


@pytest.mark.parametrize("name", CLOCKS)
def test_a_model_that_decides_by_the_clock_is_refused(name):
    read = CLOCKS[name]
    with pytest.raises(TraceError, match="depends on the time"):
        Recording(lambda x: x * read(), [torch.ones(3)])
    assert monotonic is time.monotonic and type(time.time()) is float


def test_a_model_may_print_how_long_it_takes():
    def forward(x):
        start = time.perf_counter()
        result = x * 2
        print(f"{(time.perf_counter() - start) * 1000:.1f} ms")
        return result

    Recording(forward, [torch.ones(3)]).check(forward, [torch.randn(3)])


STEPS = 0


def next_step():
    global STEPS
    STEPS += 1
    return STEPS


@pytest.mark.parametrize("step", [lambda: next_step(), lambda: sys.modules[__name__].next_step()])
def test_a_global_counter_is_refused_and_put_back(step):
    with pytest.raises(TraceError, match=f"{UNSTEADY}.*STEPS"):
        Recording(lambda x: x * (step() < 1000), [torch.ones(3)])
    assert STEPS == 0


def counts_in_a_new_object(self, x):
    self.state = self.state or [0]
    return x * (bump_first(self.state) < 1000)


def counts_in_a_new_tensor(self, x):
    self.state = torch.zeros(()) if self.state is None else self.state
    return x * (self.state.add_(1).item() < 1000)


def delays(self, x):
    self.state = [*(self.state or [torch.zeros(3)] * 20), x]
    return self.state.pop(0) * 1


@pytest.mark.parametrize("step", [counts_in_a_new_object, counts_in_a_new_tensor, delays])
def test_state_that_the_first_call_creates_is_refused(step):
    module = Holder(step)
    with pytest.raises(TraceError, match=UNSTEADY):
        record(module)
    assert module.state is None


def test_state_that_no_snapshot_sees_shows_in_the_second_call():
    total = functools.cache(lambda: torch.zeros(3))
    for function in (lambda x: x * time.perf_counter(), lambda x: total().add_(x) * 1):
        with pytest.raises(TraceError, match=UNSTEADY):
            Recording(function, [torch.ones(3)])


def test_every_draw_from_the_global_generators_is_refused():
    for draw in (lambda: random.gauss(0, 1), lambda: np.random.normal()):
        with pytest.raises(TraceError, match="random number"):
            Recording(lambda x, draw=draw: x * (draw() < 1000), [torch.ones(3)])


def fills_once(self, x):
    if self.state is None:
        self.state = {"table": torch.arange(3.0), "scale": np.full(1, 2.0)}
    return x * float(self.state["scale"][0]) + self.state["table"]


def remembers_the_last(self, x):
    self.state = types.SimpleNamespace(output=x * 2, shape=x.shape, scale=float(len(x)), hook=lambda: x)
    return self.state.output


def remembers_a_few(self, x):
    self.state = self.state or collections.deque(maxlen=3)
    self.state.append(x)
    return x * 2


@pytest.mark.parametrize("step", [fills_once, remembers_the_last, remembers_a_few])
def test_state_that_settles_compiles(step):
    module = Holder(step)
    recording = record(module)
    assert module.state is None
    for _ in range(2):
        recording.check(module, [torch.randn(3)])


@pytest.mark.parametrize("fill", [lambda table: table * 2, scaled], ids=["operator", "kernel"])
def test_a_table_in_a_functools_cache_compiles(fill):
    table = functools.cache(lambda: fill(torch.arange(3.0)))
    recording = Recording(lambda x: x + table(), [torch.ones(3)])
    assert table.cache_info().currsize == 0
    recording.check(lambda x: x + torch.arange(3.0) * 2, [torch.randn(3)])


def test_only_the_example_is_traced_twice(monkeypatch, tmp_path):
    calls, forward = [], Tracer._forward
    monkeypatch.setattr(Tracer, "_forward", lambda *a: calls.append(a[1]) or forward(*a))
    shapes = dynamic_shapes([{0: "seq"}])
    write(lambda x: scaled(x, num_warps=2 if x.shape[0] < 9 else 4), [torch.ones(3)], tmp_path, shapes)
    assert list(collections.Counter(calls).values()) == [2, 1]


TICKS = 0
TABLES = {}


def test_what_another_thread_writes_meanwhile_is_kept():
    turn = threading.Barrier(2, timeout=60)

    def step(self, x):
        turn.wait()
        turn.wait()
        return x + TABLES.setdefault("ones", torch.ones(3))

    def tick():
        global TICKS
        with contextlib.suppress(threading.BrokenBarrierError):
            while True:
                turn.wait()
                TICKS += 1
                module.note = TICKS
                turn.wait()

    module, thread = Holder(step), threading.Thread(target=tick)
    thread.start()
    try:
        recording = record(module)
    finally:
        turn.abort()
        thread.join()
    assert module.note == TICKS >= 2
    assert TABLES == {}
    recording.check(lambda x: x + 1, [torch.randn(3)])
