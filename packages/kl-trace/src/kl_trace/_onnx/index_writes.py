"""`index_copy`, `index_add` and `index_fill` as `index_put`.

PyTorch's decompositions do the same while tracing, and so lose that the first two reject a negative index.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from kl_trace._ir.tape import Ref, Scalar
from kl_trace._onnx import torchlib
from kl_trace._onnx.builder import Builder
from kl_trace._onnx.graph import GraphValue

aten = torch.ops.aten


def _put(g: Builder, target: GraphValue, dim: int, index: GraphValue, source: GraphValue, *, adds: bool) -> Any:
    target, index = (value if value.dims else g.reshape(value, (1,)) for value in (target, index))
    axis = dim % len(target.dims)
    source = g.expand(source, (*target.dims[:axis], *index.dims, *target.dims[axis + 1 :]))
    return torchlib.call(g, aten.index_put.default, [target, [*[None] * axis, index], source, adds], {})


def _operand(g: Builder, given: Any, dtype: torch.dtype) -> GraphValue:
    if isinstance(given, GraphValue):
        return g.cast(given, dtype)
    return g.scalar(given.value if isinstance(given, Scalar) else given, dtype)


def _write(g: Builder, out: Ref, target: GraphValue, dim: int, index: GraphValue, source: Any) -> Any:
    return _put(g, target, dim, index, _operand(g, source, target.torch_dtype), adds=False)


def _add(
    g: Builder, out: Ref, target: GraphValue, dim: int, index: GraphValue, source: GraphValue, alpha: Any = 1
) -> Any:
    if alpha != 1:
        source = g.op("Mul", source, _operand(g, alpha, source.torch_dtype), shape=source.sizes)
    return _put(g, target, dim, index, source, adds=True)


INDEX_WRITES: dict[Any, Callable[..., Any]] = {
    aten.index_copy.default: _write,
    aten.index_fill.int_Scalar: _write,
    aten.index_fill.int_Tensor: _write,
    aten.index_add.default: _add,
}
