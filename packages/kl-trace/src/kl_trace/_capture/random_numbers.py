"""Random operators, as arithmetic on a seed and a count of the numbers drawn so far.

Each number is the SplitMix64 hash of those two. So PyTorch and a generated kernel draw the same numbers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kl_trace._capture.checked_values import outside_0_to_1
from kl_trace._capture.tensor_math import failing_where, widened
from kl_trace._compat.torch_api import OpOverload, TorchDispatchMode, without_function_modes
from kl_trace._ir.operators import Arguments, decomposes, generating, own_operator, rejects

aten = torch.ops.aten

# SplitMix64's constants, as int64.
_STEP = 0x9E3779B97F4A7C15 - 2**64
_FIRST = 0xBF58476D1CE4E5B9 - 2**64
_SECOND = 0x94D049BB133111EB - 2**64


@functools.cache
def random_state(device: torch.device) -> Tensor:
    """The tensor that stands for a bundle's seed and count. A trace treats it as a buffer of every module."""
    with torch.inference_mode(False):
        return torch.zeros(2, dtype=torch.int64, device=device)


def _top(bits: Tensor, count: int) -> Tensor:
    """The highest `count` bits of each int64, as a number that is not negative."""
    return bits.bitwise_right_shift(64 - count) & ((1 << count) - 1)


def _mixed(bits: Tensor) -> Tensor:
    bits = (bits ^ _top(bits, 34)) * _FIRST
    bits = (bits ^ _top(bits, 37)) * _SECOND
    return bits ^ _top(bits, 33)


def _hashed_counts(seed: Tensor, drawn: Tensor, count: int) -> Tensor:
    """The next `count` numbers of 64 random bits, after `drawn` have been taken."""
    return _mixed(_mixed(seed) + (drawn + 1 + torch.arange(count, device=seed.device)) * _STEP)


_RANDOM_BITS = own_operator(
    "random_bits(Tensor seed, Tensor drawn, SymInt count) -> Tensor",
    _hashed_counts,
    lambda seed, drawn, count: seed.new_empty([count]),
)
decomposes(_RANDOM_BITS, when=generating)(_hashed_counts)


