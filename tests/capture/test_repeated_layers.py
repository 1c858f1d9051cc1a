"""A repeated operator is worked out once, and that changes neither a tape nor its guards."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from kl_trace._capture.fake_results import RememberingFakeMode
from kl_trace._capture.tracer import Failed, Tracer
from kl_trace._example.example import Example
from kl_trace._kernels.archs import choose_archs
from kl_trace._kernels.compiler import Compiler
from kl_trace._passes.decompose import Rehearsal
from kl_trace._sizes.declare import declare
from kl_trace._sizes.shape_env import SizeEnv
from tracing import GENERATING, as_module

POINTS = [{"rows": 6, "columns": 12}, {"rows": 1, "columns": 3}, {"rows": 2, "columns": 20}, {"rows": 6, "columns": 1}]


class Forgetful(dict):
    def get(self, key, default):
        return default


def tracer_of(model):
    example = Example(as_module(model), (torch.randn(6, 12),))
    declared = declare(example.module, example, ({0: Dim("rows"), 1: Dim("columns")},), 64)
    return Tracer(
        example, declared, Compiler(choose_archs("sm_90", example.device)), functools.partial(Rehearsal, GENERATING)
    )


def outcome(tracer, point):
    try:
        path = tracer.trace(point, {})
    except Failed as failure:
        return failure.error.cause, [str(guard.holds) for guard in failure.guards]
    return str(path.tape), path.tape.storages, [(str(guard.holds), guard.origin, guard.branch) for guard in path.guards]


def slices(x):
    return x[:, :8].exp() + x[:, :8].sin(), x[2:].flatten()


def demands(x):
    return x.topk(4).values.sum(), F.avg_pool1d(x[None], 3)


def views(x):
    return x.t().reshape(-1).view(torch.int32), x.squeeze(0).contiguous(), x[:, ::2].expand(2, -1, -1).clone()


def alike_but_for_a_type(x):
    counts = x.long()
    return counts + 1, counts + 1.0, counts.bool() + True, counts.bool() + 1, torch.var_mean(x, 0)


@pytest.mark.parametrize("model", [slices, demands, views, alike_but_for_a_type])
def test_what_earlier_traces_have_worked_out_changes_no_trace(model, monkeypatch):
    found = []
    for memory in (SizeEnv._shared_memory, lambda env: Forgetful()):
        monkeypatch.setattr(SizeEnv, "_shared_memory", memory)
        tracer = tracer_of(model)
        found.append([outcome(tracer, point) for point in POINTS])
    assert found[0] == found[1]


def test_more_layers_and_more_traces_work_out_nothing_more(monkeypatch):
    calls = []
    work_out = RememberingFakeMode._work_out
    monkeypatch.setattr(RememberingFakeMode, "_work_out", lambda *args: calls.append(args[1]) or work_out(*args))

    def count(layers, points):
        def model(x):
            for _ in range(layers):
                x = x + F.silu(x @ x.t()).softmax(-1) @ x
            return x

        calls.clear()
        tracer = tracer_of(model)
        for point in points:
            tracer.trace(point, {})
        return len(calls)

    assert 0 < count(2, POINTS[:1]) == count(12, [POINTS[0], POINTS[2]])
