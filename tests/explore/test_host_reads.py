"""Sizes and branches that depend on the data. Each model is called on values that its example did not have."""

import collections
import contextlib
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import kernel_lens as kl
from comparing import Function, assert_matches
from kernels import scaled
from kl_trace._capture import host_reads
from kl_trace._explore import stages
from support import both_backends, check, compile_function, device_of

HERE = r"test_host_reads\.py:\d+"
ROWS = {0: torch.export.Dim("rows", min=1, max=64)}


def values(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def variety(*shape):
    """Some, none, all and one of the elements are positive."""
    x = values(*shape, seed=1)
    one = -x.abs()
    one.view(-1)[0] = 1
    return [x, -x.abs(), x.abs(), one]


def graphs(compiled):
    return len(compiled.graphs)


@both_backends
def test_a_result_is_cut_to_its_length(backend):
    def detect(boxes, scores, double=scaled):
        keep = double(scores) > 0
        return {"boxes": boxes[keep], "scores": scores[keep], "places": keep.nonzero()}

    compiled = compile_function(detect, [values(9, 4), values(9)], backend, dynamic_shapes=(ROWS, ROWS))
    assert graphs(compiled) == 2
    for scores in (*variety(9), values(1), values(37)):
        check(compiled, lambda *a: detect(*a, lambda x: x * 2), [values(len(scores), 4), scores], backend)


@both_backends
def test_a_kernel_gets_a_size_and_a_number_that_were_read(backend):
    def forward(x, times=scaled):
        chosen = x[x > 0]
        return times(chosen, 1.0 * len(chosen)), times(x, 3.0)[: int((x < 0).sum().item())]

    compiled = compile_function(forward, [values(20)], backend)
    assert [kernel.number for kernel in compiled.kernels] == [0, 1]
    for x in variety(20):
        check(compiled, lambda x: forward(x, torch.mul), [x], backend)
    assert "len" not in globals() and "int" not in globals()


@both_backends
def test_each_branch_has_a_graph_and_they_share_state(backend):
    class Gate(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.nn.Buffer(torch.zeros(6))

        def forward(self, x):
            self.total += 1
            y = x.sin()
            if x.sum() > 0:
                self.total += y
                x.mul_(2)
                y += 1
            return torch.cond(y[0] > 0, lambda t: t + self.total, lambda t: -t, (y,))

    module, twin = (Gate().to(device_of(backend)) for _ in range(2))
    compiled = kl.compile(module, (values(6).to(device_of(backend)),), backends=backend)
    assert graphs(compiled) == 7
    for x in (*variety(6), torch.tensor([-2.0, 9, 0, 0, 0, 0])):
        check(compiled, twin, [x], backend)
    assert_matches(torch.as_tensor(compiled.get_state()["total"]), twin.total.cpu())
    assert compiled.verify(module).ok


@pytest.mark.slow
def test_a_cache_by_identity_is_no_state():
    recent = collections.deque(maxlen=2)
    weights = values(4)

    def forward(x):
        low, high = (x * weights > 0).view(2, 2).sum(1).tolist()
        recent.append((x, {id(x): x._version}))
        return x[low : high + 2] * 2

    compiled = compile_function(forward, [values(4)])
    for x in variety(4):
        check(compiled, forward, [x])


def test_a_position_in_the_state_may_be_read():
    class Ring(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.rows, self.at = torch.nn.Buffer(torch.zeros(3, 2)), torch.nn.Buffer(torch.zeros((), dtype=torch.uint8))

        def forward(self, x):
            self.rows[self.at.item()] = x
            self.at.add_(1).remainder_(3)
            return self.rows * 1

    compiled, twin = kl.compile(Ring(), (values(2),), backends="reference"), Ring()
    for seed in range(4):
        check(compiled, twin, [values(2, seed=seed)])


def masked_assignments(x, y):
    out, rows = x.clone(), x[:, 0] > 0
    out[rows] = (y[rows] * 2 + x[x[:, 0] > 0]).tanh()
    out[~rows] += y[0]
    out[:, x[0] > 0] = y[1, 1]
    return out, x[x > 0].sum(), y[rows].square().mean()


@both_backends
@pytest.mark.slow
def test_a_selection_that_sizes_no_result_stays_on_the_gpu(backend):
    compiled = compile_function(masked_assignments, [values(5, 3)] * 2, backend, dynamic_shapes=(ROWS, ROWS))
    assert graphs(compiled) == 1
    for x in (*variety(5, 3), values(11, 3)):
        check(compiled, masked_assignments, [x, values(*x.shape, seed=2)], backend)


def changed_between(x):
    """A twin must not outlive a change to the mask, the source or the selection."""
    mask, source, out = x > 0, x.clone(), torch.zeros_like(x)
    first, second = source[mask], source[mask]
    source += 5
    out[mask] = first
    second[:1] = 7
    mask.copy_(mask.roll(1))
    out[mask] += second
    return out, second.sum()


def integers(x):
    return (x * 2).long()


def signed(x):
    low, high = integers(x[:2]).tolist()
    return x * integers(x)[2].item() + low - high


OPERATORS = {
    "changed_between": changed_between,
    "nonzero": lambda x: (x.view(2, 4).relu().nonzero(), *torch.where(x > 0)),
    "mask_of_columns": lambda x: x.view(2, 4)[:, x[:4] > 0].t() @ x[:2] + x.masked_select(x > 0).sum(),
    "sorted_selection": lambda x: x[x > 0].sort(stable=True).values.cumsum(0),
    "repeat_interleave": lambda x: x.repeat_interleave(integers(x).relu()),
    "unique": lambda x: (*integers(x).unique(True, True, True), *x.sign().unique_consecutive(True, True)),
    "bincount": lambda x: (integers(x).abs().bincount(x, 3), F.one_hot(integers(x).abs())),
    "signed": signed,
    "float": lambda x: x / x.max().item() + float(x[1] * 1e-42) * 1e42,
    "flags": lambda x: (x * ((x > 0).sum().item() > 1), x * ((x[0] > 0).item() is True)),
    "beta": lambda x: torch.addmm(x[:1] / 0, x[None], x[:, None], beta=(x > 0).sum().item()),
    "tensor_as_index": lambda x: (x[x.argmax()] * 1, x[: x.argmin()] * 1),
}


@both_backends
@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.slow(keep_every=6)
def test_operators(name, backend):
    compiled = compile_function(OPERATORS[name], [values(8)], backend)
    for x in variety(8):
        check(compiled, OPERATORS[name], [x], backend)


def test_a_failed_assert_and_a_value_past_its_bound_are_errors(tmp_path):
    def forward(x, count):
        assert (x < 10).all()
        n = count.item()
        torch._check(0 <= n <= 2, lambda: f"{n} steps")
        for _ in range(n):
            x = x * x
        return x

    compiled = compile_function(forward, [values(4), torch.tensor(1)])
    loaded = kl.load(compiled.export(tmp_path / "bundle"))
    for count in range(3):
        assert_matches(
            torch.from_numpy(loaded(np.full(4, 3, np.float32), np.array(count))), torch.full((4,), 3.0**2**count)
        )
    for x, count in ((values(4) + 20, 1), (values(4), 3), (values(4), -1), (values(4), 2**40)):
        with pytest.raises(kl.InputError, match=f"no graph for what it read.*{HERE}"):
            loaded(x, torch.tensor(count))
    with pytest.raises(kl.UsageError, match=f"cannot be bound.*{HERE}"):
        loaded.bind((values(4), torch.tensor(1)))


def test_a_float_that_is_not_finite_is_an_error():
    compiled = compile_function(lambda x: x * x[0].item(), [values(2)])
    with pytest.raises(kl.InputError, match="must be finite"):
        compiled(torch.tensor([math.inf, 1]))


def halve_until_small(x):
    while x.abs().max() > 1:
        x = x / 2
    return x


@pytest.mark.slow
def test_a_loop_on_the_data_serves_as_many_steps_as_it_has_graphs_for(monkeypatch, caplog):
    monkeypatch.setattr(stages, "MAX_OTHER_STAGES", 3)
    compiled = compile_function(halve_until_small, [torch.tensor([1.5])])
    assert "branches on its data too often" in caplog.text
    for number in (0.5, 1.5, 3.0):
        check(compiled, halve_until_small, [torch.tensor([number])])
    with pytest.raises(kl.InputError, match=HERE):
        compiled(torch.tensor([1e6]))
    monkeypatch.setattr(host_reads, "MAX_SIZES", 3)
    with pytest.raises(kl.TraceError, match=f"{HERE}.*more than 3 "):
        compile_function(halve_until_small, [torch.tensor([1e6])])


def test_a_model_cannot_catch_the_end_of_a_stage():
    def forward(x):
        try:
            return x + 1 if x.sum() > 0 else x - 1
        except BaseException:
            return x * 0

    compiled = compile_function(forward, [values(3)])
    for x in variety(3):
        check(compiled, forward, [x])


def test_verify_sees_a_difference_after_a_read():
    compiled = compile_function(lambda x: x[x > 0] * 2, [values(8)])
    assert not compiled.verify(Function(lambda x: x[x > 0] * 3), check=False).ok


REFUSED = {
    "loop": (lambda x: sum(row for row in x[x > 0]) + x, "plain Python number"),
    "key": (lambda x: x + {(x > 0).sum().item(): 1}.get(1, 0), "hashes a value"),
    "long list": (lambda x: x * x.repeat(3).tolist()[0], "more than 32 "),
    "text": (lambda x: x + {"3": 1}.get(f"{(x > 0).sum().item()}", 0), "makes text of a value"),
    "float64": (lambda x: x * x.double().sum().item(), "float64"),
    "numpy": (lambda x: x * x.numpy().sum(), "depends on the data"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_the_line(name):
    function, cause = REFUSED[name]
    with pytest.raises(kl.TraceError, match=f"{HERE}.*{cause}"):
        compile_function(function, [values(16)])


@pytest.mark.parametrize(
    "factor", [lambda x: x.max().item(), lambda x: 2 if x.max() > 2 else 3, lambda x: len(x.nonzero())]
)
def test_the_model_cannot_catch_the_end_of_a_stage(factor):
    def forward(x):
        with contextlib.suppress(BaseException):
            return x * factor(x)
        return x + 1

    compiled = compile_function(forward, [torch.ones(3)])
    for x in (torch.ones(3), torch.tensor([0.0, 5, 2])):
        check(compiled, forward, [x])
