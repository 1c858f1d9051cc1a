"""What a compiled model takes and gives, and the checks on its inputs."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from kl_core._errors import InputError
from kl_core._spec.domain import Domain, Shape, SizeSource, format_shape, shape_at
from kl_core._spec.dtypes import DTYPES
from kl_core._spec.expr import Expr
from kl_core._spec.parameters import Parameters
from kl_core._spec.tree import Plain, Tree


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of the ONNX graph. `name` is the graph's, `label` the user's.

    `order` lists the axes of an example that was not contiguous, from the outermost in memory to the innermost.
    """

    name: str
    label: str
    dtype: str
    shape: tuple[Expr, ...]
    order: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise ValueError(f"{self.label!r} has the unknown type {self.dtype!r}")
        if self.order and sorted(self.order) != list(range(len(self.shape))):
            raise ValueError(f"the order of {self.label!r} does not list its axes")

    @property
    def nbytes(self) -> int:
        """The size in bytes of a tensor whose shape is fixed, as a state's is."""
        return math.prod(shape_at(self.shape, {})) * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class Update:
    """An input or a state that a run changes: the graph output `name` is the new value of graph input `target`.

    If `in_place`, a host may bind both to one address, and nothing is copied.
    """

    name: str
    target: int
    in_place: bool


@dataclass(frozen=True)
class Assumption:
    """Something that the code at `origin` asked about these `inputs`, and whose answer the graph depends on.

    - "distinct": no two of them are one object.
    - "separate": no two of them lie in one storage.
    - "layout": each is dense, with its axes in the example's order.
    - "start": each begins where its storage does.

    A call also meets the first two if it shares inputs exactly as the example did. `like_example` says how that was:
    for each of `inputs`, the position among them of the first input with which it was shared. So (0, 0, 2) means that
    the first two were shared, and the third was not.
    """

    kind: Literal["distinct", "separate", "layout", "start"]
    inputs: tuple[int, ...]
    origin: str
    like_example: tuple[int, ...] = ()


