"""Decides whether values differ from eager's by more than rounding and uninitialised memory explain.

No fixed tolerance suits both a copy and forty layers of bfloat16. So a difference past a few roundings
is held against the module itself: it runs again, disturbed in ways that must not matter, and what moves
then may move as much in the bundle, up to a ceiling.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from kl_trace._eager.memory import bits_of
from kl_trace._eager.modes import Disturbance
from kl_trace._eager.module import Rejected, Values
from kl_trace._verify.ceiling import CEILING, exceeds_ceiling, mean_error, places_to_sample, sample_of, typical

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
# How far two runs under the same conditions may be apart, as float atomics are: in `mean_error`, and as the share of
# the integers. The second pair is for a module that computes with less precision than float32.
_REPEAT_LIMITS, _COARSE_REPEAT_LIMITS = (0.002, 0.125), (CEILING, 0.9)
_RANDOM_TRIES = 16


class Expected:
    """Eager's values for one call, and how far another's may be from them.

    `run` gives eager's values under a disturbance, or under none. It is called only as often as needed. `is_coarse`
    tells after a disturbed run whether the module has less precision than float32, and `scale` is the typical magnitude
    of its inputs. If runs under the same conditions turn out to differ, `unrepeatable` says how.

    `settles` tells after a disturbed run whether such runs settle values on which PyTorch's own kernels disagree. The
    mildest of them then takes the place of the plain run.
    """

    def __init__(
        self,
        run: Callable[[Disturbance | None], Values],
        is_coarse: Callable[[], bool] = lambda: True,
        scale: float = 0.0,
        settles: Callable[[], bool] = lambda: False,
    ) -> None:
        self._run, self.values = run, run(None)
        self._is_coarse, self._scale, self._settles = is_coarse, scale, settles
        self.unrepeatable: str | None = None
        self._on_zeros: Values | None = None
        self._noise: dict[Any, float] = {}
        self._unordered: set[Any] = set()
        self._samples: dict[Any, list[torch.Tensor]] = {}
        self._remaining = list(_DISTURBANCES)
        self._spreads: Values = {}
        self._places: Values = {}

    def difference(self, key: Any, actual: torch.Tensor) -> str | None:
        """How `actual` differs from the value under `key`, or None if it agrees."""
        expected = self.values[key]
        if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
            return f"it is {_describe(actual)}, and eager's is {_describe(expected)}"
        actual = actual.to(expected.device)
        if torch.equal(bits_of(actual), bits_of(expected)):
            return None
        while True:
            actual, expected = self._ordered(key, actual), self.values[key]
            distance = _distance(actual, expected)
            if (wrong := _wrong(distance, expected, self._spreads.get(key))) is None:
                return None
            if not self._learn_more():
                break
        worst = int(torch.where(wrong, distance, -1).argmax())
        index = [int(at) for at in np.unravel_index(worst, expected.shape)]
        ours, theirs = (_wide(tensor).reshape(-1)[worst].item() for tensor in (actual, expected))
        return f"{int(wrong.sum())} of {wrong.numel()} values differ, and at {index} it has {ours:.6g} for {theirs:.6g}"

    def is_past_ceiling(self, key: Any, actual: torch.Tensor) -> bool:
        """Whether a value with no `difference` is further from eager's than any sensitivity to rounding excuses."""
        expected, actual = self.values[key], actual.to(self.values[key].device)
        if key not in self._spreads:
            return False
        ours, theirs = self._sample(key, self._ordered(key, actual)), self._sample(key, expected)
        while True:
            defined = self._sample(key, self._spreads[key]).isfinite()
            runs = [run[defined] for run in self._samples.get(key, [])]
            if not exceeds_ceiling(ours[defined], theirs[defined], runs, self._floor(expected)):
                return False
            if not self._learn_more():
                return True

    def is_defined(self, key: Any) -> bool:
        """Whether any of that value can be compared."""
        expected, spread = _wide(self.values[key]), self._spreads.get(key)
        return bool((~expected.isnan() if spread is None else ~expected.isnan() & spread.isfinite()).any())

    def _floor(self, expected: torch.Tensor) -> float:
        """Below this, a value may be what rounding left of terms that cancel."""
        return self._scale * min(_TOLERANCES.get(expected.dtype, 0), _TOLERANCES[torch.float16])

    def _sample(self, key: Any, value: torch.Tensor) -> torch.Tensor:
        """The same elements of each value under `key`."""
        if key not in self._places:
            self._places[key] = places_to_sample(self.values[key])
        return sample_of(value, self._places[key])

    def _ordered(self, key: Any, value: torch.Tensor) -> torch.Tensor:
        return _sorted(value) if key in self._unordered else value

    def _learn_more(self) -> bool:
        """Run the module again, unless that has nothing more to show."""
        if self.unrepeatable is not None or not self._remaining:
            return False
        with contextlib.suppress(Rejected):  # A run that the module refuses explains nothing.
            if self._on_zeros is None:
                self._on_zeros = {}
                self._on_zeros = self._run(Disturbance())
                if self._settles():
                    self.values = self.values | self._on_zeros
                self._repeat(Disturbance(), self._on_zeros)
            else:
                self._disturb(self._remaining.pop(0), self._on_zeros)
        return True

    def _repeat(self, disturbance: Disturbance, first: Values) -> None:
        """Run under the conditions that gave `first`. A random choice may come out alike, so it gets more tries."""
        devices = {value.device for value in first.values()}
        for _ in range(_RANDOM_TRIES):
            before = _generator_states(devices)
            second = self._run(disturbance)
            draws = before != _generator_states(devices)
            for key in (key for key in first if key in second and key in self.values):
                self.unrepeatable = self.unrepeatable or self._compare_repeat(key, first[key], second[key], draws)
            if self.unrepeatable or not draws:
                return

    def _compare_repeat(self, key: Any, first: torch.Tensor, second: torch.Tensor, draws: bool) -> str | None:
        if first.shape != second.shape:
            return f"two calls on the same inputs differ in the shape of {key}"
        moved = _distance(second, first)
        count = int(moved.count_nonzero())
        if not count:
            return None
        if not draws and torch.equal(bits_of(_sorted(first)), bits_of(_sorted(second))):
            self._unordered.add(key)  # Atomics hand out places in any order.
            self.values[key] = _sorted(self.values[key])
            return None
        self._noise[key] = max(float(moved.max()), self._noise.get(key, 0))
        float_limit, integer_limit = _COARSE_REPEAT_LIMITS if self._is_coarse() else _REPEAT_LIMITS
        if first.is_floating_point():
            places = places_to_sample(first)
            far = mean_error(sample_of(second, places), sample_of(first, places), self._floor(first)) > float_limit
        else:
            far = count > max(integer_limit * moved.numel(), 2)
        how = f"two calls on the same inputs differ in {count} of {moved.numel()} values of {key}"
        return f"it draws random numbers, and {how}" if draws else how if far else None

    def _disturb(self, disturbance: Disturbance, on_zeros: Values) -> None:
        values, any_undefined = self._run(disturbance), False
        for key, value in values.items():
            if key not in self.values or value.shape != self.values[key].shape:
                continue
            ordered = self._ordered(key, value)
            moved = _distance(ordered, self.values[key])
            if disturbance.sign:
                self._samples.setdefault(key, []).append(self._sample(key, ordered))
            elif key in on_zeros and on_zeros[key].shape == value.shape:  # Only the contents of `empty` tensors differ.
                other = self._ordered(key, on_zeros[key])
                limit = CEILING * _sizes(other) + 8 * self._noise.get(key, 0) if value.is_floating_point() else 0
                undefined = _distance(ordered, other) > limit
                moved, any_undefined = moved.masked_fill(undefined, math.inf), any_undefined or bool(undefined.any())
            self._spreads[key] = torch.maximum(moved, self._spreads.get(key, moved))
        if any_undefined:  # Chance must not pass for uninitialised memory.
            self._repeat(disturbance, values)


