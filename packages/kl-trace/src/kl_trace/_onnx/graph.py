"""An onnx-ir graph while it is built. Equal nodes are made once, and moves that cancel are not made at all."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from kl_core import DTYPES, ONNX_DOMAIN, tensor_bytes
from kl_trace._example.example import dtype_name
from kl_trace._onnx.weights.provenance import Provenance
from kl_trace._sizes.symbols import Size

Dims = tuple[Size, ...]

FLOAT8 = (ir.DataType.FLOAT8E4M3FN, ir.DataType.FLOAT8E5M2)
_BY_CONTENT = 64
"""Constants of up to this many elements are shared if their values are equal. Larger ones only if their memory is.

One that comes from the module's weights is shared only with those that come from them in the same way.
"""


def onnx_type(dtype: torch.dtype) -> ir.DataType:
    """ONNX's name for a dtype."""
    return ir.DataType(DTYPES[dtype_name(dtype)].onnx)


def to_array(tensor: torch.Tensor) -> np.ndarray[Any, Any]:
    """`tensor` as a numpy array, also for types such as bfloat16."""
    return tensor_bytes(tensor).view(DTYPES[dtype_name(tensor.dtype)].numpy()).reshape(tuple(tensor.shape))


def cast_attributes(dtype: ir.DataType) -> dict[str, int]:
    """The attributes of a `Cast` to this type. One to float8 does not saturate, as in PyTorch."""
    attributes = {"to": int(dtype)}
    if dtype in FLOAT8:
        attributes["saturate"] = 0
    return attributes


def to_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """A node's attributes as `ir.node` takes them. Empty lists are left out, since their type is unknown."""
    return {
        name: ir.Tensor(to_array(value)) if isinstance(value, torch.Tensor) else value
        for name, value in attributes.items()
        if not (isinstance(value, (list, tuple)) and not value)
    }


class GraphValue(ir.Value):
    """A value of the graph, with what the tracer knows of it: its PyTorch dtype, and its `sizes` if any.

    A constant has `data`, which may still be on the GPU. The `shape` that ONNX sees is set when the graph is written.
    """

    def __init__(self, dtype: torch.dtype, sizes: Dims | None, data: torch.Tensor | None = None) -> None:
        super().__init__(type=ir.TensorType(onnx_type(dtype)))
        self.torch_dtype = dtype
        self.sizes = sizes
        self.data = data

    @property
    def dims(self) -> Dims:
        """The value's sizes, which must be known."""
        assert self.sizes is not None
        return self.sizes

    def made_by(self, op_type: str) -> ir.Node | None:
        """The node that makes this value, if its operator is `op_type`. Otherwise None."""
        node = self.producer()
        return node if node is not None and node.op_type == op_type else None


def traced(values: Iterable[ir.Value | None]) -> list[GraphValue]:
    """The inputs or the outputs of a node that `GraphBuilder` made, without those that are left out."""
    return [value for value in values if isinstance(value, GraphValue)]


def first_input(node: ir.Node) -> GraphValue:
    """The data that a node of `GraphBuilder` works on."""
    return traced(node.inputs)[0]


def is_launch(node: ir.Node | None) -> bool:
    """Whether a node launches a Triton kernel."""
    return node is not None and node.domain == ONNX_DOMAIN


