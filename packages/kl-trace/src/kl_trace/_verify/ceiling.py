"""The most that a tensor as a whole may differ from eager's, however sensitive the module is to rounding."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from kl_trace._interpreter.memory import bits_of

# The limit on `mean_error`. Normally distributed values reach it at a relative L2 error of about 19%, and zeros in
# their place score 0.45.
CEILING = 0.125
# A large tensor is judged by a sample of about this many elements.
_SAMPLE = 1 << 16
# A sample of floats should have at least this many that are not zero.
_ENOUGH = 1 << 10
# So few elements say little about a tensor as a whole.
_FEW = 8


def places_to_sample(tensor: torch.Tensor) -> torch.Tensor:
    """Evenly spaced positions in the flattened tensor.

    If nearly all of a tensor's floats are zero, as in a cache, only the others are sampled. An even sample would hold
    so few of them that it would judge the tensor by chance.
    """
    places = torch.arange(0, tensor.numel(), _step(tensor.numel()), device=tensor.device)
    if len(places) == tensor.numel() or not tensor.is_floating_point():
        return places
    bits = bits_of(tensor).flatten()
    if bits[places].count_nonzero() >= _ENOUGH or not bits.any():
        return places
    nonzero = bits.nonzero()[:, 0]
    return nonzero[:: _step(len(nonzero))]


def _step(count: int) -> int:
    """The distance between samples. It is odd, so that it does not keep to a few columns of even rows."""
    return (count // _SAMPLE) | 1


def sample_of(tensor: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """The elements at these places: floats in float64, and others as their bits."""
    bits = bits_of(tensor).flatten()[places]
    return bits.view(tensor.dtype).double() if tensor.is_floating_point() else bits


def typical(tensor: torch.Tensor) -> float:
    """The median magnitude of the nonzero elements. One huge value, such as a mask's, must not excuse the others."""
    sizes = sample_of(tensor, places_to_sample(tensor)).double().abs().nan_to_num(0, 0)
    return float(sizes[sizes > 0].median()) if sizes.any() else 0.0


def mean_error(actual: torch.Tensor, expected: torch.Tensor, floor: float) -> float:
    """The mean of the elements' relative errors, each at most 1. Where both are zero, an element does not count."""
    return _mean(_errors(actual, expected, floor), actual, expected)


def exceeds_ceiling(actual: torch.Tensor, expected: torch.Tensor, runs: Sequence[torch.Tensor], floor: float) -> bool:
    """Whether `actual` as a whole is too far from `expected`.

    `runs` have eager's values under other roundings. Where a near tie tipped the other way in one of them, `actual`
    may tip that way too. `floor` is the magnitude below which a value may be mere rounding.
    """
    if not expected.is_floating_point():
        return _integers_exceed(actual, expected, runs)
    errors = _errors(actual, expected, floor)
    if _mean(errors, actual, expected) <= CEILING:  # The ties below can only lower it.
        return False
    for run in runs:
        # An element is at a tie if some run stays near eager's value, while this run has moved to where `actual` is.
        near = (expected - run).abs() / 8
        stays = torch.stack([(expected - other).abs() < near for other in runs]).any(0)
        errors = errors.masked_fill(stays & ((actual - run).abs() < near), 0)
        if expected.numel() <= _FEW:  # So few values may all be near zero by chance, and then give no scale.
            errors = errors.masked_fill((actual - expected).abs() < (expected - run).abs() / 2, 0)
    if _mean(errors, actual, expected) > CEILING:
        return all(mean_error(actual, run, floor) > CEILING for run in runs)
    return False


def _integers_exceed(actual: torch.Tensor, expected: torch.Tensor, runs: Sequence[torch.Tensor]) -> bool:
    """Whether most of `actual` is in no eager run, and it has far less in common with `expected` than those runs do."""
    unseen = int(torch.stack([actual != run for run in (expected, *runs)]).all(0).sum())
    if unseen <= max(expected.numel() // 2, 2):
        return False
    # The far end of a top-k changes with every rounding. Then about as much must remain as it does in those runs.
    in_place = [int((values == expected).sum()) for values in (actual, *runs)]
    anywhere = [int(torch.isin(expected.long(), values.long()).sum()) for values in (actual, *runs)]
    return any(min(in_runs, default=0) > 2 * in_actual + _FEW for in_actual, *in_runs in (in_place, anywhere))


def _errors(actual: torch.Tensor, expected: torch.Tensor, floor: float) -> torch.Tensor:
    """Each element's relative error, from 0 to 1. Where eager has a NaN, it is 0."""
    scale = expected.abs() + typical(expected) + floor
    errors = ((actual - expected).abs() / scale).nan_to_num(1, 1).clamp(max=1)
    return errors.masked_fill((actual == expected) | expected.isnan(), 0)


def _mean(errors: torch.Tensor, actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The mean over the elements that say something: not a zero in both, an equal infinity, or a NaN of eager's."""
    nonzero = (actual != 0) | (expected != 0)
    same_infinity = expected.isinf() & (actual == expected)
    counted = nonzero & ~expected.isnan() & ~same_infinity
    return float(errors.sum()) / max(int(counted.sum()), 1)
