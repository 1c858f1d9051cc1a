"""Sizes that vary apart and meet in an operator: a graph takes only those that eager takes."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import kernel_lens as kl
from comparing import assert_matches
from support import both_backends, check, compile_function, device_of
from tracing import write


def assign(x, index, values):
    x = x.clone()
    x[index] = values
    return x


# Each has the shapes of its inputs. A list stands for indices, which are all 0.
CALLS = {
    "index_put": (assign, (3, 3), [3], (3, 3)),
    "two indices": (lambda x, i, j, values: assign(x, (i, j), values), (3, 3), [3], [3], (3,)),
    "accumulate": (lambda x, i, values: x.index_put((i,), values, accumulate=True), (3,), [3], (3,)),
    "index_add": (lambda x, i, source: x.index_add(0, i, source), (3, 3), [3], (3, 3)),
    "index_copy": (lambda x, i, source: x.index_copy(1, i, source), (3, 3), [3], (3, 3)),
    "index_reduce": (lambda x, i, source: x.index_reduce(0, i, source, "amax"), (3, 3), [3], (3, 3)),
    "put": (lambda x, i, source: x.put(i, source), (3,), [3], (3,)),
    "scatter": (lambda x, i, source: x.scatter_add(0, i, source), (3, 3), [3, 3], (3, 3)),
    "gather": (lambda x: x.gather(0, torch.zeros(2, 2, dtype=torch.int64)), (3, 3)),
    "select": (lambda x: x[:-1].select(0, 1) + 1, (3, 3)),
    "select_scatter": (lambda x, row: x.select_scatter(row, 0, 2), (3, 3), (3,)),
    "slice_scatter": (lambda x, rows: x.slice_scatter(rows, 0, 1), (3, 3), (2, 3)),
    "searchsorted": (torch.searchsorted, (3, 3), (3, 3)),
    "copy_": (lambda x, y: x.clone().copy_(y), (3, 3), (3, 3)),
    "masked_fill": (lambda x, y: x.masked_fill(y > 0, 1), (3, 3), (3, 3)),
    "batches": (torch.matmul, (3, 2, 2), (3, 2, 2)),
    "mask": (lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask), (3, 3, 2), (3, 3, 3)),
    "cross_entropy": (F.cross_entropy, (3, 2, 3, 3), [3, 3, 3]),
    "kthvalue": (lambda x: x.kthvalue(2).values, (3,)),
    "topk": (lambda x: x.topk(2).values, (3,)),
    "reflect": (lambda x: F.pad(x, (1, 1), "reflect"), (3, 3)),
    "instance_norm": (F.instance_norm, (2, 2, 3)),
}


def made(shapes, kinds):
    pairs = zip(shapes, kinds, strict=True)
    return [torch.zeros(shape, dtype=torch.int64) if type(kind) is list else torch.ones(shape) for shape, kind in pairs]


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", CALLS)
def test_no_size_that_eager_rejects_lies_in_the_range(name, tmp_path):
    function, *example = CALLS[name]
    axes = [{axis: f"n{at}{axis}" for axis, size in enumerate(shape) if size == 3} for at, shape in enumerate(example)]
    dims = tuple({axis: torch.export.Dim(symbol, max=3) for axis, symbol in each.items()} for each in axes)
    signature = write(function, made(example, example), tmp_path, (dims,)).signature
    names, rejected = list(signature.example), 0
    for values in itertools.product((1, 2, 3), repeat=len(names)):
        sizes = dict(zip(names, values, strict=True))
        shapes = [[dim.integer(sizes) for dim in info.shape] for info in signature.inputs]
        try:
            result = function(*made(shapes, example))
        except (RuntimeError, IndexError, ValueError):
            rejected += 1
            assert signature.domain.violation(sizes) is not None, sizes
        else:
            is_taken = signature.domain.violation(sizes) is None
            assert not is_taken or [dim.integer(sizes) for dim in signature.results[0].shape] == list(result.shape)
    assert rejected and signature.domain.violation(signature.example) is None


@both_backends
@pytest.mark.parametrize("optimize", [False, True])
def test_values_that_vary_apart_from_their_indices_must_match_them(backend, optimize):
    device = device_of(backend)
    x, index, values = torch.zeros(8, device=device), torch.arange(4, device=device), torch.randn(4, device=device)
    shapes = (None, {0: torch.export.Dim("n", max=8)}, {0: torch.export.Dim("m", max=8)})
    compiled = compile_function(assign, [x, index[:3], values[:3]], backend, dynamic_shapes=shapes, optimize=optimize)
    for count in (1, 4):
        check(compiled, assign, [x, index[:count], values[:count]], backend)
    for count in (1, 2, 4):
        with pytest.raises(kl.InputError, match=r"test_size_relations\.py:\d+ needs"):
            compiled(x, index[:3], values[:count])


@both_backends
def test_one_value_is_broadcast_if_the_example_has_one(backend):
    device = device_of(backend)
    x, index, values = torch.zeros(8, device=device), torch.arange(4, device=device), torch.randn(4, device=device)
    shapes = (None, {0: torch.export.Dim("n", max=8)}, {0: torch.export.Dim("m", max=8)})
    compiled = compile_function(assign, [x, index[:3], values[:1]], backend, dynamic_shapes=shapes, optimize=True)
    assert_matches(compiled(x, index, values[:1]), assign(x, index, values[:1]))


def test_unbind_drops_a_dynamic_axis():
    def forward(x):
        return x.unbind(1)[1] * 2

    compiled = compile_function(forward, [torch.randn(3, 2)], dynamic_shapes=True)
    check(compiled, forward, [torch.randn(5, 2)])
