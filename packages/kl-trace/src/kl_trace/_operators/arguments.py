"""What several families do with an operator's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from kl_trace._generate.program import IndexedView, LoopProgram
from kl_trace._ir.tape import Operation, Ref


def per_axis(numbers: Any, rank: int) -> list[Any]:
    """An argument such as a stride, given once or for each axis, as a list with an item for each axis."""
    return list(numbers) * (rank // len(numbers)) if isinstance(numbers, (list, tuple)) else [numbers] * rank


def replaced(items: Sequence[Any], axis: int, item: Any) -> list[Any]:
    """A copy of `items` that has `item` at `axis`."""
    return [*items[:axis], item, *items[axis + 1 :]]


def common_type(p: LoopProgram, operands: list[Any]) -> torch.dtype:
    """The type that PyTorch promotes these operands to."""

    def stand_in(operand: Any) -> Any:
        if isinstance(operand, IndexedView):
            return torch.empty([1] * operand.rank, dtype=operand.dtype, device="meta")
        if isinstance(operand, (int, float)):
            return operand
        return 1.0 if p.target.expr(operand).is_float else 1

    tensors = [operand.dtype for operand in operands if isinstance(operand, IndexedView)]
    if tensors[0].is_floating_point and tensors[0].itemsize == 1:  # PyTorch promotes no float8.
        return tensors[0]
    return torch.result_type(stand_in(operands[0]), stand_in(operands[-1]))


def require_shape(what: str, shape: Sequence[Any], wanted: Sequence[Any]) -> None:
    """Raise PyTorch's kind of error unless the tensor that `what` names has the `wanted` shape."""
    if list(shape) != list(wanted):
        raise RuntimeError(f"the shape of {what} is {list(shape)}, and must be {list(wanted)}")


def outputs_of(p: LoopProgram) -> tuple[Ref | None, ...]:
    """All results of the operator whose rule is running."""
    assert isinstance(p.event, Operation)
    return p.event.outputs
