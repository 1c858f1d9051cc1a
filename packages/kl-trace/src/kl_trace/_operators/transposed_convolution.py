"""Transposed convolutions, in terms of ordinary ones."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kl_trace._compat.torch_api import OpOverload
from kl_trace._ir.operators import Call, Goal, decomposes, rewrites
from kl_trace._operators.arguments import per_axis

aten = torch.ops.aten


@dataclass(frozen=True)
class _Phases:
    """Neighbouring phases of one axis of a transposed convolution, which have the same number of `taps`.

    Phase `r` is each `stride`-th element of the result from `r` on. It sees each `stride`-th tap from `r` on.
    """

    first: int
    count: int
    taps: int


def _phases(size: int, stride: int) -> list[_Phases]:
    """The phases of a filter of `size` taps. With 5 taps and a stride of 3, two phases have 2 taps, and one has 1."""
    taps, longer = divmod(size, stride)
    return [run for run in (_Phases(0, longer, taps + 1), _Phases(longer, stride - longer, taps)) if run.count]


def _is_transposed_and_generated(call: Call, goal: Goal) -> bool:
    named = call.named
    if not (named["transposed"] and goal.generates and goal.oldest_arch >= 80 and named["weight"].is_static):
        return False
    rank = len(call.first.sizes) - 2
    geometry = zip(per_axis(named["stride"], rank), per_axis(named["dilation"], rank), strict=True)
    has_kernel = call.first.dtype in (torch.float16, torch.bfloat16, torch.float32) and 0 not in call.first.sizes
    return has_kernel and not call.takes_a_size and all(1 in pair for pair in geometry)


@decomposes(aten.convolution.default, when=_is_transposed_and_generated)
def _transposed(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    """A transposed convolution as ordinary ones, which compute its phases as further channels. No product is wasted."""
    rank = x.ndim - 2
    strides, pads, dilations, _, extras, groups = settings
    strides, pads, dilations, extras = (per_axis(part, rank) for part in (strides, pads, dilations, extras))
    runs = [_phases(size, stride) for size, stride in zip(weight.shape[2:], strides, strict=True)]
    # Whole strides of the padding are not computed in the first place.
    skips = [
        min(max(pad - extra, 0) // stride, max(own[-1].taps - 1, 0) * dilation)
        for pad, extra, stride, dilation, own in zip(pads, extras, strides, dilations, runs, strict=True)
    ]
    lengths = [
        size + (own[0].taps - 1) * dilation - 2 * skip
        for size, own, dilation, skip in zip(x.shape[2:], runs, dilations, skips, strict=True)
    ]

    def phases_of(*chosen: _Phases) -> Tensor:
        """The result as (batch, group, *phases, channel, *positions). The first axes have only the `chosen` phases."""
        if len(chosen) < rank:
            parts = [phases_of(*chosen, run) for run in runs[len(chosen)]]
            return parts[0] if len(parts) == 1 else torch.cat(parts, 2 + len(chosen))
        channels = [groups, *(run.count for run in chosen), weight.shape[1]]
        if any(run.taps == 0 for run in chosen):
            return x.new_zeros(x.shape[0], *channels, *lengths)
        margins = [(run.taps - 1) * gap - skip for run, gap, skip in zip(chosen, dilations, skips, strict=True)]
        filters = _filters_of_phases(weight, groups, strides, chosen)
        found: Tensor = aten.convolution(x, filters, None, [1] * rank, margins, dilations, False, [0] * rank, groups)
        missing = [(0, (own[0].taps - run.taps)) for own, run in zip(runs, chosen, strict=True)]
        by_phase: Tensor = _padded(found, missing).unflatten(1, channels)
        return by_phase

    places = [axis for at in range(rank) for axis in (3 + rank + at, 2 + at)]
    sizes = [length * stride for length, stride in zip(lengths, strides, strict=True)]
    result = phases_of().permute(0, 1, 2 + rank, *places).reshape(x.shape[0], -1, *sizes)
    margins = []
    for size, stride, pad, extra, skip in zip(weight.shape[2:], strides, pads, extras, skips, strict=True):
        before = skip * stride - pad
        missing_taps = -size % stride  # What the filter lacks of a whole number of strides.
        margins.append((before, before + extra - missing_taps))
    result = _padded(result, margins)
    return result if bias is None else result + bias.view(-1, *[1] * rank)


def _filters_of_phases(weight: Tensor, groups: int, strides: Sequence[int], chosen: Sequence[_Phases]) -> Tensor:
    """The weight of an ordinary convolution whose output channels are (group, *phases, channel)."""
    rank = len(chosen)
    filters: Tensor = weight.unflatten(0, (groups, -1))
    for at, (run, stride) in enumerate(zip(chosen, strides, strict=True)):
        windows = filters.narrow(3 + at, run.first, (run.taps - 1) * stride + run.count)
        filters = windows.unfold(3 + at, run.count, stride)  # The phases become a last axis.
    taps = list(range(3, 3 + rank))
    filters = filters.flip(taps).permute(0, *range(3 + rank, 3 + 2 * rank), 2, 1, *taps)
    # The generator wants the input channels last, and then needs no further copy.
    return filters.flatten(0, 1 + rank).movedim(1, -1).contiguous().movedim(-1, 1)


def _padded(x: Tensor, margins: Sequence[tuple[int, int]]) -> Tensor:
    """`x` with so many zeros before and after each of its last axes. A negative margin cuts elements off."""
    for axis, (before, after) in enumerate(margins, x.ndim - len(margins)):
        if before < 0 or after < 0:
            x = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
    amounts = [max(amount, 0) for pair in reversed(margins) for amount in pair]
    return torch.nn.functional.pad(x, amounts) if any(amounts) else x


@rewrites(aten.convolution.default, when=lambda call, goal: call.named["transposed"])
def _widely_padded_output(op: OpOverload, value: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """A dilated, transposed convolution may pad its output by a stride or more. ONNX Runtime's may not."""
    strides, pads, dilations, _, extras, groups = settings
    rank = value.ndim - 2
    if all(map(operator.lt, per_axis(extras, rank), per_axis(strides, rank))):
        return NotImplemented
    wide = torch.promote_types(value.dtype, torch.float32)  # The sum is rounded once, with its bias.
    whole = op(value.to(wide), weight.to(wide), None, strides, [0] * rank, dilations, True, [0] * rank, groups)
    margins = zip(per_axis(pads, rank), per_axis(extras, rank), strict=True)
    result = _padded(whole, [(-pad, extra - pad) for pad, extra in margins])
    if bias is not None:
        result = result + bias.view(-1, *[1] * rank)
    return result.to(value.dtype)
