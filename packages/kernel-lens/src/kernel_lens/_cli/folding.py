"""Finds the layers in a list of launches: stretches that repeat back to back."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence


def repeats(keys: Sequence[Hashable]) -> Iterator[tuple[int, int, int]]:
    """Cuts `keys` into (start, length, times), taking at each place the repeat that saves the most rows."""
    numbers: dict[Hashable, int] = {}
    row, start = [numbers.setdefault(key, len(numbers)) for key in keys], 0
    while start < len(row):
        length, times = 1, 1
        for period in range(1, (len(row) - start) // 2 + 1):
            count = _times(row, start, period) if row[start + period] == row[start] else 1
            if period * (count - 1) > length * (times - 1):
                length, times = period, count
        yield start, length, times
        start += length * times


def _times(row: list[int], start: int, period: int) -> int:
    first, times = row[start : start + period], 1
    while row[start + times * period : start + (times + 1) * period] == first:
        times += 1
    return times
