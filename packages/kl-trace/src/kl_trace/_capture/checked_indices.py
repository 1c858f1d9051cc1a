"""Keeps an eager run on made-up inputs from ending the CUDA context, as an index out of range would."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from kl_trace._compat.torch_api import OpOverload, TorchDispatchMode, schema_of, without_function_modes
from kl_trace._ir.indices import index_uses
from kl_trace._ir.tape import map_leaves


@dataclass(frozen=True)
class _Operand:
    """A tensor with the members of a `Ref` that `index_uses` reads."""

    sizes: tuple[int, ...]
    dtype: torch.dtype
    tensor: torch.Tensor


class CheckedIndices(TorchDispatchMode):
    """Reads each index on the host, and raises `IndexError` before an operator gets one that PyTorch rejects."""

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_function_modes():
            named = dict(zip((argument.name for argument in schema_of(func).arguments), args, strict=False)) | kwargs
            operands = map_leaves(named, torch.Tensor, lambda one: _Operand(tuple(one.shape), one.dtype, one))
            uses: list[Any] = index_uses(func, operands)
            for use in uses:
                index = use.ref.tensor.long()
                outside = (index < use.least) | (index >= use.size)
                if use.ignored is not None:
                    outside &= index != use.ignored
                if outside.any():
                    raise IndexError(f"{func} gets the index {index[outside][0]} for an axis of size {use.size}.")
        return func(*args, **kwargs)
