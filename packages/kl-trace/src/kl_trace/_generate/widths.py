"""Gives each size and index of a generated kernel a type that holds all its values: 32 bits if that can be shown."""

from __future__ import annotations

from dataclasses import dataclass, field

from kl_core import Expr, fold
from kl_trace._generate.bounds import index_range
from kl_trace._generate.index import Atom, Div, Index, Mod
from kl_trace._generate.target import Target
from kl_trace._sizes.symbols import Size

NARROW = 2**31 - 2**20
"""Numbers below this have 32 bits. The margin is for a loop's last block, which may reach past the end."""


def narrow_test(target: Target, size: Size) -> Expr:
    """The condition under which `size` has 32 bits. It leaves out what the declared ranges ensure."""
    low, high = target.interval(size)
    tests = []
    if low <= -NARROW:
        tests.append(Expr.call("lt", -NARROW, target.expr(size)))
    if high >= NARROW:
        tests.append(Expr.call("lt", target.expr(size), NARROW))
    return fold("and", tests)


@dataclass
class Widths:
    """Decides which integers have 32 bits, in the variants of a kernel that run where `region` holds.

    In the region, each of the kernel's loop variables and buffers is below `NARROW`. Other integers need not be: in an
    adaptive pool, `i * length // count` passes it with two sizes of 50,000.

    `assumed` collects the bounds that only samples of the region have shown. They become part of those variants'
    guards. In a `wide` variant nothing is assumed, and every integer has 64 bits.
    """

    target: Target
    region: Expr
    wide: bool = False
    assumed: dict[Expr, None] = field(default_factory=dict)

    def holds_size(self, size: Size) -> bool:
        """Whether 32 bits hold `size`."""
        if self.wide:
            return False
        if isinstance(size, int):
            return abs(size) < NARROW
        test = narrow_test(self.target, size)
        if not self.target.holds_in(test, self.region):
            return False
        self.assumed[test] = None
        return True

    def holds_index(self, index: Index) -> bool:
        """Whether 32 bits hold `index`, and all that it is computed from."""
        return self.holds_terms(index) and all(map(self.holds_size, index_range(index)))

    def holds_terms(self, index: Index) -> bool:
        """Whether 32 bits hold each factor and each atom of `index`.

        For an address that is enough, since `Accesses` has shown that the sum lies in its buffer.
        """
        sizes = (index.constant, *index.terms.values())
        return all(map(self.holds_size, sizes)) and all(map(self._holds_atom, index.terms))

    def _holds_atom(self, atom: Atom) -> bool:
        if isinstance(atom, (Div, Mod)):
            return self.holds_index(atom.index) and self.holds_size(atom.divisor)
        return self.holds_size(atom.size)
