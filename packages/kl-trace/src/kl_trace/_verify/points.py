"""Chooses the sizes at which a bundle is compared with its module."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Mapping

from kl_core import ExpressionError, Manifest, Symbol, shape_at

Sizes = dict[str, int]

_MAX_CORNERS, _DRAWS = 32, 256


def largest_tensor(manifest: Manifest, sizes: Mapping[str, int]) -> float:
    """The elements of the largest input, result or buffer of a launch."""
    tensors = (*manifest.signature.inputs, *manifest.signature.results)
    shapes = {tensor.shape for tensor in tensors} | {b.shape for spec in manifest.kernels for b in spec.buffers}
    try:
        return max((math.prod(shape_at(shape, sizes)) for shape in shapes), default=0)
    except ExpressionError:
        return math.inf


def neighbours(manifest: Manifest, start: Sizes) -> Iterator[Sizes]:
    """Other sizes of the domain. The first are a little larger than `start`, and odd, if there are such."""
    domain = manifest.signature.domain
    target = {s.name: min((start[s.name] * 5 // 4 + 1) | 1, s.high) for s in domain.symbols}

    def rank(point: Sizes) -> tuple[bool, float]:
        aligned = sum(size % 2 == 0 for size in point.values())
        return any(point[name] < start[name] for name in point), _distance(point, target) + aligned / 4

    ranked = sorted([target, *_candidates(domain.symbols, start)], key=rank)
    return iter(_distinct(point for point in ranked if point != start and _is_valid(manifest, point)))


def across_range(manifest: Manifest, start: Sizes, max_elements: float) -> list[Sizes]:
    """`start`, a neighbour, the corners, and sizes that reach each variant of each kernel.

    A corner that breaks a condition gives way to the nearest sizes that hold. One that is larger than
    `max_elements` stays, for the caller to report, and the nearest sizes within the limit follow it.
    """
    symbols = manifest.signature.domain.symbols
    valid = [point for point in _distinct(_candidates(symbols, start)) if _is_valid(manifest, point)]
    small = [point for point in valid if largest_tensor(manifest, point) <= max_elements]
    points = [start, *itertools.islice(neighbours(manifest, start), 1)]
    for corner in _corners(symbols):
        points += [min(some, key=lambda point: _distance(point, corner)) for some in (valid, small) if some]
    reached = {taken for point in points if point in small for taken in _variants(manifest, point)}
    for point in sorted(small, key=lambda point: math.prod(point.values())):
        if not (taken := _variants(manifest, point)) <= reached:
            points.append(point)
            reached |= taken
    return list(_distinct(iter(points)))


def _is_valid(manifest: Manifest, point: Sizes) -> bool:
    try:
        return manifest.signature.domain.violation(point) is None
    except ExpressionError:
        return False


def _variants(manifest: Manifest, point: Sizes) -> set[int]:
    return {id(spec.select(arch, point)) for spec in manifest.kernels for arch in manifest.archs}


def _distance(point: Sizes, target: Sizes) -> float:
    return sum(abs(math.log((size or 0.25) / (target[name] or 0.25))) for name, size in point.items())


def _distinct(points: Iterator[Sizes]) -> Iterator[Sizes]:
    seen = set()
    for point in points:
        if (key := frozenset(point.items())) not in seen:
            seen.add(key)
            yield point


def _corners(symbols: tuple[Symbol, ...]) -> list[Sizes]:
    """All of them, or else the two extremes and each size at its top alone."""
    low, high = ({s.name: getattr(s, end) for s in symbols} for end in ("low", "high"))
    if 2 ** len(symbols) > _MAX_CORNERS:
        return [low, high, *(low | {name: high[name]} for name in high)]
    return [dict(zip(low, ends, strict=True)) for ends in itertools.product(*((s.low, s.high) for s in symbols))]


def _notable(symbol: Symbol, example: int) -> list[int]:
    """Values near the ends, near the example, and where alignments and block sizes change."""
    anchors = (symbol.low, symbol.high, example, example * 5 // 4)
    steps = (example or 1, *(2**bit for bit in range(symbol.high.bit_length())))
    values = {anchor + near for anchor in anchors for near in range(-8, 9)}
    values |= {step + near for step in steps for near in (-1, 0, 1)}
    values |= {(anchor // step + above) * step for anchor in anchors for step in steps for above in (0, 1)}
    return sorted(value for value in values if symbol.low <= value <= symbol.high)


def _candidates(symbols: tuple[Symbol, ...], start: Sizes) -> Iterator[Sizes]:
    values = {symbol.name: _notable(symbol, start[symbol.name]) for symbol in symbols}
    corners, draw = _corners(symbols), random.Random(0)
    yield from (start, *corners)
    for name, some in values.items():
        for value in some:
            yield from (base | {name: value} for base in (start, corners[0], corners[-1]))
            yield {other: value if size == start[name] else size for other, size in start.items()}
    for _ in range(_DRAWS):
        yield {name: draw.choice(some) for name, some in values.items()}
