"""Finds what TensorRT's files hold of a bundle's weights. Only `build` imports this module, since it needs onnx-ir."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx_ir as ir

from kl_core import GRAPH, BuildRequest, WeightUse
from kl_trt._engine.parts import Parts
from kl_trt._passes.plugins import standard_users

# The passes see a constant through these operators.
_MOVES = ("Identity", "Cast", "Reshape", "Unsqueeze", "Squeeze", "Concat")


def weight_use(request: BuildRequest, built: Iterable[Parts]) -> WeightUse:
    """Engines hold the weights of their graphs. Those that are inputs instead can be replaced in place."""
    root = request.root
    engines = sorted(file.relative_to(root).as_posix() for file in request.folder.glob("*engine"))
    copied = set()
    for parts in built:
        graphs = parts.own or parts.portable
        for name in () if graphs is None else filter(None, (graphs.plain, graphs.with_cublas)):
            copied |= {offset for offset, _ in _stored(root / name)}
    fixed = {offset for offset, value in _stored(root / GRAPH) if _is_read_by_a_pass(value)}
    return WeightUse(tuple(engines), tuple(sorted(copied)), tuple(sorted(fixed)))


def _stored(file: Path) -> Iterator[tuple[int, ir.Value]]:
    """The graph's initializers that lie in the bundle's weights, with their offsets."""
    for value in ir.load(file).graph.initializers.values():
        if isinstance(value.const_value, ir.ExternalTensor):
            yield value.const_value.offset or 0, value


def _is_read_by_a_pass(weight: ir.Value) -> bool:
    """Whether a rewritten graph may hold the weight's values, or rely on them.

    A uint8 is widened, an int64 is shown to fit 32 bits, a single float is looked up if it is an infinity, and an
    operand of a maximum or a minimum is found to have no NaN.
    """
    tensor = weight.const_value
    assert tensor is not None
    if not standard_users(weight):
        return False
    if weight.dtype in (ir.DataType.UINT8, ir.DataType.INT64):
        return True
    if tensor.size == 1 and tensor.dtype.is_floating_point():
        return True
    return _reaches_an_extreme(weight)


def _reaches_an_extreme(value: ir.Value) -> bool:
    return any(
        node.op_type in ("Max", "Min", "Clip") or (node.op_type in _MOVES and _reaches_an_extreme(node.outputs[0]))
        for node in standard_users(value)
    )
