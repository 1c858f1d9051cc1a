"""States the relations between sizes that PyTorch's real kernels demand, and that its fake ones leave unchecked.

Asking about a dynamic size makes the answer a guard. So a call that eager would reject lies outside the graph's range.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kl_trace._compat.patches import Patches
from kl_trace._compat.size_checks import VERIFY_BATCH_SIZE, VERIFY_SPATIAL_SIZE, require
from kl_trace._compat.torch_api import OpOverload, enable_python_dispatcher
from kl_trace._ir.tape import named_arguments

aten = torch.ops.aten

Arguments = Mapping[str, Any]
Relation = Callable[[Arguments], None]
_RELATIONS: dict[Any, Relation] = {}


def require_fitting_sizes(func: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
    """Raise PyTorch's kind of error if the operands of `func` do not fit each other."""
    if (relation := _RELATIONS.get(func.overloadpacket)) is not None:
        with enable_python_dispatcher():
            relation(named_arguments(func, args, kwargs))


def require_view_inside(func: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
    """Raise PyTorch's kind of error if `func` takes explicit strides, and they reach past its operand's storage."""
    if func.overloadpacket not in (aten.as_strided, aten.as_strided_, aten.as_strided_copy):
        return
    named = named_arguments(func, args, kwargs)
    tensor, sizes = named["self"], named["size"]
    if any(isinstance(size, int) and size == 0 for size in sizes):
        return
    first = tensor.storage_offset() if named["storage_offset"] is None else named["storage_offset"]
    last = first + sum((size - 1) * stride for size, stride in zip(sizes, named["stride"], strict=False))
    available = tensor.untyped_storage().size() // tensor.element_size()
    require(last < available, lambda: f"a view of the shape {list(sizes)} reaches past the end of its storage")


def patch_norm_checks(patches: Patches) -> None:
    """Make a guard of the norms' demand for more than one value.

    PyTorch checks it with a plain `if`, which the tracer would answer with "no size is 1".
    """

    def require_several(sizes: Sequence[Any]) -> None:
        require(math.prod(sizes) != 1, lambda: "a norm needs more than 1 value for each channel")

    patches.wrap(VERIFY_BATCH_SIZE, lambda _, shape: require_several([shape[0], *shape[2:]]))
    patches.wrap(VERIFY_SPATIAL_SIZE, lambda _, shape: require_several(shape[2:]))


def _relation_of(*packets: Any) -> Callable[[Relation], Relation]:
    def register(relation: Relation) -> Relation:
        _RELATIONS.update(dict.fromkeys(packets, relation))
        return relation

    return register


def _require_shape(what: str, shape: Sequence[Any], wanted: Sequence[Any]) -> None:
    if list(shape) != list(wanted):
        raise RuntimeError(f"the shape of {what} is {list(shape)}, and must be {list(wanted)}")


@_relation_of(aten.index_put, aten._unsafe_index_put)
def _values_broadcast_to_the_indexed_shape(named: Arguments) -> None:
    named["values"].expand(aten.index(named["self"], named["indices"]).shape)


@_relation_of(aten.index_add, aten.index_copy, aten.index_reduce)
def _one_slice_for_each_index(named: Arguments) -> None:
    wanted = list(named["self"].shape) or [1]
    wanted[named["dim"]] = named["index"].numel()
    _require_shape("the source", named["source"].shape or [1], wanted)


@_relation_of(aten.put)
def _one_element_for_each_index(named: Arguments) -> None:
    _require_shape("the flattened source", [named["source"].numel()], [named["index"].numel()])


@_relation_of(aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce)
def _index_is_no_larger_than_its_operands(named: Arguments) -> None:
    target, index, source = named["self"], named["index"], named.get("src")
    if index.ndim != target.ndim or any(isinstance(size, int) and size == 0 for size in index.shape):
        return
    for axis, size in enumerate(index.shape):
        if axis != named["dim"] % index.ndim:
            require(size <= target.shape[axis], lambda: f"an index of {index.shape} exceeds a tensor of {target.shape}")
        if isinstance(source, Tensor) and source.ndim == index.ndim:
            require(size <= source.shape[axis], lambda: f"an index of {index.shape} exceeds a source of {source.shape}")


@_relation_of(aten.select_scatter)
def _source_fills_the_selection(named: Arguments) -> None:
    _require_shape("the source", named["src"].shape, named["self"].select(named["dim"], named["index"]).shape)


@_relation_of(aten.slice_scatter)
def _source_fills_the_slice(named: Arguments) -> None:
    part = aten.slice(named["self"], named["dim"], named["start"], named["end"], named["step"])
    _require_shape("the source", named["src"].shape, part.shape)


@_relation_of(aten.diagonal_scatter)
def _source_fills_the_diagonal(named: Arguments) -> None:
    part = named["self"].diagonal(named["offset"], named["dim1"], named["dim2"])
    _require_shape("the source", named["src"].shape, part.shape)


@_relation_of(aten.searchsorted)
def _each_row_has_its_targets(named: Arguments) -> None:
    rows, targets, sorter = named["sorted_sequence"], named["self"], named["sorter"]
    if sorter is not None:
        _require_shape("the sorter", sorter.shape, rows.shape)
    if rows.ndim > 1:
        _require_shape("the values, but for their last axis,", targets.shape[:-1], rows.shape[:-1])


@_relation_of(aten.nll_loss2d_forward)
def _one_class_for_each_position(named: Arguments) -> None:
    scores, weight = named["self"], named["weight"]
    _require_shape("the target", named["target"].shape, [scores.shape[0], *scores.shape[2:]])
    if weight is not None:
        _require_shape("the flattened weight", [weight.numel()], [scores.shape[1]])
