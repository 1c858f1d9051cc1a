"""Sorts, searches and running extremes, at the lengths and types that PyTorch's own samples lack."""

import math

import pytest
import torch

from comparing import Function
from generated import force, generate, narrow_below, randn
from kl_trace._generate.templates.base import TileConfig
from kl_trace._generate.templates.sort import Sort
from kl_trace._operators import sorted_rows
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


@pytest.fixture
def short_runs(monkeypatch):
    """Rows of a few hundred elements are merged and filtered as long ones are."""
    for name, limit in {"_ONE_RUN": 64, "_RUN": 64, "_FILTERED": 32, "_SPARSE": 4}.items():
        monkeypatch.setattr(sorted_rows, name, limit)


def top_is_the_start_of_a_stable_sort(count, inputs, backend, others=(), dim=-1, largest=True, **options):
    def expected(x):
        ordered = x.cpu().sort(dim=dim, descending=largest, stable=True)
        return [part.narrow(dim, 0, count(x)).to(x.device) for part in ordered]

    def forward(x):
        return tuple(x.topk(count(x), dim, largest))

    compiled = compile_function(forward, inputs, backend, optimize=True, validate=False, **options)
    for each in (inputs, *others):
        check(compiled, expected, each, backend)
    return compiled


@both_backends
def test_rows_of_any_length_are_merged_from_runs(backend, short_runs):
    others = [[with_ties(1, length)] for length in (1, 64, 65, 200)]
    shapes = ({0: torch.export.Dim("batch", min=1, max=4), 1: torch.export.Dim("length", min=1, max=200)},)
    sorts_as_on_the_cpu(lambda x: x.sort(stable=True), [with_ties(2, 9)], backend, others, dynamic_shapes=shapes)


@both_backends
@pytest.mark.parametrize("dtype", [torch.int64, torch.float16], ids=str)
def test_a_merge_keeps_ties_in_order(dtype, backend, short_runs):
    sorts_as_on_the_cpu(
        lambda x: x.sort(dim=0, descending=True, stable=True), [with_ties(150, 2, dtype=dtype)], backend
    )


@both_backends
def test_a_run_that_spans_warps_is_sorted_in_one_launch(backend):
    generate(lambda x: x.sort(), [torch.randperm(700).float()[None]], backend, kernels=1, validate=False)


@both_backends
def test_a_tile_of_several_rows_and_warps(backend, monkeypatch):
    force(monkeypatch, Sort, TileConfig(2, (4, 512)))
    sorts_as_on_the_cpu(lambda x: x.sort(dim=0, stable=True), [with_ties(300, 3)], backend)


@both_backends
def test_a_sort_with_wide_integers(backend, short_runs, monkeypatch):
    narrow_below(monkeypatch, 100)
    sorts_as_on_the_cpu(lambda x: x.sort(stable=True), [with_ties(2, 90)], backend)


@both_backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64], ids=str)
def test_the_top_of_short_rows_is_one_launch(dtype, backend):
    compiled = top_is_the_start_of_a_stable_sort(lambda x: 3, [with_ties(5, 60, dtype=dtype)], backend)
    assert len(compiled.generated_kernels) == 1


@both_backends
@pytest.mark.parametrize(("dtype", "count", "dim"), [(torch.float32, 3, 1), (torch.int64, 20, 0)], ids=str)
@pytest.mark.slow(keep_every=2)
def test_the_top_of_long_rows_is_filtered(dtype, count, dim, backend, short_runs):
    tied = with_ties(2, 403, dtype=dtype).movedim(1, dim).contiguous()
    rising = torch.arange(806).view(tied.shape).to(dtype)
    others = [[rising], [-rising], [(randn(*tied.shape) * 100).to(dtype)]]
    top_is_the_start_of_a_stable_sort(lambda x: count, [tied], backend, others, dim=dim, largest=bool(dim))


@both_backends
@pytest.mark.slow
@pytest.mark.parametrize("count", [lambda x: 5, lambda x: x.shape[0]], ids=["fixed", "dynamic"])
def test_a_filtered_row_may_have_fewer_chunks_than_are_wanted(count, backend, short_runs):
    shapes = ({0: torch.export.Dim("batch", min=2, max=5), 1: torch.export.Dim("length", min=5, max=200)},)
    others = [[with_ties(5, 5)], [with_ties(2, 17)], [randn(3, 200, dtype=torch.float32)]]
    top_is_the_start_of_a_stable_sort(count, [with_ties(2, 90)], backend, others, dynamic_shapes=shapes)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "dim", "dtype", "count"),
    [
        ((999, 4096), 1, torch.float32, 4096),
        ((1000, 333), 0, torch.float16, 1000),
        ((3, 25201), 1, torch.float32, 25201),
        ((20001,), 0, torch.int64, 20001),
        ((4, 50257), 1, torch.bfloat16, 50),
        ((2, 1000000), 1, torch.float32, 1000),
    ],
    ids=str,
)
def test_large_sorts(shape, dim, dtype, count):
    x = (randn(*shape, dtype=torch.float32) * 100).to(dtype)
    top_is_the_start_of_a_stable_sort(lambda x: count, [x], "onnx", dim=dim)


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