@dataclass(frozen=True)
class Signature:
    """What a graph takes and gives, and how a call's arguments and results map to that.

    The graph takes `inputs` then `states`, and gives `results` then `updates`. A state is a module buffer that
    `forward` changes; state number i starts as `state/<i>.bin`, or as zeros if the bundle has no such file. `example`
    holds the sizes that the model was compiled at. Without `parameters`, a call must give each argument as the example
    did.
    """

    inputs: tuple[TensorInfo, ...]
    results: tuple[TensorInfo, ...]
    args: Tree
    kwargs: Tree
    returns: Tree
    example: dict[str, int]
    states: tuple[TensorInfo, ...] = ()
    updates: tuple[Update, ...] = ()
    domain: Domain = Domain()
    sources: tuple[SizeSource, ...] = ()
    parameters: Parameters | None = None
    assumptions: tuple[Assumption, ...] = ()

    def __post_init__(self) -> None:
        inputs = list(range(len(self.inputs)))
        if self.args.kind != "tuple" or self.kwargs.kind != "dict":
            raise ValueError("the arguments are not a tuple and a dict")
        if self.args.positions() + self.kwargs.positions() != inputs:
            raise ValueError("the arguments do not list the inputs in order")
        if set(self.returns.positions()) != set(range(len(self.results))):
            raise ValueError("the return value does not list the results")
        if not set(self.returns.positions("input")) <= set(inputs):
            raise ValueError("the return value names an input that does not exist")
        if any(not 0 <= update.target < len(self.graph_inputs) for update in self.updates):
            raise ValueError("an update has no target")
        if any(at not in inputs for assumption in self.assumptions for at in assumption.inputs):
            raise ValueError("an assumption names an input that does not exist")
        if set(self.example) != self.domain.names:
            raise ValueError("the example does not give each size")
        tensors = (*self.graph_inputs, *self.results)
        self.domain.require_known([dim for tensor in tensors for dim in tensor.shape])
        self.domain.require_sources(self.sources, [len(tensor.shape) for tensor in self.inputs])

    def in_memory_order(self) -> Signature:
        """The signature of `MEMORY_GRAPH`, which takes each input with its axes permuted into their `order`."""
        sources = []
        for source in self.sources:
            if order := self.inputs[source.tensor].order:
                source = replace(source, axis=order.index(source.axis))
            sources.append(source)
        inputs = []
        for info in self.inputs:
            if info.order:
                info = replace(info, shape=tuple(info.shape[axis] for axis in info.order), order=())
            inputs.append(info)
        return replace(self, inputs=tuple(inputs), sources=tuple(sources))

    @property
    def graph_inputs(self) -> tuple[TensorInfo, ...]:
        return self.inputs + self.states

    @property
    def graph_outputs(self) -> tuple[TensorInfo, ...]:
        targets = ((update.name, self.graph_inputs[update.target]) for update in self.updates)
        return self.results + tuple(replace(target, name=name) for name, target in targets)

    @property
    def written_inputs(self) -> list[int]:
        return [update.target for update in self.updates if update.target < len(self.inputs)]

    @property
    def constants(self) -> dict[str, Plain]:
        """The plain values that the model was compiled for, by the names of the parameters of `forward`."""
        parameters = self.parameters or Parameters()
        trees: dict[Any, Tree] = dict(zip(parameters.positional, self.args.children, strict=False))
        trees |= dict(zip(self.kwargs.keys, self.kwargs.children, strict=True)) | parameters.defaults
        return {name: tree.value for name, tree in trees.items() if tree.kind == "constant"}

    def arrange(self, inputs: Any, kwargs: Mapping[str, Any] | None) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """A call's arguments, by position and by name as the example had them. A lone argument needs no tuple."""
        if not isinstance(inputs, (tuple, list)):
            inputs = (inputs,)
        kwargs = kwargs or {}
        if self.parameters is None or not isinstance(kwargs, Mapping):
            return inputs, kwargs
        if len(inputs) == len(self.args.children) and tuple(kwargs) == self.kwargs.keys:
            return inputs, kwargs
        return self.parameters.arrange(self.args, self.kwargs, inputs, kwargs)

    def flatten(self, inputs: Any, kwargs: Mapping[str, Any] | None) -> list[Any]:
        """The tensors of a call, in the order of `inputs`."""
        inputs, kwargs = self.arrange(inputs, kwargs)
        return self.args.flatten(inputs, "inputs") + self.kwargs.flatten(kwargs, "kwargs")

    def solve(self, dtypes: Sequence[str], shapes: Sequence[Shape]) -> dict[str, int]:
        """The value of each symbol for inputs of these dtypes and shapes. It raises if an input does not fit."""
        for info, dtype, shape in zip(self.inputs, dtypes, shapes, strict=True):
            if dtype != info.dtype:
                raise InputError(
                    f"Input {info.label!r}: expected dtype {info.dtype}, got {dtype}.",
                    f"Convert it to {info.dtype}, or compile with an example of {dtype}.",
                )
            if len(shape) != len(info.shape):
                raise InputError(
                    f"Input {info.label!r}: expected rank {len(info.shape)}, shape "
                    f"{format_shape(info.shape)}, got rank {len(shape)}, shape {format_shape(shape)}.",
                    "Reshape it, or compile with an example of that rank.",
                )
        sizes = {source.symbol: source.read(shapes) for source in self.sources}
        for info, shape in zip(self.inputs, shapes, strict=True):
            self._check_shape(info, shape, sizes)
        violation = self.domain.violation(sizes)
        if violation is not None:
            came = ", ".join(
                f"{info.label!r} {format_shape(shape)}"
                for info, shape in zip(self.inputs, shapes, strict=True)
                if any(dim.symbols for dim in info.shape)
            )
            raise InputError(
                f"The shapes of {came} are not supported: {violation}.",
                "If PyTorch accepts these sizes, compile again with them inside dynamic_shapes, or as the example.",
            )
        return sizes

    def _check_shape(self, info: TensorInfo, shape: Shape, sizes: Mapping[str, int]) -> None:
        for axis, (expected, size) in enumerate(zip(shape_at(info.shape, sizes), shape, strict=True)):
            if size == expected:
                continue
            dim = info.shape[axis]
            cause = f"Input {info.label!r}: expected shape {format_shape(info.shape)}, got {format_shape(shape)}."
            if dim.symbols:
                source = next(source for source in self.sources if source.symbol in dim.symbols)
                raise InputError(
                    f"{cause} Axis {source.axis} of {self.inputs[source.tensor].label!r} makes "
                    f"{source.symbol} {sizes[source.symbol]}.",
                    f"Give axis {axis} the size {expected}, or compile it with a Dim of its own.",
                )
            axes = f"{{{axis}: torch.export.Dim('size_{axis}', min=1, max={max(size, expected)})}}"
            raise InputError(
                f"{cause} Axis {axis} was compiled as fixed.",
                f"Give it the size {expected}. If the model takes other sizes there, compile with {axes} in this "
                "input's entry of dynamic_shapes=, or with dynamic_shapes=True.",
            )
