"""Moves blocks of operands by the tensor memory accelerator of sm_90 and newer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from kl_trace._generate.index import Index, Lookup, Var, free_in, of, upper_bound
from kl_trace._generate.parameters import Role, Tiles
from kl_trace._generate.values import TensorBuffer
from kl_trace._generate.writer import Writer
from kl_trace._sizes.arithmetic import at_most, known_factor, plain

_ALIGNMENT = 16  # In bytes, of the start and of each stride but the last.
_MAX_RANK = 5


@dataclass(frozen=True)
class TmaAccess:
    """A load or a store, as a tensor that TMA can move.

    The tensor's last two axes are those of a block. Each axis before them has one index for the whole block, which is
    in `leading`: the batch and the head of an attention, for example.
    """

    tiles: Tiles
    leading: tuple[Index, ...]

    def load(self, w: Writer, row: str, column: str) -> str:
        """The source of the block at this corner."""
        block = load_box(w, self.tiles, [*map(w.index, self.leading), row, column])
        return f"{block}.reshape({self.tiles.block[-2:]})" if self.leading else block

    def store(self, w: Writer, row: str, column: str, value: str) -> None:
        shaped = f"{value}.reshape({self.tiles.block})" if self.leading else value
        corner = _corner(w, [*map(w.index, self.leading), row, column])
        w.line(f"{w.parameter(self.tiles, Role.TILES)}.store({corner}, {shaped})")


def load_box(w: Writer, tiles: Tiles, places: Sequence[str]) -> str:
    """The source of the block of `tiles` whose first element is at `places`."""
    return f"{w.parameter(tiles, Role.TILES)}.load({_corner(w, places)})"


def _corner(w: Writer, places: Sequence[str]) -> str:
    """TMA takes its coordinates in 32 bits."""
    return f"[{', '.join(f'tl.cast({place}, tl.int32)' if w.wide else place for place in places)}]"


def tma_access(
    buffer: TensorBuffer, position: Index, outer: Var, inner: Var, block: tuple[int, int]
) -> TmaAccess | None:
    """The access at `position` in blocks of `outer` by `inner`, if TMA can move those."""
    others = {atom: stride for atom, stride in position.terms.items() if atom not in (outer, inner)}
    if outer not in position.terms or position.terms.get(inner) != 1 or not isinstance(inner.size, int):
        return None
    if buffer.dtype.itemsize > 2 or len(others) + 2 > _MAX_RANK:
        return None
    strides = (*others.values(), position.terms[outer])
    if any(known_factor(step) * buffer.dtype.itemsize % _ALIGNMENT for step in (*strides, position.constant)):
        return None
    if not all(at_most(1, stride) for stride in strides):
        return None
    sizes = []
    for atom in others:
        last = upper_bound(atom)
        if last is None or isinstance(atom, Lookup) or {outer, inner} & free_in(atom):
            return None
        sizes.append(plain(last + 1))
    shape = (*sizes, outer.size, inner.size)
    tiles = Tiles(buffer, position.constant, shape, (*strides, 1), (*[1] * len(others), *block))
    return TmaAccess(tiles, tuple(map(of, others)))
