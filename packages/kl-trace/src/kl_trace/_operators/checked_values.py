"""Keeps an eager run on made-up inputs from ending the CUDA context.

On a GPU, PyTorch checks an operator's values inside its kernel, and a failed check there is fatal.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kl_trace._compat.torch_api import OpOverload, TorchDispatchMode, without_function_modes
from kl_trace._ir.indices import index_uses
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
                if fault := _fault(func.overloadpacket.__name__, named):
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

    # The tape holds these operators only decomposed, so `index_uses` does not know them.
    match func.overloadpacket.__name__:
        case "embedding_renorm" | "embedding_renorm_":
            rows = len(named["self"])
            _check_index(func, named["indices"], -rows, rows)
        case "max_unpool2d" | "max_unpool3d":
            _check_index(func, named["indices"], 0, math.prod(named["output_size"]))
        case "multi_margin_loss":
            _check_index(func, named["target"], 0, _classes(named["self"]))
        case "multilabel_margin_loss_forward":
            _check_index(func, named["target"], -1, _classes(named["self"]))


def _classes(scores: Tensor) -> int:
    return scores.shape[-1] if scores.dim() else 1


def _check_index(func: OpOverload, index: Tensor, least: int, size: int, ignored: int | None = None) -> None:
    index = index.long()
    outside = (index < least) | (index >= size)
    if ignored is not None:
        outside &= index != ignored
    if outside.any():
        raise IndexError(f"{func} gets the index {index[outside][0]} for an axis of size {size}.")


def _fault(name: str, named: Mapping[str, Any]) -> str | None:
    """What is wrong with the values that the operator `name` gets, other than an index."""
    match name:
        case "_assert_async" if not named["self"].all():
            return f"a condition that is false: {named.get('assert_msg', 'it has no message')}"
        case "masked_scatter" | "masked_scatter_":
            wanted = int(torch.broadcast_tensors(named["mask"], named["self"])[0].count_nonzero())
            if wanted > named["source"].numel():
                return f"{named['source'].numel()} values for {wanted} masked places"
        case "bernoulli" | "bernoulli_":
            chance = named.get("p", named["self"])
            if isinstance(chance, Tensor) and not _are_probabilities(chance):
                return "a probability outside 0..1"
        case "binary_cross_entropy" if not (_are_probabilities(named["self"]) and _are_probabilities(named["target"])):
            return "a probability outside 0..1"
        case "multinomial":
            weights = named["self"]
            if not ((weights >= 0) & weights.isfinite()).all() or not weights.any(-1).all():
                return "weights that are negative, not finite, or all zero"
        case "repeat_interleave" if isinstance(repeats := named["repeats"], Tensor) and "self" not in named:
            if (repeats < 0).any() or named["output_size"] not in (None, int(repeats.sum())):
                return "repeats that are negative, or do not add up to output_size"
        case "embedding_bag" | "_embedding_bag" | "_embedding_bag_forward_only":
            offsets = named["offsets"]
            if offsets[:1].any() or not _ascend_to(offsets, named["indices"].numel()):
                return "offsets that do not ascend from 0 within its indices"
        case "_grouped_mm" if named["offs"] is not None:  # The tracer accepts only groups of rows.
            if not _ascend_to(named["offs"], len(named["self"])):
                return "offsets that do not ascend within its rows"
    return None


def _are_probabilities(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _ascend_to(offsets: Tensor, end: int) -> bool:
    bounds = [0, *offsets.flatten().tolist(), end]
    return bounds == sorted(bounds)
