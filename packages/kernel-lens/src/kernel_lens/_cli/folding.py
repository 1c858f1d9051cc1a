"""Finds the layers in a list of launches: stretches that repeat back to back."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence


def repeats(keys: Sequence[Hashable]) -> Iterator[tuple[int, int, int]]:
    """Cut `keys` into stretches, each given as (start, length, times).

    At each place it takes the repeat that saves the most rows. "ababc" gives (0, 2, 2) and (4, 1, 1).
    """
    numbers: dict[Hashable, int] = {}
    row = [numbers.setdefault(key, len(numbers)) for key in keys]
    start = 0
    while start < len(row):
        length, times = 1, 1
        for period in range(1, (len(row) - start) // 2 + 1):
            if row[start + period] != row[start]:
                continue
            count = _times(row, start, period)
            if period * (count - 1) > length * (times - 1):
                length, times = period, count
        yield start, length, times
        start += length * times


def _times(row: list[int], start: int, period: int) -> int:
    """How often the `period` items from `start` on occur back to back."""
    first = row[start : start + period]
    times = 1
    while row[start + times * period : start + (times + 1) * period] == first:
        times += 1
    return times
