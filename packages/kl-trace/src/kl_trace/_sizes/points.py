"""Points of the declared range, to ask what expressions do across it.

Answers from a sample only steer choices. Unless the points are `exhaustive`, whatever is relied on
becomes a guard in the plugin.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from kl_core import TRUE, Expr, Symbol

Array = np.ndarray[Any, Any]

_EXHAUSTIVE = 1 << 18
"""A range with at most this many points is enumerated."""
_RANDOM = 1 << 16
"""The number of random points that are drawn from a larger range."""
_SWEEP = 1 << 13
"""The number of consecutive values, from the lowest on, that each size takes in a larger range."""


def _next_power_of_2(n: Array) -> Array:
    below = n - 1
    for shift in (1, 2, 4, 8, 16, 32):
        below = below | below >> shift
    return np.where(n > 0, below + 1, 0)


_VECTORISED: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "min": np.minimum,
    "max": np.maximum,
    "pow": lambda a, b: np.power(a, np.maximum(b, 0)),
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "select": np.where,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "next_power_of_2": _next_power_of_2,
    "to_float": np.positive,
    "truediv": np.true_divide,
    "float_pow": np.float_power,
    "sqrt": np.sqrt,
    "log2": np.log2,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
}


class Samples:
    """Points of the declared range, at all of which an expression is evaluated at once.

    Point 0 is the example. A mask is a boolean array with one entry for each point.
    """

    def __init__(self, symbols: Sequence[Symbol], example: Mapping[str, int]) -> None:
        self.symbols = tuple(symbols)
        self.exhaustive = math.prod(s.high - s.low + 1 for s in symbols) <= _EXHAUSTIVE
        start = np.array([[example[s.name] for s in symbols]], np.int64)
        others = self._grid() if self.exhaustive else self._spread(start)
        self._points = np.concatenate([start, *others])
        self._known: dict[Expr, Array] = {}
        self.everywhere = np.ones(len(self._points), bool)

    def _grid(self) -> list[Array]:
        axes = np.meshgrid(*(np.arange(s.low, s.high + 1) for s in self.symbols), indexing="ij")
        return [np.stack([axis.ravel() for axis in axes], 1)] if self.symbols else []

    def _spread(self, start: Array) -> list[Array]:
        """Each size swept alone, the corners, and random points that favour small and round sizes."""
        random = np.random.default_rng(0)
        low = np.array([symbol.low for symbol in self.symbols])
        high = np.array([symbol.high for symbol in self.symbols])
        exponents = random.uniform(np.log(np.maximum(low, 0.5)), np.log(high + 1.0), (_RANDOM, len(low)))
        drawn = np.exp(exponents).astype(np.int64)
        step = 2 ** random.choice([0, 0, 0, 4, 7, 10], drawn.shape)
        rounded_up = -(-drawn // step) * step
        keeps_example = random.random(drawn.shape) < 0.2
        drawn = np.where(keeps_example, start, rounded_up).clip(low, high)
        corners = itertools.product(*zip(low, high, strict=True))
        parts = [drawn, np.array(list(itertools.islice(corners, 1024)))]
        for index, symbol in enumerate(self.symbols):
            powers = np.array([2**bit + near for bit in range(62) for near in (-1, 0, 1)])
            values = np.concatenate([np.arange(symbol.low, min(symbol.high + 1, symbol.low + _SWEEP)), powers])
            values = np.unique(values.clip(symbol.low, symbol.high))
            parts.append(np.repeat(start, len(values), 0))
            parts[-1][:, index] = values
        return parts

    def point(self, index: int) -> dict[str, int]:
        return {s.name: int(size) for s, size in zip(self.symbols, self._points[index], strict=True)}

    def values(self, expr: Expr) -> Array:
        if expr not in self._known:
            if expr.op == "symbol":
                found = self._points[:, [s.name for s in self.symbols].index(str(expr.value))]
            elif not expr.symbols:
                found = np.broadcast_to(expr.evaluate({}), len(self._points))
            else:
                with np.errstate(all="ignore"):
                    found = _VECTORISED[expr.op](*map(self.values, expr.args))
                    found = found.astype(np.float64 if expr.is_float else np.int64, copy=False)
            if len(self._known) > 256:
                self._known.clear()
            self._known[expr] = found
        return self._known[expr]

    def where(self, *conditions: Expr) -> Array:
        mask = self.everywhere
        for condition in conditions:
            mask = mask & (self.values(condition) != 0)
        return mask

    def always(self, condition: Expr, mask: Array) -> bool:
        return bool(self.values(condition)[mask].all())

    def residue(self, condition: Expr, mask: Array) -> Expr:
        """The guard that `condition` needs at run time: TRUE if it is proved at all points of `mask`, else itself."""
        return TRUE if self.exhaustive and self.always(condition, mask) else condition

    def volume(self, shape: Sequence[Expr]) -> Array:
        """A tensor's number of elements, as floats, which do not wrap."""
        return math.prod((self.values(dim).astype(np.float64) for dim in shape), start=self.everywhere * 1.0)

    def nearest(self, mask: Array, target: Mapping[str, float]) -> dict[str, int]:
        """The point of `mask` that is nearest to `target`, on a logarithmic scale."""
        candidates = np.flatnonzero(mask)
        goal = np.array([target[s.name] for s in self.symbols])
        ratios = np.maximum(self._points[candidates], 0.25) / np.maximum(goal, 0.25)
        distances = np.abs(np.log(ratios)).sum(1)
        return self.point(candidates[distances.argmin()])