class Draws:
    """The random operators, as arithmetic on the tensor `state`. Each moves that state on."""

    def __init__(self, state: Tensor) -> None:
        self._state = state
        self._forms: dict[Any, Callable[..., Tensor]] = {
            aten.rand: lambda size, **kind: self._uniform(torch.empty(size, **kind)),
            aten.rand_like: lambda x, **kind: self._uniform(torch.empty_like(x, **kind)),
            aten.randn: lambda size, **kind: self._normal(torch.empty(size, **kind)),
            aten.randn_like: lambda x, **kind: self._normal(torch.empty_like(x, **kind)),
            aten.randint: self._randint,
            aten.randint_like: lambda x, *ends, **kind: self._integers(torch.empty_like(x, **kind), *ends),
            aten.randperm: self._permutation,
            aten.uniform_: self._uniform,
            aten.normal_: self._normal,
            aten.normal: self._normal_around,
            aten.exponential_: lambda x, rate=1.0: x.copy_(self._exponential(x.shape) / rate),
            aten.bernoulli: lambda x, *chance: self._bernoulli(torch.empty_like(x), *(chance or [x])),
            aten.bernoulli_: self._bernoulli,
            aten.multinomial: self._multinomial,
        }

    def draw(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """The operator's result, or `NotImplemented`."""
        dtype = kwargs.get("dtype")
        takes_complex = any(isinstance(x, Tensor) and x.is_complex() for x in args)
        is_complex = takes_complex or (dtype is not None and dtype.is_complex)
        if func.overloadpacket not in self._forms or "out" in kwargs or kwargs.get("generator") or is_complex:
            return NotImplemented
        return self._forms[func.overloadpacket](*args, **{k: v for k, v in kwargs.items() if k != "generator"})

    def _bits(self, shape: Sequence[Any]) -> Tensor:
        """64 random bits for each element of `shape`. The state's count moves on by as many elements."""
        seed, drawn = self._state.clone()
        count = math.prod(shape)
        self._state[1] += count
        bits: Tensor = _RANDOM_BITS(seed, drawn, count)
        return bits.view(shape)

    def _permutation(self, n: Any, **kind: Any) -> Tensor:
        result = torch.empty(n, **_integral(kind))
        return result.copy_(self._bits([n]).argsort(stable=True))

    def _fraction(self, x: Tensor) -> Tensor:
        """Uniform numbers from 0 to below 1, in the shape of `x`. They are float32 unless `x` is float64."""
        digits, dtype = (53, x.dtype) if x.dtype == torch.float64 else (24, torch.float32)
        return (_top(self._bits(x.shape), digits).to(dtype) * 2.0**-digits).to(x.device)

    def _exponential(self, shape: Sequence[Any]) -> Tensor:
        """Exponentially distributed numbers, which are finite and above 0."""
        return -((_top(self._bits(shape), 40).float() + 0.5) * 2.0**-40).clamp(max=1 - 2.0**-24).log()

    def _uniform(self, x: Tensor, low: Any = 0.0, high: Any = 1.0) -> Tensor:
        values = (self._fraction(x) * (high - low) + low).to(x.dtype)
        return x.copy_(values.masked_fill(values == high, low))

    def _normal(self, x: Tensor, mean: Any = 0.0, deviation: Any = 1.0) -> Tensor:
        radius = (2 * self._exponential(x.shape)).sqrt().to(x.device)
        return x.copy_(radius * (self._fraction(x) * (2 * math.pi)).cos() * deviation + mean)

    def _normal_around(self, mean: Any, deviation: Any = 1.0, size: Any = None, **kind: Any) -> Tensor:
        like = torch.empty(size, **kind) if size is not None else torch.empty_like(mean + deviation)
        return self._normal(like, mean, deviation)

    def _randint(self, *arguments: Any, **kind: Any) -> Tensor:
        return self._integers(torch.empty(arguments[-1], **_integral(kind)), *arguments[:-1])

    def _integers(self, x: Tensor, *ends: Any) -> Tensor:
        low = ends[-2] if len(ends) > 1 else 0
        high = ends[-1]
        if high <= low:
            raise RuntimeError(f"randint has no number from {low} to below {high}")
        return x.copy_(_top(self._bits(x.shape), 63) % (high - low) + low)

    def _bernoulli(self, x: Tensor, chance: Any = 0.5) -> Tensor:
        return x.copy_(self._fraction(x) < (widened(chance) if isinstance(chance, Tensor) else chance))

    def _multinomial(self, weights: Tensor, count: Any, replacement: bool = False) -> Tensor:
        """Draw `count` classes by their weights.

        Without replacement, each class draws an exponential waiting time at the rate of its weight. The shortest win.
        """
        weights = widened(weights)
        is_invalid = ((weights < 0) | ~weights.isfinite()).any() | (weights == 0).all(-1).any()
        if count == 1:
            chosen = (weights / self._exponential(weights.shape).to(weights.device)).argmax(-1, keepdim=True)
        elif replacement:
            chosen = self._by_running_sum(weights, count)
        else:
            chosen = (weights / self._exponential(weights.shape).to(weights.device)).topk(count).indices
        return chosen + failing_where(is_invalid)

    def _by_running_sum(self, weights: Tensor, count: Any) -> Tensor:
        """Each draw is a point below the weights' total, and falls to the class whose share holds it.

        The shares are whole numbers, up to 2^32, so their sums are the same in any order.
        """
        ends = (weights / weights.amax(-1, keepdim=True) * 2.0**32).long().cumsum(-1)
        total = ends[..., -1:]
        fractions = self._fraction(weights.new_empty([*weights.shape[:-1], count], dtype=torch.float64))
        points = torch.minimum((fractions * total).long(), total - 1)
        return torch.searchsorted(ends, points, right=True)


def _integral(kind: dict[str, Any]) -> dict[str, Any]:
    return kind | {"dtype": kind.get("dtype") or torch.int64}


@rejects(aten.bernoulli)
def _bad_chances(named: Arguments) -> str | None:
    chance = named.get("p", named["self"])
    return outside_0_to_1(chance) if isinstance(chance, Tensor) else None


@rejects(aten.multinomial)
def _bad_weights(named: Arguments) -> str | None:
    weights = named["self"]
    if ((weights >= 0) & weights.isfinite()).all() and weights.any(-1).all():
        return None
    return "weights that are negative, not finite, or all zero"


class Drawing(TorchDispatchMode):
    """Has PyTorch draw the numbers that a bundle with this `state` draws."""

    def __init__(self, state: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._draws = Draws(state)

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            with without_function_modes():
                if (result := self._draws.draw(func, args, kwargs or {})) is not NotImplemented:
                    return result
        return func(*args, **(kwargs or {}))
