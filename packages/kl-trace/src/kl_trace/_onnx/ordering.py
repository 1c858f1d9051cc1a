"""`TopK`, with NaNs and infinities ordered as PyTorch has them. Only stable sorts are generated.

ONNX leaves a NaN to the runtime. And runtimes pad with the extreme finite number, which beats an infinity.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from kl_trace._onnx.builder import Builder
from kl_trace._onnx.graph import GraphValue


def top_in_order(g: Builder, data: GraphValue, top: Callable[[GraphValue], list[GraphValue]]) -> list[GraphValue]:
    """The values and the indices of a `TopK` on `data`, in PyTorch's order.

    `top` is the operator with its other inputs. It gets finite keys in the same order, with NaN above all. Only
    subnormal numbers can become equal.
    """
    largest = torch.finfo(data.torch_dtype).max
    quarter, low, high, above = (
        g.scalar(n, data.torch_dtype) for n in (0.25, -0.26 * largest, 0.26 * largest, 0.27 * largest)
    )
    finite = g.op("Clip", g.op("Mul", data, quarter), low, high, shape=data.sizes)
    _, indices = top(g.select(g.op("IsNaN", data, dtype=torch.bool, shape=data.sizes), above, finite, data.sizes))
    node = indices.producer()
    assert node is not None
    axis = node.attributes.get_int("axis", -1)
    return [g.op("GatherElements", data, indices, shape=indices.sizes, axis=axis), indices]
