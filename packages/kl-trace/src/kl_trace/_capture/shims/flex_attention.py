"""`flex_attention`. A `score_mod` that only adds to the scores or hides some becomes the mask of ordinary attention."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from kl_trace._capture.recorder import Recorder
from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._compat.torch_api import UNBLOCKED_MASK_SIZE, TransformGetItemToIndex
from kl_trace._example.origin import refusal
from kl_trace._ir.tape import Event, Operation, Ref, reads, writes

aten = torch.ops.aten


def patch_flex_attention(patches: Patches, recorder: Recorder) -> None:
    """Record calls of `flex_attention` as ordinary attention."""
    patches.reroute(targets.FLEX_ATTENTION, functools.partial(_attend, recorder))


def _attend(
    recorder: Recorder,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: flex.BlockMask | None = None,
    scale: Any = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Tensor:
    if return_lse or return_aux is not None:
        raise refusal("asks flex_attention for more than its result", "Leave return_lse and return_aux out.")
    if any(tensor.ndim != 4 for tensor in (query, key, value)):
        raise RuntimeError("flex_attention takes tensors with 4 axes")
    places = [torch.arange(size, device=query.device) for size in (*query.shape[:3], key.shape[2])]
    seen = None if block_mask is None else _seen(block_mask, places)
    mask = seen
    wide = torch.promote_types(query.dtype, torch.float32)
    if score_mod is not None:
        zero = query.new_zeros((), dtype=wide)
        start = len(recorder.tape.events)
        bias = _at_each_place(functools.partial(score_mod, zero), places)
        if not _only_shifts(recorder.tape.events[start:], recorder.ref(zero), recorder.ref(bias)):
            return _with_all_scores(query, key, value, score_mod, seen, places, scale)
        mask = bias if seen is None else bias.masked_fill(~seen, -math.inf)
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=enable_gqa)


def _seen(block_mask: flex.BlockMask, places: Sequence[Tensor]) -> Tensor | None:
    """The lists of blocks only sum up the `mask_mod`, if they were made from it."""
    if block_mask.mask_mod is flex.noop_mask:
        if block_mask.BLOCK_SIZE[0] != UNBLOCKED_MASK_SIZE:
            raise refusal("gives flex_attention a block mask with no mask_mod", "Make it with create_block_mask.")
        return None
    if tuple(block_mask.seq_lengths) != tuple(place.shape[0] for place in places[2:]):
        raise ValueError(f"the block mask was made for the lengths {block_mask.seq_lengths}")
    return _at_each_place(block_mask.mask_mod, places)


def _at_each_place(function: Callable[..., Tensor], places: Sequence[Tensor], *scores: Tensor) -> Tensor:
    """Map a function of scalars over all `places`.

    It takes a score if there are `scores`, and then a batch, a head, a query and a key.
    """
    for axis in reversed(range(len(places))):
        function = torch.vmap(function, (*[0] * len(scores), *(0 if at == axis else None for at in range(len(places)))))
    with TransformGetItemToIndex():
        return function(*scores, *places)


def _only_shifts(events: Sequence[Event], score: Ref, result: Ref) -> bool:
    """Whether these events make `result` from `score` by adding what does not depend on it, or -inf."""
    shifted = {score.storage}
    hidden = set[int]()
    dependent = {score.storage}

    def is_shifted(item: Any) -> bool:
        return isinstance(item, Ref) and item.storage in shifted and item.dtype == score.dtype

    def is_free(item: Any) -> bool:
        return not isinstance(item, Ref) or item.storage not in dependent

    def is_hidden(item: Any) -> bool:
        return item.storage in hidden if isinstance(item, Ref) else isinstance(item, float) and item == -math.inf

    for event in events:
        if not isinstance(event, Operation):
            return False
        op = event.op.overloadpacket
        args = event.args
        made = set(writes(event))
        if op is aten.where:
            shifts = is_free(args[0]) and all(is_shifted(side) or is_hidden(side) for side in args[1:])
        elif op in (aten.add, aten.sub):
            swaps = op is aten.add and not event.kwargs and is_free(args[0]) and is_shifted(args[1])
            shifts = swaps or (is_shifted(args[0]) and is_free(args[1]))
        else:
            shifts = op is aten.clone and is_shifted(args[0])
        if op in (aten.full, aten.clone, aten._to_copy) and is_hidden(args[op is aten.full]):
            hidden |= made
        shifted |= made if shifts else set()
        dependent |= made if dependent.intersection(reads(event)) else set()
    return is_shifted(result)


def _with_all_scores(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    seen: Tensor | None,
    places: Sequence[Tensor],
    scale: Any,
) -> Tensor:
    wide = torch.promote_types(query.dtype, torch.float32)
    key, value = (t.to(wide).repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    scores = query.to(wide) @ key.mT * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    scores = _at_each_place(score_mod, places, scores).to(wide)
    scores = scores if seen is None else scores.masked_fill(~seen, -math.inf)
    weights = scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0)
    return torch.empty_like(query[..., :1].expand(*query.shape[:3], value.shape[3])).copy_(weights @ value)
