"""Views of the raw memory of tensors."""

from __future__ import annotations

from typing import Any

import torch

from kl_trace._capture.stand_ins import tensor_behind
from kl_trace._compat.triton_api import DESCRIPTORS
from kl_trace._ir.tape import leaves


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view of the tensor's elements as integers of the same width."""
    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """All bytes of a tensor's storage."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def storages_of(arguments: dict[str, Any]) -> list[torch.Tensor]:
    """The bytes of each storage that a launch is given, in the tracer's order."""
    found: dict[int, torch.Tensor] = {}
    for value in leaves(arguments, object):
        if isinstance(value, DESCRIPTORS):
            value = value.base
        if hasattr(value, "data_ptr") and (tensor := tensor_behind(value)).numel():
            found.setdefault(tensor.untyped_storage().data_ptr(), bytes_of(tensor))
    return list(found.values())
