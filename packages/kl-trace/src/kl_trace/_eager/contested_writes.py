"""Finds the elements to which one operator writes several different values. PyTorch does not say which one stays."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kl_trace._compat.torch_api import OpOverload
from kl_trace._ir.tape import named_arguments

aten = torch.ops.aten
_WRITES = {
    *(aten.index_put.default, aten.index_put_.default),
    *(aten.index_copy.default, aten.index_copy_.default),
    *(aten.scatter.src, aten.scatter_.src),
    *(aten.put.default, aten.put_.default),
    *(aten.max_unpool2d.default, aten.max_unpool3d.default),
}


class Contested(NamedTuple):
    """Places in an operator's flattened result, with the lowest and the highest value that each was given."""

    places: Tensor
    lowest: Tensor
    highest: Tensor

    def is_within(self, share: float) -> bool:
        """Whether the values for one place are, on average, less than this share of their magnitude apart."""
        return bool((self.highest - self.lowest).sum() < share * self.lowest.abs().sum())


def contested_writes(func: OpOverload, args: Any, kwargs: dict[str, Any], result: Any) -> Contested | None:
    """The elements of `result` to which this call wrote different values, or None if it wrote no element twice.

    For example, `x[[0, 0]] = torch.tensor([1.0, 2.0])` may leave 1 or 2 in `x[0]`.
    """
    if func not in _WRITES or result.is_complex() or not result.ndim or not result.numel():
        return None
    named = named_arguments(func, args, kwargs)
    if named.get("accumulate"):
        return None
    written, values = _writes(func.overloadpacket.__name__.rstrip("_"), named, result)
    places, groups = written.flatten().unique(return_inverse=True)
    if len(places) == written.numel():
        return None
    values = values.to(result.device).double().flatten()
    lowest = values.new_zeros(len(places)).scatter_reduce(0, groups, values, "amin", include_self=False)
    highest = values.new_zeros(len(places)).scatter_reduce(0, groups, values, "amax", include_self=False)
    differ = lowest != highest
    return Contested(places[differ], lowest[differ], highest[differ])


def _writes(name: str, named: Mapping[str, Any], result: Tensor) -> tuple[Tensor, Tensor]:
    """The place of each write, and its value."""
    match name:
        case "index_put":
            places = _places(result, lambda numbers: aten.index.Tensor(numbers, named["indices"]))
            values = named["values"]
            extra_axes = max(values.ndim - places.ndim, 0)  # They have the size 1.
            return places, values.reshape(values.shape[extra_axes:]).expand(places.shape)
        case "index_copy":
            indices = [None] * (named["dim"] % result.ndim) + [named["index"].flatten()]
            return _places(result, lambda numbers: aten.index.Tensor(numbers, indices)), named["source"]
        case "scatter":
            places = _places(result, lambda numbers: numbers.gather(named["dim"], named["index"]))
            return places, named["src"][tuple(slice(size) for size in places.shape[: named["src"].ndim])]
        case "put":
            return named["index"] % result.numel(), named["source"]
    plane = math.prod(named["output_size"])  # What is left is an unpooling, which fills each plane on its own.
    starts = torch.arange(0, result.numel(), plane, device=result.device)
    return named["indices"].reshape(len(starts), -1) + starts[:, None], named["self"]


def _places(target: Tensor, select: Callable[[Tensor], Tensor]) -> Tensor:
    """The flat positions in `target` of the elements that `select` takes.

    They are built one axis at a time. `target` may be a large cache, so numbering all its elements would be costly.
    """
    places = target.new_zeros((), dtype=torch.int64)
    for axis, size in enumerate(target.shape):
        along_axis = torch.arange(size, device=target.device).view(size, *[1] * (target.ndim - axis - 1))
        places = places * size + select(along_axis.expand(target.shape))
    return places