def _generator_states(devices: set[torch.device]) -> list[list[int]]:
    on_gpus = [torch.cuda.get_rng_state(device) for device in devices if device.type == "cuda"]
    return [state.tolist() for state in (torch.get_rng_state(), *on_gpus)]


def _sorted(tensor: torch.Tensor) -> torch.Tensor:
    keys = _wide(tensor) if tensor.is_floating_point() else bits_of(tensor)
    return bits_of(tensor).flatten()[keys.flatten().argsort()].view(tensor.dtype).reshape(tensor.shape)


def _sizes(expected: torch.Tensor, defined: torch.Tensor | None = None) -> torch.Tensor:
    """What each element's difference is relative to."""
    size = _wide(expected).abs().nan_to_num(0, 0)
    size = size if defined is None else size.masked_fill(~defined, 0)
    return size + typical(size) + torch.finfo(expected.dtype).tiny


def _describe(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}"


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor.double()


def _distance(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Infinite where only `actual` is no number. A NaN of eager's sets no standard."""
    if not expected.is_floating_point():
        return (bits_of(actual) != bits_of(expected)).float()
    actual, expected = _wide(actual), _wide(expected)
    apart = (actual - expected).abs().nan_to_num(math.inf, math.inf)
    return apart.masked_fill((actual == expected) | expected.isnan(), 0)


def _wrong(distance: torch.Tensor, expected: torch.Tensor, spread: torch.Tensor | None) -> torch.Tensor | None:
    """Where the distance is too large, if anywhere. `spread` is infinite where eager's value is undefined."""
    spread = torch.zeros_like(distance) if spread is None else spread
    defined = spread.isfinite()
    moved = spread.masked_fill(~defined, 0)
    if expected.is_floating_point():
        size = _sizes(expected, defined)
        usual = moved.sum() / defined.sum().clamp(min=1)
        wrong = defined & (distance > _TOLERANCES[expected.dtype] * size + 2 * moved + 3 * usual)
        jumps = moved > size / 4 + 8 * usual
    else:
        wrong, jumps = distance > spread, moved > 0
    # Where roundings tip many decisions, the disturbed runs cannot have tipped every one that may tip.
    return wrong if int(wrong.sum()) > int(jumps.sum()) // 4 else None
