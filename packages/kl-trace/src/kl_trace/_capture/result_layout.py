"""Gives the result of a complex operator's formula the layout that the operator's own result has."""

from __future__ import annotations

from typing import Any

import torch

from kl_trace._capture.storages import unclamped
from kl_trace._compat.torch_api import storage_id
from kl_trace._ir.tape import leaves
from kl_trace._sizes.shape_env import dense_order
from kl_trace._sizes.symbols import size_of


def memory_of(arguments: Any) -> set[int]:
    """The storages of the tensors among `arguments`."""
    return {storage_id(tensor) for tensor in leaves(arguments, torch.Tensor)}


def laid_out(result: Any, expected: Any, operands: set[int]) -> Any:
    """`result`, or a copy of it if its strides are not those of `expected`, or if it is an operand's memory."""
    if not isinstance(result, torch.Tensor) or result.ndim != expected.ndim:
        return result
    sizes = [size_of(size) for size in expected.shape]
    strides = unclamped(expected.stride(), sizes)
    axes = zip(sizes, unclamped(result.stride(), sizes), strides, strict=True)
    alike = all(size == 1 or ours == theirs for size, ours, theirs in axes)
    if alike and size_of(result.storage_offset()) == 0 and storage_id(result) not in operands:
        return result
    order = dense_order(sizes, strides)
    order = list(range(result.ndim)) if order is None else order
    ordered = result.permute(order)
    if ordered.is_complex() and not ordered.is_conj():  # One copy of the pairs fuses better than one of each part.
        copy = torch.view_as_complex(torch.view_as_real(ordered).clone(memory_format=torch.contiguous_format))
    else:
        copy = ordered.clone(memory_format=torch.contiguous_format)
    return copy.permute([order.index(axis) for axis in range(result.ndim)])
