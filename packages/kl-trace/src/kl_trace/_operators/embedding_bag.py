"""`F.embedding_bag`, as a lookup and a scatter. The operator's other results serve only its gradient."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kl_trace._capture.checked_values import ascend_to
from kl_trace._capture.tensor_math import widened
from kl_trace._compat import targets
from kl_trace._compat.patches import Patches
from kl_trace._compat.size_checks import require
from kl_trace._ir.operators import Arguments, rejects, traces_function

aten = torch.ops.aten

_MEAN, _MAX = 1, 2


@traces_function("embedding_bag")
def _embedding_bag(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Call `F.embedding_bag`, which checks its arguments and brings them into one form."""
    with Patches() as patches:
        patches.wrap(targets.EMBEDDING_BAG, lambda _, *given: (_bags(*given), None, None, None))
        return function(*args, **kwargs)


def _bags(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scales_gradient: bool,
    mode: int,
    sparse_gradient: bool,
    weights: Tensor | None,
    has_last_offset: bool,
    padding: int | None,
) -> Tensor:
    length = indices.shape[0]
    count = offsets.shape[0] - (1 if has_last_offset else 0)
    # The lookup reports an offset out of range, and the scatter a first offset above 0.
    starts = torch.arange(length + 1, device=table.device).index_select(0, offsets)
    places = torch.arange(length, device=table.device)
    bags = torch.searchsorted(starts, places, right=True) - 1
    if padding is not None:  # A spare bag takes what is left out.
        rows_there = table.shape[0]
        require((-rows_there <= padding) & (padding < rows_there), lambda: "padding_idx is no row of the table")
        bags = torch.where(indices == padding % table.shape[0], count, bags)
    rows = widened(torch.nn.functional.embedding(indices, table))
    if weights is not None:
        rows = rows * weights[:, None]
    totals = rows.new_zeros(count + 1, table.shape[1])
    if mode == _MAX:  # PyTorch passes over a NaN, unless it is its bag's first.
        firsts = bags.new_full((count + 1,), length).index_reduce(0, bags, places, "amin")
        rows = rows.masked_fill(rows.isnan() & (firsts[bags] != places)[:, None], -math.inf)
        totals = totals.index_reduce(0, bags, rows, "amax", include_self=False)
    else:
        totals = totals.index_add(0, bags, rows)
    if mode == _MEAN:
        members = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))
        totals = totals / (members + (members == 0))[:, None]
    return totals[:count].to(table.dtype, copy=True)


@rejects(aten.embedding_bag, aten._embedding_bag, aten._embedding_bag_forward_only)
def _bad_offsets(named: Arguments) -> str | None:
    offsets = named["offsets"]
    if offsets[:1].any() or not ascend_to(offsets, named["indices"].numel()):
        return "offsets that do not ascend from 0 within its indices"
    return None
