"""The graph while it is built. Equal nodes are made once, and moves that cancel are not made at all."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kl_trace._sizes.symbols import Size

Dims = tuple[Size, ...]

_BY_CONTENT = 64


@dataclass(eq=False)
class Value:
    """A tensor of the graph.

    A constant has `data`, a graph input has neither that nor a `node`. `shape` may be unknown.
    """

    dtype: torch.dtype
    shape: Dims | None
    node: Node | None = None
    data: torch.Tensor | None = None

    @property
    def dims(self) -> Dims:
        assert self.shape is not None
        return self.shape

    def made_by(self, op: str) -> Node | None:
        return self.node if self.node is not None and self.node.op == op else None


@dataclass(eq=False)
class Node:
    """An operator of the graph. `origin` is the user's line that it came from."""

    op: str
    inputs: list[Value | None]
    attributes: dict[str, Any]
    origin: str
    outputs: list[Value] = field(default_factory=list)

    @property
    def first(self) -> Value:
        assert self.inputs[0] is not None
        return self.inputs[0]


class Dag:
    """A graph under construction. New nodes get its current `origin`."""

    def __init__(self) -> None:
        self.origin = ""
        self._made: dict[Any, Any] = {}
        self._order: dict[Node, int] = {}

    def constant(self, data: Any, dtype: torch.dtype | None = None) -> Value:
        tensor = data if isinstance(data, torch.Tensor) else torch.tensor(data, dtype=dtype, device="cpu")
        key: Any = (tensor.data_ptr(), tensor.stride())
        if tensor.numel() <= _BY_CONTENT:
            tensor = tensor.cpu().clone(memory_format=torch.contiguous_format)
            key = tensor.reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
        value = Value(tensor.dtype, tuple(tensor.shape), data=tensor)
        return self._made.setdefault((key, tensor.dtype, value.shape), value)  # type: ignore[no-any-return]

    def node(
        self,
        op: str,
        inputs: Sequence[Value | None],
        outputs: Iterable[tuple[torch.dtype, Dims | None]],
        **attributes: Any,
    ) -> Node:
        key = (op, tuple(inputs), repr(attributes), len(outputs := list(outputs)))
        if key not in self._made:
            node = self._made[key] = Node(op, list(inputs), attributes, self.origin)
            node.outputs = [Value(dtype, shape, node) for dtype, shape in outputs]
            self._order[node] = len(self._order)
        return self._made[key]  # type: ignore[no-any-return]

    def op(
        self, op: str, *inputs: Value, dtype: torch.dtype | None = None, shape: Dims | None = None, **attributes: Any
    ) -> Value:
        """A node with one output, by default of its first input's type."""
        return self.node(op, inputs, [(dtype or inputs[0].dtype, shape)], **attributes).outputs[0]

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        if value.dtype == dtype:
            return value
        if value.data is not None and value.data.numel() <= _BY_CONTENT:
            return self.constant(value.data.to(dtype))
        source = earlier.first if (earlier := value.made_by("Cast")) else value
        if dtype == torch.uint8 and (value.dtype.is_floating_point or source.dtype.is_floating_point):
            # PyTorch wraps a negative float, and a GPU makes it 0. ONNX Runtime would merge two bare casts.
            wide = self.cast(value, torch.int64)
            value = self.op("Mod", wide, self.constant(256, torch.int64), shape=value.shape)
        return self.op("Cast", value, dtype=dtype, shape=value.shape, to=dtype)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        if earlier := value.made_by("Transpose"):
            value, order = earlier.first, [earlier.attributes["perm"][axis] for axis in order]
        if list(order) == sorted(order):
            return value
        if value.data is not None:
            return self.constant(value.data.permute(*order))
        shape = None if value.shape is None else tuple(value.shape[axis] for axis in order)
        return self.op("Transpose", value, shape=shape, perm=list(order))

    def needed(self, outputs: Iterable[Value]) -> list[Node]:
        """The nodes that these values depend on, in the model's order as far as that is a valid one."""
        reached: set[Node] = set()
        queue = list(outputs)
        while queue:
            node = queue.pop().node
            if node is not None and node not in reached:
                reached.add(node)
                queue += filter(None, node.inputs)
        placed: dict[Node, None] = {}
        stack = sorted(reached, key=self._order.__getitem__, reverse=True)
        while stack:
            missing = [
                v.node for v in stack[-1].inputs if v is not None and v.node is not None and v.node not in placed
            ]
            if missing:
                stack += missing
            else:
                placed[stack.pop()] = None
        return list(placed)
