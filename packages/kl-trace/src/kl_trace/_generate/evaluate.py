"""Computes values that depend on weights alone, with PyTorch and at compile time."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from kl_trace._generate.index import Div, Index, Lookup, Var
from kl_trace._generate.ops import Op
from kl_trace._generate.rewrite import walk
from kl_trace._generate.values import Apply, Constant, IndexValue, Inside, Load, Value

# The operations whose results in PyTorch have the same bits as in a kernel.
_EXACT: dict[Op, Callable[..., Tensor]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.NOT: operator.invert,
    Op.SHIFT_LEFT: operator.lshift,
    Op.SHIFT_RIGHT: operator.rshift,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.WHERE: torch.where,
    Op.MAXIMUM: torch.maximum,
    Op.MINIMUM: torch.minimum,
    Op.QUOTIENT: lambda x, y: torch.div(x, y.masked_fill(y == 0, 1), rounding_mode="trunc"),
    Op.REMAINDER: lambda x, y: torch.fmod(x, y.masked_fill(y == 0, 1)),
}
_WITHOUT_ARITHMETIC = (torch.uint16, torch.uint32, torch.uint64)


def can_evaluate(root: Value) -> bool:
    """Whether `evaluate` takes this value: it reads only weights, at fixed sizes, and its operations are exact."""
    return all(map(_is_known, walk([root])))


def _is_known(value: Value) -> bool:
    if value.dtype in _WITHOUT_ARITHMETIC or not all(map(_is_static, value.indices)):
        return False
    if isinstance(value, Apply):
        is_small_float = value.dtype.is_floating_point and value.dtype.itemsize == 1
        return value.op is Op.BITCAST or (not is_small_float and (value.op is Op.CAST or value.op in _EXACT))
    if isinstance(value, Load):
        return value.buffer.data is not None
    return isinstance(value, (Constant, IndexValue)) or (isinstance(value, Inside) and isinstance(value.size, int))


def _is_static(index: Index) -> bool:
    if not all(isinstance(number, int) for number in (index.constant, *index.terms.values())):
        return False
    divisions = (atom for atom in index.terms if not isinstance(atom, (Var, Lookup)))
    return all(isinstance(atom.divisor, int) and _is_static(atom.index) for atom in divisions)


def grid(axes: Mapping[Var, range], device: torch.device) -> dict[Var, Tensor]:
    """For each loop variable its numbers, along an axis of its own."""
    return {
        axis: torch.arange(span.start, span.stop, span.step, device=device).view(-1, *[1] * (len(axes) - 1 - at))
        for at, (axis, span) in enumerate(axes.items())
    }


def evaluate(root: Value, places: Mapping[Var, Tensor]) -> Tensor:
    """The value at all `places`, which broadcast against each other. It has the size 1 where it does not vary."""
    device = next(iter(places.values())).device
    known: dict[Value, Tensor] = {}
    for value in walk([root]):
        operands = [known[operand] for operand in value.operands]
        indices = [_index_at(index, places, known, device) for index in value.indices]
        known[value] = _computed(value, operands, indices, device)
    return known[root]


def _index_at(
    index: Index, places: Mapping[Var, Tensor], known: Mapping[Value, Tensor], device: torch.device
) -> Tensor:
    """The index's value at all `places`.

    Do not nest this in `evaluate`. A closure that calls itself is a reference cycle, which would keep all tensors in
    `known` alive until the garbage collector runs.
    """
    total = torch.tensor(index.constant, device=device)
    for atom, factor in index.terms.items():
        if isinstance(atom, Var):
            term = places[atom]
        elif isinstance(atom, Lookup):
            term = known[atom.value].long()
        else:
            inner = _index_at(atom.index, places, known, device)
            term = inner.floor_divide(atom.divisor) if isinstance(atom, Div) else inner.remainder(atom.divisor)
        total = total + term * factor
    return total


def _computed(value: Value, operands: list[Tensor], indices: list[Tensor], device: torch.device) -> Tensor:
    if isinstance(value, Constant):
        wide = torch.float64 if value.dtype.is_floating_point else torch.int64
        return torch.tensor(value.number, dtype=wide, device=device).to(value.dtype)
    if isinstance(value, IndexValue):
        return indices[0].to(value.dtype)
    if isinstance(value, Inside):
        return (indices[0] >= 0) & indices[0].lt(value.size)
    if isinstance(value, Load):
        return _loaded(value, operands, indices, device)
    assert isinstance(value, Apply)
    if value.op is Op.CAST:
        return operands[0].to(value.dtype)
    if value.op is Op.BITCAST:
        return operands[0].view(value.dtype)
    return _EXACT[value.op](*operands)


def _loaded(site: Load, masks: list[Tensor], indices: list[Tensor], device: torch.device) -> Tensor:
    assert site.buffer.data is not None
    data = site.buffer.data.to(device).reshape(site.buffer.shape)
    if data.is_floating_point() and data.itemsize == 1:  # PyTorch gathers no float8.
        data = data.view(torch.uint8)
    inside: Any = tuple(index.clamp(0, size - 1) for index, size in zip(indices, data.shape, strict=True))
    found = data[inside]
    for mask in masks:
        found = torch.where(mask, found, found.new_zeros(()))
    return found.view(site.dtype)
