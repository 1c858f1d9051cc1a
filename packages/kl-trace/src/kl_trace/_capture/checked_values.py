"""Keeps an eager run on made-up inputs from ending the CUDA context.

On a GPU, PyTorch checks an operator's values inside its kernel, and a failed check there is fatal.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kl_trace._compat.torch_api import OpOverload, TorchDispatchMode, without_function_modes
from kl_trace._ir.indices import index_uses
from kl_trace._ir.operators import Arguments, about, rejects
from kl_trace._ir.tape import map_leaves, named_arguments


class CheckedValues(TorchDispatchMode):
    """Reads an operator's arguments on the host, and raises before it gets a value that PyTorch rejects.

    The error is an `IndexError` for an index, and otherwise a `ValueError`.
    """

    def __torch_dispatch__(self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "aten":
            with without_function_modes():
                named = named_arguments(func, args, kwargs)
                _check_indices(func, named)
                find_fault = about(func).rejects
                if find_fault is not None and (fault := find_fault(named)):
                    raise ValueError(f"{func} gets {fault}.")
        return func(*args, **kwargs)


@dataclass(frozen=True)
class _Operand:
    """A tensor with the members of a `Ref` that `index_uses` reads."""

    sizes: tuple[int, ...]
    dtype: torch.dtype
    tensor: Tensor


def _check_indices(func: OpOverload, named: Mapping[str, Any]) -> None:
    operands = map_leaves(named, Tensor, lambda one: _Operand(tuple(one.shape), one.dtype, one))
    uses: list[Any] = index_uses(func, operands)
    for use in uses:
        _check_index(func, use.ref.tensor, use.least, use.size, use.ignored)


def _check_index(func: OpOverload, index: Tensor, least: int, size: int, ignored: int | None) -> None:
    index = index.long()
    outside = (index < least) | (index >= size)
    if ignored is not None:
        outside &= index != ignored
    if outside.any():
        raise IndexError(f"{func} gets the index {index[outside][0]} for an axis of size {size}.")


@rejects(torch.ops.aten._assert_async)
def _false_condition(named: Arguments) -> str | None:
    if named["self"].all():
        return None
    return f"a condition that is false: {named.get('assert_msg', 'it has no message')}"


def outside_0_to_1(*chances: Tensor) -> str | None:
    """What `rejects` says of these probabilities."""
    if all(((values >= 0) & (values <= 1)).all() for values in chances):
        return None
    return "a probability outside 0..1"


def ascend_to(offsets: Tensor, end: int) -> bool:
    """Whether `offsets` never fall, and lie in `0..end`."""
    bounds = [0, *offsets.flatten().tolist(), end]
    return bounds == sorted(bounds)
