"""Optimisation profiles: the box of sizes that one engine covers.

TensorRT checks the graph at a profile's lowest and highest corner, and reserves memory for the highest. So
both corners must meet the model's conditions, and a declared maximum can be too large to build for.
"""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass

from kl_core import DTYPES, Domain, Expr, ExpressionError, Manifest, shape_at

MAX_ELEMENTS = 2**31 - 1
# How far from the end of a range to look for a size that meets a condition such as "a multiple of 512".
_SEARCH = 4096

Sizes = dict[str, int]
Tensor = tuple[tuple[Expr, ...], int]
"""A shape, and the bytes of one element."""


@dataclass(frozen=True)
class EngineProfile:
    """The range of sizes that one engine covers. TensorRT tunes the engine for the sizes `best`."""

    low: Sizes
    best: Sizes
    high: Sizes

    def covers(self, sizes: Mapping[str, int]) -> bool:
        return all(self.low[name] <= size <= self.high[name] for name, size in sizes.items())

    def to_json(self) -> str:
        return json.dumps(asdict(self), sort_keys=True)

    @staticmethod
    def from_json(text: str) -> EngineProfile:
        return EngineProfile(**json.loads(text))

    def __str__(self) -> str:
        return ", ".join(f"{name} {self.low[name]}..{self.high[name]}" for name in sorted(self.low)) or "fixed shapes"


def known_tensors(manifest: Manifest) -> list[Tensor]:
    """The tensors whose shapes the manifest gives."""
    signature = manifest.signature
    shapes = [(tensor.shape, tensor.dtype) for tensor in (*signature.graph_inputs, *signature.results)]
    for spec in manifest.kernels:
        if spec.domain.names <= signature.domain.names:
            shapes += [(buffer.shape, buffer.dtype) for buffer in spec.buffers]
    return list(dict.fromkeys((shape, DTYPES[dtype].itemsize) for shape, dtype in shapes))


def main_profile(domain: Domain, example: Sizes, tensors: Sequence[Tensor], max_bytes: int) -> EngineProfile:
    """The first engine's profile. It reaches as far as each tensor stays within `max_bytes`.

    If a tensor of the example is larger than that, its bytes are the limit.
    """
    for shape, itemsize in tensors:
        max_bytes = max(max_bytes, math.prod(shape_at(shape, example)) * itemsize)
    highest = {symbol.name: symbol.high for symbol in domain.symbols}
    return EngineProfile(_lowest(domain, example), example, _highest(domain, example, highest, tensors, max_bytes))


def profile_around(domain: Domain, sizes: Sizes, tensors: Sequence[Tensor]) -> EngineProfile:
    """A profile for sizes that the main one lacks. It ends at powers of two, so that few engines serve all."""
    highest = {}
    for symbol in domain.symbols:
        power_of_two = 1 << (sizes[symbol.name] - 1).bit_length()
        highest[symbol.name] = min(symbol.high, power_of_two)
    high = _highest(domain, sizes, highest, tensors, math.inf)
    return EngineProfile(_lowest(domain, sizes), high, high)


def _holds(test: Callable[[Sizes], bool], sizes: Sizes) -> bool:
    try:
        return test(sizes)
    except ExpressionError:
        return False


def _lowest(domain: Domain, start: Sizes) -> Sizes:
    ends = {symbol.name: symbol.low for symbol in domain.symbols}
    return _walk(start, ends, lambda sizes: domain.violation(sizes) is None)


def _highest(domain: Domain, start: Sizes, ends: Sizes, tensors: Sequence[Tensor], max_bytes: float) -> Sizes:
    """A profile's highest corner: valid sizes from `start` towards `ends`, at which no tensor is too large."""

    def fits(sizes: Sizes) -> bool:
        counts = ((math.prod(shape_at(shape, sizes)), size) for shape, size in tensors)
        return all(count <= MAX_ELEMENTS and count * size <= max_bytes for count, size in counts)

    # The sizes double in turn, so that they share the memory.
    reach = dict(start)
    before = None
    while reach != before:
        before = reach
        for name in ends:
            doubled = {**reach, name: min(2 * reach[name], ends[name])}
            if _holds(fits, doubled):
                reach = doubled
    return _walk(start, reach, lambda sizes: domain.violation(sizes) is None and fits(sizes))


def _walk(start: Sizes, ends: Sizes, valid: Callable[[Sizes], bool]) -> Sizes:
    """A valid point between `start` and `ends`, as near to `ends` as the search finds. `start` counts as valid."""
    if _holds(valid, ends):
        return ends
    point = dict(start)
    before = None
    while point != before:
        before = point
        for name, end in ends.items():
            tried = ({**point, name: size} for size in _candidates(point[name], end))
            point = next((sizes for sizes in tried if _holds(valid, sizes)), point)
    return point


def _candidates(size: int, end: int) -> Iterable[int]:
    """The values to try between `end` and `size`, the nearest to `end` first.

    Near `end`, that is every value. Further off, it is the powers of two, and `size` doubled or halved repeatedly.
    """
    near = range(end, size, 1 if end < size else -1)[:_SEARCH]
    scaled = [1 << shift for shift in range(63)]
    scaled += [size << shift for shift in range(63)]
    scaled += [size >> shift for shift in range(63)]
    far = {other for other in scaled if min(size, end) < other < max(size, end)}
    return itertools.chain(near, sorted(far, key=lambda other: abs(other - end)))
