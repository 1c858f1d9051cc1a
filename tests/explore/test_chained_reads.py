"""Selections that follow one another, any of which may be empty, also in the example."""

import logging

import pytest
import torch

import kernel_lens as kl
from kernels import scaled
from support import both_backends, check, compile_function

STEPS = {
    "rows": lambda x, least: x[x[:, 0] > least],
    "elements": lambda x, least: x[x > least][:, None].expand(-1, 4),
    "masked_select": lambda x, least: x.masked_select(x > least)[:, None].expand(-1, 4),
    "nonzero": lambda x, least: x[(x > least).nonzero()[:, 0]],
    "slice": lambda x, least: x[: (x[:, 1] > least).sum()],
    "repeat": lambda x, least: x.repeat_interleave((x[:, 0] > least).long() * 2, 0),
}
CHAINS = [
    ("rows elements", 4),
    ("rows elements", 0),
    ("rows repeat", 4),
    ("repeat masked_select", 4),
    pytest.param("slice nonzero repeat", 0, marks=pytest.mark.slow),
]


def values(scale):
    return torch.randn(9, 4, generator=torch.Generator().manual_seed(9)) * scale


@both_backends
@pytest.mark.parametrize(("steps", "scale"), CHAINS)
def test_each_may_keep_none_some_or_all(steps, scale, backend, caplog):
    def chain(x, double=scaled):
        for step, least in zip(steps.split(), (0, 3, 12), strict=False):
            x = double(STEPS[step](x, least).contiguous())
        return x

    with caplog.at_level(logging.WARNING):
        compiled = compile_function(chain, [values(scale)], backend)
    assert "read" not in caplog.text.replace("test_chained_reads", "")
    for x in (values(5), *(torch.full((9, 4), value) for value in (-1.0, 1.0, 2.0, 9.0))):
        check(compiled, lambda x: chain(x, lambda y: y * 2), [x], backend)


def test_a_search_takes_a_length_with_no_bound_up_to_its_limit():
    def search(x, count):
        rows = x.new_ones(1).expand(count.abs().item())
        return torch.searchsorted(rows, scaled(x), right=True)

    compiled = compile_function(search, [torch.tensor([0.0, 1.0]), torch.tensor(5)])
    assert compiled(torch.tensor([0.0, 1.0]), torch.tensor(300)).tolist() == [0, 300]
    with pytest.raises(kl.InputError, match=r"test_chained_reads\.py:\d+ needs read\d <= 536870912"):
        compiled(torch.tensor([0.0, 1.0]), torch.tensor(2**29 + 1))


def test_a_value_made_from_unwritten_memory_is_refused():
    with pytest.raises(kl.TraceError, match="reads a tensor that nothing has written"):
        compile_function(lambda x: scaled(x, x.new_empty(3).sum().item()), [values(1)])
