"""Scatters that keep the greatest, the least or the product. None has a loop that waits for another thread."""

from __future__ import annotations

import math

import torch

from kl_trace._generate.casts import convert
from kl_trace._generate.ops import Fold, Op
from kl_trace._generate.program import IndexedView, Indices, LoopProgram, Unsupported
from kl_trace._generate.rules.indexing import _for_each, _with
from kl_trace._generate.rules.registry import rule
from kl_trace._generate.values import Value, all_of, bitcast, greatest, index_value, inside, where
from kl_trace._ir.tape import Ref

aten = torch.ops.aten

_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}


@rule(aten.scatter_reduce.two)
def _scatter_reduce(
    p: LoopProgram, out: Ref, x: IndexedView, dim: int, index: IndexedView, source: IndexedView, how: str, own: bool
) -> None:
    """Tracing has rewritten sums and means, and the calls that leave out the tensor's `own` elements."""
    if not own or how not in ("amax", "amin", "prod"):
        raise Unsupported
    if how == "prod":
        _product(p, out, x, dim % x.rank, index, source)
    else:
        _extreme(p, out, x, dim, index, source, least=how == "amin")


def _extreme(
    p: LoopProgram, out: Ref, x: IndexedView, dim: int, index: IndexedView, source: IndexedView, *, least: bool
) -> None:
    """Scatter the greatest or the `least`, by an atomic maximum of each element's `ordered_key`."""
    sizes, places = _for_each(x, dim, index)

    def scattered(at: Indices) -> tuple[Indices, Value, Value]:
        indices, valid = places(at)
        return indices, ordered_key(source.at(at), least=least), valid

    def element(at: Indices) -> Value:
        best = keys.at(at)
        if not x.dtype.is_floating_point:
            return ~best if least else best
        number = bitcast(x.at(at).widened().dtype, _mirror_negatives(best))
        return -number if least else number

    keys = p.define(x.sizes, lambda at: ordered_key(x.at(at), least=least))
    p.update(keys, sizes, scattered, atomic=Fold.MAX)
    p.assign(out, element)


def ordered_key(element: Value, *, least: bool) -> Value:
    """An integer that grows with the element, or falls with it if the `least` is to win. NaN is above all."""
    wide = element.widened()
    if not wide.dtype.is_floating_point:
        return ~wide if least else wide
    ordered = _mirror_negatives(bitcast(_BITS[wide.dtype], -wide if least else wide))
    return where(wide.is_nan(), greatest(ordered.dtype), ordered)


def _mirror_negatives(bits: Value) -> Value:
    """Reverse the order of negative floats' bits, which count upwards as the floats fall. It is its own inverse."""
    return where(bits < 0, bits.apply(Op.XOR, greatest(bits.dtype)), bits)


def _product(p: LoopProgram, out: Ref, x: IndexedView, axis: int, index: IndexedView, source: IndexedView) -> None:
    """The GPU has no atomic product, so each element looks through all the indices of its line."""
    if math.prod(index.sizes) == 0:
        p.assign(out, x.at)
        return

    def factor(at: Indices, along: Indices) -> Value:
        position = _with(at, axis, along[0])
        exists = all_of(map(inside, position, index.sizes))
        meant = index.at(position, exists).to(torch.int64).eq(index_value(at[axis]))
        return where(exists & meant, source.at(position, exists).widened(), 1)

    product = p.fold(Fold.PROD, x.sizes, [index.sizes[axis]], factor)
    p.assign(out, lambda at: convert(x.at(at).widened() * product.at(at), x.dtype))
