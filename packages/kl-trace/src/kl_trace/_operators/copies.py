"""Operators that fill tensors, or move elements by a fixed pattern: copies, joins, pads, flips and triangles."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kl_trace._compat.torch_api import PythonMod
from kl_trace._generate.casts import convert
from kl_trace._generate.index import Index, flatten, unflatten
from kl_trace._generate.program import IndexedView, Indices, LoopProgram
from kl_trace._generate.values import TRUE, Value, all_of, computed_in, index_value, inside, scalar, where
from kl_trace._ir.operators import (
    Arguments,
    Call,
    WhenEmpty,
    decomposes,
    demands,
    generated_in_parts,
    onnx_fault,
    rule,
    when_empty,
)
from kl_trace._ir.tape import Operation, Ref
from kl_trace._operators.arguments import replaced, require_shape
from kl_trace._sizes.arithmetic import plain, volume
from kl_trace._sizes.symbols import Size, size_of

aten = torch.ops.aten

prims = torch.ops.prims


_JOINED = 8  # The most pieces of a concatenation that one expression chooses among.


@rule(aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default, prims.convert_element_type.default)
def _copy(p: LoopProgram, out: Ref, x: IndexedView, *_: Any) -> None:
    p.assign(out, x.at)


@rule(aten.copy.default)
def _copy_over(p: LoopProgram, out: Ref, old: IndexedView, x: IndexedView, *_: Any) -> None:
    p.assign(out, lambda at: p.read(x, at, out.sizes))


@rule(aten.full.default)
def _full(p: LoopProgram, out: Ref, sizes: Any, number: Any, *_: Any) -> None:
    p.assign(out, lambda at: scalar(number, out.dtype if isinstance(number, (int, float)) else computed_in(out.dtype)))


@rule(aten.arange.default, aten.arange.start, aten.arange.start_step, prims.iota.default)
def _arange(p: LoopProgram, out: Ref, *_: Any) -> None:
    assert isinstance(p.event, Operation)
    arguments = p.event.arguments
    start, step = (getattr(given, "value", given) for given in (arguments.get("start", 0), arguments.get("step", 1)))
    if not (p.target.expr(start).is_float or p.target.expr(step).is_float):
        wide = torch.int64
    elif out.dtype.is_floating_point:
        wide = computed_in(out.dtype)
    else:
        wide = torch.float64

    def element(at: Indices) -> Value:
        steps = index_value(at[0], wide) * scalar(step, wide)
        return steps if start == 0 else steps + scalar(start, wide)

    p.assign(out, element)


@rule(aten.cat.default)
def _cat(p: LoopProgram, out: Ref, pieces: list[IndexedView], dim: int) -> None:
    axis = dim % len(out.sizes)
    pieces = [piece for piece in pieces if 0 not in piece.sizes]

    def joined(some: Sequence[IndexedView], at: Indices) -> Value:
        starts = itertools.accumulate((piece.sizes[axis] for piece in some), initial=0)
        value = None
        for piece, start in zip(some, starts, strict=False):
            here = inside(at[axis] - start, piece.sizes[axis])
            part = convert(piece.at(replaced(at, axis, at[axis] - start), here), out.dtype)
            value = part if value is None else where(here, part, value)
        assert value is not None
        return value

    if len(pieces) <= _JOINED:
        p.assign(out, functools.partial(joined, pieces))
        return

    def placed(some: Sequence[IndexedView], start: Size, at: Indices) -> tuple[Indices, Value, Value]:
        return replaced(at, axis, at[axis] + start), joined(some, at), TRUE

    result = p.view(out)
    start = 0
    for first in range(0, len(pieces), _JOINED):
        some = pieces[first : first + _JOINED]
        length = plain(sum(piece.sizes[axis] for piece in some))
        p.update(result, replaced(out.sizes, axis, length), functools.partial(placed, some, start))
        start += length


@rule(aten.constant_pad_nd.default)
def _pad(p: LoopProgram, out: Ref, x: IndexedView, pads: Sequence[Size], number: Any) -> None:
    before = [*[0] * (x.rank - len(pads) // 2), *reversed(pads[::2])]

    def element(at: Indices) -> Value:
        shifted = [index - pad for index, pad in zip(at, before, strict=True)]
        here = all_of(map(inside, shifted, x.sizes))
        return where(here, x.at(shifted, here), scalar(number, x.dtype))

    p.assign(out, element)


@rule(aten.flip.default)
def _flip(p: LoopProgram, out: Ref, x: IndexedView, dims: Sequence[int]) -> None:
    flipped = {dim % max(x.rank, 1) for dim in dims}

    def element(at: Indices) -> Value:
        mirrored = [index * -1 + (x.sizes[axis] - 1) if axis in flipped else index for axis, index in enumerate(at)]
        return x.at(mirrored)

    p.assign(out, element)


@rule(aten.roll.default)
def _roll(p: LoopProgram, out: Ref, x: IndexedView, shifts: Sequence[Size], dims: Sequence[int] | None) -> None:
    def back(index: Index, shift: Size, size: Size) -> Index:
        moved: Index = (index + size_of(PythonMod(-shift, size))) % size
        return moved

    def element(at: Indices) -> Value:
        if not dims:
            return x.at(unflatten(back(flatten(at, x.sizes), shifts[0], volume(x.sizes)), x.sizes))
        if x.rank:
            for shift, dim in zip(shifts, dims, strict=True):
                axis = dim % x.rank
                at = replaced(at, axis, back(at[axis], shift, x.sizes[axis]))
        return x.at(at)

    p.assign(out, element)


@rule(aten.tril.default, aten.triu.default)
def _triangle(p: LoopProgram, out: Ref, x: IndexedView, diagonal: Size) -> None:
    def element(at: Indices) -> Value:
        above = index_value(at[-1] - at[-2])
        limit = scalar(diagonal, torch.int64)
        return where(above <= limit if p.operator == "tril" else above >= limit, x.at(at), 0)

    p.assign(out, element)


@decomposes(aten.diagonal_scatter.default)
def _diagonal_scatter(x: Tensor, source: Tensor, *which: int) -> Tensor:
    result = x.clone()
    result.diagonal(*which).copy_(source)
    return result


@demands(aten.select_scatter)
def _source_fills_the_selection(named: Arguments) -> None:
    require_shape("the source", named["src"].shape, named["self"].select(named["dim"], named["index"]).shape)


@demands(aten.slice_scatter)
def _source_fills_the_slice(named: Arguments) -> None:
    part = aten.slice(named["self"], named["dim"], named["start"], named["end"], named["step"])
    require_shape("the source", named["src"].shape, part.shape)


@demands(aten.diagonal_scatter)
def _source_fills_the_diagonal(named: Arguments) -> None:
    part = named["self"].diagonal(named["offset"], named["dim1"], named["dim2"])
    require_shape("the source", named["src"].shape, part.shape)


def _crops(call: Call) -> bool:
    return any(isinstance(pad, int) and pad < 0 for pad in call.named["padding"])


_EDGE_PADS = [getattr(aten, f"{kind}_pad{rank}d") for kind in ("reflection", "replication") for rank in (1, 2, 3)]

generated_in_parts(
    aten.stack, aten.repeat, aten.pixel_shuffle, aten.pixel_unshuffle, aten.channel_shuffle, aten.eye, aten.linspace
)
generated_in_parts(aten.diagonal_copy, aten.unfold_copy, aten.slice_scatter, aten.select_scatter, aten.diag_embed)
generated_in_parts(*_EDGE_PADS)
when_empty(WhenEmpty.RIGHT, aten.cat)
when_empty(
    WhenEmpty.GIVES_EMPTY,
    aten.full,
    aten.arange,
    aten.clone,
    aten._to_copy,
    aten.repeat,
    aten.flip,
    aten.tril,
    aten.triu,
)
onnx_fault("crops before it pads", *_EDGE_PADS, when=_crops)
onnx_fault("takes no dynamic size", aten.roll, when=lambda call: call.takes_a_size)
onnx_fault("spreads a NaN", aten.diagonal_copy, when=lambda call: call.on_floats)
