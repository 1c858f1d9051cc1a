"""torchvision's `nms`, which is a C++ extension, and so its `batched_nms` too."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kl_trace._capture.tensor_math import widened
from kl_trace._generate.casts import convert
from kl_trace._generate.index import ZERO, Index, loops, of
from kl_trace._generate.ops import Op
from kl_trace._generate.program import IndexedView, LoopProgram
from kl_trace._generate.templates.suppression import Suppression
from kl_trace._generate.values import TemplateResult, Value, constant
from kl_trace._ir.operators import WhenEmpty, own_operator, rule, traces_function, when_empty
from kl_trace._ir.tape import Ref
from kl_trace._operators.arguments import require_shape
from kl_trace._operators.sorting import length_bound

_AT_ONCE = 256  # The boxes that PyTorch's operators compare with all earlier ones at a time.


def _overlap(
    first: Sequence[Any],
    second: Sequence[Any],
    *,
    larger: Callable[[Any, Any], Any],
    smaller: Callable[[Any, Any], Any],
    rounded: Callable[[Any], Any],
) -> Any:
    """The intersection of two boxes over their union, for tensors or for values. A box is its four corners, widened.

    `rounded` rounds to the boxes' own type. It is applied where torchvision's CUDA kernel rounds a float16.
    """
    width, height = (
        larger(rounded(smaller(first[at + 2], second[at + 2]) - larger(first[at], second[at])), 0) for at in (0, 1)
    )
    first_area, second_area = ((box[2] - box[0]) * rounded(box[3] - box[1]) for box in (first, second))
    shared = width * height
    return shared / (first_area + second_area - shared)


def _survivors_in_pytorch(boxes: Tensor, threshold: float) -> Tensor:
    alive = torch.ones(len(boxes), dtype=torch.bool, device=boxes.device)
    corners = widened(boxes).T
    for start in range(0, len(boxes), _AT_ONCE):
        end = min(start + _AT_ONCE, len(boxes))
        overlap = _overlap(
            corners[:, :end, None].unbind(),
            corners[:, start:end].unbind(),
            larger=torch.clamp_min,
            smaller=torch.clamp_max,
            rounded=lambda value: widened(value.to(boxes.dtype)),
        )
        removes = (overlap > threshold).triu(1 - start)
        # Each round settles at least one more box of this block.
        while not torch.equal(alive[start:end], settled := ~(removes & alive[:end, None]).any(0)):
            alive[start:end] = settled
    return alive


_SURVIVORS = own_operator(
    "non_maximum_suppression(Tensor boxes, float threshold) -> Tensor",
    _survivors_in_pytorch,
    lambda boxes, threshold: boxes.new_empty(boxes.shape[0], dtype=torch.bool),
)
"""For boxes in the order of their scores, whether each overlaps no earlier survivor by more than `threshold`."""
when_empty(WhenEmpty.GIVES_EMPTY, _SURVIVORS)


@traces_function("nms")
def _nms(function: Any, *args: Any, **kwargs: Any) -> Any:
    if str(function) not in ("torchvision.nms", "torchvision.nms.default"):
        return function(*args, **kwargs)
    return _kept_boxes(*args, **kwargs)


def _kept_boxes(dets: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The indices of the boxes that survive, the best first. The parameters have the names of torchvision's."""
    require_shape("the boxes", dets.shape, [dets.shape[0], 4])
    require_shape("the scores", scores.shape, dets.shape[:1])
    if torch.is_autocast_enabled(dets.device.type):
        dets, scores = widened(dets), widened(scores)
    if dets.dtype not in (torch.float16, torch.float32, torch.float64):
        raise RuntimeError(f"nms takes no boxes of {dets.dtype}")
    order = scores.argsort(descending=True, stable=True)
    (threshold,) = struct.unpack("f", struct.pack("f", iou_threshold))  # The CUDA kernel takes it as a float32.
    kept: Tensor = order[_SURVIVORS(torch.ops.aten._unsafe_index(dets, [order]), threshold)]
    return kept


@rule(_SURVIVORS)
def _survivors(p: LoopProgram, out: Ref, boxes: IndexedView, threshold: float) -> None:
    count = boxes.sizes[0]
    if count == 0:
        return
    length_bound(p, count)
    stored = p.define([4, count], lambda at: boxes.at(at[::-1]).widened(), now=True)

    def corners(box: Index) -> list[Value]:
        return [stored.at([ZERO + corner, box]) for corner in range(4)]

    box, rival = loops([count, count])
    overlap = _overlap(
        corners(of(rival)),
        corners(of(box)),
        larger=lambda one, other: one.apply(Op.MAXIMUM, other),
        smaller=lambda one, other: one.apply(Op.MINIMUM, other),
        rounded=lambda value: convert(value, boxes.dtype).widened(),
    )
    counters, flags = (p.define([size], lambda at: constant(0, torch.int32), now=True).buffer for size in (2, count))
    counters.keeps_order = flags.keeps_order = True
    kernel = Suppression(box, rival, overlap > threshold, counters, flags)
    alive = p.define([count], lambda at: TemplateResult(torch.int32, kernel, tuple(at)), now=True)
    p.assign(out, alive.at)
