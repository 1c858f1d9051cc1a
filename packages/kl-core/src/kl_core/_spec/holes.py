"""Says which of the declared sizes no graph of a method takes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from kl_core._errors import ExpressionError
from kl_core._spec.domain import Domain

_LOOKED_AT, _SHOWN = 1 << 13, 6


def sizes_left_out(domains: Sequence[Domain], example: Mapping[str, int]) -> dict[str, str]:
    """For each size, its values that are in no domain while the others are as in the `example`: "1, 64..70"."""

    def is_covered(sizes: Mapping[str, int]) -> bool:
        try:
            return any(all(condition.holds.evaluate(sizes) for condition in domain.conditions) for domain in domains)
        except ExpressionError:
            return False

    found = {}
    narrowed = frozenset().union(*(condition.holds.symbols for condition in domains[0].conditions))
    for symbol in (symbol for symbol in domains[0].symbols if symbol.name in narrowed):
        values = range(symbol.low, min(symbol.high, symbol.low + _LOOKED_AT) + 1)
        runs = itertools.groupby(values, lambda size, name=symbol.name: is_covered({**example, name: size}))  # type: ignore[misc]
        holes = [list(run) for covered, run in runs if not covered]
        if holes:
            texts = [f"{hole[0]}..{hole[-1]}" if hole[1:] else str(hole[0]) for hole in holes[:_SHOWN]]
            more = f" and {sum(map(len, holes[_SHOWN:]))} more" * (len(holes) > _SHOWN)
            found[symbol.name] = (
                ", ".join(texts) + more + f" (of those up to {values[-1]})" * (values[-1] < symbol.high)
            )
    return found
