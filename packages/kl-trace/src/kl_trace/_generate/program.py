"""A tape as definitions: for each operator, the value of one element of its result.

Overwriting a whole storage defines a new buffer, so only partial writes and launches change memory.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace

import sympy
import torch

from kl_core import Expr, fold
from kl_trace._generate.accesses import Accesses
from kl_trace._generate.casts import convert
from kl_trace._generate.index import ZERO, Index, Var, flatten, loops, of, unflatten
from kl_trace._generate.ops import Fold, Op
from kl_trace._generate.rewrite import Rewrite, find, guarded, walk
from kl_trace._generate.steps import Define, Kept, PartialWrite, Step
from kl_trace._generate.stores import Store
from kl_trace._generate.target import Target
from kl_trace._generate.values import (
    TRUE,
    Apply,
    Load,
    Reduce,
    Sources,
    TemplateResult,
    TensorBuffer,
    Value,
    bitcast,
    column,
    inside,
    load,
    neutral,
    where,
)
from kl_trace._generate.views import has_same_bits, place_in_view, reinterpreted
from kl_trace._ir.constants import view_of
from kl_trace._ir.tape import Event, KernelLaunch, Operation, Ref, Tape, map_leaves, new_tensor, reads, writes
from kl_trace._sizes.arithmetic import ceil_div, plain, volume
from kl_trace._sizes.shape_env import dense_order
from kl_trace._sizes.symbols import Size, size_of

Indices = Sequence[Index]
Element = Callable[[Indices], Value]
"""A tensor's definition: a function from an element's indices to its value."""

_UNROLLED = 4  # A fold of so few terms is spelled out, with no loop.
_CHUNK = 2048  # The terms in one piece of a long row.
_PARTIAL_ROWS = 4096  # About so many rows keep the whole GPU busy.
_COMBINE = {Fold.SUM: Op.ADD, Fold.PROD: Op.MUL, Fold.MAX: Op.MAXIMUM, Fold.MIN: Op.MINIMUM}


class Unsupported(Exception):
    """Raised by a rule that has no form for its event, which then stays on the tape."""


@dataclass(frozen=True)
class IndexedView:
    """A tensor, as a rule sees it. Its element at `axes` is the element of `buffer` at `indices`."""

    buffer: TensorBuffer
    dtype: torch.dtype
    axes: tuple[Var, ...]
    indices: tuple[Index, ...]
    accesses: Accesses
    ref: Ref | None = None

    @property
    def sizes(self) -> tuple[Size, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def rank(self) -> int:
        return len(self.axes)

    def place(self, indices: Indices, mask: Value | None) -> tuple[Index, ...]:
        """The buffer's indices for an access that is made where `mask` is true."""
        self.accesses.require_inside(indices, self.sizes, mask)
        return tuple(map(Rewrite(dict(zip(self.axes, indices, strict=True))).index, self.indices))

    def at(self, indices: Indices, mask: Value | None = None) -> Value:
        """The element at `indices`, or 0 where `mask` is false."""
        value = load(self.buffer, self.place(indices, mask), mask)
        return value if value.dtype == self.dtype else bitcast(self.dtype, value)

    def tensor(self) -> torch.Tensor | None:
        """The tensor's contents, if it is a weight of a fixed size."""
        if self.buffer.data is None or self.ref is None or not self.ref.is_static:
            return None
        return view_of(self.buffer.data, self.ref, int)


