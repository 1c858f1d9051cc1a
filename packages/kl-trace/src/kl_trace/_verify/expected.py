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

from kl_trace._eager.modes import Disturbance
from kl_trace._eager.module import Rejected, Values
from kl_trace._interpreter.memory import bits_of
from kl_trace._verify.ceiling import CEILING, exceeds_ceiling, mean_error, places_to_sample, sample_of, typical

# The difference that is always accepted, relative to an element's magnitude plus the tensor's typical magnitude.
_TOLERANCES = {
    torch.float64: 1e-10,
    torch.float32: 1e-4,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
    torch.float8_e4m3fn: 0.125,
    torch.float8_e5m2: 0.25,
}
# The first two fill `empty` tensors, to find uninitialised results. The others change roundings, and come in pairs:
# opposite signs tip a near tie, as in an argmax, both ways.
_DISTURBANCES = (
    Disturbance(math.nan, 1),
    Disturbance(100.0, 0),
    *(Disturbance(seed=seed, sign=sign) for seed in range(3) for sign in (1, -1)),
)
# How far apart two runs under the same conditions may be, as they are with float atomics. Each pair has the limit on
# `mean_error` for floats, and the share of integers that may differ.
_REPEAT_LIMITS = (0.002, 0.125)
# The same, for a module that computes with less precision than float32.
_COARSE_REPEAT_LIMITS = (CEILING, 0.9)
# A module that draws random numbers is run up to this many times, to see whether they change its results.
_RANDOM_TRIES = 16


class Expected:
    """Eager's values for one call, and how far a bundle's may be from them.

    - `run` gives eager's values under a disturbance, or under none. It is called only as often as needed.
    - `is_coarse` tells, after a disturbed run, whether the module has less precision than float32.
    - `scale` is the typical magnitude of the module's inputs.
    - `settles` tells, after a disturbed run, whether such runs settle values on which PyTorch's own kernels disagree,
      such as attention for a query that sees no key. The mildest disturbed run then takes the place of the plain run.

    If two runs under the same conditions turn out to differ, `unrepeatable` says how.
    """

    def __init__(
        self,
        run: Callable[[Disturbance | None], Values],
        is_coarse: Callable[[], bool] = lambda: True,
        scale: float = 0.0,
        settles: Callable[[], bool] = lambda: False,
    ) -> None:
        self.values = run(None)
        self.unrepeatable: str | None = None
        self._run = run
        self._is_coarse = is_coarse
        self._scale = scale
        self._settles = settles
        self._remaining = list(_DISTURBANCES)
        # The values of the mildest disturbed run, in which `empty` tensors hold zeros.
        self._on_zeros: Values | None = None
        # The keys of the values whose elements come in any order. They are compared sorted.
        self._unordered: set[Any] = set()
        # For each key, the largest difference between two runs under the same conditions.
        self._noise: dict[Any, float] = {}
        # For each key, how far each element has moved in any disturbed run. It is infinite for an undefined element.
        self._spreads: Values = {}
        # For each key, a sample of each run with other roundings, and the positions of those samples.
        self._samples: dict[Any, list[torch.Tensor]] = {}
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
            actual = self._ordered(key, actual)
            expected = self.values[key]
            distance = _distance(actual, expected)
            wrong = _wrong(distance, expected, self._spreads.get(key))
            if wrong is None:
                return None
            if not self._learn_more():
                break
        worst = int(torch.where(wrong, distance, -1).argmax())
        index = [int(at) for at in np.unravel_index(worst, expected.shape)]
        ours = _wide(actual).reshape(-1)[worst].item()
        theirs = _wide(expected).reshape(-1)[worst].item()
        count = f"{int(wrong.sum())} of {wrong.numel()} values differ"
        return f"{count}, and at {index} it has {ours:.6g} instead of {theirs:.6g}"

    def is_past_ceiling(self, key: Any, actual: torch.Tensor) -> bool:
        """Whether a value with no `difference` is further from eager's than any sensitivity to rounding excuses."""
        expected = self.values[key]
        actual = actual.to(expected.device)
        if key not in self._spreads:
            return False
        ours = self._sample(key, self._ordered(key, actual))
        theirs = self._sample(key, expected)
        while True:
            defined = self._sample(key, self._spreads[key]).isfinite()
            runs = [run[defined] for run in self._samples.get(key, [])]
            if not exceeds_ceiling(ours[defined], theirs[defined], runs, self._floor(expected)):
                return False
            if not self._learn_more():
                return True

    def is_defined(self, key: Any) -> bool:
        """Whether any element of the value under `key` can be compared: one that is neither NaN nor uninitialised."""
        defined = ~_wide(self.values[key]).isnan()
        if key in self._spreads:
            defined = defined & self._spreads[key].isfinite()
        return bool(defined.any())

    def _floor(self, expected: torch.Tensor) -> float:
        """The magnitude below which a value may be only what rounding left of terms that cancel."""
        return self._scale * min(_TOLERANCES.get(expected.dtype, 0), _TOLERANCES[torch.float16])

    def _sample(self, key: Any, value: torch.Tensor) -> torch.Tensor:
        """A sample of `value`. All values under one `key` are sampled at the same positions."""
        if key not in self._places:
            self._places[key] = places_to_sample(self.values[key])
        return sample_of(value, self._places[key])

    def _ordered(self, key: Any, value: torch.Tensor) -> torch.Tensor:
        return _sorted(value) if key in self._unordered else value

    def _learn_more(self) -> bool:
        """Run the module under the next disturbance. Returns False if further runs would show nothing more."""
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
        """Run again under the disturbance that gave `first`, and set `unrepeatable` if the results differ.

        A random choice may come out the same twice, so a module that draws random numbers gets more tries.
        """
        devices = {value.device for value in first.values()}
        for _ in range(_RANDOM_TRIES):
            before = _generator_states(devices)
            second = self._run(disturbance)
            draws = before != _generator_states(devices)
            for key in first:
                if key in second and key in self.values and not self.unrepeatable:
                    self.unrepeatable = self._compare_repeat(key, first[key], second[key], draws)
            if self.unrepeatable or not draws:
                return

    def _compare_repeat(self, key: Any, first: torch.Tensor, second: torch.Tensor, draws: bool) -> str | None:
        """How two runs under the same conditions differ in one value, or None if atomics explain the difference.

        `draws` says whether the second run drew random numbers.
        """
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
        if draws:
            return f"it draws random numbers, and {how}"
        return how if far else None

    def _disturb(self, disturbance: Disturbance, on_zeros: Values) -> None:
        """Run the module under `disturbance`, and widen each element's spread by how far it has moved."""
        values = self._run(disturbance)
        any_undefined = False
        for key, value in values.items():
            if key not in self.values or value.shape != self.values[key].shape:
                continue
            ordered = self._ordered(key, value)
            moved = _distance(ordered, self.values[key])
            if disturbance.sign:
                self._samples.setdefault(key, []).append(self._sample(key, ordered))
            elif key in on_zeros and on_zeros[key].shape == value.shape:  # Only the contents of `empty` tensors differ.
                other = self._ordered(key, on_zeros[key])
                apart = _distance(ordered, other)
                if apart.any() and (undefined := apart > self._limit_for_defined(key, other)).any():
                    moved = moved.masked_fill(undefined, math.inf)
                    any_undefined = True
            self._spreads[key] = torch.maximum(moved, self._spreads.get(key, moved))
        if any_undefined:  # Chance must not pass for uninitialised memory.
            self._repeat(disturbance, values)

    def _limit_for_defined(self, key: Any, value: torch.Tensor) -> torch.Tensor | int:
        """An element that moves further than this with the contents of `empty` tensors counts as uninitialised."""
        if not value.is_floating_point():
            return 0
        return CEILING * _sizes(value) + 8 * self._noise.get(key, 0)


