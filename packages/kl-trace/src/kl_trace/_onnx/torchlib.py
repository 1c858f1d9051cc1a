"""Borrows the translation of an ATen operator from onnxscript, which is slow to import and often not needed."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch

from kl_core import DTYPES, TraceError
from kl_trace._compat.torch_api import OpOverload, onnx_exporter
from kl_trace._ir.tape import Scalar, map_leaves
from kl_trace._onnx.builder import Builder
from kl_trace._onnx.graph import GraphValue, onnx_type, to_array, to_attributes
from kl_trace._onnx.onnx_file import OPSET
from kl_trace._onnx.ordering import top_in_order

_TORCH_TYPES = {dtype.onnx: getattr(torch, name) for name, dtype in DTYPES.items()}
_MAX_FOLDED = 64
_ONE_TYPE = {"Add", "Sub", "Mul", "Div", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Where"}


@functools.cache
def _library() -> dict[str, Any]:
    from onnxscript.function_libs.torch_lib import ops, registration  # noqa: F401

    return {name: entry.overloads[0] for name, entry in registration.default_registry.items() if entry.overloads}


def _branches(function: Any) -> bool:
    """Whether an onnxscript function needs control flow. We run it as Python, which would take each test for true."""
    graph = getattr(function, "function_ir", None) if type(function).__name__ == "OnnxFunction" else None
    return graph is not None and any(node.op_type in ("If", "Loop") for node in graph)


def _find(op: OpOverload) -> Any:
    function = _library().get(op.name())
    return None if _branches(function) else function


def has(op: OpOverload) -> bool:
    """Whether onnxscript translates this overload without control flow."""
    return _find(op) is not None


def call(g: Builder, op: OpOverload, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Add the nodes of onnxscript's translation of a call, and give their results."""
    import onnxscript

    op_recorder, symbolic_tensor = onnx_exporter()
    opset = getattr(onnxscript, f"opset{OPSET}")
    known: dict[Any, GraphValue] = {}

    def convert(item: Any) -> Any:
        if isinstance(item, torch.dtype):
            return int(onnx_type(item))
        if isinstance(item, Scalar):
            as_size = not g.expr(item.value).is_float
            item = g.reshape(g.sizes([item.value]), ()) if as_size else g.scalar(item.value, torch.float32)
        if not isinstance(item, GraphValue):
            return str(item)
        shape = ir.Shape([size if isinstance(size, int) else str(size) for size in item.dims])
        kind = ir.TensorType(onnx_type(item.torch_dtype))
        stand_in = symbolic_tensor(opset, f"in{len(known)}", shape, kind)
        known[stand_in] = item
        return stand_in

    class Inlining(op_recorder):  # type: ignore[misc, valid-type]
        def eval_function(self, function: Any, args: Any, kwargs: Any) -> Any:
            if _branches(function):
                raise NotImplementedError("it needs a branch or a loop")
            return function.function(*args, **kwargs)

    kinds = (GraphValue, Scalar, torch.dtype, torch.device, torch.layout, torch.memory_format)
    kwargs = {name: value for name, value in kwargs.items() if name != "dtype" or value is not None}
    args, kwargs = map_leaves((args, kwargs), kinds, convert)
    try:
        if not has(op):
            raise NotImplementedError("no generated kernel takes these types or sizes either")
        with _without_advice(), onnxscript.evaluator.default_as(recorder := Inlining(opset, {})):
            results = _find(op)(*args, **kwargs)
        for node in recorder.nodes:
            inputs = [None if value is None else known[value] for value in node.inputs]
            known.update(zip(node.outputs, _add(g, node, inputs), strict=True))
        if isinstance(results, (list, tuple)):
            return [result and known[result] for result in results]
        return known[results]
    except TraceError:
        raise
    except Exception as error:
        raise TraceError(
            f"The code at {g.origin} calls {op} in a way that ONNX cannot state ({type(error).__name__}: {error}).",
            "Express it with other operators, or move it into a Triton kernel.",
        ) from error


@contextlib.contextmanager
def _without_advice() -> Iterator[None]:
    """onnx-ir warns of each empty list in onnxscript's translations, which the user can do nothing about."""

    def is_other(record: logging.LogRecord) -> bool:
        return "is an empty sequence" not in record.getMessage()

    logger = logging.getLogger("onnx_ir._convenience")
    logger.addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)


