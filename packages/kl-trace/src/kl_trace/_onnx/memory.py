"""Turns reads and writes of strided memory into ONNX operators, which know only dense tensors.

Each storage is one value, in memory order. Most views are a box inside a reshaping of it. The rest
go through a table of indices.
"""

from __future__ import annotations

from dataclasses import dataclass

import sympy
import torch

from kl_core import Expr, TraceError
from kl_trace._compat.torch_api import FloorDiv
from kl_trace._ir.constants import view_of
from kl_trace._ir.tape import Ref, Tape
from kl_trace._onnx.builder import Builder
from kl_trace._onnx.graph import Dims, GraphValue
from kl_trace._sizes.shape_env import dense_order
from kl_trace._sizes.symbols import Size, product, size_of


@dataclass(frozen=True)
class _Box:
    """A view as slices and a reshape of its storage.

    Slice `window` (a start and a length) from the flat storage, and reshape that to `shape`. Then slice each axis, from
    its entry in `starts` and with its entry in `lengths`.
    """

    window: tuple[Size, Size]
    shape: Dims
    starts: Dims
    lengths: Dims


def _inverse(order: list[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


class Memory:
    """Keeps the graph's value of each storage, as the tape's events read and write it."""

    def __init__(self, builder: Builder, tape: Tape) -> None:
        self._g = builder
        self._tape = tape
        self.values: dict[int, GraphValue] = {}

    def is_blank(self, storage: int) -> bool:
        """Whether the storage comes from `torch.empty`, and nothing has written it yet."""
        return storage not in self.values and self._tape.storages[storage].data is None

    def whole(self, storage: int) -> GraphValue:
        described = self._tape.storages[storage]
        if self.is_blank(storage):
            return self._g.fill(0, described.dtype, described.shape)
        return self.values.get(storage) or self._g.constant(described.data)

    def replace(self, storage: int, value: GraphValue) -> None:
        self.values[storage] = self._g.reshape(value, self._tape.storages[storage].shape)

    def read(self, ref: Ref) -> GraphValue:
        g = self._g
        if 0 in ref.sizes:
            return g.fill(0, ref.dtype, ref.sizes)
        whole = self.whole(ref.storage)
        if ref.dtype != whole.torch_dtype and whole.data is not None and ref.is_static:
            return g.constant(view_of(whole.data.contiguous(), ref, int))
        whole = self._reinterpreted(whole, ref.dtype)
        if (order := self._covering_order(ref)) is not None:
            return g.transpose(g.reshape(whole, tuple(ref.sizes[axis] for axis in order)), _inverse(order))
        axes = self._axes(ref)
        kept = tuple(size if axis in axes else 1 for axis, size in enumerate(ref.sizes))
        box = self._box(ref, axes)
        if box is None:
            flat = g.reshape(whole, (product(whole.dims),))
            return g.expand(g.op("Gather", flat, self._indices(ref, kept), shape=kept), ref.sizes)
        flat = g.reshape(whole, (product(whole.dims),))
        value = g.reshape(g.slice(flat, 0, *box.window), box.shape)
        for axis, cut in enumerate(zip(box.starts, box.lengths, strict=True)):
            value = g.slice(value, axis, *cut)
        value = g.transpose(g.reshape(value, tuple(ref.sizes[axis] for axis in axes)), _inverse(axes))
        return g.expand(g.reshape(value, kept), ref.sizes)

    def write(self, ref: Ref, value: GraphValue) -> None:
        """Store `value`, which has the shape and the type of `ref`, in that view of its storage."""
        g = self._g
        if 0 in ref.sizes:
            return
        value = self._reinterpreted(value, self._tape.storages[ref.storage].dtype)
        if (order := self._covering_order(ref)) is not None:
            self.replace(ref.storage, g.transpose(value, order))
            return
        whole = self.whole(ref.storage)
        axes = self._axes(ref)
        flat = g.reshape(whole, (product(whole.dims),))
        box = self._box(ref, axes)
        if box is None:
            count = (product(ref.sizes),)
            places = g.reshape(self._indices(ref, ref.sizes), count)
            self.replace(ref.storage, g.op("ScatterElements", flat, places, g.reshape(value, count), shape=flat.sizes))
            return
        value = g.transpose(g.reshape(value, tuple(ref.sizes[axis] for axis in sorted(axes))), _inverse(_inverse(axes)))
        around = [g.reshape(g.slice(flat, 0, *box.window), box.shape)]
        for axis, cut in enumerate(zip(box.starts, box.lengths, strict=True)):
            around.append(g.slice(around[-1], axis, *cut))
        value = g.reshape(value, around[-1].dims)
        for axis in reversed(range(len(box.shape))):
            value = self._splice(around[axis], axis, box.starts[axis], value)
        self.replace(ref.storage, self._splice(flat, 0, box.window[0], g.reshape(value, (box.window[1],))))

    def _splice(self, old: GraphValue, axis: int, start: Size, part: GraphValue) -> GraphValue:
        """`old`, with `part` in place of its elements from `start` on along `axis`."""
        g = self._g
        end = size_of(start + part.dims[axis])
        before = [] if start == 0 else [g.slice(old, axis, 0, start)]
        after = [] if g.same(end, old.dims[axis]) else [g.slice(old, axis, end, size_of(old.dims[axis] - end))]
        return g.concat([*before, part, *after], axis, old.dims)

    def _reinterpreted(self, value: GraphValue, dtype: torch.dtype) -> GraphValue:
        stored = value.torch_dtype
        is_same_bits = not (stored.is_floating_point or dtype.is_floating_point) and stored.itemsize == dtype.itemsize
        if stored != dtype and not is_same_bits:
            raise TraceError(
                f"The code at {self._g.origin} views the same bits as {stored} and as {dtype}. "
                "A compiled model cannot write through such a view, and reads through it only in a generated kernel.",
                "Hand that view straight to a Triton kernel, or bitcast inside the kernel.",
            )
        return self._g.cast(value, dtype)

    def _covering_order(self, ref: Ref) -> list[int] | None:
        """The view's axes from outermost to innermost, if it is a permutation of the whole storage. Otherwise None."""
        order = dense_order(ref.sizes, ref.strides) if ref.offset == 0 else None
        whole = product(self._tape.storages[ref.storage].shape)
        return order if order is not None and self._g.same(product(ref.sizes), whole) else None

    def _axes(self, ref: Ref) -> list[int]:
        """The axes along which the view moves, the largest stride first."""

        def magnitude(axis: int) -> int:
            stride = self._g.expr(ref.strides[axis])
            return stride.integer(dict.fromkeys(stride.symbols, 1021))

        moving = [axis for axis in range(len(ref.sizes)) if ref.sizes[axis] != 1 and ref.strides[axis] != 0]
        return sorted(moving, key=magnitude, reverse=True)

    def _box(self, ref: Ref, axes: list[int]) -> _Box | None:
        """The view as a `_Box`, or None if it is none. `axes` are those that `_axes` gives."""
        lengths = [ref.sizes[axis] for axis in axes]
        strides = [ref.strides[axis] for axis in axes]
        if strides[-1:] != [1]:
            lengths.append(1)
            strides.append(1)
        total = product(self._tape.storages[ref.storage].shape)
        for start, length in ((0, total), (ref.offset, size_of(lengths[0] * strides[0]))):
            shape = [self._quotient(outer, inner) for outer, inner in zip([length, *strides], strides, strict=False)]
            if None in shape or not self._at_most(start + length, total):
                continue
            starts = []
            rest = ref.offset - start
            for stride in strides:
                steps = 0 if self._at_most(rest + 1, stride) else self._quotient(rest, stride)
                starts.append(size_of(FloorDiv(rest, stride)) if steps is None else steps)
                rest = size_of(sympy.expand(rest - starts[-1] * stride))
            if all(self._at_most(a + b, c) for a, b, c in zip(starts, lengths, shape, strict=True)):
                return _Box((start, length), tuple(shape), tuple(starts), tuple(lengths))
        return None

    def _at_most(self, first: Size, second: Size) -> bool:
        return self._g.holds(Expr.call("le", self._g.expr(first), self._g.expr(second)))

    def _quotient(self, top: Size, bottom: Size) -> Size | None:
        """`top / bottom`, if that is exact."""
        if isinstance(top, int) and isinstance(bottom, int):
            return None if top % bottom else top // bottom
        g = self._g
        if not self._at_most(1, bottom):
            return None
        remainder = Expr.call("mod", g.expr(top), g.expr(bottom))
        if not g.holds(Expr.call("eq", remainder, 0)):
            return None
        exact = sympy.cancel(sympy.sympify(top) / bottom)
        return size_of(exact if sympy.denom(sympy.together(exact)) == 1 else FloorDiv(top, bottom))

    def _indices(self, ref: Ref, shape: Dims) -> GraphValue:
        """The position of each of the view's elements in its flat storage, as a tensor of this `shape`."""
        g = self._g
        places = g.scalar(ref.offset, torch.int64)
        for axis, size in enumerate(shape):
            steps = g.arange(0, size, 1 if size == 1 else ref.strides[axis])
            places = g.op("Add", places, g.reshape(steps, (size, *[1] * (len(shape) - axis - 1))))
        return g.op("Identity", places, shape=shape) if places.sizes != shape else places
