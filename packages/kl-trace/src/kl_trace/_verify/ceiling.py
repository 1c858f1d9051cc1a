"""The most that a tensor as a whole may differ from eager's, however sensitive the module is to rounding."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from kl_trace._eager.memory import bits_of

# In `mean_error`. Normal values reach it at a relative L2 error of about 19%, and zeros in their place score 0.45.
CEILING = 0.125
_SAMPLE, _ENOUGH = 1 << 16, 1 << 10
_FEW = 8


def places_to_sample(tensor: torch.Tensor) -> torch.Tensor:
    """Evenly spaced places in the flattened tensor.

    In floats that are nearly all zero, as a cache is, they are places of the others. A sample of all would hold so
    few of those that it would judge the tensor by chance.
    """
    places = torch.arange(0, tensor.numel(), _step(tensor.numel()), device=tensor.device)
    if len(places) == tensor.numel() or not tensor.is_floating_point():
        return places
    bits = bits_of(tensor).flatten()
    if bits[places].count_nonzero() >= _ENOUGH or not bits.any():
        return places
    others = bits.nonzero()[:, 0]
    return others[:: _step(len(others))]


def _step(count: int) -> int:
    return count // _SAMPLE | 1


def sample_of(tensor: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """The elements at these places: floats in float64, and others as their bits."""
    bits = bits_of(tensor).flatten()[places]
    return bits.view(tensor.dtype).double() if tensor.is_floating_point() else bits


def typical(tensor: torch.Tensor) -> float:
    """The median magnitude but for zeros. One huge value, such as a mask's, must not excuse the others."""
    sizes = sample_of(tensor, places_to_sample(tensor)).double().abs().nan_to_num(0, 0)
    return float(sizes[sizes > 0].median()) if sizes.any() else 0.0


def mean_error(actual: torch.Tensor, expected: torch.Tensor, floor: float) -> float:
    """The mean of the elements' relative errors, each at most 1. Where both are zero, an element does not count."""
    return _mean(_errors(actual, expected, floor), actual, expected)


def exceeds_ceiling(actual: torch.Tensor, expected: torch.Tensor, runs: Sequence[torch.Tensor], floor: float) -> bool:
    """Whether `actual` as a whole is too far from `expected`.

    `runs` have eager's values under other roundings. An element may take the side of a near tie that one took.
    """
    if not expected.is_floating_point():
        return _integers_exceed(actual, expected, runs)
    errors = _errors(actual, expected, floor)
    for run in runs:
        # A tie has two sides: some run stays by eager's value, and this one goes where `actual` is.
        near = (expected - run).abs() / 8
        stays = torch.stack([(expected - other).abs() < near for other in runs]).any(0)
        errors = errors.masked_fill(stays & ((actual - run).abs() < near), 0)
        if expected.numel() <= _FEW:  # So few values may all be near zero by chance, and then give no scale.
            errors = errors.masked_fill((actual - expected).abs() < (expected - run).abs() / 2, 0)
    return _mean(errors, actual, expected) > CEILING and all(mean_error(actual, run, floor) > CEILING for run in runs)


def _integers_exceed(actual: torch.Tensor, expected: torch.Tensor, runs: Sequence[torch.Tensor]) -> bool:
    unseen = int(torch.stack([actual != run for run in (expected, *runs)]).all(0).sum())
    if unseen <= max(expected.numel() // 2, 2):
        return False
    # The far end of a top-k changes with every rounding. Then about as much must remain as it does in those runs.
    in_place = [int((values == expected).sum()) for values in (actual, *runs)]
    anywhere = [int(torch.isin(expected.long(), values.long()).sum()) for values in (actual, *runs)]
    return any(min(theirs, default=0) > 2 * ours + _FEW for ours, *theirs in (in_place, anywhere))


def _errors(actual: torch.Tensor, expected: torch.Tensor, floor: float) -> torch.Tensor:
    errors = ((actual - expected).abs() / (expected.abs() + typical(expected) + floor)).nan_to_num(1, 1).clamp(max=1)
    return errors.masked_fill((actual == expected) | expected.isnan(), 0)


def _mean(errors: torch.Tensor, actual: torch.Tensor, expected: torch.Tensor) -> float:
    counted = ((actual != 0) | (expected != 0)) & ~expected.isnan() & ~(expected.isinf() & (actual == expected))
    return float(errors.sum()) / max(int(counted.sum()), 1)
