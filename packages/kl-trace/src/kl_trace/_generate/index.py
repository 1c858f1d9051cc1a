"""Index arithmetic. Views, broadcasts and layouts all become sums of loop variables, and mostly cancel out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy

from kl_trace._sizes.arithmetic import at_most, multiply_add, plain, quotient, volume
from kl_trace._sizes.symbols import Size


@dataclass(frozen=True, eq=False)
class Var:
    """A loop variable that counts from 0 up to `size`. `as_index` is the index that consists of it alone."""

    size: Size
    as_index: Index = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "as_index", ZERO if self.size == 1 else Index({self: 1}))


@dataclass(frozen=True)
class Div:
    """An index divided by a size, rounded down."""

    index: Index
    divisor: Size


@dataclass(frozen=True)
class Mod:
    """The remainder of an index divided by a size."""

    index: Index
    divisor: Size


@dataclass(frozen=True)
class Lookup:
    """A position that is read from a tensor. Whoever uses it masks the positions outside `size`."""

    value: Any
    size: Size


Atom = Var | Div | Mod | Lookup


class Index:
    """An integer expression of loop variables: `constant` plus each atom times its factor.

    `free` has the variables that it depends on. `length` counts its atoms, also those inside divisions.
    Only indices that are not negative may be divided, unless a mask hides the result.
    """

    __slots__ = ("_hash", "constant", "free", "length", "terms")

    def __init__(self, terms: Mapping[Atom, Size] | None = None, constant: Size = 0) -> None:
        self.terms = {atom: factor for atom, factor in (terms or {}).items() if factor != 0}
        self.constant = plain(constant)
        self.free: frozenset[Var] = frozenset().union(*map(free_in, self.terms))
        self.length: int = len(self.terms)
        for atom in self.terms:
            if isinstance(atom, (Div, Mod)):
                self.length += atom.index.length
        self._hash: int | None = None

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((frozenset(self.terms.items()), self.constant))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and (self.terms, self.constant) == (other.terms, other.constant)

    def __add__(self, other: Index | Size) -> Index:
        if not isinstance(other, Index):
            return self if other == 0 else Index(self.terms, self.constant + other)
        return weighted_sum([(self, 1), (other, 1)])

    def __sub__(self, other: Index | Size) -> Index:
        return self + other * -1

    def __mul__(self, factor: Size) -> Index:
        return self if factor == 1 else weighted_sum([(self, factor)])

    def __floordiv__(self, divisor: Size) -> Index:
        return self.divide(divisor)[0]

    def __mod__(self, divisor: Size) -> Index:
        return self.divide(divisor)[1]

    @property
    def atom(self) -> Atom | None:
        """The atom that makes up the whole index, if it has one atom, with a factor of 1 and no constant."""
        if len(self.terms) != 1:
            return None
        ((atom, factor),) = self.terms.items()
        return atom if factor == 1 and self.constant == 0 else None

    def atoms(self) -> Iterator[Atom]:
        """All of the index's atoms, also those inside divisions."""
        for atom in self.terms:
            yield atom
            if isinstance(atom, (Div, Mod)):
                yield from atom.index.atoms()

    def bounds(self) -> tuple[Size, Size] | None:
        """The least and the greatest value, if they are known."""
        low = high = self.constant
        for atom, factor in self.terms.items():
            top = upper_bound(atom)
            if top is not None and at_most(0, factor):
                high = multiply_add(factor, top, high)
            elif top is not None and at_most(factor, 0):
                low = multiply_add(factor, top, low)
            else:
                return None
        return low, high

    def is_within(self, size: Size) -> bool:
        """Whether `0 <= index < size` can be proved."""
        bounds = self.bounds()
        return bounds is not None and at_most(0, bounds[0]) and at_most(bounds[1], _last(size))

    def divide(self, divisor: Size) -> tuple[Index, Index]:
        """The quotient and the remainder."""
        divisor = plain(divisor)
        if divisor == 1:
            return self, ZERO
        whole, rest = self._split(divisor)
        if rest.is_within(divisor):
            return whole, rest
        for step in rest.terms.values():
            # (a * step + b) // (n * step) is a // n, if b stays below step.
            if step != 1 and at_most(1, step) and (steps := quotient(divisor, step)) is not None:
                coarse, fine = rest._split(step)
                if fine.is_within(step):
                    high, low = coarse.divide(steps)
                    return whole + high, low * step + fine
        inner = rest.atom
        if isinstance(inner, Div):  # a // m // n is a // (m * n).
            high = of(Div(inner.index, plain(inner.divisor * divisor)))
        else:
            high = of(Div(rest, divisor))
        if isinstance(inner, Mod) and (parts := quotient(inner.divisor, divisor)) is not None:
            return whole + inner.index // divisor % parts, inner.index % divisor
        return whole + high, of(Mod(rest, divisor))

    def _split(self, divisor: Size) -> tuple[Index, Index]:
        """Split the index into `whole * divisor + rest`, without making a dividend negative.

        For example, `8 * i + j + 9` and the divisor 8 give `i + 1` and `j + 1`.
        """
        shares = {atom: quotient(factor, divisor) for atom, factor in self.terms.items()}
        whole = {atom: share for atom, share in shares.items() if share is not None}
        others = {atom: factor for atom, factor in self.terms.items() if atom not in whole}
        if isinstance(self.constant, int) and isinstance(divisor, int):
            carries = [self.constant // divisor, 0]
        else:
            carried = plain(sum(quotient(plain(term), divisor) or 0 for term in sympy.Add.make_args(self.constant)))
            carries = [0, carried, plain(carried - 1)]
        rests = {carry: Index(others, multiply_add(-carry, divisor, self.constant)) for carry in dict.fromkeys(carries)}
        for carry, rest in rests.items():
            if rest.is_within(divisor):
                return Index(whole, carry), rest
        for carry, rest in rests.items():
            bounds = rest.bounds()
            if bounds is not None and at_most(0, bounds[0]):
                return Index(whole, carry), rest
        return ZERO, self

    def replace(self, leaf: Callable[[Var | Lookup], Index]) -> Index:
        """The index with each variable and each lookup replaced by what `leaf` gives for it."""

        def convert(atom: Atom) -> Index:
            if isinstance(atom, (Var, Lookup)):
                return leaf(atom)
            inner = atom.index.replace(leaf)
            if inner == atom.index:
                return of(atom)
            whole, rest = inner.divide(atom.divisor)
            return rest if isinstance(atom, Mod) else whole

        if (alone := self.atom) is not None:
            return convert(alone)
        return weighted_sum([(convert(atom), factor) for atom, factor in self.terms.items()], self.constant)


def free_in(atom: Atom) -> frozenset[Var]:
    """The loop variables that an atom depends on."""
    if isinstance(atom, Var):
        return frozenset({atom})
    free: frozenset[Var] = atom.value.free if isinstance(atom, Lookup) else atom.index.free
    return free


def upper_bound(atom: Atom) -> Size | None:
    """An upper bound of an atom, if one is known."""
    if isinstance(atom, Mod):
        return _last(atom.divisor)
    if not isinstance(atom, Div):
        return _last(atom.size)
    bounds = atom.index.bounds()
    if bounds is None or not at_most(0, bounds[0]):
        return None
    high = plain(bounds[1])
    if isinstance(high, int) and isinstance(atom.divisor, int):
        return high // atom.divisor
    count = quotient(plain(high + 1), atom.divisor)
    return high if count is None else _last(count)


def _last(count: Size) -> Size:
    return multiply_add(count, 1, -1)


ZERO = Index()


def of(atom: Atom) -> Index:
    """The index that consists of one atom."""
    return atom.as_index if isinstance(atom, Var) else Index({atom: 1})


def loops(sizes: Iterable[Size]) -> tuple[Var, ...]:
    """A new loop variable for each size."""
    return tuple(Var(plain(size)) for size in sizes)


def weighted_sum(parts: Iterable[tuple[Index, Size]], constant: Size = 0) -> Index:
    """`constant` plus each index times its scale. It puts `x // n * n + x % n` together again."""
    terms: dict[Atom, Size] = {}
    for index, scale in parts:
        constant = multiply_add(index.constant, scale, constant)
        for atom, factor in index.terms.items():
            terms[atom] = multiply_add(factor, scale, terms.get(atom, 0))
    for atom, factor in terms.items():
        if isinstance(atom, Mod) and factor != 0 and len(terms) > 1:
            high = (atom.index // atom.divisor).atom
            if high is not None and terms.get(high) == multiply_add(factor, atom.divisor):
                others = Index({other: f for other, f in terms.items() if other not in (atom, high)}, constant)
                return weighted_sum([(others, 1), (atom.index, factor)])
    return Index(terms, constant)


def flatten(indices: Sequence[Index], sizes: Sequence[Size]) -> Index:
    """The position in a dense array of these sizes."""
    return weighted_sum((index, volume(sizes[axis + 1 :])) for axis, index in enumerate(indices))


def unflatten(position: Index, sizes: Sequence[Size]) -> tuple[Index, ...]:
    """The index along each axis of element number `position` of a contiguous tensor."""
    indices = [ZERO] * len(sizes)
    moving = [axis for axis, size in enumerate(sizes) if size != 1]
    for axis in reversed(moving[1:]):
        position, indices[axis] = position.divide(sizes[axis])
    if moving:
        indices[moving[0]] = position
    return tuple(indices)


def dense_axes(position: Index, size: Size) -> tuple[Var, ...] | None:
    """The variables, outermost first, with which `position` reaches each place below `size` exactly once."""
    remaining = dict(position.terms)
    reach = 1
    axes: list[Var] = []
    while remaining:
        axis = next((atom for atom, factor in remaining.items() if factor == reach), None)
        if not isinstance(axis, Var):
            return None
        del remaining[axis]
        axes.insert(0, axis)
        reach = multiply_add(reach, axis.size)
    return tuple(axes) if position.constant == 0 and reach == plain(size) else None


def stride_along(position: Index, axis: Var) -> Size | None:
    """How far one step of `axis` usually moves `position`: 0 if not at all, and None if irregularly."""
    if axis not in position.free:
        return 0
    for atom, factor in position.terms.items():
        if atom is axis or (isinstance(atom, Mod) and stride_along(atom.index, axis) == 1):
            return factor
    return None
