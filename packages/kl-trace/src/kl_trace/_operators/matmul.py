"""Matrix products: as a reduction for one row, by our kernel, or by the runtime's library."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kl_trace._capture.tensor_math import widened
from kl_trace._generate.casts import convert
from kl_trace._generate.index import ZERO, Index, Var, loops, of
from kl_trace._generate.ops import Fold
from kl_trace._generate.program import Element, IndexedView, Indices, LoopProgram, Unsupported
from kl_trace._generate.prologue import prologue_of
from kl_trace._generate.templates.base import Template
from kl_trace._generate.templates.matmul import Matmul, Product
from kl_trace._generate.templates.quantised_matmul import STREAMING_ROWS, RepackedProduct
from kl_trace._generate.values import TemplateResult, Value, scalar
from kl_trace._ir.operators import WhenEmpty, decomposes, generated_in_parts, onnx_fault, rule, when_empty
from kl_trace._ir.tape import Operation, Ref, new_tensor
from kl_trace._kernels.archs import TENSOR_CORES
from kl_trace._sizes.symbols import Size

aten = torch.ops.aten


_FEW_TERMS = 4  # A product with at most this depth is a plain sum, and uses no tensor cores.
_LEAST_SHARE = 512  # The least depth of one share, where a product's depth is split among programs (split-K).


def has_tensor_cores(p: LoopProgram, dtype: torch.dtype) -> bool:
    """Whether our matmul kernel takes this type. It needs tensor cores on every target GPU."""
    # If TF32 is allowed, the library's single TF32 product is faster than our three.
    if dtype == torch.float32 and p.target.matmul_tf32:
        return False
    return dtype in (torch.float16, torch.bfloat16, torch.float32) and p.target.oldest >= 80


def _product(p: LoopProgram, left: IndexedView, right: IndexedView) -> Element:
    """An element of `left @ right`, not yet rounded where our own kernel computes it."""
    *batch, rows, depth = left.sizes
    columns = right.sizes[-1]
    if not left.dtype.is_floating_point or left.dtype.itemsize == 1:
        raise Unsupported
    if not batch and 0 not in (*left.sizes, columns) and (quantised := _with_prologue(p, left, right)) is not None:
        return quantised
    if 1 in (rows, columns) or 0 in (*left.sizes, columns) or (isinstance(depth, int) and depth <= _FEW_TERMS):

        def term(at: Indices, k: Indices) -> Value:
            return left.at([*at[:-1], k[0]]).widened() * right.at([*at[:-2], k[0], at[-1]]).widened()

        strided = columns != 1 and right.ref is not None and right.ref.strides[-2] != 1
        return p.fold(Fold.SUM, [*batch, rows, columns], [depth], term, strided=strided).at
    assert left.ref is not None and right.ref is not None
    if p.position in p.by_library or not has_tensor_cores(p, left.dtype):
        result = new_tensor(p.storages, left.dtype, (*left.ref.sizes[:-1], right.ref.sizes[-1]))
        op = aten.bmm.default if batch else aten.mm.default
        p.keep(p.with_dense_operands(Operation(op, (left.ref, right.ref), {}, (result,), p.origin)))
        return p.view(result).at
    left.buffer.keeps_order = right.buffer.keeps_order = True
    if not batch:

        def share(axes: tuple[Var, ...], k: Var, place: Index) -> Template:
            return Matmul(axes, k, left.at([of(axes[1]), place]), right.at([place, of(axes[2])]), position=p.position)

        return in_shares(p, (rows, depth, columns), _splits(p, left, columns), share)
    *axes, k = loops([*batch, rows, columns, depth])
    which, row, column = map(of, axes)
    operands = left.at([which, row, of(k)]), right.at([which, of(k), column])
    product = Matmul(tuple(axes), k, *operands, position=p.position)
    return lambda at: TemplateResult(torch.float32, product, tuple(at))


def _with_prologue(p: LoopProgram, left: IndexedView, right: IndexedView) -> Element | None:
    """The product, if `right` is computed from smaller weights. The kernel then computes it block by block."""
    if left.dtype == torch.float64 or p.target.oldest < TENSOR_CORES or right.sizes[1] == 1:
        return None
    sizes = (*left.sizes, right.sizes[1])
    weight = prologue_of(p, lambda column, place: right.at([place, column]), *reversed(right.sizes))
    if weight is None or (left.sizes[0] == 1 and not weight.is_repacked):
        return None  # For one row, a reduction inlines a weight that is not repacked.
    left.buffer.keeps_order = True

    def product(axes: tuple[Var, ...], k: Var, place: Index) -> Template:
        operands = left.at([of(axes[1]), place]), weight.at(of(axes[2]), place)
        if not weight.is_repacked:
            return Product(axes, k, *operands, precision="tf32x3")
        return RepackedProduct(axes, k, *operands, fields=weight.fields, span=weight.span)

    splits = splits_for_few_rows(p, sizes, weight.fields * weight.span) if weight.is_repacked else 1
    return in_shares(p, sizes, splits, product)


def splits_for_few_rows(p: LoopProgram, sizes: Sequence[Size], step: int) -> int:
    """Into how many shares of whole steps to cut the depth, so that enough programs read a quantised weight at once."""
    rows, depth, columns = sizes
    if not isinstance(depth, int) or p.target.largest(rows) > STREAMING_ROWS:
        return 1
    tiles = math.ceil(p.target.largest(columns) / 64)
    return share_count(depth, step, most=min(5 * p.target.processors // tiles, 8))


def _splits(p: LoopProgram, left: IndexedView, columns: Size) -> int:
    """Into how many shares a float32 product's depth is cut. It takes several programs to keep a processor busy."""
    rows, depth = left.sizes
    if left.dtype != torch.float32 or not isinstance(depth, int):
        return 1
    tiles = math.ceil(p.target.largest(rows) / 64) * math.ceil(p.target.largest(columns) / 64)
    return share_count(depth, 32, most=min(6 * p.target.processors // tiles, 16))


def share_count(depth: int, step: int, *, most: int, fewest: int = 2, shortest: int = _LEAST_SHARE) -> int:
    """The greatest count from `fewest` to `most` that cuts `depth` into equal shares of whole steps, or else 1."""
    counts = range(fewest, min(most, depth // shortest) + 1)
    return max((count for count in counts if depth % (step * count) == 0), default=1)


def in_shares(
    p: LoopProgram,
    sizes: Sequence[Size],
    splits: int,
    make: Callable[[tuple[Var, ...], Var, Index], Template],
    dtype: torch.dtype = torch.float32,
) -> Element:
    """A product as a sum of `splits` products, each over a share of the depth.

    `sizes` are its rows, its depth and its columns. `make` gives the template for its axes, the loop over one share,
    and the place of that loop in the whole depth.
    """
    rows, depth, columns = sizes
    *axes, k = loops([splits, rows, columns, depth if splits == 1 else depth // splits])
    product = make(tuple(axes), k, of(axes[0]) * k.size + of(k))
    if splits == 1:
        return lambda at: TemplateResult(dtype, product, (ZERO, *at))
    return sum_of_shares(p, splits, [rows, columns], lambda at: TemplateResult(dtype, product, tuple(at))).at


def sum_of_shares(p: LoopProgram, splits: int, sizes: Sequence[Size], share: Element) -> IndexedView:
    """Write `splits` partial results of these `sizes`, and define their sum. The first index of `share` counts them."""
    shares = p.define([splits, *sizes], share, now=True)
    return p.fold_whole(Fold.SUM, sizes, [splits], lambda at, which: shares.at([*which, *at]), unroll=splits)


@rule(aten.mm.default, aten.bmm.default)
def _mm(p: LoopProgram, out: Ref, left: IndexedView, right: IndexedView) -> None:
    p.assign(out, _product(p, left, right))


@rule(aten.addmm.default, aten.baddbmm.default)
def _addmm(
    p: LoopProgram, out: Ref, bias: IndexedView, left: IndexedView, right: IndexedView, beta: Any, alpha: Any
) -> None:
    product = _product(p, left, right)

    def element(at: Indices) -> Value:
        value = product(at).widened()
        value *= scalar(alpha, value.dtype)
        if beta == 0:  # The bias is not read, so a NaN in it does not spread.
            return value
        return value + convert(p.read(bias, at, out.sizes), value.dtype) * scalar(beta, value.dtype)

    p.assign(out, element)


@decomposes(aten._cdist_forward.default)
def _distances(first: Tensor, second: Tensor, power: float, mode: int | None) -> Tensor:
    differences = widened(first).unsqueeze(-2) - widened(second).unsqueeze(-3)
    if power == math.inf:  # PyTorch's maximum passes over a NaN here.
        differences = differences.masked_fill(differences.isnan(), 0)
    return torch.linalg.vector_norm(differences, power, dim=-1).to(first.dtype)  # type: ignore[no-any-return]


@decomposes(aten._trilinear.default)
def _trilinear(*arguments: Any) -> Tensor:
    """The product behind `F.bilinear`. Its arguments are three factors, the new axes of each, and the axes to sum."""
    factors = [widened(factor) for factor in arguments[:3]]
    rank = factors[0].ndim + len(arguments[3])
    operands = []
    for factor, added in zip(factors, arguments[3:6], strict=True):
        operands += [factor, [axis for axis in range(rank) if axis not in [at % rank for at in added]]]
    kept = [axis for axis in range(rank) if axis not in [at % rank for at in arguments[6]]]
    return torch.einsum(*operands, kept).to(arguments[0].dtype)


generated_in_parts(aten.mv, aten.dot, aten.addmv, aten.linalg_cross)
when_empty(WhenEmpty.GIVES_EMPTY, aten.mm, aten.addmm, aten.bmm)
onnx_fault("reads the bias that it should ignore", aten.baddbmm, when=lambda call: call.named["beta"] == 0)