def _add(g: Builder, node: ir.Node, inputs: list[GraphValue | None]) -> list[GraphValue]:
    """Add one node that onnxscript recorded to our graph, and give its outputs."""
    attributes: dict[str, Any] = {
        name: _tensor(attribute.value.numpy()) if attribute.type.name == "TENSOR" else attribute.value
        for name, attribute in node.attributes.items()
    }
    op = node.op_type
    first = inputs[0] if inputs else None
    if node.domain or any("GRAPH" in attribute.type.name for attribute in node.attributes.values()):
        raise NotImplementedError(f"it needs {op}")
    if op == "Constant":
        ((name, value),) = attributes.items()
        return [g.constant(value, torch.float32 if "float" in name else torch.int64)]
    if first is not None:
        if op == "Identity":
            return [first]
        if op == "Cast":
            return [g.cast(first, _TORCH_TYPES[attributes["to"]])]
        if op == "CastLike":
            return [g.cast(first, inputs[-1].torch_dtype)]  # type: ignore[union-attr]
        if op == "Shape" and first.sizes is not None:
            return [g.sizes(first.sizes[attributes.get("start", 0) : attributes.get("end")])]
        if op == "Transpose" and "perm" in attributes:
            return [g.transpose(first, attributes["perm"])]
    if op in _ONE_TYPE:
        inputs = [*inputs[:-2], *_alike(g, *filter(None, inputs[-2:]))]
    count = len(node.outputs)
    if op == "TopK" and first is not None and first.torch_dtype.is_floating_point:
        axis = attributes.get("axis", -1) % len(first.dims) - len(first.dims)
        attributes |= {"axis": axis, "sorted": 1}
        return top_in_order(g, first, axis, lambda keys: _add_inferred(g, op, [keys, *inputs[1:]], count, attributes))
    return _add_inferred(g, op, inputs, count, attributes)


def _alike(g: Builder, first: GraphValue, second: GraphValue) -> list[GraphValue]:
    """Give a constant operand the type of the other one. onnxscript picks a default where it does not know that."""
    for literal, other in ((first, second), (second, first)):
        if literal.data is not None and other.data is None and torch.can_cast(literal.torch_dtype, other.torch_dtype):
            return [g.cast(first, other.torch_dtype), g.cast(second, other.torch_dtype)]
    return [first, second]


def _tensor(array: np.ndarray[Any, Any]) -> torch.Tensor:
    raw = torch.from_numpy(np.array(array).view(f"<u{array.itemsize}"))
    return raw.view(getattr(torch, array.dtype.name))


def _add_inferred(
    g: Builder, op: str, inputs: list[GraphValue | None], count: int, attributes: dict[str, Any]
) -> list[GraphValue]:
    """Add a node with `count` outputs, whose types and shapes ONNX infers. Small constants are folded instead."""
    given = {f"in{at}": value for at, value in enumerate(inputs) if value is not None}
    operands = [value and ir.val(f"in{at}") for at, value in enumerate(inputs)]
    results = [ir.val(f"out{at}") for at in range(count)]
    proto = ir.to_proto(ir.node(op, operands, to_attributes(attributes), outputs=results))  # ONNX infers on protobuf.
    fixed = {name: g.fixed_data(value) for name, value in given.items()}
    small = {name: to_array(data) for name, data in fixed.items() if data is not None and data.numel() <= _MAX_FOLDED}
    # The file gives bfloat16 nodes their casts later, so here they count as float32.
    narrow = any(value.torch_dtype == torch.bfloat16 for value in given.values())
    types = {
        name: onnx.helper.make_tensor_type_proto(
            onnx_type(torch.float32 if value.torch_dtype == torch.bfloat16 else value.torch_dtype),
            None if value.sizes is None else [size if isinstance(size, int) else None for size in value.sizes],
        )
        for name, value in given.items()
    }
    data = {name: onnx.numpy_helper.from_array(array, name) for name, array in small.items()}
    inferred = onnx.shape_inference.infer_node_outputs(onnx.defs.get_schema(op, OPSET), proto, types, data)
    outputs = []
    for name in proto.output:
        kind = inferred[name].tensor_type
        dtype = _TORCH_TYPES[kind.elem_type]
        static = all(dim.HasField("dim_value") for dim in kind.shape.dim)
        shape = tuple(dim.dim_value for dim in kind.shape.dim) if static and kind.HasField("shape") else None
        outputs.append((torch.bfloat16 if narrow and dtype == torch.float32 else dtype, shape))
    if len(small) == len(given) and not narrow and all(s is not None and np.prod(s) <= _MAX_FOLDED for _, s in outputs):
        from onnx.reference import ReferenceEvaluator

        folded: Any = ReferenceEvaluator(proto, opsets={"": OPSET}).run(None, small)
        return [g.constant(_tensor(np.asarray(a)).to(dtype)) for a, (dtype, _) in zip(folded, outputs, strict=True)]
    return g.node(op, inputs, outputs, **attributes)
