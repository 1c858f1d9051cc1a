"""Operators that write, add or reduce elements at the positions that a tensor gives.

No kernel here has a loop that waits for another thread.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kl_trace._capture.tensor_math import widened
from kl_trace._compat.torch_api import OpOverload
from kl_trace._generate.casts import convert
from kl_trace._generate.index import ZERO, loops, of
from kl_trace._generate.ops import Fold, Op
from kl_trace._generate.program import Element, IndexedView, Indices, LoopProgram, Unsupported
from kl_trace._generate.values import Value, all_of, bitcast, computed_in, constant, index_value, inside, scalar, where
from kl_trace._ir.operators import (
    Arguments,
    Call,
    Goal,
    decomposes,
    demands,
    indices,
    onnx_fault,
    rejects,
    rewrites,
    rule,
    works_in_place,
)
from kl_trace._ir.tape import Operation, Ref
from kl_trace._operators.arguments import replaced, require_shape
from kl_trace._operators.ordering import mirror_negatives, ordered_key
from kl_trace._operators.places import (
    MASKS,
    Places,
    advanced,
    advanced_indices,
    along_axis,
    flat_index,
    for_each_element,
    index_along_dim,
    require_index_fits,
)
from kl_trace._sizes.arithmetic import known_factor, volume
from kl_trace._sizes.symbols import Size

aten = torch.ops.aten

_ATOMIC = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)
_FEW_TERMS = 64  # So few terms are quick however many of them meet.
_MANY_TERMS = 1 << 16  # With fewer, further launches cost more than copies of the target gain.
_TERMS_IN_A_COPY = 16  # Each element of a copy gets at least so many terms, on average.
_SPREAD_ELEMENTS = 1 << 19  # All copies together have at most this many elements.
_MAX_COPIES = 32  # The most copies of the target that a scatter adds in. See `_copies_to_add_in`.
_Term = Callable[[Indices], tuple[Indices, Value, Value]]
"""For a position in the source: the indices in the target, the value to write there, and whether to write it."""
_SCATTERS = {
    *(aten.index_put.default, aten.index_copy.default, aten.index_add.default),
    *(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor),
    *(aten.scatter.src, aten.scatter.value, aten.scatter_add.default),
}
_SUMS = (aten.index_put.default, aten.index_add.default, aten.scatter_add.default)


def _adds(call: Call) -> bool:
    """Whether a call of one of `_SUMS` adds its values. Only `index_put` may overwrite."""
    return bool(call.named.get("accumulate", True))


@works_in_place(*_SCATTERS)
def _has_a_kernel(event: Operation) -> bool:
    """Whether the rule takes this scatter. It then works in place too."""
    named = event.arguments
    name = event.op.overloadpacket.__name__
    target = named["self"]
    indices = [index for index in named.get("indices") or [named["index"]] if index]
    adds = event.op in _SUMS and _adds(Call(event))
    if any(index.dtype in MASKS for index in indices) or (adds and target.dtype not in _ATOMIC):
        return False
    if name.startswith("scatter") and len(indices[0].sizes) != len(target.sizes):
        return False
    return bool(target.sizes) and not (target.dtype.is_floating_point and target.dtype.itemsize == 1)


def _scatter(
    p: LoopProgram,
    out: Ref,
    x: IndexedView,
    locate: Callable[[IndexedView], tuple[Sequence[Size], Places]],
    source: Any,
    adds: bool,
    alpha: Any = 1,
) -> None:
    """The rule of every scatter. Where the result is the argument itself, only the scattered elements are written."""
    assert isinstance(p.event, Operation)
    if not _has_a_kernel(p.event):
        raise Unsupported
    sizes, places = locate(x)

    def element(at: Indices) -> tuple[Indices, Value, Value]:
        indices, valid = places(at)
        if not isinstance(source, IndexedView):
            return indices, scalar(source, x.dtype), valid
        value = source.at(at) if p.operator.startswith("scatter") else p.read(source, at, sizes)
        if alpha != 1:
            value = value.widened() * scalar(alpha, value.widened().dtype)
        return indices, convert(value, x.dtype), valid

    copies = _copies_to_add_in(p, x, sizes, places) if adds else 0
    if copies:
        totals = _added_apart(p, x.sizes, sizes, element, computed_in(x.dtype), copies)
        p.assign(out, lambda at: x.at(at).widened() + totals.at(at))
        return
    if out != x.ref:
        p.assign(out, x.at)
    p.update(p.view(out), sizes, element, atomic=Fold.SUM if adds else None)


def _copies_to_add_in(p: LoopProgram, x: IndexedView, sizes: Sequence[Size], places: Places) -> int:
    """How many wide copies of `x` a scatter should add in. With 0, it adds to `x` itself.

    Atomics on one address wait for each other, so a histogram gains from several copies. An atomic on a single 16-bit
    number is a loop that retries, whose time grows with the square of the number of equal indices. So a 16-bit target
    gains even from one float32 copy, unless its elements can be added in pairs.
    """
    terms, size = (p.target.example(volume(each)) for each in (sizes, x.sizes))
    if terms == 0 or size == 0:
        return 0
    most_terms, greatest_size = (p.target.largest(volume(each)) for each in (sizes, x.sizes))
    copies = min(terms // size // _TERMS_IN_A_COPY, _SPREAD_ELEMENTS // greatest_size, _MAX_COPIES)
    if terms >= _MANY_TERMS and copies > 1:
        return 1 << (copies.bit_length() - 1)
    if x.dtype.itemsize > 2 or most_terms <= _FEW_TERMS or size > max(16 * terms, _SPREAD_ELEMENTS):
        return 0
    axes = loops(sizes)
    indices, _ = places([of(axis) for axis in axes])
    adds_rows = bool(axes) and indices[-1].atom is axes[-1] and not any(axes[-1] in one.free for one in indices[:-1])
    has_pairs = adds_rows and known_factor(x.sizes[-1]) % 2 == 0 and known_factor(sizes[-1]) % 2 == 0
    return 0 if has_pairs and (x.dtype == torch.float16 or p.target.oldest >= 90) else 1


def _added_apart(
    p: LoopProgram, shape: Sequence[Size], sizes: Sequence[Size], element: _Term, dtype: torch.dtype, copies: int = 1
) -> IndexedView:
    """A new tensor of `shape` that sums the terms which `element` gives. Neighbouring terms go to other copies."""
    nothing = constant(-0.0 if dtype.is_floating_point else 0, dtype)  # Adding +0.0 would change a -0.0.
    totals = p.define([copies, *shape], lambda at: nothing)

    def spread(at: Indices) -> tuple[Indices, Value, Value]:
        indices, value, valid = element(at)
        along_indices = [index for index in at if index.free & valid.free]
        return [sum(along_indices, ZERO) % copies, *indices], value.to(dtype), valid

    p.update(totals, sizes, spread, atomic=Fold.SUM)
    return p.fold(Fold.SUM, shape, [copies], lambda at, copy: totals.at([*copy, *at]), unroll=copies)


@rule(aten.index_put.default)
def _index_put(
    p: LoopProgram, out: Ref, x: IndexedView, indices: Sequence[IndexedView | None], source: IndexedView, adds: bool
) -> None:
    _scatter(p, out, x, lambda target: advanced(p, target, indices), source, adds)


@rule(aten.index_copy.default, aten.index_add.default)
def _index_write(
    p: LoopProgram, out: Ref, x: IndexedView, dim: int, index: IndexedView, source: IndexedView, alpha: Any = 1
) -> None:
    _scatter(p, out, x, lambda target: along_axis(target, dim, index), source, p.operator == "index_add", alpha)


@rule(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _index_fill(p: LoopProgram, out: Ref, x: IndexedView, dim: int, index: IndexedView, value: Any) -> None:
    _scatter(p, out, x, lambda target: along_axis(target, dim, index, wraps=True), value, False)


@rule(aten.scatter.src, aten.scatter.value, aten.scatter_add.default)
def _scatter_each(p: LoopProgram, out: Ref, x: IndexedView, dim: int, index: IndexedView, source: Any) -> None:
    _scatter(p, out, x, lambda target: for_each_element(target, dim, index), source, p.operator == "scatter_add")


@rule(aten.scatter_reduce.two)
def _scatter_reduce(
    p: LoopProgram, out: Ref, x: IndexedView, dim: int, index: IndexedView, source: IndexedView, how: str, own: bool
) -> None:
    """The rule for scattered extremes and products. `own` is `include_self`.

    `_simpler_scatter` has already rewritten sums, means, and the calls that leave out the tensor's own elements.
    """
    if not own or how not in ("amax", "amin", "prod"):
        raise Unsupported
    if how == "prod" and computed_in(x.dtype) == torch.float32:
        _product_by_logarithms(p, out, x, dim, index, source)
    elif how == "prod":
        _product(p, out, x, dim % x.rank, index, source)
    else:
        _extreme(p, out, x, dim, index, source, least=how == "amin")


def _extreme(
    p: LoopProgram, out: Ref, x: IndexedView, dim: int, index: IndexedView, source: IndexedView, *, least: bool
) -> None:
    """Scatter the greatest or the `least`, by an atomic maximum of each element's `ordered_key`."""
    sizes, places = for_each_element(x, dim, index)

    def scattered(at: Indices) -> tuple[Indices, Value, Value]:
        indices, valid = places(at)
        return indices, ordered_key(source.at(at), least=least), valid

    def element(at: Indices) -> Value:
        best = keys.at(at)
        if not x.dtype.is_floating_point:
            return ~best if least else best
        number = bitcast(x.at(at).widened().dtype, mirror_negatives(best))
        return -number if least else number

    keys = p.define(x.sizes, lambda at: ordered_key(x.at(at), least=least))
    p.update(keys, sizes, scattered, atomic=Fold.MAX)
    p.assign(out, element)


