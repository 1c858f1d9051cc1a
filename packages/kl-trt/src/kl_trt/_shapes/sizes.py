"""Shapes for a graph's values, in which each dynamic dimension carries its size as an expression."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from kl_core import Domain, Expr


class _Dimension(ir.SymbolicDim):
    """A dynamic dimension, with its `size` as an expression."""

    def __init__(self, size: Expr) -> None:
        super().__init__(str(size))
        self.size = size


def onnx_shape(sizes: Sequence[Expr]) -> ir.Shape:
    """A shape that `shape_of` can read back."""
    return ir.Shape([_Dimension(size) if size.symbols else size.integer({}) for size in sizes])


def attach_sizes(values: Iterable[ir.Value], dimensions: Mapping[str, Expr]) -> None:
    """Give the named dimensions of a graph that was just loaded their sizes."""
    for value in values:
        if value.shape is not None and not value.shape.is_static():
            known = ((dim, dimensions.get(str(dim))) for dim in value.shape)
            value.shape = ir.Shape([dim if size is None else _Dimension(size) for dim, size in known])


def shape_of(value: ir.Value, domain: Domain) -> tuple[Expr, ...] | None:
    """A value's shape as expressions of the model's sizes, or None if a dimension is no such expression."""
    if value.shape is None:
        return None
    sizes = []
    for dim in value.shape:
        if isinstance(dim, int):
            sizes.append(Expr.of(dim))
        elif isinstance(dim, _Dimension) and dim.size.symbols <= domain.names:
            sizes.append(dim.size)
        else:
            return None
    return tuple(sizes)
