"""The views that PyTorch's own fake kernels get wrong under a trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kl_trace._compat.size_checks import require
from kl_trace._compat.torch_api import OpOverload
from kl_trace._example.layout import reach
from kl_trace._ir.operators import traced_as
from kl_trace._ir.tape import named_arguments
from kl_trace._sizes.shape_env import SizeEnv

aten = torch.ops.aten


traced_as(aten._unsafe_view)(aten.view.default)
traced_as(aten.unsafe_split)(aten.split.Tensor)
traced_as(aten.unsafe_split_with_sizes)(aten.split_with_sizes.default)


@traced_as(aten.unbind.int)
def _unbind(tensor: Tensor, dim: int = 0) -> list[Tensor]:
    """`unbind` as selections. PyTorch's own would keep a dynamic axis, since the tracer tells it that no size is 1."""
    return [tensor.select(dim, at) for at in range(tensor.size(dim))]


def squeeze(env: SizeEnv, tensor: Tensor, dim: int | list[int] | None = None) -> Tensor:
    """`squeeze` as a view. It asks whether a size is 1 only for the axes that `dim` names."""
    axes = range(tensor.ndim)
    named: Sequence[int] = axes
    if dim is not None and axes:
        named = [axes[at] for at in ([dim] if isinstance(dim, int) else dim)]
    kept = [axis for axis in axes if axis not in named or tensor.shape[axis] != 1]
    sizes = [tensor.shape[axis] for axis in kept]
    strides = [tensor.stride(axis) for axis in kept]
    with env.inside(None), env.inside("as_strided"):
        squeezed: Tensor = aten.as_strided.default(tensor, sizes, strides, tensor.storage_offset())
    return squeezed


def require_view_inside(func: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
    """Raise PyTorch's kind of error if `func` takes explicit strides, and they reach past its operand's storage."""
    if func.overloadpacket not in (aten.as_strided, aten.as_strided_, aten.as_strided_copy):
        return
    named = named_arguments(func, args, kwargs)
    tensor, sizes = named["self"], named["size"]
    if any(isinstance(size, int) and size == 0 for size in sizes):
        return
    first = tensor.storage_offset() if named["storage_offset"] is None else named["storage_offset"]
    available = tensor.untyped_storage().size() // tensor.element_size()
    require(
        first + reach(sizes, named["stride"]) <= available,
        lambda: f"a view of the shape {list(sizes)} reaches past the end of its storage",
    )