class LoopProgram:
    """The list of steps that a tape becomes, and the methods by which rules add to it.

    Attributes:
        event: The event that is being added. `position`, `operator` and `origin` describe it too.
        current: The buffer that now stands for each storage.
        readers: How many events read each storage.
        by_library: The positions of the matrix products that are left to the runtime.
        shared: Tensors that several events may use, such as a weight in another order.
        check_numbers: The number of each check, by its text.
        copying_checks: The positions of the events whose checks must write a storage, or else their launches would
            be dropped. A check of indices then writes a copy of them, and an assertion writes one of the `tokens`.
        checked: The indices that have a check already, each with the copy that the check writes, if any.
        failed: A scalar that is above 0 if any check so far has failed.
    """

    event: Event
    position: int
    operator: str

    def __init__(self, tape: Tape, target: Target, by_library: Set[int], copying_checks: Set[int]) -> None:
        self.storages = list(tape.storages)
        self.target = target
        self.by_library = by_library
        self.steps: list[Step] = []
        self.current: dict[int, TensorBuffer] = {}
        self.shared: dict[object, list[IndexedView]] = {}
        self.copying_checks = copying_checks
        self.check_numbers: dict[str, int] = {}
        self.checked: dict[object, Ref | None] = {}
        self.tokens: list[TensorBuffer] = []
        self.failed: IndexedView | None = None
        self._accesses = Accesses(target)
        self._states = tape.states()
        self.readers = collections.Counter(storage for event in tape.events for storage in reads(event))
        self._changes: collections.Counter[TensorBuffer] = collections.Counter()
        self._fixed: set[TensorBuffer] = set()

    @property
    def origin(self) -> str:
        return self._accesses.origin

    @origin.setter
    def origin(self, line: str) -> None:
        self._accesses.origin = line

    def buffer(self, storage: int) -> TensorBuffer:
        """The buffer that now stands for a storage of the tape."""
        if storage not in self.current:
            described = self.storages[storage]
            data = None if storage in self._states else described.data
            shape = tuple(map(plain, described.shape))
            self.current[storage] = TensorBuffer(
                described.dtype, shape, storage, data, pinned=data is None, keeps_order=True
            )
        return self.current[storage]

    def check_number(self, text: str) -> int:
        """The number by which a kernel reports the check that `text` describes."""
        return self.check_numbers.setdefault(text, len(self.check_numbers))

    def version(self, buffer: TensorBuffer) -> int:
        """How often `buffer` has been changed in place so far."""
        return self._changes[buffer]

    def is_fixed(self, buffer: TensorBuffer) -> bool:
        """Whether `buffer` is a weight, or has a definition that is elementwise arithmetic on such buffers."""
        return buffer.data is not None or (buffer in self._fixed and not self._changes[buffer])

    def _is_fixed_value(self, value: Value) -> bool:
        nodes = walk([value])
        has_loops = any(isinstance(node, (Reduce, TemplateResult)) for node in nodes)
        return not has_loops and all(self.is_fixed(node.buffer) for node in nodes if isinstance(node, Load))

    def _may_change(self, view: Ref | None) -> Value:
        """Whether a write to `view` is made. As in PyTorch, none to the state or an input follows a failed check."""
        if self.failed is None or view is None:
            return TRUE
        outlasts_call = view.storage in self._states or self.storages[view.storage].kind == "input"
        return self.failed.at([]) <= 0 if outlasts_call else TRUE

    def view(self, ref: Ref) -> IndexedView:
        """The tensor `ref`, as a view of its storage's present buffer."""
        buffer = self.buffer(ref.storage)
        if ref.dtype != buffer.dtype and buffer.data is not None and ref.is_static:
            return self.constant(view_of(buffer.data, ref, int))
        if not has_same_bits(ref.dtype, buffer.dtype):
            buffer = self._in_other_width(buffer, ref.dtype)
        if 0 in ref.sizes or 0 in buffer.shape:
            return self.whole(TensorBuffer(ref.dtype, tuple(map(plain, ref.sizes))))
        axes, indices = self._accesses.of_view(ref, buffer.shape)
        return IndexedView(buffer, ref.dtype, axes, indices, self._accesses, ref)

    def _in_other_width(self, buffer: TensorBuffer, dtype: torch.dtype) -> TensorBuffer:
        """A definition of the bytes of `buffer` as elements of another size. Writing to it is not supported."""
        if torch.bool in (dtype, buffer.dtype):
            raise Unsupported
        elements = self.whole(buffer)

        def read(place: Index) -> Value:
            return elements.at(unflatten(place, buffer.shape))

        count = plain(buffer.size * buffer.dtype.itemsize // dtype.itemsize)
        return self.define([count], lambda at: reinterpreted(read, buffer.dtype, at[0], dtype)).buffer

    def whole(self, buffer: TensorBuffer) -> IndexedView:
        """The view of all of a buffer, in its own shape."""
        axes = loops(buffer.shape)
        return IndexedView(buffer, buffer.dtype, axes, tuple(map(of, axes)), self._accesses)

    def constant(self, tensor: torch.Tensor) -> IndexedView:
        """The view of a new weight with these contents."""
        return self.whole(TensorBuffer(tensor.dtype, tuple(tensor.shape), data=tensor.contiguous(), keeps_order=True))

    def broadcast(self, view: IndexedView, indices: Indices, sizes: Sequence[Size]) -> list[Index]:
        """The indices into `view` of the element at `indices` of a result of `sizes`."""
        paired = zip(reversed(view.sizes), reversed(indices), reversed(sizes), strict=False)
        kept = [index * self._step(own, plain(size)) for own, index, size in paired]
        return [*[ZERO] * (view.rank - len(kept)), *reversed(kept)]

    def _step(self, own: Size, size: Size) -> Size:
        """1 if an operand's axis of the size `own` runs along the result's, and 0 if it is broadcast."""
        target = self.target
        if own == size:
            return 1
        if target.same(own, 1):
            return 0
        if not target.same(own, size):
            # The trace has not tied the two, as with `values` in `x[index] = values`. Each call decides.
            allowed = [Expr.call("eq", target.expr(own), target.expr(other)) for other in (size, 1)]
            target.require(fold("or", allowed), self.origin)
        return 1 if target.same(own, size) or isinstance(own, int) else size_of(sympy.Min(own - 1, 1))

    def read(self, view: IndexedView, indices: Indices, sizes: Sequence[Size]) -> Value:
        """The element of `view` at `indices`, once it is broadcast to `sizes`."""
        return view.at(self.broadcast(view, indices, sizes))

    def define(self, sizes: Sequence[Size], element: Element, *, now: bool = False) -> IndexedView:
        """Define a new tensor, whose elements `element` gives. It is written at once if it is needed `now`."""
        axes = loops(sizes)
        shape = tuple(axis.size for axis in axes)
        value = element([of(axis) for axis in axes])
        buffer = TensorBuffer(value.dtype, shape, sources=self._sources())
        buffer.follows = any(site.buffer.follows and site.buffer.shape == shape for site in find(Load, [value]))
        if 0 not in shape:
            buffer.axes, buffer.value = axes, value
            self.steps.append(Define(buffer, now))
            if self._is_fixed_value(value):
                self._fixed.add(buffer)
        return self.whole(buffer)

    def assign(self, ref: Ref | None, element: Element) -> None:
        """Give each element of `ref` a value, which is rounded to its type."""
        if ref is None or 0 in ref.sizes:
            return
        described = self.storages[ref.storage]
        if ref.dtype != described.dtype:
            raise Unsupported
        order = dense_order(ref.sizes, ref.strides) if ref.offset == 0 else None
        if order is None or not self.target.same(volume(ref.sizes), volume(described.shape)):
            if self._overlays(ref, element):
                return
            self.update(self.view(ref), ref.sizes, lambda at: (at, convert(element(at), ref.dtype), TRUE))
            return
        ordered = [plain(ref.sizes[axis]) for axis in order]
        shape = [plain(size) for size in described.shape]

        def in_memory_order(at: Indices) -> Value:
            if ordered != shape:
                at = unflatten(flatten(at, shape), ordered)
            placed = [at[order.index(axis)] for axis in range(len(order))]
            new = convert(element(placed), ref.dtype)
            is_written = self._may_change(ref)
            return new if is_written is TRUE else where(is_written, new, self.view(ref).at(placed))

        self.current[ref.storage] = self.define(shape, in_memory_order).buffer

    def _overlays(self, ref: Ref, element: Element) -> bool:
        """Make a partial write a new definition, if both it and what it covers come from weights alone.

        So `w[:, ::2] = packed & 15` can be part of a prologue. Returns whether that was done.
        """
        described, old = self.storages[ref.storage], self.buffer(ref.storage)
        is_unwritten = described.kind == "empty" and old.storage is not None and not self._changes[old]
        is_fixed = is_unwritten or (old.data is None and self.is_fixed(old))
        if not (is_fixed and ref.is_static and self._may_change(ref) is TRUE):
            return False
        sample = element([of(axis) for axis in loops(ref.sizes)])
        if not (find(Load, [sample]) and self._is_fixed_value(sample)) or place_in_view(ref, ZERO) is None:
            return False
        new = self.define(ref.sizes, lambda at: convert(element(at), ref.dtype))

        def overlaid(at: Indices) -> Value:
            found = place_in_view(ref, flatten(at, old.shape))
            assert found is not None
            indices, is_covered = found
            return where(is_covered, new.at(indices, is_covered), 0 if is_unwritten else self.whole(old).at(at))

        self.current[ref.storage] = self.define(old.shape, overlaid).buffer
        return True

    def update(
        self,
        view: IndexedView,
        sizes: Sequence[Size],
        element: Callable[[Indices], tuple[Indices, Value, Value]],
        *,
        atomic: Fold | None = None,
    ) -> None:
        """Change some elements of `view` in place.

        For each position within `sizes`, `element` gives indices into `view`, a value, and whether to store it.
        """
        if 0 in sizes or 0 in view.sizes:
            return
        if view.dtype != view.buffer.dtype or (view.ref and self.storages[view.ref.storage].dtype != view.dtype):
            raise Unsupported
        axes = loops(sizes)
        indices, value, mask = element([of(axis) for axis in axes])
        view.buffer.pinned = True
        self._changes[view.buffer] += 1
        store = Store(view.buffer, view.place(indices, mask), value, mask & self._may_change(view.ref), atomic)
        self.steps.append(PartialWrite(store, axes, self._sources()))

    def dense(self, ref: Ref, *, any_order: bool) -> Ref:
        """Return `ref` if it is all of its storage, or a weight. Else return a contiguous copy that a kernel writes.

        With `any_order`, a tensor whose axes are permuted in memory needs no copy.
        """
        order = dense_order(ref.sizes, ref.strides) if ref.offset == 0 else None
        described = self.storages[ref.storage]
        ordered = order is not None and (any_order or order == sorted(order))
        if 0 in ref.sizes or (ref.dtype != described.dtype and torch.bool in (ref.dtype, described.dtype)):
            return ref
        if ordered and ref.dtype == described.dtype and self.target.same(volume(ref.sizes), volume(described.shape)):
            return ref
        if self.buffer(ref.storage).data is not None and ref.is_static:
            return ref
        copy = new_tensor(self.storages, ref.dtype, ref.sizes)
        self.assign(copy, self.view(ref).at)
        return copy

    def with_dense_operands(self, event: Event) -> Event:
        """An operator that stays with the runtime gets copies in place of views, since our copies are faster."""
        if not isinstance(event, Operation):
            return event
        return replace(event, args=map_leaves(event.args, Ref, lambda ref: self.dense(ref, any_order=True)))

    def keep(self, event: Event) -> None:
        """Leave an event on the tape. Its buffers must really be written, each in its own order."""
        storages = event.storages if isinstance(event, KernelLaunch) else (*reads(event), *writes(event))
        buffers = {storage: self.buffer(storage) for storage in storages}
        for buffer in buffers.values():
            buffer.pinned = True
        kept = Kept(event, buffers)
        self.steps.append(kept)
        self._changes.update(kept.writes)

    def fold(
        self,
        kind: Fold,
        outer: Sequence[Size],
        inner: Sequence[Size],
        element: Callable[[Indices, Indices], Value],
        *,
        unroll: int = _UNROLLED,
        strided: bool = False,
        nans: bool = True,
    ) -> IndexedView:
        """Define a tensor of the sizes `outer`. Each of its elements folds `element` over the sizes `inner`.

        A fold of up to `unroll` terms is spelled out. `strided` says that the terms are far apart in memory. With
        `nans=False`, a maximum or minimum may pass over a NaN.
        """
        inner = [plain(size) for size in inner]
        length = volume(inner)
        chunks = self.chunks(volume(outer), length, strided)
        if chunks > 1:
            share = share_of(length, chunks)

            def padded(at: Indices, within: Indices) -> Value:
                term, exists = element_at(functools.partial(element, at[:-1]), inner, at[-1] * share + within[0])
                return where(exists, term, neutral(kind, term.dtype))

            partial = self.fold_whole(kind, [*outer, chunks], [share], padded, nans=nans)
            return self.fold_whole(kind, outer, [chunks], lambda at, within: partial.at([*at, *within]), 16, nans)
        return self.fold_whole(kind, outer, inner, element, unroll, nans)

    def chunks(self, rows: Size, length: Size, strided: bool) -> int:
        """In how many pieces to fold each row first. A few long rows alone would leave most of the GPU idle."""
        count = max(self.target.example(rows), 1)
        terms = self.target.example(length)
        few = 2 * _PARTIAL_ROWS if count * terms >= 1 << 24 else _PARTIAL_ROWS // 2 - 1
        if strided and count * terms >= 1 << 20 and count <= few:
            return min(terms // 256, 8 * _PARTIAL_ROWS // count)
        return min(terms // _CHUNK, _PARTIAL_ROWS // 4 // count) if terms > 8 * _CHUNK else 1

    def fold_whole(
        self,
        kind: Fold,
        outer: Sequence[Size],
        inner: Sequence[Size],
        element: Callable[[Indices, Indices], Value],
        unroll: int = 0,
        nans: bool = True,
    ) -> IndexedView:
        """Like `fold`, but no row is cut into chunks."""
        length = volume(inner)

        def folded(at: Indices) -> Value:
            if length == 0:
                return neutral(kind, element(at, [ZERO] * len(inner)).dtype)
            if isinstance(length, int) and length <= max(unroll, 1):
                terms = (element(at, unflatten(ZERO + step, inner)) for step in range(length))
                return functools.reduce(functools.partial(_combine, kind), terms)
            axis = column(length)
            term = element(at, unflatten(of(axis), inner))
            result = Reduce(kind, axis, term)
            if nans and kind in (Fold.MAX, Fold.MIN) and term.dtype.is_floating_point:
                found = Reduce(Fold.MAX, axis, term.is_nan().to(torch.int32))
                return where(found.eq(0), result, float("nan"))
            return result

        return self.define(outer, folded)

    def _sources(self) -> Sources:
        return {(self.operator, self.origin): None}


def share_of(length: Size, chunks: int) -> Size:
    """The length of each of `chunks` pieces that cover a row. The last ones may be short, or empty."""
    return plain(ceil_div(length, 16 * chunks) * 16)


def element_at(element: Element, sizes: Sequence[Size], place: Index) -> tuple[Value, Value]:
    """Element number `place` of a tensor, and whether it exists. Past the tensor's end, nothing is loaded."""
    axis = Var(volume(sizes))
    exists = inside(place, axis.size)
    return guarded(Rewrite({axis: place})(element(unflatten(of(axis), sizes))), exists), exists


def _combine(kind: Fold, total: Value, term: Value) -> Value:
    if kind is Fold.SUM and term.applies(Op.MUL) and term.dtype.is_floating_point:
        return Apply(Op.FMA, term.dtype, (*term.operands, total))
    return total.apply(_COMBINE[kind], term)
