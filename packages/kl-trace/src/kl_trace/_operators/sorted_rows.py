"""Finds which elements come first in the sorted rows of a matrix of integer keys. Equal keys keep their order."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from kl_trace._generate.index import Index, Lookup, Var, loops, of
from kl_trace._generate.ops import Fold, Op
from kl_trace._generate.program import IndexedView, Indices, LoopProgram
from kl_trace._generate.templates.sort import Merge, Sort
from kl_trace._generate.values import (
    TemplateResult,
    TensorBuffer,
    Value,
    greatest,
    index_value,
    inside,
    scalar,
    where,
)
from kl_trace._sizes.arithmetic import ceil_div, next_power_of_2, plain
from kl_trace._sizes.symbols import Size

_ONE_RUN = 4096  # A row of up to so many elements is sorted in registers.
_RUN = 2048  # A longer one is merged from runs of this length.
# A row is filtered before it is sorted if it is longer than `_FILTERED`, and at most one in `_SPARSE` of its elements
# is wanted, as in `topk(50)` over a vocabulary.
_FILTERED = 1024
_SPARSE = 16

Entries = Callable[[Index, Index], Sequence[Value]]
"""Gives the entry, as the sort's templates take it, at a place of a row."""


@dataclass(frozen=True)
class Keys:
    """A matrix of `rows` by `length` keys, each a signed integer of up to so many `bits`.

    `length` never exceeds `longest`. `at` takes a row, a place, and whether that place may be read.
    """

    rows: Size
    length: Size
    longest: int
    bits: int
    at: Callable[[Index, Index, Value], Value]

    @property
    def _place_bits(self) -> int:
        """How many of the lowest bits of an entry hold the place."""
        return 32 - self.bits if self.longest <= 2 ** (32 - self.bits) else 32

    def entry(self, row: Index, place: Index) -> list[Value]:
        """A key and its place, in one integer if they fit. Past the row's end it is the greatest."""
        exists = inside(place, self.length)
        key, origin = self.at(row, place, exists), index_value(place, torch.int32)
        if self.bits > 32:
            parts = [key, origin]
        else:
            dtype = torch.int64 if self._place_bits == 32 else torch.int32
            parts = [key.to(dtype).apply(Op.SHIFT_LEFT, self._place_bits) | origin.to(dtype)]
        return [where(exists, part, greatest(part.dtype)) for part in parts]

    def place_in(self, last: Value) -> Value:
        """The place that an entry's last integer holds. Even a tile's spare lanes get one that may be read."""
        place = last.apply(Op.AND, 2 ** min(self._place_bits, 31) - 1).to(torch.int32)
        return place.apply(Op.MINIMUM, scalar(plain(self.length - 1), torch.int32))


def first_places(p: LoopProgram, keys: Keys, count: Size, most: int) -> IndexedView:
    """The places of the `count` least keys of each row, in order. `count` never exceeds `most`, nor the length.

    The least keys of a long row lie in the `count` chunks that have the least minima, so only those are sorted.
    """
    if keys.longest <= _FILTERED or keys.longest < _SPARSE * most:
        return _sorted_places(p, keys, keys.entry, keys.length, keys.longest, count)
    balanced = next_power_of_2(math.isqrt(keys.longest // most))
    chunk = min(balanced, max(_RUN // next_power_of_2(most), 8))
    minima = _minima(p, keys, chunk, most)
    chosen = first_places(p, minima, count, most)

    def candidate(row: Index, at: Index) -> Sequence[Value]:
        return keys.entry(row, of(Lookup(chosen.at([row, at // chunk]), minima.length)) * chunk + at % chunk)

    return _sorted_places(p, keys, candidate, plain(count * chunk), most * chunk, count)


def _minima(p: LoopProgram, keys: Keys, chunk: int, least: int) -> Keys:
    """The least key of each chunk. Empty chunks are added to a row that may have fewer than `least`."""

    def key(at: Indices, within: Indices) -> Value:
        place = at[1] * chunk + within[0]
        exists = inside(place, keys.length)
        return where(exists, keys.at(at[0], place, exists), 2 ** (keys.bits - 1) - 1)

    chunks = ceil_div(keys.length, chunk)
    empty = int(max(least - max(p.target.interval(chunks)[0], 0), 0))
    chunks, longest = plain(chunks + empty), ceil_div(keys.longest, chunk) + empty
    minima = p.fold(Fold.MIN, [keys.rows, chunks], [chunk], key)
    return replace(keys, length=chunks, longest=longest, at=lambda row, place, exists: minima.at([row, place], exists))


def _sorted_places(
    p: LoopProgram, keys: Keys, entries: Entries, length: Size, longest: int, count: Size
) -> IndexedView:
    """Sort the `length` entries of each row, and give the places in `keys` of the first `count`."""
    run = max(next_power_of_2(longest), 2) if longest <= _ONE_RUN else _RUN
    template: type[Sort | Merge] = Sort
    sorted_length = run
    while sorted_length < longest:
        entries = _stored(p, template, entries, keys.rows, length, run)
        template = Merge
        run = sorted_length
        sorted_length *= 2
    row, place = loops([keys.rows, length])
    slot = place if plain(count) == place.size else Var(plain(count))
    entry = entries(of(row), of(place))
    last = template(row, slot, place, entry, run, None)
    return p.define([row.size, slot.size], lambda at: keys.place_in(TemplateResult(entry[-1].dtype, last, tuple(at))))


def _stored(
    p: LoopProgram, template: type[Sort | Merge], entries: Entries, rows: Size, length: Size, run: int
) -> Entries:
    """Write the entries in the order that `template` gives them."""
    row, place = loops([rows, length])
    sizes = (row.size, place.size)
    entry = entries(of(row), of(place))
    keys = TensorBuffer(entry[0].dtype, sizes, keeps_order=True) if len(entry) > 1 else None
    step = template(row, place, place, entry, run, keys)
    last = p.define(sizes, lambda at: TemplateResult(entry[-1].dtype, step, tuple(at)), now=True)
    parts = [last] if keys is None else [p.whole(keys), last]
    return lambda row, place: [part.at([row, place]) for part in parts]