def _product_by_logarithms(
    p: LoopProgram, out: Ref, x: IndexedView, dim: int, index: IndexedView, source: IndexedView
) -> None:
    """The GPU has no atomic product, so this adds logarithms and counts the negative factors.

    Logarithms in float64 lose far less than one rounding to float32 does. Zeros, infinities and NaNs need no care.
    """
    sizes, places = for_each_element(x, dim, index)

    def total(term: Callable[[Value], Value], dtype: torch.dtype) -> Element:
        def scattered(at: Indices) -> tuple[Indices, Value, Value]:
            indices, valid = places(at)
            return indices, term(source.at(at).widened()), valid

        return _added_apart(p, x.sizes, sizes, scattered, dtype).at

    logarithm = total(lambda factor: factor.apply(Op.ABS).to(torch.float64).apply(Op.LOG), torch.float64)
    negatives = total(lambda factor: bitcast(torch.int32, factor) < 0, torch.int32)

    def element(at: Indices) -> Value:
        product = x.at(at).widened().to(torch.float64) * logarithm(at).apply(Op.EXP)
        is_even = (negatives(at) & constant(1, torch.int32)).eq(0)
        return where(is_even, product, -product).to(torch.float32)

    p.assign(out, element)


def _product(p: LoopProgram, out: Ref, x: IndexedView, axis: int, index: IndexedView, source: IndexedView) -> None:
    """The exact product, for integers and float64: each element looks through all the indices of its line."""
    if math.prod(index.sizes) == 0:
        p.assign(out, x.at)
        return

    def factor(at: Indices, along: Indices) -> Value:
        position = replaced(at, axis, along[0])
        exists = all_of(map(inside, position, index.sizes))
        meant = index.at(position, exists).to(torch.int64).eq(index_value(at[axis]))
        return where(exists & meant, source.at(position, exists).widened(), 1)

    product = p.fold(Fold.PROD, x.sizes, [index.sizes[axis]], factor)
    p.assign(out, lambda at: convert(x.at(at).widened() * product.at(at), x.dtype))


