"""How many positions a model has, and what happens past them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernel_lens._llm.architecture import refusal
from kl_core import UsageError

aten = torch.ops.aten

_DEFAULT_LENGTH = 4096
_DECLARING = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def default_length(config: Any) -> int:
    """The `max_length` of a model whose user names none. `config` is that of its text model."""
    limits = (_DEFAULT_LENGTH, _declared_positions(config), *_rotary_thresholds(config))
    return min(limit for limit in limits if limit is not None)


def require_fixed_rotary(config: Any, max_length: int) -> None:
    """Refuse a length at which a token's keys would depend on how long the sequence later gets."""
    for threshold in _rotary_thresholds(config):
        if max_length > threshold:
            raise refusal(
                f"its rotary frequencies change past {threshold} tokens, and max_length is {max_length}",
                f"Give a max_length of at most {threshold}, or leave it out.",
            )


@contextlib.contextmanager
def fixed_rotary(model: torch.nn.Module, config: Any) -> Iterator[None]:
    """Inside the block, a model whose rotary frequencies follow the length keeps those for short texts.

    It would read its positions on the host, only to find them below the threshold, as `require_fixed_rotary` ensures.
    """
    modules: list[Any] = list(model.modules()) if any(_rotary_thresholds(config)) else []
    types = {module: module.rope_type for module in modules if hasattr(module, "rope_type")}
    for module, kind in types.items():
        module.rope_type = dict.fromkeys(kind, "default") if isinstance(kind, dict) else "default"
    try:
        yield
    finally:
        for module, kind in types.items():
            module.rope_type = kind


def _declared_positions(config: Any) -> int | None:
    declared = (getattr(config, name, None) for name in _DECLARING)
    return next((count for count in declared if isinstance(count, int) and count > 0), None)


def _rotary_thresholds(config: Any) -> Iterator[int]:
    """The lengths past which the model changes its rotary frequencies.

    `rope_parameters` is one dict, or has a dict for each type of layer.
    """
    declared = getattr(config, "rope_parameters", None) or {}
    for parameters in (declared, *(value for value in declared.values() if isinstance(value, dict))):
        if parameters.get("rope_type") == "longrope":
            yield parameters["original_max_position_embeddings"]
        elif parameters.get("rope_type") == "dynamic":
            yield config.max_position_embeddings


class PositionGuard(TorchDispatchMode):
    """Stops a model before it reads past its table of positions. On a GPU, that read would end the CUDA context."""

    def __init__(self, config: Any, max_length: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._declared = _declared_positions(config)
        self._max_length = max_length

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for indices, size in _lookups(func, args):
            if (indices >= size).any():
                count = min(size, self._declared or size)  # Some tables have spare rows in front.
                raise UsageError(
                    f"max_length={self._max_length} is more than the {count} positions that the model has.",
                    f"Give a max_length of at most {count}.",
                )
        return func(*args, **(kwargs or {}))


def _lookups(operator: Any, args: Any) -> Iterator[tuple[torch.Tensor, int]]:
    """Each tensor of indices in this call, with the size of the axis that it selects from."""
    if operator is aten.embedding.default:
        table, indices = args[:2]
        yield indices, table.shape[0]
    elif operator in (aten.index_select.default, aten.gather.default):
        table, axis, indices = args[:3]
        yield indices, table.shape[axis]
    elif operator is aten.index.Tensor:
        table, indices_by_axis = args
        for indices, size in zip(indices_by_axis, table.shape, strict=False):
            if indices is None:
                continue
            if indices.dtype == torch.bool:
                return  # A mask may span several axes.
            yield indices, size
