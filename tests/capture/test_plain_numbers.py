"""A dynamic size, or a value that the host reads, acts as the plain number that it is in eager."""

import functools
import operator

import numpy as np
import pytest
import torch

from support import check, compile_function


@functools.singledispatch
def by_type(value):
    return 1


by_type.register(int, lambda value: value + 2)


def by_pattern(flag):
    match flag:
        case True:
            return 2
        case False:
            return 3
    return 4


FACTORS = {
    "is True": lambda x: 2 if (x.shape[0] > 3) is True else 3,
    "is not False": lambda x: 2 if (x.shape[0] > 3) is not False else 3,
    "a value that is read": lambda x: 2 if (x.sum() > 3.5).item() is True else 3,
    "two sizes": lambda x: 2 if x.shape[0] is x[:3].shape[0] else 3,
    "operator": lambda x: 2 if operator.is_not(x.shape[0], 4) else 3,
    "pattern": lambda x: by_pattern(x.shape[0] > 3),
    "isscalar": lambda x: 2 if np.isscalar(x.shape[0]) else 3,
    "singledispatch": lambda x: by_type(x.shape[0]),
    "divmod": lambda x: operator.sub(*divmod(x.shape[0], 3)),
}


@pytest.mark.parametrize("name", FACTORS)
def test_each_length_gets_eagers_answer(name):
    def forward(x):
        return x * FACTORS[name](x)

    lengths = ({0: torch.export.Dim("length", min=2, max=5)},)
    compiled = compile_function(forward, [torch.ones(3)], dynamic_shapes=lengths)
    for length in range(2, 6):
        check(compiled, forward, [torch.ones(length)])
