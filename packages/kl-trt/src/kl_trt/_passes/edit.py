"""Small edits to an ONNX graph. New nodes are appended, so the graph is sorted when all are done."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from kl_core import DTYPES

Array = np.ndarray[Any, Any]

_DTYPE_NAMES = {dtype.onnx: name for name, dtype in DTYPES.items()}


def dtype_name(value: ir.Value) -> str | None:
    """The name that bundles have for a value's type, if that is known."""
    return None if value.dtype is None else _DTYPE_NAMES.get(int(value.dtype), value.dtype.name.lower())


def operand(node: ir.Node, position: int) -> ir.Value:
    """An input that the operator requires."""
    value = node.inputs[position]
    assert value is not None
    return value


def optional(node: ir.Node, position: int) -> ir.Value | None:
    """A node's input at this position, or None if it is left out."""
    return node.inputs[position] if position < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """The value of a node's attribute, or `default`."""
    return node.attributes[name].value if name in node.attributes else default


def is_used(value: ir.Value) -> bool:
    """Whether a node reads the value, or the graph gives it."""
    return bool(value.uses()) or value.is_graph_output()


def all_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Every input, weight and result of a node."""
    yield from graph.inputs
    yield from graph.initializers.values()
    for node in graph.all_nodes():
        yield from node.outputs


def constant_of(value: ir.Value | None) -> Array | None:
    """The contents of a constant, also where it was only reshaped, joined or cast."""
    if value is None:
        return None
    node = value.producer()
    if node is None:
        return None if value.const_value is None else value.const_value.numpy()
    if node.op_type == "Constant":
        (held,) = node.attributes.values()
        if held.name == "value":
            return np.asarray(held.value.numpy())
        return np.array(held.value, np.int64 if held.name.startswith("value_int") else np.float32)
    if node.domain or node.op_type not in ("Identity", "Cast", "Reshape", "Unsqueeze", "Squeeze", "Concat"):
        return None
    data_inputs = node.inputs if node.op_type == "Concat" else node.inputs[:1]
    parts = [constant_of(part) for part in data_inputs]
    known = [part for part in parts if part is not None]
    if len(known) < len(parts) or value.dtype is None or value.shape is None or not value.shape.is_static():
        return None
    joined = np.concatenate(known, attribute(node, "axis")) if node.op_type == "Concat" else known[0]
    return joined.astype(value.dtype.numpy()).reshape(value.shape.numpy())


class Editor:
    """Edits the graph `root`. New nodes go into `graph`, which `nodes` sets to the subgraph of the node it yields."""

    def __init__(self, graph: ir.Graph) -> None:
        self.root = self.graph = graph
        self._taken = {value.name for value in all_values(graph)} | {node.name for node in graph.all_nodes()}
        self._count = itertools.count()

    def nodes(self, *op_types: str, domain: str = "") -> Iterator[ir.Node]:
        """The nodes that exist now, of these types or of any."""
        for node in list(self.root.all_nodes()):
            if node.domain == domain and (not op_types or node.op_type in op_types) and node.graph is not None:
                self.graph = node.graph
                yield node
        self.graph = self.root

    def tidy(self) -> None:
        """Sort the nodes, and drop what nothing uses."""
        self.root.sort()
        for node in reversed(list(self.root.all_nodes())):
            if node.graph is not None and not any(map(is_used, node.outputs)):
                node.graph.remove(node, safe=True)
        for name in [name for name, value in self.root.initializers.items() if not is_used(value)]:
            del self.root.initializers[name]

    def fresh_name(self) -> str:
        """A name that no value or node has."""
        return next(name for index in self._count if (name := f"kl_trt_{index}") not in self._taken)

    def op(
        self, op_type: str, *inputs: ir.Value, dtype: ir.DataType | None = None, shape: Any = None, **attributes: Any
    ) -> ir.Value:
        """The output of a new node. Its dtype is the first input's unless given."""
        node = ir.node(op_type, inputs, attributes, name=self.fresh_name())
        (output,) = node.outputs
        output.name = self.fresh_name()
        output.shape = shape
        dtype = inputs[0].dtype if dtype is None else dtype
        output.type = None if dtype is None else ir.TensorType(dtype)
        self.graph.append(node)
        return output

    def constant(self, data: Array | Sequence[int] | float, dtype: Any = np.int64) -> ir.Value:
        tensor = ir.Tensor(np.asarray(data, dtype))
        return self.op("Constant", dtype=tensor.dtype, shape=ir.Shape(tensor.shape.numpy()), value=tensor)

    def cast(self, value: ir.Value, *dtypes: ir.DataType) -> ir.Value:
        """`value`, cast to each of the dtypes in turn."""
        for dtype in dtypes:
            value = self.op("Cast", value, dtype=dtype, shape=value.shape, to=int(dtype))
        return value

    def replace(self, value: ir.Value, make: Callable[[ir.Value], ir.Value], dtype: ir.DataType | None = None) -> None:
        """Put `make(value)` in the place of a node's output: it takes over the output's name and its users.

        `dtype` is the type of `value` itself from now on, if the caller has changed what the node computes in.
        """
        uses = list(value.uses())
        name = value.name
        shape = value.shape
        value.name = self.fresh_name()
        if dtype is not None:
            value.type = ir.TensorType(dtype)
        new = make(value)
        new.name = name
        new.shape = shape
        for node, position in uses:
            node.replace_input_with(position, new)
        for position, output in enumerate(list(self.graph.outputs)):
            if output is value:
                self.graph.outputs[position] = new

    def substitute(self, value: ir.Value, new: ir.Value) -> None:
        """`replace`, for a `new` value that does not depend on the old one."""
        self.replace(value, lambda _: new)
