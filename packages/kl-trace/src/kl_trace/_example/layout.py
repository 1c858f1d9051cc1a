"""How real tensors lie in memory, and copies of them that lie the same way."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from kl_core import InputError, require_writable, view_of

_ALIGNMENT = 16


def order_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """The axes from the outermost in memory to the innermost, or `()` if they already are in that order.

    A channels-last image, for example, has the order (0, 2, 3, 1).
    """
    if tensor.is_contiguous():
        return ()
    axes = range(tensor.ndim)
    strides = tensor.stride()
    dense = is_dense(tensor)
    # An axis of 1 may be dynamic, so its place counts. It lies inside the axis whose stride it shares.
    placed = [axis for axis in axes if strides[axis] and (dense or tensor.shape[axis] > 1)]
    ranked = iter(sorted(placed, key=lambda axis: (-strides[axis], tensor.shape[axis] == 1)))
    order = tuple(next(ranked) if axis in placed else axis for axis in axes)
    return () if order == tuple(axes) else order


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the tensor's elements leave no gap and do not overlap, whatever the order of its axes."""
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def inverse(order: Sequence[int]) -> list[int]:
    """The permutation that undoes `order`."""
    return [order.index(axis) for axis in range(len(order))]


def dense_copy(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """A copy without gaps, whose axes lie in memory in this `order`."""
    order = order or range(tensor.ndim)
    return tensor.detach().permute(list(order)).clone(memory_format=torch.contiguous_format).permute(inverse(order))


def can_update(tensors: Sequence[torch.Tensor], written: Sequence[int]) -> bool:
    """Whether a runner accepts these tensors from a model that changes those at `written`."""
    try:
        require_writable([view_of(tensor, "") for tensor in tensors], written, [""] * len(tensors))
    except InputError:
        return False
    return True


@dataclass(frozen=True)
class Placement:
    """A tensor inside block number `block`. The strides and the offset count its elements."""

    block: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def view(self, blocks: Sequence[torch.Tensor]) -> torch.Tensor:
        return blocks[self.block].view(self.dtype).as_strided(self.shape, self.strides, self.offset)


class Arrangement:
    """The places of some tensors in memory.

    Tensors whose ranges of addresses overlap share a block of memory. `sizes` has each block's size in bytes, and
    `places` has each tensor's place in its block.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        sizes: dict[int, int] = {}
        found: dict[int, Placement] = {}
        start = end = 0
        for at in sorted(range(len(tensors)), key=lambda at: tensors[at].data_ptr()):
            tensor = tensors[at]
            address = tensor.data_ptr()
            if address >= end:
                start = address
            end = max(end, address + _reach(tensor) * tensor.element_size())
            sizes[start] = ((end - start) // _ALIGNMENT + 1) * _ALIGNMENT
            offset = (address - start) // tensor.element_size()
            found[at] = Placement(start, tensor.dtype, tuple(tensor.shape), tensor.stride(), offset)
        # Blocks are numbered as their tensors come, so that copies at other addresses get the same numbers.
        starts = list(dict.fromkeys(found[at].block for at in range(len(tensors))))
        self.sizes = [sizes[start] for start in starts]
        self.places = [replace(found[at], block=starts.index(found[at].block)) for at in range(len(tensors))]

    @property
    def irregular(self) -> list[int]:
        """The positions of the tensors that have gaps, overlap themselves, or share a block."""
        blocks = [place.block for place in self.places]
        return [at for at, tensor in enumerate(self._tensors) if not is_dense(tensor) or blocks.count(blocks[at]) > 1]

    def copy_blocks(self) -> list[torch.Tensor]:
        """New blocks of bytes that hold the tensors, and whatever is in their gaps."""
        blocks = [torch.zeros(size, dtype=torch.uint8, device=self._tensors[0].device) for size in self.sizes]
        for tensor, place in zip(self._tensors, self.places, strict=True):
            span(place.view(blocks)).copy_(span(tensor.detach()))
        return blocks

    def views(self, blocks: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The same tensors as views of other blocks. A tensor that was listed twice becomes one view, listed twice."""
        pairs = zip(self._tensors, self.places, strict=True)
        made = {id(tensor): place.view(blocks) for tensor, place in pairs}
        return [made[id(tensor)] for tensor in self._tensors]


def replicas(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies with the same strides, gaps and overlaps."""
    arrangement = Arrangement(tensors)
    if not arrangement.irregular:
        return [tensor.detach().clone() for tensor in tensors]
    return arrangement.views(arrangement.copy_blocks())


def span(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from the tensor's first element to its last, as a vector."""
    return tensor.as_strided((_reach(tensor),), (1,))


def reach(sizes: Sequence[Any], strides: Sequence[Any]) -> Any:
    """How many elements of its storage a view spans, from its first to its last. The view must not be empty."""
    return 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=False))


def _reach(tensor: torch.Tensor) -> int:
    """The length of the tensor's `span`, in elements."""
    return int(reach(tensor.shape, tensor.stride())) if tensor.numel() else 0
