"""`grouped_mm`, as in a mixture of experts: each group of rows is multiplied by a matrix of its own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kl_trace._capture.checked_values import ascend_to
from kl_trace._example.origin import refusal
from kl_trace._generate.index import ZERO, Index, loops, of
from kl_trace._generate.program import Element, IndexedView, LoopProgram
from kl_trace._generate.prologue import prologue_of
from kl_trace._generate.templates.grouped_matmul import GroupedProduct
from kl_trace._generate.values import TemplateResult, Value, inside, scalar
from kl_trace._ir.operators import Arguments, own_operator, rejects, rule, traced_as
from kl_trace._ir.tape import Ref, named_arguments
from kl_trace._operators.arguments import require_shape

aten = torch.ops.aten

MAX_GROUPS = 4095
_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_ALIGNMENT = 16  # In bytes. PyTorch pads each row of a result to a multiple of this.

_GROUPED_MM = own_operator(
    "grouped_mm(Tensor left, Tensor right, Tensor offsets) -> Tensor",
    aten._grouped_mm.default,
    lambda left, right, offsets: left.new_empty(left.shape[0], right.shape[2]),
)
_SCALED_GROUPED_MM = own_operator(
    "scaled_grouped_mm(Tensor left, Tensor right, Tensor rows, Tensor columns, Tensor offsets, bool fast) -> Tensor",
    lambda *tensors: aten._scaled_grouped_mm(*tensors[:5], use_fast_accum=tensors[5]),
    lambda left, right, *_: left.new_empty(left.shape[0], right.shape[2], dtype=torch.bfloat16),
)


@traced_as(aten._grouped_mm.default)
def _grouped_product(
    left: Tensor,
    right: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Check the arguments of `grouped_mm`. PyTorch's fake kernel takes only bfloat16, and its real ones take more."""
    if left.dtype != right.dtype or left.dtype not in _TYPES or out_dtype not in (None, left.dtype) or bias is not None:
        raise RuntimeError("grouped_mm takes and gives one of float16, bfloat16 and float32, and has no bias")
    if right.ndim != 3 or left.ndim not in (2, 3):
        raise refusal("has grouped_mm divide the columns or the depth", "Give it one matrix for each group of rows.")
    if left.shape[-1] != right.shape[1] or (offs is None) != (left.ndim == 3):
        raise RuntimeError(f"grouped_mm cannot multiply {left.shape} by {right.shape} with these offsets")
    if offs is None:
        result = torch.bmm(left, right)
    else:
        _require_groups(left, right, offs)
        result = _GROUPED_MM(left, right, offs)
    # PyTorch aligns the result's rows, and a user's kernel may see the strides.
    spare = -result.shape[-1] % (_ALIGNMENT // result.itemsize)
    if spare:
        return torch.nn.functional.pad(result, (0, spare))[..., : result.shape[-1]]
    return result


def _require_groups(left: Tensor, right: Tensor, offsets: Tensor) -> None:
    if offsets.dtype != torch.int32 or offsets.shape != right.shape[:1] or left.shape[1] != right.shape[1]:
        raise RuntimeError("grouped_mm takes one offset for each matrix, as int32, and matrices as deep as a row")
    if not 0 < int(right.shape[0]) <= MAX_GROUPS:
        raise refusal(f"has grouped_mm take no group, or more than {MAX_GROUPS}", "Divide the groups among calls.")


@traced_as(aten._scaled_grouped_mm.default)
def _scaled_grouped_product(*args: Any, **kwargs: Any) -> Tensor:
    """The form of `_scaled_grouped_mm` that has a scale for each row, and for each column of each matrix."""
    named = named_arguments(aten._scaled_grouped_mm.default, args, kwargs)
    left, right, rows, columns, offsets = (named[name] for name in ("self", "mat2", "scale_a", "scale_b", "offs"))
    if (left.ndim, right.ndim) != (2, 3) or rows.dtype != torch.float32 or offsets is None:
        raise refusal(
            "has _scaled_grouped_mm take block scales, or divide anything but the rows",
            "Give it one matrix for each group of rows, and float32 scales for the rows and the columns.",
        )
    if (
        named["bias"] is not None
        or named["scale_result"] is not None
        or named["out_dtype"] not in (None, torch.bfloat16)
    ):
        raise RuntimeError("_scaled_grouped_mm gives bfloat16, and has no bias and no scale for its result")
    require_shape("scale_a", rows.shape, left.shape[:1])
    require_shape("scale_b", columns.shape, right.shape[::2])
    _require_groups(left, right, offsets)
    return _SCALED_GROUPED_MM(left, right, rows, columns, offsets, named["use_fast_accum"])  # type: ignore[no-any-return]


@rule(_GROUPED_MM)
def _grouped_mm(p: LoopProgram, out: Ref, left: IndexedView, right: IndexedView, offsets: IndexedView) -> None:
    p.assign(out, _grouped(p, left, right, offsets, precision="ieee"))


@rule(_SCALED_GROUPED_MM)
def _scaled_grouped_mm(p: LoopProgram, out: Ref, *arguments: Any) -> None:
    left, right, row_scales, column_scales, offsets, adds_fast = arguments
    product = _grouped(p, left, right, offsets, precision="fast" if adds_fast else "promoted", scales=column_scales)
    p.assign(out, lambda at: product(at) * row_scales.at(at[:1]))


def _grouped(
    p: LoopProgram,
    left: IndexedView,
    right: IndexedView,
    offsets: IndexedView,
    *,
    precision: str,
    scales: IndexedView | None = None,
) -> Element:
    """An element of the product in float32. `scales` has a factor for each column of each matrix."""
    if 0 in (*left.sizes, *right.sizes):
        return lambda at: scalar(0, torch.float32)
    groups = p.target.example(right.sizes[0])  # Tracing has fixed it.
    (rows, depth), columns = left.sizes, right.sizes[2]
    *axes, k, group, place = loops([1, rows, columns, depth, groups, groups + 1])
    left.buffer.keeps_order = right.buffer.keeps_order = True
    offsets.buffer.typical = p.target.example(rows)
    offsets.buffer.ascends = True
    start, stop = (offsets.at([at], inside(at, groups)) for at in (of(place) - 1, of(place)))

    def side_by_side(column: Index, at: Index) -> Value:
        return right.at([column // columns, at, column % columns])

    prologue = prologue_of(p, side_by_side, groups * columns, depth)
    matrices = side_by_side if prologue is None else prologue.at
    operands = [left.at([of(axes[1]), of(k)]), matrices(of(group) * columns + of(axes[2]), of(k))]
    if scales is not None:
        operands.append(scales.at([of(group), of(axes[2])]))
    text = f"the offsets of grouped_mm at {p.origin}, which must ascend from 0 to at most {p.target.expr(rows)}"
    product = GroupedProduct(
        tuple(axes),
        k,
        tuple(operands),
        group=group,
        place=place,
        bounds=(start, stop),
        number=p.check_number(text),
        precision=precision,
    )
    return lambda at: TemplateResult(torch.float32, product, (ZERO, *at))


@rejects(aten._grouped_mm, aten._scaled_grouped_mm)
def _bad_offsets(named: Arguments) -> str | None:
    if named["offs"] is None or ascend_to(named["offs"], len(named["self"])):
        return None
    return "offsets that do not ascend within its rows"
