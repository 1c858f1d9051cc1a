"""numpy computes on a dynamic size what it computes on the plain number."""

import copy

import numpy as np
import pytest
import torch

import kernel_lens as kl
from support import check, compile_function


def truncated(x):
    sizes = np.array(x.shape)
    sizes[0] = sizes[0] * 0.5
    return sizes[0]


def changed_through_a_view(x):
    sizes = np.array(x.shape)
    view, same = sizes[:1], np.asarray(sizes)
    copies = [np.array(sizes), sizes.copy(), copy.copy(sizes), copy.deepcopy(sizes)]
    view += 2
    same[1:] = [2.5]
    for other in copies:
        other *= 3
    return sizes[0] * sizes[1] + np.sum(copies)


def added_to_a_plain_array(x):
    total = np.zeros(2, int)
    total += np.array(x.shape)
    return total[0]


def printed(x):
    print(np.array(x.shape), np.prod(x.shape))
    return 2


def by_type(value):
    kinds = (int, float, bool, np.int64, np.float64, np.bool_, np.ndarray)
    return 1 + sum(2**at for at, kind in enumerate(kinds) if isinstance(value, kind))


STAY_DYNAMIC = {
    "prod": lambda x: np.prod(x.shape),
    "mean": lambda x: np.mean(x.shape),
    "halves": lambda x: (np.array(x.shape) // 2 + [1, 2]).tolist()[0],
    "crop": lambda x: sum((np.asarray(x.shape) - np.array(x[1:].shape)) * np.array([3, 5])),
    "rounded up": lambda x: np.ceil(np.array(x.shape) / 4).sum(),
    "scalar first": lambda x: np.float64(0.5) * x.shape[0] + np.int64(3) * x.shape[0],
    "scalar last": lambda x: x.shape[0] * np.int64(3),
    "truncated": truncated,
    "views": changed_through_a_view,
    "dtype": lambda x: 2 if np.array(x.shape).dtype == np.int64 else 3,
    "type of an array": lambda x: by_type(np.array(x.shape)),
    "type of a product": lambda x: by_type(np.prod(x.shape) // 2),
    "type of a quotient": lambda x: by_type(1 / np.prod(x.shape)),
    "type of an item": lambda x: by_type(np.array(x.shape).tolist()[0]) * by_type(x.shape[0]),
    "type of a test": lambda x: by_type(np.prod(x.shape) > 0),
    "tensor of a mean": lambda x: torch.tensor([np.mean(x.shape), 1]).sum(0, keepdim=True),
    "message": printed,
}
BECOME_PLAIN = {
    "sqrt": lambda x: np.sqrt(x.shape[0]),
    "float32": lambda x: int(np.float32(0.7) * (10 * x.shape[0])),
    "no axes": lambda x: int(np.array(x.shape[0])) + float(np.asarray(x.shape[0] / 2)),
    "int8": lambda x: int((np.array(x.shape, np.int8) * 50)[0]),
    "tuples": lambda x: np.subtract(x.shape, 1).itemsize * x.shape[0],
    "comparison": lambda x: (np.array(x.shape) > 3).sum(),
    "flags": lambda x: np.sum([x.shape[0] > 2, x.shape[0] > 3]),
    "astype": lambda x: (np.array(x.shape) / 2).astype(int)[0],
    "plain array": added_to_a_plain_array,
    "tensor": lambda x: torch.tensor(np.array(x.shape) / 3)[:1],
    "key": lambda x: len(repr(np.array(x.shape) * 3)) + len(repr(np.prod(x.shape))),
    "index": lambda x: np.arange(9)[x.shape[0]] + np.array(x.shape)[x.shape[0] % 2],
}


def check_lengths(factor, longest, lengths):
    def forward(x):
        return x * factor(x)

    declared = ({0: torch.export.Dim("length", min=2, max=longest)},)
    compiled = compile_function(forward, [torch.ones(4, 3)], dynamic_shapes=declared)
    for length in lengths:
        check(compiled, forward, [torch.ones(length, 3)])


@pytest.mark.parametrize("name", STAY_DYNAMIC)
def test_common_arithmetic_keeps_a_size_dynamic(name):
    check_lengths(STAY_DYNAMIC[name], 500, (2, 4, 7, 321))


@pytest.mark.parametrize("name", BECOME_PLAIN)
def test_other_uses_get_each_length_as_a_plain_number(name):
    check_lengths(BECOME_PLAIN[name], 5, range(2, 6))


def test_values_that_the_host_reads_stay_dynamic_too():
    def forward(x, counts):
        return x[: np.prod(counts.tolist())] * 2

    x = torch.arange(200.0)
    compiled = compile_function(forward, [x, torch.tensor([3, 4], dtype=torch.uint8)])
    for counts in ([3, 4], [11, 17]):
        check(compiled, forward, [x, torch.tensor(counts, dtype=torch.uint8)])


def test_a_change_that_cannot_be_followed_is_refused():
    def forward(x):
        sizes = np.array(x.shape)
        sizes.sort()
        return x * sizes[0]

    with pytest.raises(kl.TraceError, match=r"test_numpy_sizes\.py:\d+ with ValueError"):
        compile_function(forward, [torch.ones(4, 3)], dynamic_shapes=({0: torch.export.Dim("n", max=9)},))
