"""The memory that generated kernels read and write."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from kl_trace._generate.index import Index, Var, flatten
from kl_trace._generate.sizes import volume
from kl_trace._sizes.symbols import Size

if TYPE_CHECKING:
    from kl_trace._generate.values import Value

Sources = dict[tuple[str, str], None]
"""Where some work comes from: an ordered set of pairs, each an operator's name and the user's line."""


@dataclass(eq=False)
class TensorBuffer:
    """Memory that a kernel may read or write.

    Attributes:
        storage: Its number on the tape, once it has one.
        data: Its contents, if it is a weight.
        axes: The loop variables in which `value` is written.
        value: Its definition: the element at `axes`. While it has one, no kernel has written the buffer.
        order: Its axes, from the outermost in memory. Without an order, the buffer is contiguous.
        pinned: Whether something other than a generated kernel sees it. Then it is really written, and keeps its order.
        keeps_order: Whether the generator must not choose another order for it.
        follows: Whether it takes the order in which it is computed, as a convolution's channels-last result does.
        typical: The value of a buffer of integers while a kernel is timed.
        ascends: Whether its elements then rise evenly up to `typical`, as offsets do.
    """

    dtype: torch.dtype
    shape: tuple[Size, ...]
    storage: int | None = None
    data: torch.Tensor | None = None
    axes: tuple[Var, ...] = ()
    value: Value | None = None
    order: tuple[int, ...] | None = None
    pinned: bool = False
    keeps_order: bool = False
    follows: bool = False
    typical: int = 0
    ascends: bool = False
    sources: Sources = field(default_factory=dict)

    @property
    def size(self) -> Size:
        return volume(self.shape)

    @property
    def memory_shape(self) -> tuple[Size, ...]:
        return self.shape if self.order is None else tuple(self.shape[axis] for axis in self.order)

    def position(self, indices: Sequence[Index]) -> Index:
        """How many elements from the buffer's start the one at `indices` lies."""
        if self.order is not None:
            indices = [indices[axis] for axis in self.order]
        return flatten(indices, self.memory_shape)


FAULT_WORD = TensorBuffer(torch.int64, (), keeps_order=True)
"""Where checks report an index out of range. It is the host's memory and no storage, and may be null."""
