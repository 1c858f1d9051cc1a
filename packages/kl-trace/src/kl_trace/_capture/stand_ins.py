"""Finds the tensor behind a stand-in: an object that Triton takes for one, since it has `data_ptr()` and `dtype`."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

import torch

from kl_trace._compat.torch_api import FakeTensor
from kl_trace._example.origin import refusal

_MAX_DEPTH = 8


def tensors_held(value: Any, depth: int = _MAX_DEPTH) -> Iterator[torch.Tensor]:
    """The tensors among the attributes of `value`, and among those of the stand-ins that it wraps."""
    if not depth:
        return
    for referent in gc.get_referents(value):
        attributes = referent.values() if isinstance(referent, dict) else [referent]
        for attribute in attributes:
            if isinstance(attribute, torch.Tensor):
                yield attribute
            elif not isinstance(attribute, type) and hasattr(attribute, "data_ptr"):
                yield from tensors_held(attribute, depth - 1)


def tensor_behind(value: Any) -> torch.Tensor:
    """The real tensor into whose storage `value` points. If `value` is a tensor, that is `value` itself."""
    if isinstance(value, torch.Tensor):
        return value
    address = value.data_ptr()
    for tensor in tensors_held(value):
        if not isinstance(tensor, FakeTensor):
            memory = tensor.untyped_storage()
            if 0 <= address - memory.data_ptr() < max(memory.nbytes(), 1) or (address == 0 and not tensor.numel()):
                return tensor
    raise holds_no_tensor(value)


def holds_no_tensor(value: Any) -> Exception:
    """The error for a pointer argument that cannot be traced back to a tensor."""
    return refusal(
        f"passes a {type(value).__name__} as a pointer, and it points into no tensor that it holds",
        "Pass a torch tensor, or keep the tensor as an attribute of that object.",
    )
