"""The sizes that a compiled model is right for."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kl_core._spec.expr import Expr

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Symbol:
    """A size that may be anything from `low` to `high`, both included."""

    name: str
    low: int
    high: int

    def __post_init__(self) -> None:
        if not 0 <= self.low <= self.high < 2**63:
            raise ValueError(f"the range {self.low}..{self.high} of {self.name!r} is not valid")


@dataclass(frozen=True)
class Condition:
    """Something that the model's host code assumed of the sizes, and the line that assumed it."""

    holds: Expr
    origin: str


@dataclass(frozen=True)
class SizeSource:
    """The place where a symbol is read: dimension `axis` of tensor `tensor` is `scale * symbol + offset`."""

    symbol: str
    tensor: int
    axis: int
    scale: int = 1
    offset: int = 0

    def __post_init__(self) -> None:
        if self.tensor < 0 or self.axis < 0 or self.scale < 1:
            raise ValueError(f"the source of {self.symbol!r} is not valid")

    def read(self, shapes: Sequence[Shape]) -> int:
        return (shapes[self.tensor][self.axis] - self.offset) // self.scale


@dataclass(frozen=True)
class Domain:
    """The sizes that a graph accepts: a range for each symbol, narrowed by conditions. A static model has neither."""

    symbols: tuple[Symbol, ...] = ()
    conditions: tuple[Condition, ...] = ()

    def __post_init__(self) -> None:
        if len(self.names) != len(self.symbols):
            raise ValueError("two sizes have one name")
        self.require_known([condition.holds for condition in self.conditions])

    @property
    def names(self) -> frozenset[str]:
        return frozenset(symbol.name for symbol in self.symbols)

    def require_known(self, expressions: Sequence[Expr]) -> None:
        unknown = frozenset().union(*(expr.symbols for expr in expressions)) - self.names
        if unknown:
            raise ValueError(f"the size {min(unknown)!r} is used but not declared")

    def require_sources(self, sources: Sequence[SizeSource], ranks: Sequence[int | None]) -> None:
        """Check that each symbol has one source, and that the source's axis exists in a tensor of `ranks`."""
        if [source.symbol for source in sources] != [symbol.name for symbol in self.symbols]:
            raise ValueError("each size needs one source, in the order of the sizes")
        for source in sources:
            if source.tensor >= len(ranks) or source.axis >= (ranks[source.tensor] or 0):
                raise ValueError(f"{source.symbol!r} is read from a dimension that does not exist")

    def violation(self, sizes: Mapping[str, int]) -> str | None:
        """Why `sizes` lie outside the domain, or None."""
        for symbol in self.symbols:
            if not symbol.low <= sizes[symbol.name] <= symbol.high:
                return f"{symbol.name} is {sizes[symbol.name]}, outside the compiled range {symbol.low}..{symbol.high}"
        for condition in self.conditions:
            if not condition.holds.evaluate(sizes):
                given = ", ".join(f"{name} is {sizes[name]}" for name in sorted(condition.holds.symbols))
                return f"{given}, but the code at {condition.origin} needs {condition.holds}"
        return None

    def corners(self, limit: int = 64) -> list[dict[str, int]]:
        """The points inside the domain at which every size is at an end of its range."""
        ends = itertools.product(*(sorted({symbol.low, symbol.high}) for symbol in self.symbols))
        names = [symbol.name for symbol in self.symbols]
        points = [dict(zip(names, sizes, strict=True)) for sizes in itertools.islice(ends, limit)]
        return [point for point in points if self.violation(point) is None]


def shape_at(shape: Sequence[Expr], sizes: Mapping[str, int]) -> Shape:
    """The numbers that a shape has at these sizes."""
    return tuple(dim.integer(sizes) for dim in shape)


def format_shape(shape: Sequence[object]) -> str:
    """A shape, as messages show it."""
    return f"({', '.join(map(str, shape))})"
