"""The comparisons that most tests rest on find what they should."""

import pytest
import torch

from arrays import compare
from comparing import assert_matches


def assert_arrays_match(found, expected):
    compare(found.numpy(), expected.numpy(), "the result")


@pytest.fixture(params=[assert_matches, assert_arrays_match], ids=["torch", "numpy"])
def check(request):
    return request.param


def test_a_large_element_hides_no_error_in_the_others(check):
    expected = torch.tensor([1e9, 1.0, 2.0, 3.0])
    with pytest.raises(AssertionError, match="1 of 4 differ"):
        check(torch.tensor([1e9, 1.0, 2.01, 3.0]), expected)


def test_a_large_element_hides_no_error_in_the_only_other_one(check):
    with pytest.raises(AssertionError, match="1 of 2 differ"):
        check(torch.tensor([1e9, 1.01]), torch.tensor([1e9, 1.0]))


def test_each_element_may_be_rounded_and_a_sum_may_cancel(check):
    expected = torch.tensor([1e9, 1.0, 2.0, 0.0, torch.nan, -torch.inf])
    check(expected * (1 + 1e-6) + 1e-6, expected)


@pytest.mark.parametrize("found", [torch.nan, torch.inf, -torch.inf, 0.0])
@pytest.mark.parametrize("wanted", [torch.nan, torch.inf, 1.0])
def test_values_that_are_not_finite_match_only_themselves(found, wanted, check):
    pair = torch.tensor([found, 1.0]), torch.tensor([wanted, 1.0])
    if str(found) == str(wanted):
        check(*pair)
    else:
        with pytest.raises(AssertionError):
            check(*pair)