class GraphBuilder:
    """Adds nodes to `graph`. Each gets the current `origin`, the user's line, as its doc string."""

    def __init__(self, provenance: Provenance) -> None:
        self._provenance = provenance
        self.graph = ir.Graph((), (), nodes=(), name="model")
        self.origin = ""
        self._constants: dict[object, GraphValue] = {}
        self._nodes: dict[object, ir.Node] = {}

    def constant(self, data: Any, dtype: torch.dtype | None = None) -> GraphValue:
        if not isinstance(data, torch.Tensor):
            if (spelling := (repr(data), dtype)) not in self._constants:
                self._constants[spelling] = self.constant(torch.tensor(data, dtype=dtype, device="cpu"))
            return self._constants[spelling]
        tensor = data
        identity: object = (tensor.data_ptr(), tensor.stride())
        if tensor.numel() <= _BY_CONTENT:
            tensor = tensor.cpu().clone(memory_format=torch.contiguous_format)
            is_derived = self._provenance.is_derived(tensor)
            identity = self._provenance.identity(tensor) if is_derived else tensor_bytes(tensor).tobytes()
        key = (identity, tensor.dtype, tensor.shape)
        if key not in self._constants:
            self._constants[key] = GraphValue(tensor.dtype, tuple(tensor.shape), tensor)
        return self._constants[key]

    def fixed_data(self, value: GraphValue) -> torch.Tensor | None:
        """The contents of a constant that no new weights can change, and that a node may therefore build in."""
        return None if value.data is None or self._provenance.is_derived(value.data) else value.data

    def node(
        self,
        op_type: str,
        inputs: Sequence[GraphValue | None],
        outputs: Sequence[tuple[torch.dtype, Dims | None]],
        **attributes: Any,
    ) -> list[GraphValue]:
        """The outputs of a standard operator."""
        key = (op_type, tuple(inputs), repr(attributes), len(outputs))
        if key not in self._nodes or self._nodes[key].graph is None:
            values = [GraphValue(dtype, sizes) for dtype, sizes in outputs]
            self._nodes[key] = ir.node(
                op_type, inputs, to_attributes(attributes), outputs=values, graph=self.graph, doc_string=self.origin
            )
        return traced(self._nodes[key].outputs)

    def launch(self, inputs: Sequence[GraphValue], outputs: Iterable[tuple[torch.dtype, Dims]]) -> ir.Node:
        """Add a node for a kernel. Its op type is set later, from a spec that needs the finished graph."""
        values = [GraphValue(dtype, sizes) for dtype, sizes in outputs]
        return ir.node("launch", inputs, domain=ONNX_DOMAIN, outputs=values, graph=self.graph, doc_string=self.origin)

    def op(
        self,
        op_type: str,
        *inputs: GraphValue,
        dtype: torch.dtype | None = None,
        shape: Dims | None = None,
        **attributes: Any,
    ) -> GraphValue:
        """The one output of a standard operator, by default of its first input's type."""
        return self.node(op_type, inputs, [(dtype or inputs[0].torch_dtype, shape)], **attributes)[0]

    def cast(self, value: GraphValue, dtype: torch.dtype) -> GraphValue:
        if value.torch_dtype == dtype:
            return value
        if value.data is not None and value.data.numel() <= _BY_CONTENT:
            return self.constant(value.data.to(dtype))
        source = first_input(earlier) if (earlier := value.made_by("Cast")) else value
        if dtype == torch.uint8 and (value.torch_dtype.is_floating_point or source.torch_dtype.is_floating_point):
            # PyTorch wraps a negative float, and a GPU makes it 0. ONNX Runtime would merge two bare casts.
            wide = self.cast(value, torch.int64)
            value = self.op("Mod", wide, self.constant(256, torch.int64), shape=value.sizes)
        return self.node("Cast", [value], [(dtype, value.sizes)], **cast_attributes(onnx_type(dtype)))[0]

    def transpose(self, value: GraphValue, order: Sequence[int]) -> GraphValue:
        if earlier := value.made_by("Transpose"):
            earlier_order = earlier.attributes["perm"].as_ints()
            order = [earlier_order[axis] for axis in order]
            value = first_input(earlier)
        if list(order) == sorted(order):
            return value
        if value.data is not None:
            return self.constant(value.data.permute(*order))
        shape = None if value.sizes is None else tuple(value.sizes[axis] for axis in order)
        return self.op("Transpose", value, shape=shape, perm=list(order))

    def keep_only(self, wanted: Collection[GraphValue]) -> None:
        """Remove the nodes that these values do not depend on. The rest keep the model's order, where that is valid."""
        self.graph.sort()
        kept = set(wanted)
        for node in reversed(self.graph):
            if not any(value.uses() or value in kept for value in node.outputs):
                self.graph.remove(node, safe=True)
