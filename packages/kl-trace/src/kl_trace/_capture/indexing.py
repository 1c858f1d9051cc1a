"""`tensor[size - 1]`. PyTorch would turn an index that follows the sizes into a plain number."""

from __future__ import annotations

from typing import Any

import torch


def select_by_sizes(tensor: torch.Tensor, index: Any) -> tuple[torch.Tensor, Any]:
    """A view that has the symbolic integers of `index` applied, and the rest of the index."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not any(isinstance(item, torch.SymInt) for item in items):
        return tensor, index
    widths = [_width(item) for item in items]
    spare = tensor.ndim - sum(widths)
    widths = [spare if item is Ellipsis else width for item, width in zip(items, widths, strict=True)]
    for at in reversed(range(len(items))):
        if isinstance(items[at], torch.SymInt):
            tensor = tensor.select(sum(widths[:at]), items.pop(at))
    return tensor, tuple(items)


def _width(item: Any) -> int:
    """How many axes of the tensor this part of an index stands for."""
    if isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8):
        return item.ndim
    return 0 if item is None or item is Ellipsis or isinstance(item, bool) else 1
