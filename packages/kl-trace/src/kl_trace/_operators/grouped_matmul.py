"""`grouped_mm`, as in a mixture of experts: each group of rows is multiplied by a matrix of its own."""

from __future__ import annotations

import torch
from torch import Tensor

from kl_trace._capture.checked_values import ascend_to
from kl_trace._example.origin import refusal
from kl_trace._generate.index import ZERO, loops, of
from kl_trace._generate.program import IndexedView, LoopProgram
from kl_trace._generate.templates.grouped_matmul import GroupedProduct
from kl_trace._generate.values import TemplateResult, inside, scalar
from kl_trace._ir.operators import Arguments, own_operator, rejects, rule, traced_as
from kl_trace._ir.tape import Ref

aten = torch.ops.aten

MAX_GROUPS = 4095
_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_ALIGNMENT = 16

_GROUPED_MM = own_operator(
    "grouped_mm(Tensor left, Tensor right, Tensor offsets) -> Tensor",
    aten._grouped_mm.default,
    lambda left, right, offsets: left.new_empty(left.shape[0], right.shape[2]),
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
    elif offs.dtype != torch.int32 or offs.shape != right.shape[:1]:
        raise RuntimeError("grouped_mm takes one offset for each matrix, as int32")
    elif not 0 < int(right.shape[0]) <= MAX_GROUPS:
        raise refusal(f"has grouped_mm take no group, or more than {MAX_GROUPS}", "Divide the groups among calls.")
    else:
        result = _GROUPED_MM(left, right, offs)
    # PyTorch aligns the result's rows, and a user's kernel may see the strides.
    spare = -result.shape[-1] % (_ALIGNMENT // result.itemsize)
    if spare:
        return torch.nn.functional.pad(result, (0, spare))[..., : result.shape[-1]]
    return result


@rule(_GROUPED_MM)
def _grouped_mm(p: LoopProgram, out: Ref, left: IndexedView, right: IndexedView, offsets: IndexedView) -> None:
    if 0 in (*left.sizes, *right.sizes):
        p.assign(out, lambda at: scalar(0, out.dtype))
        return
    groups = p.target.example(right.sizes[0])  # Tracing has fixed it.
    *axes, k, group, place = loops([1, *out.sizes, left.sizes[1], groups, groups + 1])
    left.buffer.keeps_order = right.buffer.keeps_order = True
    offsets.buffer.typical = p.target.example(left.sizes[0])
    offsets.buffer.ascends = True
    start, stop = (offsets.at([at], inside(at, groups)) for at in (of(place) - 1, of(place)))
    text = f"the offsets of grouped_mm at {p.origin}, which must ascend from 0 to at most {p.target.expr(out.sizes[0])}"
    product = GroupedProduct(
        tuple(axes),
        k,
        (left.at([of(axes[1]), of(k)]), right.at([of(group), of(k), of(axes[2])])),
        group=group,
        place=place,
        bounds=(start, stop),
        number=p.check_number(text),
    )
    p.assign(out, lambda at: TemplateResult(torch.float32, product, (ZERO, *at)))


@rejects(aten._grouped_mm)
def _bad_offsets(named: Arguments) -> str | None:
    if named["offs"] is None or ascend_to(named["offs"], len(named["self"])):
        return None
    return "offsets that do not ascend within its rows"
