"""How large the tensors may be that `compile` makes up to run a model on. Its memory and time follow the example."""

from __future__ import annotations

import math

from kl_core import Expr
from kl_trace._capture.tracer import ExecutionPath, Tracer
from kl_trace._sizes.points import Array, Samples

# A run may have tensors `_GROWTH` times as large as the example's, and in any case tensors of `_SMALL` elements.
_GROWTH = 16
_SMALL = 1 << 24
# A run that only serves speed has no tensor of more elements than this, unless the example has.
_LARGE = 1 << 28


def is_affordable(tracer: Tracer, path: ExecutionPath, example: ExecutionPath) -> bool:
    """Whether `compile` may run the model at the sizes of `path`, to tune or to check it."""
    return _largest_tensor(tracer, path) <= max(_GROWTH * _largest_tensor(tracer, example), _SMALL)


def affordable_samples(tracer: Tracer, path: ExecutionPath, samples: Samples) -> Array:
    """The samples at which `compile` may run the graph of `path`, to give it another schedule there."""
    example = _largest_tensor(tracer, path)
    limit = max(min(_GROWTH * example, _LARGE), example, _SMALL)
    mask = samples.everywhere
    for shape in _shapes(tracer, path):
        mask = mask & (samples.volume(shape) <= limit)
    return mask


def _largest_tensor(tracer: Tracer, path: ExecutionPath) -> int:
    """The elements of the largest tensor."""
    return max((math.prod(size.integer(path.point) for size in shape) for shape in _shapes(tracer, path)), default=0)


def _shapes(tracer: Tracer, path: ExecutionPath) -> list[list[Expr]]:
    """The shapes of a run's tensors. Weights, states and tensors of a size that is yet unread do not count."""
    distinct = {storage.shape for storage in path.tape.storages if storage.data is None}
    shapes = [[tracer.symbols.expr(size) for size in shape] for shape in distinct]
    return [shape for shape in shapes if all(size.symbols <= path.point.keys() for size in shape)]
