"""Chooses the sizes at which a bundle is compared with its module."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping

from kl_core import ExpressionError, Manifest, Symbol, shape_at

Sizes = dict[str, int]

# A corner of the range has each size at its lowest or its highest. Past this many corners, only some are taken.
_MAX_CORNERS = 32
# The number of random candidates.
_DRAWS = 256


def largest_tensor(manifest: Manifest, sizes: Mapping[str, int]) -> float:
    """The number of elements in the largest input, result or buffer of a launch."""
    shapes = {tensor.shape for tensor in (*manifest.signature.inputs, *manifest.signature.results)}
    for spec in manifest.kernels:
        shapes.update(buffer.shape for buffer in spec.buffers)
    try:
        return max((math.prod(shape_at(shape, sizes)) for shape in shapes), default=0)
    except ExpressionError:
        return math.inf


def neighbours(manifest: Manifest, start: Sizes) -> Iterator[Sizes]:
    """Valid sizes other than `start`, the best for a second check first.

    The best are about a quarter larger than `start`, and odd, so that they fill no whole block: 81 for 64.
    """
    symbols = manifest.signature.domain.symbols
    target = {}
    for symbol in symbols:
        larger_and_odd = (start[symbol.name] * 5 // 4 + 1) | 1
        target[symbol.name] = min(larger_and_odd, symbol.high)

    def rank(point: Sizes) -> tuple[bool, float]:
        shrinks = any(point[name] < start[name] for name in point)
        even_sizes = [size for size in point.values() if size % 2 == 0]
        return shrinks, _distance(point, target) + len(even_sizes) / 4

    ranked = sorted([target, *_candidates(symbols, start)], key=rank)
    return _distinct(point for point in ranked if point != start and _is_valid(manifest, point))


def across_range(manifest: Manifest, start: Sizes, max_elements: float) -> list[Sizes]:
    """The sizes for `verify`: `start`, a neighbour, the corners, and sizes that reach each variant of each kernel.

    A corner that breaks a condition of the domain is replaced by the nearest valid sizes. A corner with a tensor of
    over `max_elements` stays, so that the caller reports it as skipped. The nearest sizes within the limit follow it.
    """
    symbols = manifest.signature.domain.symbols
    valid = [point for point in _distinct(_candidates(symbols, start)) if _is_valid(manifest, point)]
    small = [point for point in valid if largest_tensor(manifest, point) <= max_elements]
    points = [start, *itertools.islice(neighbours(manifest, start), 1)]
    for corner in _corners(symbols):
        for choices in (valid, small):
            if choices:
                points.append(_nearest(choices, corner))

    reached: set[int] = set()
    for point in points:
        if point in small:
            reached |= _variants(manifest, point)
    for point in sorted(small, key=lambda point: math.prod(point.values())):
        taken = _variants(manifest, point)
        if not taken <= reached:
            points.append(point)
            reached |= taken
    return list(_distinct(points))


def _is_valid(manifest: Manifest, point: Sizes) -> bool:
    try:
        return manifest.signature.domain.violation(point) is None
    except ExpressionError:
        return False


def _variants(manifest: Manifest, point: Sizes) -> set[int]:
    """The identities of the variants that the kernels take at these sizes."""
    return {id(spec.select(arch, point)) for spec in manifest.kernels for arch in manifest.archs}


def _nearest(points: list[Sizes], target: Sizes) -> Sizes:
    return min(points, key=lambda point: _distance(point, target))


def _distance(point: Sizes, target: Sizes) -> float:
    """The distance on a logarithmic scale, on which a size of 0 counts as 0.25."""
    return sum(abs(math.log((size or 0.25) / (target[name] or 0.25))) for name, size in point.items())


def _distinct(points: Iterable[Sizes]) -> Iterator[Sizes]:
    seen = set()
    for point in points:
        if (key := frozenset(point.items())) not in seen:
            seen.add(key)
            yield point


def _corners(symbols: tuple[Symbol, ...]) -> list[Sizes]:
    """The corners of the range, from the lowest to the highest.

    If there are too many, it gives the lowest, the highest, and those where one size alone is at its highest.
    """
    low = {symbol.name: symbol.low for symbol in symbols}
    high = {symbol.name: symbol.high for symbol in symbols}
    if 2 ** len(symbols) > _MAX_CORNERS:
        return [low, high, *(low | {name: high[name]} for name in high)]
    ends = [(symbol.low, symbol.high) for symbol in symbols]
    return [dict(zip(low, corner, strict=True)) for corner in itertools.product(*ends)]


def _notable(symbol: Symbol, example: int) -> list[int]:
    """Values near the ends, near the example, and where alignments and block sizes change."""
    anchors = (symbol.low, symbol.high, example, example * 5 // 4)
    steps = (example or 1, *(2**bit for bit in range(symbol.high.bit_length())))
    values: set[int] = set()
    for step in steps:
        values.update((step - 1, step, step + 1))
    for anchor in anchors:
        values.update(range(anchor - 8, anchor + 9))
        for step in steps:
            multiple_below = anchor // step * step
            values.update((multiple_below, multiple_below + step))
    return sorted(value for value in values if symbol.low <= value <= symbol.high)


def _candidates(symbols: tuple[Symbol, ...], start: Sizes) -> Iterator[Sizes]:
    """Sizes to choose from, the same each time. They may repeat, and may break a condition of the domain."""
    notable = {symbol.name: _notable(symbol, start[symbol.name]) for symbol in symbols}
    corners = _corners(symbols)
    yield start
    yield from corners
    for name, values in notable.items():
        for value in values:
            for base in (start, corners[0], corners[-1]):
                yield base | {name: value}
            # Sizes that are equal in `start` may have to stay equal, so they also move together.
            yield {other: value if size == start[name] else size for other, size in start.items()}
    generator = random.Random(0)
    for _ in range(_DRAWS):
        yield {name: generator.choice(values) for name, values in notable.items()}
