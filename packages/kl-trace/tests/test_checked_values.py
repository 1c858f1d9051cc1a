"""On a GPU, each bad value here would end the CUDA context. So the check must raise before the operator starts."""

import pytest
import torch
import torch.nn.functional as F
from torch import tensor

from kl_trace._capture.checked_values import CheckedValues

TABLE = torch.arange(12.0).view(3, 4)
HALVES = torch.ones(16, 16, dtype=torch.bfloat16)
NAN, INF = float("nan"), float("inf")


def grouped(ends):
    return torch._grouped_mm(HALVES[:8], HALVES.expand(2, 16, 16), offs=ends.int())


# A call, a value at the edge of what PyTorch accepts, and values past it.
CASES = {
    "index_select": (lambda at: TABLE.index_select(0, at), [0, 2], [[3], [-1]]),
    "max_norm": (lambda at: torch.embedding_renorm_(TABLE.clone(), at, 1.0, 2.0), [-3, 2], [[3], [-4]]),
    "max_unpool1d": (lambda at: F.max_unpool1d(TABLE[None, :1, :2], at[None, None], 2), [0, 3], [[0, 4], [-1, 3]]),
    "max_unpool3d": (lambda at: F.max_unpool3d(TABLE[None, None, :1, :1], at[None, None, None], 2), [7], [[8]]),
    "multi_margin_loss": (lambda at: F.multi_margin_loss(TABLE, at), [0, 3, 1], [[0, 4, 1], [0, -1, 1]]),
    "multilabel_margin_loss": (lambda at: F.multilabel_margin_loss(TABLE[0], at), [3, 0, -1, 0], [[4, 0, -1, 0]]),
    "masked_scatter": (lambda mask: TABLE.masked_scatter(mask, TABLE[0, :3]), [True] + [False] * 3, [[True] * 4]),
    "masked_scatter_": (
        lambda mask: TABLE.clone().masked_scatter_(mask[:, None], TABLE[0]),
        [True, False, False],
        [[True, True, False]],
    ),
    "assert": (lambda holds: torch._assert_async(holds), [1], [[0]]),
    "assert_with_text": (lambda holds: torch._assert_async(holds, "too long"), [True], [[False]]),
    "bernoulli": (torch.bernoulli, [0.0, 1.0], [[1.5], [-0.5], [NAN]]),
    "bernoulli_": (lambda chance: torch.full((2,), 7.0).bernoulli_(chance), [0.0, 1.0], [[0.0, 1.5]]),
    "bernoulli_by_a_number": (lambda x: x.bernoulli_() + x.add(3).bernoulli(0.5), [7.0], []),
    "binary_cross_entropy": (lambda p: F.binary_cross_entropy(p, torch.ones(2)), [0.0, 1.0], [[0.0, 1.5]]),
    "its_target": (lambda p: F.binary_cross_entropy(torch.ones(2), p), [0.0, 1.0], [[-0.5, 1.0]]),
    "multinomial": (
        lambda weights: torch.multinomial(weights, 1),
        [[0.0, 5.0], [1.0, 1.0]],
        [[[1.0, 1.0], [0.0, 0.0]], [-1.0, 5.0], [INF, 1.0], [NAN, 1.0]],
    ),
    "repeat_interleave": (lambda times: TABLE.repeat_interleave(times, 0), [0, 2, 1], [[2, -1, 1]]),
    "output_size": (lambda times: TABLE.repeat_interleave(times, 0, output_size=3), [0, 2, 1], [[1, 2, 1], [0, 1, 1]]),
    "embedding_bag": (lambda starts: F.embedding_bag(tensor([0, 2]), TABLE, starts), [0, 2], [[1], [0, 3], [0, 2, 1]]),
    "grouped_mm": (grouped, [0, 8], [[0, 16], [8, 0], [-8, 8]]),
}


@pytest.mark.parametrize("name", CASES)
def test_what_pytorch_accepts_is_left_as_it_is(name):
    call, good, _ = CASES[name]
    torch.manual_seed(0)
    expected = call(tensor(good))
    torch.manual_seed(0)
    with CheckedValues():
        got = call(tensor(good))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "bad"), [(name, bad) for name, case in CASES.items() for bad in case[2]])
def test_what_pytorch_rejects_never_reaches_the_operator(name, bad):
    with CheckedValues(), pytest.raises((IndexError, ValueError), match=r"^aten\.\S+ gets "):
        CASES[name][0](tensor(bad))
