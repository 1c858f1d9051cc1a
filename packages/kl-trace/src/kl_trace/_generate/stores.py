"""The one statement of the generator's language: a write of a value to a buffer."""

from __future__ import annotations

from dataclasses import dataclass

from kl_trace._generate.index import Index, Var
from kl_trace._generate.ops import Fold
from kl_trace._generate.rewrite import Rewrite
from kl_trace._generate.values import TRUE, TensorBuffer, Value, looked_up


@dataclass(frozen=True)
class Store:
    """A write of `value` at `indices` of `buffer`, wherever `mask` is true.

    An `atomic` store does not replace the element: it combines the two by that fold.
    """

    buffer: TensorBuffer
    indices: tuple[Index, ...]
    value: Value
    mask: Value = TRUE
    atomic: Fold | None = None

    @property
    def position(self) -> Index:
        return self.buffer.position(self.indices)

    @property
    def values(self) -> list[Value]:
        """All the values that the store computes."""
        return [self.value, self.mask, *looked_up(self.indices)]

    @property
    def free(self) -> frozenset[Var]:
        """The loop variables that the store depends on."""
        return self.value.free.union(self.mask.free, *(index.free for index in self.indices))

    def rewritten(self, rewrite: Rewrite) -> Store:
        indices = tuple(map(rewrite.index, self.indices))
        return Store(self.buffer, indices, rewrite(self.value), rewrite(self.mask), self.atomic)
