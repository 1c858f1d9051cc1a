"""`verify` fails for each kind of wrong number, once the guard that normally prevents it is taken away.

Chance and the example's layout are in test_tolerance.py and tests/example/test_input_layout.py.
"""

import contextlib
import itertools
import random

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import kernel_lens as kl
from comparing import Function
from kl_trace._capture import tracer
from kl_trace._capture.shims import eager_types
from kl_trace._generate import helpers
from kl_trace._generate.ops import Op
from kl_trace._operators import places
from support import both_backends, device_of


def difference(compiled, module, *inputs):
    failed = [check for check in compiled.verify(module, inputs, check=False).checks if check.status == "differs"]
    assert failed
    return failed[0].detail


def plant(module, inputs, backend, **options):
    return kl.compile(module, inputs, backends=backend, validate=False, **options)


class Stateful(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.count, self.total = step, 0, np.ones(1)
        self.numbers, self.source = itertools.count(1), random.Random(0)

    def forward(self, x):
        return x * self.step(self)


def count_to_1000(module):
    module.count += 1
    return 2 if module.count < 1000 else 3


STEPS = {
    "count": count_to_1000,
    "numbers": lambda module: next(module.numbers),
    "total": lambda module: float(np.add(module.total, 1, out=module.total)[0]),
    "source": lambda module: module.source.random(),
}


@both_backends
@pytest.mark.parametrize("name", STEPS)
def test_frozen_python_state(name, backend, monkeypatch):
    monkeypatch.setattr(tracer.Tracer, "_require_steady", lambda *_: None)
    module, x = Stateful(STEPS[name]), torch.ones(3, device=device_of(backend))
    assert f"changes {name!r}" in difference(plant(module, x, backend), module, x)
    assert (module.count, next(module.numbers), module.total[0]) == (0, 1, 1)


@both_backends
def test_a_refusal_that_the_model_swallowed(backend, monkeypatch):
    def forward(x):
        with contextlib.suppress(Exception):
            return x / float(x.cpu().numpy().max())
        return x + 0

    monkeypatch.setattr(tracer, "raising_what_is_caught", contextlib.nullcontext)
    module, x = Function(forward), torch.full((3,), 4.0, device=device_of(backend))
    assert "it has 4 instead of 1" in difference(plant(module, x, backend), module, x)


@both_backends
def test_a_model_that_saw_the_trace(backend, monkeypatch):
    monkeypatch.setattr(eager_types, "IN_EAGER", {})
    module, x = Function(lambda x: x * 2 if type(x) is torch.Tensor else x * 3), torch.ones(3).to(device_of(backend))
    assert "it has 3 instead of 2" in difference(plant(module, x, backend), module, x)


@both_backends
def test_a_kernel_with_an_earlier_constant(backend):
    def module_with(factor):
        constant = tl.constexpr(factor)

        @triton.jit
        def times(x, out):
            tl.store(out + tl.arange(0, 4), tl.load(x + tl.arange(0, 4)) * constant)

        return Function(lambda x: (times[(1,)](x, out := torch.empty_like(x)), out)[1])

    x = torch.ones(4, device=device_of(backend))
    assert "it has 2 instead of 3" in difference(plant(module_with(2.0), x, backend), module_with(3.0), x)


@both_backends
def test_an_operator_that_overflows(backend, monkeypatch):
    naive = "def log_add_exp(a, b):\n    return libdevice.log(libdevice.exp(a) + libdevice.exp(b))\n"
    monkeypatch.setitem(helpers._HELPERS, "log_add_exp", naive)
    module, x = Function(lambda x: x.logcumsumexp(0)), torch.tensor([0.0, 1.0, 100.0], device=device_of(backend))
    assert "it has inf instead of 100" in difference(plant(module, x, backend), module, x)


@both_backends
def test_an_index_that_reads_the_wrong_row(backend, monkeypatch):
    look_up = places.look_up
    monkeypatch.setattr(places, "look_up", lambda value, *a, **k: look_up(value.apply(Op.ABS), *a, **k))
    inputs = torch.arange(5.0, device=device_of(backend)), torch.tensor([-1], device=device_of(backend))
    module = Function(lambda table, index: table[index])
    assert "it has 1 instead of 4" in difference(plant(module, inputs, backend, optimize=True), module, *inputs)
