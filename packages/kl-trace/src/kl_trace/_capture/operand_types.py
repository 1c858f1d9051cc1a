"""Fake tensors accept mixes of types that PyTorch's real kernels refuse, so the real kernel is asked."""

from __future__ import annotations

import re
from typing import Any

import torch

from kl_trace._compat.torch_api import OpOverload, real_tensors, without_autocast
from kl_trace._example.origin import refusal
from kl_trace._ir.tape import leaves, map_leaves, named_arguments
from kl_trace._sizes.symbols import SYMBOLIC

_SELECTORS = {"index", "indices", "mask", "condition", "target"}
_SELECTOR_TYPES = {torch.int64, torch.bool}
_ABOUT_TYPES = re.compile(r"dtype|scalar.?type|\btype\b", re.IGNORECASE)


class OperandTypes:
    """Refuses the mixes of types that eager refuses. Each operator is asked once for each mix."""

    def __init__(self) -> None:
        self._asked: set[tuple[Any, ...]] = set()

    def require_accepted(self, func: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
        tensors = leaves((args, kwargs), torch.Tensor)
        key = (func, *(tensor.dtype for tensor in tensors))
        if torch.Tag.pointwise in func.tags or func.namespace != "aten" or key in self._asked:
            return
        self._asked.add(key)
        # Zeros are valid indices, except into an empty tensor.
        if not _mixes_types(named_arguments(func, args, kwargs)) or any(0 in _example(t.shape) for t in tensors):
            return
        try:
            with real_tensors(), without_autocast():
                args, kwargs = map_leaves(_example((args, kwargs)), torch.Tensor, _zeros_like)
                func(*args, **kwargs)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            # Any other complaint may be about the zeros, or about a CPU that stands in for the GPU.
            if not isinstance(error, NotImplementedError) and _ABOUT_TYPES.search(str(error)):
                types = " and ".join(dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in key[1:]))
                raise refusal(
                    f"gives {func} tensors of {types}, which PyTorch refuses: {str(error).splitlines()[0].rstrip('.')}",
                    "Give the example the types that the model takes, or convert the model.",
                ) from None


def _mixes_types(arguments: dict[str, Any]) -> bool:
    types = set()
    for name, value in arguments.items():
        for tensor in leaves(value, torch.Tensor):
            if name not in _SELECTORS:
                types.add(tensor.dtype)
            elif name != "target" and tensor.is_floating_point():
                return True
            elif tensor.dtype not in _SELECTOR_TYPES:
                types.add(tensor.dtype)
    return len(types) > 1


def _example(value: Any) -> Any:
    """`value`, with each symbolic size replaced by its number in this trace. This adds no guard."""
    return map_leaves(value, SYMBOLIC, lambda size: size.node.hint)


def _zeros_like(fake: torch.Tensor) -> torch.Tensor:
    return torch.zeros(_example(fake.shape), dtype=fake.dtype, device=fake.device)
