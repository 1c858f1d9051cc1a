"""The arithmetic of views that a plain index does not express: of another element size, and from memory to the view."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from kl_trace._generate.index import ZERO, Index
from kl_trace._generate.ops import Op
from kl_trace._generate.values import Value, all_of, bitcast, index_value, inside
from kl_trace._ir.tape import Ref

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def reinterpreted(read: Callable[[Index], Value], stored: torch.dtype, place: Index, dtype: torch.dtype) -> Value:
    """Element number `place` of memory as `dtype`. `read` gives its elements as `stored`, which has another size."""
    wide = _INTEGERS[max(stored.itemsize, dtype.itemsize, 4)]

    def bits(at: Index) -> Value:
        return bitcast(_INTEGERS[stored.itemsize], read(at)).to(wide)

    if dtype.itemsize < stored.itemsize:
        word, part = place.divide(stored.itemsize // dtype.itemsize)
        found = bits(word).apply(Op.SHIFT_RIGHT, index_value(part * (8 * dtype.itemsize), wide))
    else:
        count, width = dtype.itemsize // stored.itemsize, 8 * stored.itemsize
        parts = [bits(place * count + part).apply(Op.AND, 2**width - 1) for part in range(count)]
        found = functools.reduce(Value.__or__, (part.apply(Op.SHIFT_LEFT, at * width) for at, part in enumerate(parts)))
    return bitcast(dtype, found.to(_INTEGERS[dtype.itemsize]))


def place_in_view(ref: Ref, position: Index) -> tuple[list[Index], Value] | None:
    """The indices at which a view of fixed sizes has its storage's element at `position`, and whether it has it at all.

    For example, `x[1::2]` has position 5 at index 2, and does not have position 4. The result is None unless each axis
    of the view fits within one step of the axis with the next larger stride.
    """
    indices = [ZERO] * len(ref.sizes)
    tests = []
    rest, offset = position, ref.offset
    moving = sorted((axis for axis, size in enumerate(ref.sizes) if size > 1), key=lambda axis: -ref.strides[axis])
    room = None  # The stride of the previous axis, which this one must fit within.
    for axis in moving:
        size, stride = ref.sizes[axis], ref.strides[axis]
        if stride < 1:
            return None
        place, rest = rest.divide(stride)
        start, offset = divmod(offset, stride)
        if room is not None and (start + size - 1) * stride + offset >= room:
            return None
        indices[axis] = place - start
        tests.append(inside(indices[axis], size))
        room = stride
    return indices, all_of([*tests, inside(rest - offset, 1)])


def has_same_bits(first: torch.dtype, second: torch.dtype) -> bool:
    """Whether a kernel can take an element of one type for one of the other."""
    return first == second or (first.itemsize == second.itemsize and torch.bool not in (first, second))
