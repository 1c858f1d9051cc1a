"""`TopK`, with NaNs and infinities ordered as PyTorch has them. Short rows and stable sorts are generated.

ONNX leaves a NaN to the runtime. And runtimes pad with the extreme finite number, which beats an infinity.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from kl_trace._onnx.builder import Builder
from kl_trace._onnx.graph import Dims, GraphValue, first_input

_SHRINK = 0.25  # It makes room for the infinities and NaN among the finite keys.

Top = Callable[[GraphValue], list[GraphValue]]
"""A `TopK` with its other inputs. It sorts its results, and counts its axis from the end."""


def top_in_order(g: Builder, data: GraphValue, axis: int, top: Top) -> list[GraphValue]:
    """The values and the indices of `top` on `data`, in PyTorch's order."""
    cast = data.made_by("Cast")
    if cast is not None and first_input(cast).torch_dtype.itemsize < data.torch_dtype.itemsize:
        _, indices = top(_keys(g, data, g.scalar(_SHRINK, data.torch_dtype), data.dims))
    else:
        indices = _ranked_twice(g, data, top)
    return [g.op("GatherElements", data, indices, shape=indices.sizes, axis=axis), indices]


def _keys(g: Builder, data: GraphValue, factor: GraphValue, shape: Dims) -> GraphValue:
    """Finite keys for `data`: its values times `factor`, clipped just past the largest shrunk number.

    A NaN gets a key above all others.
    """
    largest = torch.finfo(data.torch_dtype).max
    low, high, above = (g.scalar(share * largest, data.torch_dtype) for share in (-0.26, 0.26, 0.27))
    finite = g.op("Clip", g.op("Mul", data, factor), low, high, shape=shape)
    return g.select(g.op("IsNaN", data, dtype=torch.bool, shape=data.sizes), above, finite, shape)


def _ranked_twice(g: Builder, data: GraphValue, top: Top) -> GraphValue:
    """The indices of `top`, for numbers that use the whole range of their type.

    That type has no room for keys that are all distinct: shrinking makes the smallest numbers tie, and clipping makes
    the largest tie. So one `TopK` ranks both kinds of keys, and each place of the result comes from the kind that is
    exact there.
    """
    factors = g.constant(torch.tensor([1, _SHRINK], dtype=data.torch_dtype).view(2, *[1] * len(data.dims)))
    keys, indices = top(_keys(g, data, factors, (2, *data.dims)))

    def kind(both: GraphValue, number: int) -> GraphValue:
        return g.op("Gather", both, g.scalar(number, torch.int64), shape=both.sizes and both.sizes[1:])

    is_small = g.op("Less", g.op("Abs", kind(keys, 0)), g.scalar(1, data.torch_dtype), dtype=torch.bool)
    return g.select(is_small, kind(indices, 0), kind(indices, 1), kind(indices, 0).sizes)
