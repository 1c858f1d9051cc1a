"""Decides whether values differ from eager's by more than rounding and uninitialised memory explain.

No fixed tolerance suits both a copy and forty layers of bfloat16. So a difference past a few roundings
is held against the module itself: it runs again, disturbed in ways that must not matter, and what moves
then may move as much in the bundle.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from kl_trace._verify.eager import Rejected, Values
from kl_trace._verify.modes import Disturbance

# Relative to an element's magnitude plus the tensor's typical one.
_TOLERANCES = {
    torch.float64: 1e-10,
    torch.float32: 1e-4,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
    torch.float8_e4m3fn: 0.125,
    torch.float8_e5m2: 0.25,
}
# Opposite signs push a near tie, as in an argmax, to both of its sides.
_DISTURBANCES = (
    Disturbance(math.nan, 1),
    Disturbance(100.0, 0),
    *(Disturbance(seed=seed, sign=sign) for seed in range(3) for sign in (1, -1)),
)
_SAMPLE = 1 << 16


class Expected:
    """`run` gives eager's values under a disturbance, or under none. It is called only as often as needed."""

    def __init__(self, run: Callable[[Disturbance | None], Values]) -> None:
        self._run, self.values = run, run(None)
        self._remaining = list(_DISTURBANCES)
        self._spreads: Values = {}

    def difference(self, key: Any, actual: torch.Tensor) -> str | None:
        """How `actual` differs from the value under `key`, or None if it agrees."""
        expected = self.values[key]
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return f"it is {_describe(actual)}, and eager's is {_describe(expected)}"
        actual = actual.to(expected.device)
        if torch.equal(_bits(actual), _bits(expected)):
            return None
        distance = _distance(actual, expected)
        while (wrong := _wrong(distance, expected, self._spreads.get(key))) is not None and self._remaining:
            self._disturb(self._remaining.pop(0))
        if wrong is None:
            return None
        worst = int(torch.where(wrong, distance, -1).argmax())
        index = [int(at) for at in np.unravel_index(worst, expected.shape)]
        ours, theirs = (_wide(tensor).reshape(-1)[worst].item() for tensor in (actual, expected))
        return f"{int(wrong.sum())} of {wrong.numel()} values differ, and at {index} it has {ours:.6g} for {theirs:.6g}"

    def is_defined(self, key: Any) -> bool:
        """Whether any of that value can be compared."""
        expected, spread = _wide(self.values[key]), self._spreads.get(key)
        return bool((~expected.isnan() if spread is None else ~expected.isnan() & spread.isfinite()).any())

    def _disturb(self, disturbance: Disturbance) -> None:
        with contextlib.suppress(Rejected):  # A run that the module refuses explains nothing.
            for key, value in self._run(disturbance).items():
                if key in self.values and value.shape == self.values[key].shape:
                    moved = _distance(value, self.values[key])
                    if not (disturbance.sign or value.is_floating_point()):
                        moved = moved.masked_fill(moved > 0, math.inf)
                    self._spreads[key] = torch.maximum(moved, self._spreads.get(key, moved))


def _describe(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}"


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor.double()


def _distance(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Infinite where only `actual` is no number. A NaN of eager's sets no standard."""
    if not expected.is_floating_point():
        return (_bits(actual) != _bits(expected)).float()
    actual, expected = _wide(actual), _wide(expected)
    apart = (actual - expected).abs().nan_to_num(math.inf, math.inf)
    return apart.masked_fill((actual == expected) | expected.isnan(), 0)


def _wrong(distance: torch.Tensor, expected: torch.Tensor, spread: torch.Tensor | None) -> torch.Tensor | None:
    """Where the distance is too large, if anywhere. `spread` is infinite where eager's value is undefined."""
    spread = torch.zeros_like(distance) if spread is None else spread
    defined = spread.isfinite()
    moved = spread.masked_fill(~defined, 0)
    if expected.is_floating_point():
        size = _wide(expected).abs().nan_to_num(0, 0).masked_fill(~defined, 0)
        sample = size.reshape(-1)[:: size.numel() // _SAMPLE | 1]
        sample = sample[sample > 0]
        # A median, because one huge value, such as a mask's, must not excuse the others.
        size = size + (sample.median() if sample.numel() else 0) + torch.finfo(expected.dtype).tiny
        usual = moved.sum() / defined.sum().clamp(min=1)
        wrong = defined & (distance > _TOLERANCES[expected.dtype] * size + 2 * moved + 3 * usual)
        jumps = moved > size / 4 + 8 * usual
    else:
        wrong, jumps = distance > spread, moved > 0
    # Where roundings tip many decisions, the disturbed runs cannot have tipped every one that may tip.
    return wrong if int(wrong.sum()) > int(jumps.sum()) // 4 else None