@rewrites(aten.scatter.src, aten.scatter_add.default, aten.scatter_reduce.two)
def _simpler_scatter(
    op: OpOverload, value: Tensor, dim: int, index: Tensor, source: Tensor, *how: str, **options: Any
) -> Any:
    """Reduce a scatter to the forms that later stages know.

    In those, the source has the index's shape, and a `scatter_reduce` is an extreme or a product that includes `value`.
    """
    if 0 in (value.ndim, index.ndim, source.ndim):
        value_1d, index, source = torch.atleast_1d(value, index, source)
        return op(value_1d, dim, index, source, *how, **options).view(value.shape)
    if source.ndim == index.ndim and source.shape != index.shape:
        return op(value, dim, index, source[tuple(slice(size) for size in index.shape)], *how, **options)
    if not how:
        return NotImplemented
    include_self = options.get("include_self", True)
    if how == ("mean",):
        wide, terms = widened(value), widened(source)  # In bfloat16, a count would stop at 256.
        start = wide if include_self else torch.zeros_like(wide)
        total = start.scatter_add(dim, index, terms)
        count = torch.full_like(wide, 1 if include_self else 0).scatter_add(dim, index, torch.ones_like(terms))
        divide = torch.div if value.is_floating_point() else torch.floor_divide
        return torch.where(count != 0, divide(total, count + (count == 0)).to(value.dtype), value)
    if not include_self:
        cleared = value.scatter(dim, index, torch.full_like(source, _neutral(how[0], value.dtype)))
        return op(cleared, dim, index, source, *how)
    if how == ("sum",):
        return value.scatter_add(dim, index, source)
    return NotImplemented


