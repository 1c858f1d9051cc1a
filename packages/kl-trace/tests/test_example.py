"""Which of the example's constants a call may leave out."""

import functools

import pytest
import torch

from kl_trace._example.entry import entry_of
from kl_trace._example.example import Example


def scaled(x, factor=1, shift=0.0, **options):
    return x * factor + shift


@functools.wraps(scaled)
def doubled(x, factor=2):
    return scaled(x, factor)


@pytest.mark.parametrize(
    ("function", "given", "needed"),
    [
        (scaled, {"factor": 1, "shift": 0.0}, ()),
        (scaled, {"factor": 1.0, "shift": -0.0}, ("factor", "shift")),
        (scaled, {"mode": None}, ("mode",)),
        (doubled, {"factor": 1}, ("factor",)),
        (doubled, {"factor": 2}, ()),
    ],
)
def test_a_constant_is_needed_unless_it_is_known_to_be_the_default(function, given, needed):
    assert Example(entry_of(function), torch.ones(2), given).parameters.overridden == needed
