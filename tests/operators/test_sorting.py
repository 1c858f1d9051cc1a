"""Stable sorts, searches and running extremes, at the lengths and types that PyTorch's own samples lack."""

import math

import pytest
import torch

from comparing import Function, dynamic_shapes
from generated import generate, randn
from support import both_backends, check, compile_function, device_of


def with_ties(*shape, dtype=torch.float32):
    """Few values, among them each that is hard to order."""
    if dtype.is_floating_point:
        values = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-7, -1.5, 2.0, torch.finfo(dtype).min]
    else:
        values = [True, False] if dtype == torch.bool else [torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0, 1, 2]
    picks = torch.randint(len(values), shape, generator=torch.Generator().manual_seed(sum(shape)))
    return torch.tensor(values, dtype=dtype)[picks]


def sorts_as_on_the_cpu(forward, inputs, backend, others=(), **options):
    """On a GPU, PyTorch puts a NaN with its sign bit set first or last, by the length of the row."""

    def on_the_cpu(x):
        return [part.to(x.device) for part in forward(x.cpu())]

    compiled = compile_function(forward, inputs, backend, optimize=True, validate=False, **options)
    for each in (inputs, *others):
        check(compiled, on_the_cpu, each, backend)


@both_backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int64, torch.uint8, torch.bool], ids=str)
@pytest.mark.slow(keep_every=5)
def test_equal_elements_keep_their_order(dtype, backend):
    def forward(x):
        return *x.sort(stable=True), x.argsort(dim=0, descending=True, stable=True), *x.cummax(1), *x.cummin(0)

    sorts_as_on_the_cpu(forward, [with_ties(5, 19, dtype=dtype)], backend)


@both_backends
def test_rows_of_any_length_are_merged_from_runs(backend):
    others = [[with_ties(1, length)] for length in (1, 128, 129, 300)]
    shapes = dynamic_shapes([{0: "batch", 1: "seq"}])
    sorts_as_on_the_cpu(lambda x: x.sort(stable=True), [with_ties(2, 9)], backend, others, dynamic_shapes=shapes)


@both_backends
@pytest.mark.slow
def test_a_running_extreme_is_carried_from_block_to_block(backend):
    rising = (randn(2, 4500, dtype=torch.float32) + torch.arange(4500) / 200).round()
    generate(lambda x: (*x.cummax(1), *(-x).cummin(1)), [rising], backend)


@both_backends
def test_searches_in_rows_of_any_length(backend):
    def forward(rows, targets):
        order = rows.argsort(stable=True)
        ordered = rows.gather(1, order)
        return (
            torch.searchsorted(ordered, targets),
            torch.searchsorted(rows, targets, side="right", sorter=order),
            torch.searchsorted(ordered[0], 0.5, out_int32=True),
        )

    def inputs(length):
        return [randn(2, length, dtype=torch.float32).round().long(), with_ties(2, 7)]

    shapes = ({1: torch.export.Dim("length", min=1, max=100)}, None)
    compiled = generate(forward, inputs(9), backend, dynamic_shapes=shapes)
    for length in (1, 2, 64):
        check(compiled, forward, inputs(length), backend)


@both_backends
@pytest.mark.slow
def test_medians_of_any_length(backend):
    def inputs(length):
        x = torch.randperm(3 * length, generator=torch.Generator().manual_seed(0)).view(3, length).float()
        x[0, 1] = math.nan
        return [x]

    def forward(x):
        return *x.median(1), *x.nanmedian(1, keepdim=True), x[1:].median(), *x[1:].kthvalue(2)

    shapes = ({1: torch.export.Dim("length", min=2, max=40)},)
    generate(forward, inputs(9), backend, others=[inputs(2), inputs(16)], dynamic_shapes=shapes)


@both_backends
def test_the_check_allows_any_position_of_a_tie_and_no_other(backend):
    def forward(x):
        return *x.kthvalue(9), *x.topk(3), *x.mode()

    def shifted(x):
        values, positions, *rest = forward(x)
        return values, positions + 1, *rest

    torch.manual_seed(0)
    tied, distinct = torch.rand(8, 6).argsort().float().repeat(1, 4), torch.rand(8, 24).argsort().float()
    tied, distinct = ((x.to(device_of(backend)),) for x in (tied, distinct))
    compiled = compile_function(forward, tied, backend)
    assert compiled.verify(Function(forward), tied).ok
    assert not compiled.verify(Function(shifted), distinct, check=False).ok
