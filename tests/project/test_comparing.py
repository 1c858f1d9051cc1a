"""The comparison that most tests rest on finds what it should."""

import pytest
import torch

from comparing import assert_matches


def test_a_large_element_hides_no_error_in_the_others():
    expected = torch.tensor([1e9, 1.0, 2.0, 3.0])
    with pytest.raises(AssertionError, match="1 of 4 differ"):
        assert_matches(torch.tensor([1e9, 1.0, 2.01, 3.0]), expected)


def test_each_element_may_be_rounded_and_a_sum_may_cancel():
    expected = torch.tensor([1e9, 1.0, 2.0, 0.0, torch.nan, -torch.inf])
    assert_matches(expected * (1 + 1e-6) + 1e-6, expected)


@pytest.mark.parametrize("found", [torch.nan, torch.inf, -torch.inf, 0.0])
@pytest.mark.parametrize("wanted", [torch.nan, torch.inf, 1.0])
def test_values_that_are_not_finite_match_only_themselves(found, wanted):
    pair = torch.tensor([found, 1.0]), torch.tensor([wanted, 1.0])
    if str(found) == str(wanted):
        assert_matches(*pair)
    else:
        with pytest.raises(AssertionError):
            assert_matches(*pair)