def _neutral(how: str, dtype: torch.dtype) -> float:
    """The value that leaves the reduction `how` unchanged, such as 1 for "prod"."""
    if how in ("sum", "prod") or dtype == torch.bool:
        return how in ("prod", "amin")
    if dtype.is_floating_point:
        return math.inf if how == "amin" else -math.inf
    return torch.iinfo(dtype).max if how == "amin" else torch.iinfo(dtype).min


def _adds_narrow_integers(call: Call, goal: Goal) -> bool:
    return _adds(call) and not call.on_floats and call.first.dtype not in _ATOMIC


@rewrites(*_SUMS, when=_adds_narrow_integers)
def _added_in_int32(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A GPU has no atomic sum for these types. Narrowing the total wraps around as their own sum does."""
    terms_at = 1 if op is aten.index_put.default else 2
    widened_args = [*args[:terms_at], args[terms_at].int(), *args[terms_at + 1 :]]
    total: Tensor = op(x.int(), *widened_args, **kwargs)
    return total.to(x.dtype)


decomposes(aten._unsafe_index_put.default)(aten.index_put.default)  # Unpooling hands it the user's indices.


@decomposes(aten.index_reduce.default)
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, *, include_self: bool = True) -> Tensor:
    lines, parts = (torch.atleast_1d(tensor).movedim(dim, -1) for tensor in (x, source))
    reduced: Tensor = lines.scatter_reduce(-1, index.long().expand_as(parts), parts, how, include_self=include_self)
    return reduced.movedim(-1, dim).reshape(x.shape)


@decomposes(aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter_with_reduce(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str) -> Tensor:
    if not isinstance(source, Tensor):
        source = x.new_full(index.shape, source)
    return x.scatter_reduce(dim, index, source, {"add": "sum", "multiply": "prod"}[reduce])


@decomposes(aten.put.default)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).view(x.shape)


@decomposes(aten.masked_scatter.default)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """`masked_scatter` as a gather from the source. A source that is too short is reported as an index out of range."""
    x, mask = torch.broadcast_tensors(x, mask)
    ranks = torch.where(mask, mask.flatten().cumsum(0).view(mask.shape), 0)
    return torch.where(mask, torch.take(torch.cat([source.new_zeros(1), source.flatten()]), ranks), x)


@demands(aten.index_put, aten._unsafe_index_put)
def _values_broadcast_to_the_indexed_shape(named: Arguments) -> None:
    named["values"].expand(aten.index(named["self"], named["indices"]).shape)


@demands(aten.index_add, aten.index_copy, aten.index_reduce)
def _one_slice_for_each_index(named: Arguments) -> None:
    wanted = list(named["self"].shape) or [1]
    wanted[named["dim"]] = named["index"].numel()
    require_shape("the source", named["source"].shape or [1], wanted)


@demands(aten.put)
def _one_element_for_each_index(named: Arguments) -> None:
    require_shape("the flattened source", [named["source"].numel()], [named["index"].numel()])


@rejects(aten.masked_scatter)
def _too_few_values(named: Arguments) -> str | None:
    wanted = int(torch.broadcast_tensors(named["mask"], named["self"])[0].count_nonzero())
    given = named["source"].numel()
    return f"{given} values for {wanted} masked places" if wanted > given else None


def _takes_an_awkward_number(call: Call) -> bool:
    return "value" in call.named and (call.takes_a_size or call.first.dtype == torch.bfloat16)


_BY_ELEMENT = (aten.scatter, aten.scatter_add, aten.scatter_reduce)
demands(*_BY_ELEMENT)(require_index_fits)
indices(*_BY_ELEMENT, aten.index_copy, aten.index_add, aten.index_reduce)(index_along_dim)
indices(aten.index_fill)(functools.partial(index_along_dim, wraps=True))
indices(aten.put)(flat_index)
indices(aten.index_put, aten._unsafe_index_put)(advanced_indices)

onnx_fault("passes over a NaN, or never ends on one", aten.scatter_reduce)
onnx_fault("cannot hold that number", aten.scatter, when=_takes_an_awkward_number)
# On the GPU, ONNX Runtime's ScatterND adds only float32 and float16. In older releases, its ScatterElements adds the
# bits of integers as if they were floats.
onnx_fault("cannot add integers", *_SUMS, when=lambda call: _adds(call) and not call.on_floats)
onnx_fault(
    "cannot add in float64",
    aten.index_put.default,
    aten.index_add.default,
    when=lambda call: _adds(call) and call.first.dtype == torch.float64,
)
