"""Whatever uses a model's state takes turns, also across a read on the host."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kernel_lens as kl
from kl_core._run import staged_runner
from support import both_backends, device_of


class Accounts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("a", torch.zeros(1))
        self.register_buffer("b", torch.zeros(1))

    def move(self, x):
        self.a -= x.relu().sum()
        self.b += x[x > 0].cumsum(0)[-1:].sum()

    def total(self):
        return self.a + self.b


@pytest.fixture
def accounts(backend):
    x = torch.tensor([1.0, -1.0, 2.0], device=device_of(backend))
    methods = {"move": kl.Method((x,)), "total": kl.Method()}
    return kl.compile(Accounts().to(x.device), methods=methods, backends=[backend]), x


@both_backends
def test_no_one_sees_or_changes_the_state_between_two_stages(accounts, monkeypatch):
    model, x = accounts
    total, bound = model.methods["total"], model.methods["total"].bind(())
    others = [total, bound, lambda: sum(model.get_state().values()), lambda: model.reset_state() or total()]
    started, read = [], staged_runner._on_host

    def read_slowly(*arguments):
        started.append(pool.submit(others[len(started)]))
        with pytest.raises(TimeoutError):
            started[-1].result(timeout=0.3)
        return read(*arguments)

    model.methods["move"](x), total()
    monkeypatch.setattr(staged_runner, "_on_host", read_slowly)
    with ThreadPoolExecutor(1) as pool:
        for _ in others:
            model.methods["move"](x)
            assert float(started[-1].result()[0]) == 0
