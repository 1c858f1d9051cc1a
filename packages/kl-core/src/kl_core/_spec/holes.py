"""Says which of the declared sizes no graph of a method takes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence

from kl_core._errors import ExpressionError
from kl_core._spec.domain import Domain

DECLARED = "dynamic_shapes"
"""The origin of a condition that the user has declared. The sizes that it excludes are not left out."""

_VALUES_LOOKED_AT = 1 << 13
_HOLES_SHOWN = 6


def sizes_left_out(domains: Sequence[Domain], example: Mapping[str, int]) -> dict[str, str]:
    """For each size, the values that no domain takes, as a text such as "1, 64..70".

    One size varies at a time, while the others keep their values in `example`.
    """

    declared = [condition for condition in domains[0].conditions if condition.origin == DECLARED]

    def is_covered(name: str, value: int) -> bool:
        sizes = {**example, name: value}
        try:
            if not all(condition.holds.evaluate(sizes) for condition in declared):
                return True
            return any(all(condition.holds.evaluate(sizes) for condition in domain.conditions) for domain in domains)
        except ExpressionError:
            return False

    found = {}
    narrowed = frozenset().union(*(condition.holds.symbols for condition in domains[0].conditions))
    for symbol in domains[0].symbols:
        if symbol.name not in narrowed:
            continue
        last = min(symbol.high, symbol.low + _VALUES_LOOKED_AT)
        runs = itertools.groupby(range(symbol.low, last + 1), functools.partial(is_covered, symbol.name))
        holes = [list(run) for covered, run in runs if not covered]
        if not holes:
            continue
        text = _describe(holes)
        if last < symbol.high:
            text += f" (of those up to {last})"
        found[symbol.name] = text
    return found


def _describe(holes: Sequence[Sequence[int]]) -> str:
    """List the first runs of consecutive values, and count the values of the rest."""
    shown, rest = holes[:_HOLES_SHOWN], holes[_HOLES_SHOWN:]
    text = ", ".join(f"{hole[0]}..{hole[-1]}" if len(hole) > 1 else str(hole[0]) for hole in shown)
    if rest:
        text += f" and {sum(map(len, rest))} more"
    return text
