"""Keeps sizes symbolic in `tensor[size - 1]` and `torch.tensor([0, size])`, where PyTorch would make plain numbers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from kl_trace._capture.shims.eager_types import eager_type
from kl_trace._compat.patches import Patches
from kl_trace._compat.size_checks import VERIFY_BATCH_SIZE, VERIFY_SPATIAL_SIZE, require
from kl_trace._compat.torch_api import real_tensors
from kl_trace._ir.tape import leaves


def with_numbers(index: Any) -> Any:
    """`index`, with `.item()` of each tensor that PyTorch would read: a slice's bound, or an integer with no axes."""

    def number(item: Any) -> Any:
        return item.item() if isinstance(item, torch.Tensor) and not item.is_floating_point() else item

    if isinstance(index, slice):
        return slice(number(index.start), number(index.stop), number(index.step))
    if type(index) is tuple:
        return tuple(map(with_numbers, index))
    is_scalar = isinstance(index, torch.Tensor) and not index.ndim and index.dtype not in (torch.bool, torch.uint8)
    return number(index) if is_scalar else index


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
    if item is None or item is Ellipsis or isinstance(item, bool):
        return 0
    return 1


def tensor_of_sizes(data: Any, dtype: torch.dtype | None, device: Any) -> torch.Tensor:
    """`torch.tensor(data)`, for nested lists of numbers of which some are symbolic."""
    if dtype is None:  # PyTorch infers it from numbers of the same types.
        with real_tensors():
            dtype = torch.tensor([eager_type(number)(1) for number in leaves(data, object)]).dtype
    if isinstance(data, (tuple, list)):
        return torch.stack([tensor_of_sizes(item, dtype, device) for item in data])
    return torch.full((), data, dtype=dtype, device=device)


def holds_sizes(data: Any) -> bool:
    """Whether `tensor_of_sizes` is needed for `data`, and can make it."""
    return _is_numbers(data) and bool(leaves(data, (torch.SymInt, torch.SymFloat)))


def _is_numbers(data: Any) -> bool:
    if isinstance(data, (tuple, list)):
        return bool(data) and all(map(_is_numbers, data))
    return isinstance(data, (int, float, torch.SymInt, torch.SymFloat))


def patch_norm_checks(patches: Patches) -> None:
    """Make a guard of the norms' demand for more than one value.

    PyTorch checks it with a plain `if`, which the tracer would answer with "no size is 1".
    """

    def require_several(sizes: Sequence[Any]) -> None:
        require(math.prod(sizes) != 1, lambda: "a norm needs more than 1 value for each channel")

    patches.wrap(VERIFY_BATCH_SIZE, lambda _, shape: require_several([shape[0], *shape[2:]]))
    patches.wrap(VERIFY_SPATIAL_SIZE, lambda _, shape: require_several(shape[2:]))
