"""Moves a prologue's arithmetic to 16 bits where that keeps its results. A GPU does two such operations at once.

PyTorch computes on 16-bit floats in float32 and rounds. For a sum, a difference or a product that is the same as
computing in 16 bits. Small whole numbers are exact in any type, so their casts can be left out. The one exception is
`addcmul`: as a fused multiply-add it rounds once where PyTorch rounds twice, which can change the last bit.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from kl_trace._compat.torch_api import real_tensors
from kl_trace._generate.evaluate import can_evaluate, evaluate, grid
from kl_trace._generate.ops import Op
from kl_trace._generate.rewrite import Rewrite, find, walk
from kl_trace._generate.values import Apply, Constant, Load, Value, constant

_EXACT = 256  # Both 16-bit types hold each whole number up to this.
_COLUMNS = 2048  # A range is found for so many values of the longest axis at a time.
# The ranges of zero points. The first that holds the example's is assumed, so that new weights fit it too.
_USUAL_RANGES = ((0, 0), (0, 16), (-8, 7), (0, 256), (-128, 127))


@dataclass(frozen=True)
class SmallInteger:
    """A whole number from `low` to `high`, held as `offset` plus the 16-bit float `base`.

    A constant has no `base`: it is just its `offset`.
    """

    base: Value | None
    offset: int
    low: int
    high: int

    def as_float(self, half: torch.dtype) -> Value:
        if self.base is None:
            return constant(self.offset, half)
        # A large offset has no exact float, so it is added in two parts.
        is_exact = constant(self.offset, half).number == self.offset
        parts = [self.offset] if is_exact else [self.offset - self.low, self.low]
        value = self.base
        for part in filter(None, parts):
            value += part
        return value


def in_half(root: Value, code: Value, decoded: SmallInteger | Value, half: torch.dtype) -> Value:
    """Rewrite the dequantisation `root` so that it computes in the 16-bit type `half` wherever that is exact.

    `code` is the quantised number within `root`, such as `packed & 15`. It is replaced by `decoded`, which is the same
    number as it is read from the repacked weights.
    """
    integers: dict[Value, SmallInteger] = {}
    halves: dict[Value, Value] = {}  # For each value that `half` holds exactly, the same number in that type.
    replaced: dict[Value, Value] = {}
    if isinstance(decoded, SmallInteger):
        integers[code] = decoded
    elif decoded.dtype == half:
        halves[code] = decoded
    else:
        replaced[code] = decoded
    coded = {code}  # The values that depend on the code.
    for value in walk([root], lambda value: value is code):
        if coded.isdisjoint(value.children):
            continue
        coded.add(value)
        for operand in value.operands:
            if operand not in coded:
                _note_side(operand, half, integers, halves)
        if (integer := _integer(value, integers, half)) is not None:
            integers[value] = integer
        elif (narrow := _half(value, _exact(integers, halves, half), half)) is not None:
            halves[value] = narrow
        elif value.dtype == half:
            halves[value] = Rewrite(known=replaced | _restored(integers, halves, coded, half))(value)
    return Rewrite(known=replaced | _restored(integers, halves, coded, half))(root)


def _exact(integers: dict[Value, SmallInteger], halves: dict[Value, Value], half: torch.dtype) -> dict[Value, Value]:
    return halves | {value: integer.as_float(half) for value, integer in integers.items()}


def _restored(
    integers: dict[Value, SmallInteger], halves: dict[Value, Value], coded: set[Value], half: torch.dtype
) -> dict[Value, Value]:
    """For each value that depends on the code and is known in `half`, that form cast back to its own type."""
    return {value: same.to(value.dtype) for value, same in _exact(integers, halves, half).items() if value in coded}


def _note_side(
    value: Value, half: torch.dtype, integers: dict[Value, SmallInteger], halves: dict[Value, Value]
) -> None:
    """Note what is known of an operand that does not depend on the code, such as a scale or a zero point."""
    source = value
    if source.applies(Op.CAST) and source.dtype == torch.float32 and source.operands[0].dtype == half:
        source = source.operands[0]
    if isinstance(value, Constant):
        number = value.number
        if abs(number) <= _EXACT and number == int(number) and value.text != "-0.0":
            integers[value] = SmallInteger(None, int(number), int(number), int(number))
        elif constant(number, half).number == number:
            halves[value] = constant(number, half)
    elif source.dtype == half:
        halves[value] = source
    elif (span := _whole_range(value)) is not None:
        integers[value] = SmallInteger(value.to(torch.float32).to(half), 0, *span)


def _whole_range(value: Value) -> tuple[int, int] | None:
    """The range of `value`, if it reads only weights and is a small whole number everywhere, as a zero point is."""
    if not find(Load, [value]) or not value.free or not can_evaluate(value):
        return None
    low, high = 0, 0
    with real_tensors():  # New weights need not repeat this search. They must only stay within the range.
        for numbers in _numbers(value):
            if not _are_within(numbers, -_EXACT, _EXACT):
                return None
            low, high = min(low, int(numbers.min())), max(high, int(numbers.max()))
    span = next(span for span in (*_USUAL_RANGES, (low, high)) if span[0] <= low and high <= span[1])
    return span if all(_are_within(numbers, *span) for numbers in _numbers(value)) else None


def _numbers(value: Value) -> Iterator[torch.Tensor]:
    """Evaluate `value`, which reads only weights, at all its indices. The results come in chunks."""
    data = find(Load, [value])[0].buffer.data
    assert data is not None
    *others, longest = sorted(value.free, key=lambda axis: int(axis.size))
    for start in range(0, longest.size, _COLUMNS):
        axes = {axis: range(axis.size) for axis in others}
        axes[longest] = range(start, min(start + _COLUMNS, longest.size))
        yield evaluate(value, grid(axes, data.device)).float()


def _are_within(numbers: torch.Tensor, low: int, high: int) -> bool:
    """Whether all are whole numbers from `low` to `high`."""
    return bool(((numbers == numbers.round()) & (numbers >= low) & (numbers <= high)).all())


def _integer(value: Value, integers: dict[Value, SmallInteger], half: torch.dtype) -> SmallInteger | None:
    """The value as a small whole number, if it is a cast, a sum or a difference of such numbers and stays one."""
    if not isinstance(value, Apply) or not all(operand in integers for operand in value.operands):
        return None
    first, *others = (integers[operand] for operand in value.operands)
    if value.op is Op.CAST:
        found = first
    elif value.op is Op.ADD:
        found = _combined(first, others[0], Op.ADD, half)
    elif value.op is Op.SUB:
        found = _combined(first, others[0], Op.SUB, half)
    else:
        return None
    if value.dtype == torch.bool or (value.dtype.is_floating_point and value.dtype.itemsize == 1):
        return None
    limits = torch.finfo(value.dtype) if value.dtype.is_floating_point else torch.iinfo(value.dtype)
    return found if max(limits.min, -_EXACT) <= found.low and found.high <= min(limits.max, _EXACT) else None


def _combined(first: SmallInteger, second: SmallInteger, op: Op, half: torch.dtype) -> SmallInteger:
    """The sum or the difference of two small integers. Adding a constant changes only the offset."""
    if op is Op.ADD:
        low, high = first.low + second.low, first.high + second.high
    else:
        low, high = first.low - second.high, first.high - second.low
    if second.base is None:
        return replace(first, offset=first.offset + low - first.low, low=low, high=high)
    return SmallInteger(first.as_float(half).apply(op, second.as_float(half)), 0, low, high)


def _half(value: Value, exact: dict[Value, Value], half: torch.dtype) -> Value | None:
    """The value in the type `half`, if that gives the same number from operands that are `exact` in it."""
    if not value.applies(Op.CAST):
        return None
    (inner,) = value.operands
    if inner in exact and value.dtype in (half, torch.float32):
        return exact[inner]
    if value.dtype != half or inner.dtype != torch.float32 or not isinstance(inner, Apply):
        return None
    op, operands = inner.op, inner.operands
    if op is Op.ADD and operands[1].applies(Op.MUL):  # As in `addcmul`.
        op, operands = Op.FMA, (*operands[1].operands, operands[0])
    if op in (Op.ADD, Op.SUB, Op.MUL, Op.FMA) and all(operand in exact for operand in operands):
        return Apply(op, half, tuple(exact[operand] for operand in operands))
    return None
