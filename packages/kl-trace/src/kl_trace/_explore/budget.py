"""How large the tensors may be that `compile` makes up to run a model on. Its memory and time follow the example."""

from __future__ import annotations

import math

from kl_trace._capture.tracer import ExecutionPath, Tracer

# A run may have tensors `_GROWTH` times as large as the example's, and in any case tensors of `_SMALL` elements.
_GROWTH = 16
_SMALL = 1 << 24


def is_affordable(tracer: Tracer, path: ExecutionPath, example: ExecutionPath) -> bool:
    """Whether `compile` may run the model at the sizes of `path`, to tune or to check it."""
    return _largest_tensor(tracer, path) <= max(_GROWTH * _largest_tensor(tracer, example), _SMALL)


def _largest_tensor(tracer: Tracer, path: ExecutionPath) -> int:
    """The elements of the largest tensor. Weights, states and tensors of a size that is yet unread do not count."""
    largest = 0
    for shape in {storage.shape for storage in path.tape.storages if storage.data is None}:
        sizes = [tracer.symbols.expr(size) for size in shape]
        if all(size.symbols <= path.point.keys() for size in sizes):
            largest = max(largest, math.prod(size.integer(path.point) for size in sizes))
    return largest
