"""Matrix products: as a reduction for one row, by our kernel, or by the runtime's library."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from kl_trace._capture.tensor_math import widened
from kl_trace._generate.casts import convert
from kl_trace._generate.index import ZERO, loops, of
from kl_trace._generate.ops import Fold
from kl_trace._generate.program import Element, IndexedView, Indices, LoopProgram, Unsupported
from kl_trace._generate.templates.matmul import Matmul
from kl_trace._generate.values import TemplateResult, Value, scalar
from kl_trace._ir.operators import WhenEmpty, decomposes, generated_in_parts, onnx_fault, rule, when_empty
from kl_trace._ir.tape import Operation, Ref, new_tensor
from kl_trace._sizes.symbols import Size

aten = torch.ops.aten


_FEW_TERMS = 4
_LEAST_SHARE = 512


def has_tensor_cores(p: LoopProgram, dtype: torch.dtype) -> bool:
    """Whether our matmul kernel takes this type. It needs tensor cores on every target GPU."""
    if (
        dtype == torch.float32 and p.target.matmul_tf32
    ):  # The library's single TF32 product is then allowed, and faster.
        return False
    return dtype in (torch.float16, torch.bfloat16, torch.float32) and p.target.oldest >= 80


def _product(p: LoopProgram, left: IndexedView, right: IndexedView) -> Element:
    """An element of `left @ right`, not yet rounded where our own kernel computes it."""
    *batch, rows, depth = left.sizes
    columns = right.sizes[-1]
    if not left.dtype.is_floating_point or left.dtype.itemsize == 1:
        raise Unsupported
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
    if not batch and (splits := _splits(p, left, columns)) > 1:
        return _in_shares(p, left, right, splits)
    *axes, k = loops([*(batch or [1]), rows, columns, depth])
    which = [of(axes[0])] if batch else []
    row, column = of(axes[1]), of(axes[2])
    operands = left.at([*which, row, of(k)]), right.at([*which, of(k), column])
    product = Matmul(tuple(axes), k, *operands, position=p.position)
    return lambda at: TemplateResult(torch.float32, product, tuple(at) if batch else (ZERO, *at))


def _splits(p: LoopProgram, left: IndexedView, columns: Size) -> int:
    """Into how many shares a float32 product's depth is cut. It takes several programs to keep a processor busy."""
    rows, depth = left.sizes
    if left.dtype != torch.float32 or not isinstance(depth, int):
        return 1
    tiles = math.ceil(p.target.largest(rows) / 64) * math.ceil(p.target.largest(columns) / 64)
    most = min(6 * p.target.processors // tiles, depth // _LEAST_SHARE, 16)
    return max((count for count in range(2, most + 1) if depth % (32 * count) == 0), default=1)


def _in_shares(p: LoopProgram, left: IndexedView, right: IndexedView, splits: int) -> Element:
    """The product as a sum of `splits` products, each over a share of the depth."""
    sizes = [left.sizes[0], right.sizes[1]]
    *axes, k = loops([splits, *sizes, left.sizes[1] // splits])
    split, row, column = map(of, axes)
    place = split * k.size + of(k)
    product = Matmul(tuple(axes), k, left.at([row, place]), right.at([place, column]), position=p.position)
    shares = p.define([splits, *sizes], lambda at: TemplateResult(torch.float32, product, tuple(at)), now=True)
    return p.fold_whole(Fold.SUM, sizes, [splits], lambda at, which: shares.at([*which, *at]), unroll=splits).at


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