def _generator_states(devices: set[torch.device]) -> list[list[int]]:
    on_gpus = [torch.cuda.get_rng_state(device) for device in devices if device.type == "cuda"]
    return [state.tolist() for state in (torch.get_rng_state(), *on_gpus)]


def _sorted(tensor: torch.Tensor) -> torch.Tensor:
    keys = _wide(tensor) if tensor.is_floating_point() else bits_of(tensor)
    return bits_of(tensor).flatten()[keys.flatten().argsort()].view(tensor.dtype).reshape(tensor.shape)


def _sizes(expected: torch.Tensor, defined: torch.Tensor | None = None) -> torch.Tensor:
    """The scale of each element's difference: its own magnitude, plus the typical one of the `defined` elements."""
    size = _wide(expected).abs().nan_to_num(0, 0)
    if defined is not None:
        size = size.masked_fill(~defined, 0)
    return size + typical(size) + torch.finfo(expected.dtype).tiny


def _describe(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {tuple(tensor.shape)}"


def _wide(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in a type that every operator takes: float32 for floats up to that width, and otherwise float64."""
    if tensor.is_floating_point() and tensor.dtype != torch.float64:
        return tensor.float()
    return tensor.double()


def _distance(actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The absolute difference of each float, and 0 or 1 for each integer.

    It is infinite where only `actual` is a NaN. Where eager has a NaN it is 0, since that sets no standard.
    """
    if not expected.is_floating_point():
        return (bits_of(actual) != bits_of(expected)).float()
    actual, expected = _wide(actual), _wide(expected)
    apart = (actual - expected).abs().nan_to_num(math.inf, math.inf)
    return apart.masked_fill((actual == expected) | expected.isnan(), 0)


def _wrong(distance: torch.Tensor, expected: torch.Tensor, spread: torch.Tensor | None) -> torch.Tensor | None:
    """A mask of the elements whose distance is too large, or None if the value agrees.

    `spread` is how far each element has moved in the disturbed runs. It is infinite where eager's value is undefined.
    """
    if spread is None:
        spread = torch.zeros_like(distance)
    defined = spread.isfinite()
    moved = spread.masked_fill(~defined, 0)
    if expected.is_floating_point():
        size = _sizes(expected, defined)
        usual = moved.sum() / defined.sum().clamp(min=1)
        # A call may write only one row of a large cache. The other rows move by no more than the rounding of their
        # input, and say nothing about the noise of that one.
        is_sensitive = moved > _TOLERANCES[expected.dtype] / 2 * _wide(expected).abs()
        usual_if_sensitive = (moved * is_sensitive).sum() / is_sensitive.sum().clamp(min=1)
        noise = torch.where(is_sensitive, torch.maximum(usual_if_sensitive, usual), usual)
        wrong = defined & (distance > _TOLERANCES[expected.dtype] * size + 2 * moved + 3 * noise)
        jumps = moved > size / 4 + 8 * usual
    else:
        wrong = distance > spread
        jumps = moved > 0
    # An element jumps when a rounding tips a decision. Where many do, the disturbed runs cannot have tipped every one
    # that may tip. So one wrong element is excused for every four that jumped.
    excused = int(jumps.sum()) // 4
    return wrong if int(wrong.sum()) > excused else None
