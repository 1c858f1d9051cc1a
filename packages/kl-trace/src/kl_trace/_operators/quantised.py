"""Products of float8 and integer operands, PyTorch's packed weights, and fake quantisation."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kl_trace._capture.tensor_math import widened
from kl_trace._example.origin import refusal
from kl_trace._generate.index import ZERO, Index, Var, of
from kl_trace._generate.program import Element, IndexedView, LoopProgram
from kl_trace._generate.templates.base import Template
from kl_trace._generate.templates.matmul import FLOAT8_RUN
from kl_trace._generate.templates.quantised_matmul import ByteProduct
from kl_trace._generate.values import Value, scalar
from kl_trace._ir.operators import Call, Goal, decomposes, own_operator, rule, traced_as, traces_function
from kl_trace._ir.tape import Ref, leaves, map_leaves, named_arguments
from kl_trace._kernels.archs import TENSOR_CORES
from kl_trace._operators.arguments import replaced, require_shape
from kl_trace._operators.matmul import in_shares, splits_for_few_rows

aten = torch.ops.aten

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)

# Each scale is a matrix here. For a `left` of (rows, depth), `left_scale` is (1, 1) to scale the whole tensor,
# (rows, 1) to scale each row, and (rows, depth / 128) or (rows / 128, depth / 128) to scale blocks. `right_scale` is
# the same, transposed.
_SCALED_MM = own_operator(
    "scaled_mm(Tensor left, Tensor right, Tensor left_scale, Tensor right_scale, int[] blocks, bool fast) -> Tensor",
    lambda *arguments: _scaled_in_float32(*arguments),
    lambda left, right, *_: left.new_empty(left.shape[0], right.shape[1], dtype=torch.float32),
)


def _scaled_in_float32(
    left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, blocks: Sequence[int], fast: bool
) -> Tensor:
    """`scaled_mm` in ordinary operators. `blocks` has how many rows, and how many columns, share a scale. 0 is all."""

    def scaled(matrix: Tensor, scale: Tensor, block: int) -> Tensor:
        if block > 1:
            scale = scale.repeat_interleave(block, 0)[: matrix.shape[0]]
        if scale.shape[1] > 1:
            scale = scale.repeat_interleave(FLOAT8_RUN, 1)[:, : matrix.shape[1]]
        return matrix.float() * scale

    return scaled(left, left_scale, blocks[0]) @ scaled(right.T, right_scale.T, blocks[1]).T


def _without_tensor_cores(call: Call, goal: Goal) -> bool:
    return not goal.generates or goal.oldest_arch < TENSOR_CORES


decomposes(_SCALED_MM, when=_without_tensor_cores)(_scaled_in_float32)


def _scaled(
    operands: Sequence[Tensor], scales: Sequence[Tensor], blocks: Sequence[int], bias: Tensor | None, fast: bool
) -> Tensor:
    left, right = operands
    if left.ndim != 2 or right.ndim != 2 or left.shape[1] != right.shape[0]:
        raise RuntimeError(f"scaled_mm cannot multiply {left.shape} by {right.shape}")
    if left.dtype not in _FLOAT8 or right.dtype not in _FLOAT8 or {scale.dtype for scale in scales} != {torch.float32}:
        raise refusal(
            f"gives scaled_mm {left.dtype} and {right.dtype}, with scales of {scales[0].dtype}",
            "Use float8 operands and float32 scales. The MX and NVFP4 formats are not compiled.",
        )
    result: Tensor = _SCALED_MM(left, right, *scales, blocks, fast)
    return result if bias is None else result + bias.flatten()


@traced_as(aten._scaled_mm.default)
def _scaled_mm(*args: Any, **kwargs: Any) -> Tensor:
    """The first form of `scaled_mm`, where the shapes of the scales say what each covers."""
    named = named_arguments(aten._scaled_mm.default, args, kwargs)
    left, right, *scales = (named[name] for name in ("self", "mat2", "scale_a", "scale_b"))
    dtype = named["out_dtype"] or left.dtype
    if scales[0].dtype != torch.float32 or scales[0].ndim != 2 or scales[1].numel() == 1 == scales[0].numel():
        blocks = [0, 0]
        scales = [scale.reshape(1, 1) if scale.dtype == torch.float32 else scale for scale in scales]
    else:
        blocks = [_block(scales[0].shape[0], left.shape[0]), _block(scales[1].shape[1], right.shape[1])]
        runs = 1 if scales[0].shape[1] == 1 else _count(left.shape[1], FLOAT8_RUN)
        require_shape("the scales along the depth", [scales[0].shape[1], scales[1].shape[0]], [runs, runs])
    result = _scaled((left, right), scales, blocks, named["bias"], named["use_fast_accum"])
    if dtype in _FLOAT8:
        raise refusal("has _scaled_mm give float8", "Ask for a wider out_dtype, and convert the result.")
    return result.to(dtype)


def _count(size: Any, block: int) -> Any:
    return (size + block - 1) // block


def _block(scales: Any, size: Any) -> int:
    """How many of `size` rows share each of so many `scales`."""
    if scales == size:
        return 1
    require_shape("a scale", [scales], [_count(size, FLOAT8_RUN)])
    return FLOAT8_RUN


@traced_as(aten._scaled_mm_v2.default)
def _scaled_mm_by_recipe(*args: Any, **kwargs: Any) -> Tensor:
    """`F.scaled_mm`, with a scale for each tensor or for each row."""
    named = named_arguments(aten._scaled_mm_v2.default, args, kwargs)
    left, right = named["self"], named["mat2"]
    recipes = (*named["recipe_a"], *named["recipe_b"])
    dtype = named["out_dtype"] or left.dtype
    is_tensor_wise, is_row_wise = recipes == (0, 0), recipes == (1, 1)
    if not (is_tensor_wise or is_row_wise) or named["contraction_dim"] or dtype in _FLOAT8:
        raise refusal(
            "has scaled_mm take block scales, contract other axes, or give float8",
            "Use TensorWise or RowWise scales. torch._scaled_mm also takes blocks of 128.",
        )
    rows, columns = (left.shape[0], right.shape[1]) if is_row_wise else (1, 1)
    scales = named["scale_a"][0].reshape(rows, 1), named["scale_b"][0].reshape(1, columns)
    # These recipes' numbers also serve as `blocks`, where 0 is a scale for all rows and 1 a scale for each.
    return _scaled((left, right), scales, recipes, named["bias"], named["use_fast_accum"]).to(dtype)


@rule(_SCALED_MM)
def _scaled_product(p: LoopProgram, out: Ref, left: IndexedView, right: IndexedView, *others: Any) -> None:
    left_scale, right_scale, blocks, fast = others

    def scales(row: Index, column: Index, run: Index) -> list[Value]:
        row, column = (at // block if block else ZERO for at, block in zip((row, column), blocks, strict=True))
        return [left_scale.at([row, run]), right_scale.at([run, column])]

    if left_scale.sizes[1] != 1:
        p.assign(out, _byte_product(p, left, right, lambda row, column, k: scales(row, column, k // FLOAT8_RUN)))
        return
    product = _byte_product(p, left, right, adds_fast=fast)
    p.assign(out, lambda at: functools.reduce(operator.mul, scales(at[0], at[1], ZERO), product(at)))


def _byte_product(
    p: LoopProgram,
    left: IndexedView,
    right: IndexedView,
    scales: Callable[[Index, Index, Index], list[Value]] | None = None,
    *,
    adds_fast: bool = False,
) -> Element:
    """An element of the product of 8-bit operands. `scales` gives the factors at a row, a column and a depth."""
    dtype = torch.float32 if left.dtype.is_floating_point else torch.int32
    sizes = (*left.sizes, right.sizes[1])
    if 0 in sizes:
        return lambda at: scalar(0, dtype)
    left, columns = _depth_last(p, left, 1), _depth_last(p, right, 0)

    def product(axes: tuple[Var, ...], k: Var, place: Index) -> Template:
        row, column = map(of, axes[1:])
        factors = [] if scales is None else scales(row, column, place)
        operands = left.at([row, place]), columns.at([column, place])
        return ByteProduct(axes, k, *operands, scales=factors, adds_fast=adds_fast)

    return in_shares(p, sizes, splits_for_few_rows(p, sizes, 2 * FLOAT8_RUN), product, dtype)


def _depth_last(p: LoopProgram, matrix: IndexedView, depth: int) -> IndexedView:
    """The matrix with its axis `depth` last, also in memory. Tensor cores read 8-bit operands only that way."""
    tensor = matrix.tensor()
    if tensor is not None and not tensor.movedim(depth, 1).is_contiguous():
        return p.constant(tensor.movedim(depth, 1))
    moved = matrix if depth else replace(matrix, axes=matrix.axes[::-1], ref=None)
    if matrix.ref is None or matrix.ref.strides[depth] != 1:
        moved = p.define(moved.sizes, moved.at)
    moved.buffer.keeps_order = True
    return moved


@rule(aten._int_mm.default)
def _int_mm(p: LoopProgram, out: Ref, left: IndexedView, right: IndexedView) -> None:
    p.assign(out, _byte_product(p, left, right))


@decomposes(
    aten._int_mm.default, when=lambda call, goal: _without_tensor_cores(call, goal) or call.first.dtype != torch.int8
)
def _int_mm_in_float64(left: Tensor, right: Tensor) -> Tensor:
    return (left.double() @ right.double()).long().int()


@traces_function("out_dtype")
def _with_result_type(function: Any, op: Any, dtype: torch.dtype, *operands: Any) -> Tensor:
    """The higher-order operator by which torchao asks for an int32 product of int8 matrices."""
    if op is aten.mm.default and dtype == torch.int32 and {operand.dtype for operand in operands} == {torch.int8}:
        return aten._int_mm(*operands)  # type: ignore[no-any-return]
    wide = functools.reduce(torch.promote_types, (tensor.dtype for tensor in leaves(operands, Tensor)), dtype)
    return op(*map_leaves(operands, Tensor, lambda tensor: tensor.to(wide))).to(dtype)  # type: ignore[no-any-return]


@traced_as(aten._weight_int8pack_mm.default)
def _int8_linear(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    return x @ (weight.to(x.dtype) * scales.to(x.dtype)[:, None]).T


@traced_as(aten._weight_int4pack_mm.default)
def _int4_linear(x: Tensor, packed: Tensor, group: int, scales_and_zeros: Tensor) -> Tensor:
    """The product with weights as `_convert_weight_to_int4pack` leaves them on NVIDIA's GPUs.

    The axes of `packed` are 8 outputs, a stretch of the depth, a warp's lane, and 32 of the depth within that stretch.
    Four lanes share an output. Of each 8 along the depth, a lane has two neighbours, 16 bits apart in its word.
    """
    tiles, stretches, _, steps = packed.shape
    words = packed.view(tiles, stretches, 8, 4, steps).permute(0, 2, 1, 4, 3)[..., None, :, None]
    eighth, neighbour = torch.arange(4, device=x.device)[:, None, None], torch.arange(2, device=x.device)
    codes = (words >> (4 * eighth + 16 * neighbour).int()) & 15
    codes = (codes.reshape(8 * tiles, -1, group) - 8).to(x.dtype)
    scales, zeros = scales_and_zeros.transpose(0, 1)[:, :, None].unbind(-1)
    return x @ torch.addcmul(zeros, codes, scales).flatten(1).T


def _fake_quantised(x: Tensor, scale: Tensor, zero: Tensor, least: int, most: int) -> tuple[Tensor, Tensor]:
    """`x` on the grid of `scale`, and where it was within the limits. As in PyTorch, a NaN becomes the least."""
    steps = widened(x) * scale.float().reciprocal()
    codes = (steps + zero).round() if zero.is_floating_point() else steps.round() + zero
    limited = codes.masked_fill(codes.isnan(), least).clamp(least, most)
    return ((limited - zero) * scale.float()).to(x.dtype), codes == limited


@traced_as(aten.fake_quantize_per_tensor_affine_cachemask.default)
def _by_numbers(x: Tensor, scale: float, zero: int, least: int, most: int) -> tuple[Tensor, Tensor]:
    settings = x.new_full((), scale, dtype=torch.float32), x.new_full((), zero, dtype=torch.int32)
    return _fake_quantised(x, *settings, least, most)


@traced_as(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams.default)
def _by_tensors(x: Tensor, scale: Tensor, zero: Tensor, enabled: Tensor, *limits: int) -> tuple[Tensor, Tensor]:
    result, mask = _fake_quantised(x, scale.reshape(()), zero.reshape(()).int(), *limits)
    is_off = enabled.reshape(()) == 0
    return torch.where(is_off, x, result), mask | is_off


@traced_as(aten.fake_quantize_per_channel_affine_cachemask.default)
def _by_channel(x: Tensor, scale: Tensor, zero: Tensor, axis: int, *limits: int) -> tuple[Tensor, Tensor]:
    shape = replaced([1] * x.ndim, axis % x.ndim, x.shape[axis])
    return _fake_quantised(x, scale.view(shape), zero.view(shape), *limits)
