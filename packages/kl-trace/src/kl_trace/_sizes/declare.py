"""Reads `dynamic_shapes`, in the forms that `torch.export` takes."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kl_core import DECLARED, Condition, Expr, SizeSource, Symbol, UsageError, fold, logger
from kl_trace._compat.torch_api import calls_of
from kl_trace._example.example import Example
from kl_trace._example.layout import Arrangement, order_of
from kl_trace._sizes.forms import FORMS, by_tensor, hint_of, readings


@dataclass(frozen=True)
class Axis:
    """A dimension of size `scale * symbol + offset`."""

    symbol: str
    scale: int = 1
    offset: int = 0

    def expr(self) -> Expr:
        return Expr.call("add", Expr.call("mul", self.scale, self.symbol), self.offset)


@dataclass(frozen=True)
class Declaration:
    """The shapes of a model's inputs, with a symbol for each size that may vary.

    - `automatic`: the symbols that the user did not name. They vary only as far as the model lets them.
    - `orders`: the order of each input's axes in memory, as `order_of` gives it. Inputs are dense.
    - `arrangement`: if set, the inputs lie in memory as it says instead. Only a trace with fixed shapes can have one,
      and such a trace never becomes a graph.
    - `reads`: the symbols that stand for values which the host has read, and not for sizes of inputs.
    - `guessed`: whether the declaration comes from `dynamic_shapes=True`.
    - `conditions`: one for each size that takes only the values which its `Dim` has in an attribute `listed`.
    """

    shapes: tuple[tuple[int | Axis, ...], ...]
    symbols: tuple[Symbol, ...]
    example: dict[str, int]
    automatic: frozenset[str]
    orders: tuple[tuple[int, ...], ...]
    arrangement: Arrangement | None = None
    reads: frozenset[str] = frozenset()
    guessed: bool = False
    conditions: tuple[Condition, ...] = ()

    def exprs(self, index: int) -> tuple[Expr, ...]:
        """The shape of input number `index`, as expressions."""
        return tuple(Expr.of(dim) if isinstance(dim, int) else dim.expr() for dim in self.shapes[index])

    def at(self, sizes: Mapping[str, Any]) -> list[list[Any]]:
        """The inputs' shapes. The sizes may be `SymInt`s."""
        return [
            [dim if isinstance(dim, int) else dim.scale * sizes[dim.symbol] + dim.offset for dim in shape]
            for shape in self.shapes
        ]

    @property
    def sources(self) -> tuple[SizeSource, ...]:
        found: dict[str, SizeSource] = {}
        for tensor, shape in enumerate(self.shapes):
            for axis, dim in enumerate(shape):
                if isinstance(dim, Axis):
                    found.setdefault(dim.symbol, SizeSource(dim.symbol, tensor, axis, dim.scale, dim.offset))
        return tuple(found[symbol.name] for symbol in self.symbols)

    def without(self, name: str, other: str | None = None) -> Declaration:
        """A copy in which the automatic size `name` is fixed at its example, or is the same size as `other`."""
        new = self.example[name] if other is None else Axis(other)
        return dataclasses.replace(
            self,
            shapes=tuple(tuple(new if dim == Axis(name) else dim for dim in shape) for shape in self.shapes),
            symbols=tuple(symbol for symbol in self.symbols if symbol.name != name),
            example={key: size for key, size in self.example.items() if key != name},
            automatic=self.automatic - {name},
        )


def declare(module: torch.nn.Module, example: Example, dynamic_shapes: Any, dynamic_max: int) -> Declaration:
    """The declaration that `dynamic_shapes` makes for this example."""
    if type(dynamic_max) is not int or not 1 <= dynamic_max < 2**62:
        raise UsageError(f"dynamic_max is {dynamic_max!r}.", "Give a positive integer.")
    if dynamic_shapes is True:
        every = [[torch.export.Dim.AUTO] * tensor.ndim for tensor in example.tensors]
        return dataclasses.replace(_declare(example, every, dynamic_max), guessed=True)
    if dynamic_shapes is None or dynamic_shapes is False:
        return _declare(example, [None] * len(example.tensors), dynamic_max)
    found = []
    errors = []
    for reading in readings(module, example, dynamic_shapes):
        try:
            specs = by_tensor(example, reading)
            if isinstance(dynamic_shapes, torch.export.AdditionalInputs):
                specs = _spanning(module, example, specs, dynamic_shapes, dynamic_max)
            found.append(_declare(example, specs, dynamic_max))
        except UsageError as error:
            errors.append(error)
    if not found:
        raise errors[0]
    if found[0] != found[-1]:
        logger.warning(
            "dynamic_shapes is read in the order of the example's arguments, where torch.export would take that of "
            "forward's parameters. Give it as a dict by name to leave no doubt."
        )
    return found[0]


def report_guess(example: Example, declaration: Declaration) -> None:
    """Log which sizes `dynamic_shapes=True` has left to vary."""
    chosen = []
    for index, label in enumerate(example.labels):
        shape = ", ".join(map(str, declaration.exprs(index)))
        chosen.append(f"({shape}) for {label!r}")
    logger.warning(
        "dynamic_shapes=True chose the shapes %s. To vary other axes, declare them with torch.export.Dim.",
        ", ".join(chosen),
    )


def _declare(example: Example, specs: Sequence[Any], dynamic_max: int) -> Declaration:
    reader = _Reader(dynamic_max)
    shapes = [reader.shape(*entry) for entry in zip(example.labels, example.tensors, specs, strict=True)]
    symbols = tuple(reader.symbols.values())
    orders = tuple(map(order_of, example.tensors))
    conditions = tuple(
        Condition(fold("or", [Expr.call("eq", name, value) for value in values]), DECLARED)
        for name, values in reader.listed.items()
    )
    automatic = frozenset(reader.automatic)
    return Declaration(tuple(shapes), symbols, reader.example, automatic, orders, conditions=conditions)


def _spanning(module: torch.nn.Module, example: Example, specs: list[Any], more: Any, dynamic_max: int) -> list[Any]:
    """Give the dynamic axes in `specs` bounds that take in every call of the `AdditionalInputs` `more`."""
    calls = [example, *(Example(module, args, kwargs) for args, kwargs in calls_of(more))]
    shapes = [{label: t.shape for label, t in zip(call.labels, call.tensors, strict=True)} for call in calls]

    def bounded(label: str, axis: int) -> Any:
        sizes = [call[label][axis] for call in shapes]
        return torch.export.Dim.DYNAMIC(min=min(1, *sizes), max=max(dynamic_max, *sizes))

    widened = []
    for label, spec in zip(example.labels, specs, strict=True):
        if spec:
            spec = [bounded(label, axis) if dim else dim for axis, dim in enumerate(spec)]
        widened.append(spec)
    return widened


class _Reader:
    """Reads the entries of `dynamic_shapes` one tensor at a time, and collects their symbols."""

    def __init__(self, dynamic_max: int) -> None:
        self.dynamic_max = dynamic_max
        self.symbols: dict[str, Symbol] = {}
        self.example: dict[str, int] = {}
        self.automatic: set[str] = set()
        self.listed: dict[str, Sequence[int]] = {}

    def shape(self, label: str, tensor: torch.Tensor, spec: Any) -> tuple[int | Axis, ...]:
        if isinstance(spec, Sequence) and not isinstance(spec, str) and len(spec) == tensor.ndim:
            spec = dict(enumerate(spec))
        if spec is None:
            spec = {}

        def is_axis(key: Any) -> bool:
            return type(key) is int and -tensor.ndim <= key < tensor.ndim

        if not isinstance(spec, Mapping) or not all(map(is_axis, spec)):
            raise UsageError(f"dynamic_shapes has {spec!r} for {label!r}, which has {tensor.ndim} axes.", FORMS)
        dims = {axis % tensor.ndim: dim for axis, dim in spec.items()}
        return tuple(self._axis(label, axis, size, dims.get(axis)) for axis, size in enumerate(tensor.shape))

    def _axis(self, label: str, axis: int, size: int, dim: Any) -> int | Axis:
        where = f"Axis {axis} of {label!r}"
        hint = hint_of(dim)
        if dim is None or hint == "STATIC" or (type(dim) is int and dim == size) or (hint == "AUTO" and size == 0):
            return size
        if hint is not None:
            name = f"{re.sub(r'[^A-Za-z0-9]+', '_', label).strip('_')}_{axis}"
            while name in self.symbols:
                name += "_"
            if hint == "AUTO":
                self.automatic.add(name)
            return self._add(where, Axis(name), size, dim.min, dim.max, empty=dim.min == 0)
        if isinstance(dim, str):
            return self._add(where, Axis(dim), size, None, None)
        if not isinstance(dim, torch.export.Dim):
            raise UsageError(f"{where} has size {size}, and dynamic_shapes has {dim!r} for it.", FORMS)
        # A derived Dim, such as `2 * n + 1`, has the `root` n and a linear function `fn` of it.
        root = getattr(dim, "root", dim)
        linear = getattr(dim, "fn", lambda n: n)
        derived = Axis(root.__name__, scale=linear(1) - linear(0), offset=linear(0))
        if hasattr(root, "listed"):
            self.listed[root.__name__] = root.listed
        # A Dim has a min of 0 by default, so that alone declares nothing.
        return self._add(where, derived, size, root.min, root.max, empty=getattr(root, "may_be_empty", False))

    def _add(self, where: str, axis: Axis, size: int, low: Any, high: Any, *, empty: bool = False) -> Axis:
        """Note the symbol of an axis that has `size` in the example. `empty`: whether a call may make it 0."""
        name = axis.symbol
        value, rest = divmod(size - axis.offset, axis.scale)
        bounded = high is not None and high < 2**62
        least = 0 if empty else 1
        least_for_axis = -((axis.offset - least) // axis.scale)  # From here on, the axis has at least that size.
        low = max(int(low or 0), least, least_for_axis)
        high = int(high) if bounded else max(self.dynamic_max, value)
        if 0 in (size, value) and not rest:
            raise UsageError(
                f"{where} has size {size} in the example, and a dynamic size must be above 0 there.",
                "Use a larger example. To allow 0 in a call, declare kl.may_be_empty(dim) or Dim.DYNAMIC(min=0).",
            )
        if rest or not low <= value <= high:
            raise UsageError(
                f"{where} has size {size} in the example, which {name!r} with its range {low}..{high} cannot give.",
                "Widen the Dim, or use another example.",
            )
        if self.example.setdefault(name, value) != value:
            raise UsageError(
                f"{where} makes {name!r} {value} in the example, and an earlier axis makes it {self.example[name]}.",
                "Give axes that differ Dims of their own.",
            )
        known = self.symbols.get(name, Symbol(name, low, high))
        self.symbols[name] = Symbol(name, max(low, known.low), min(high, known.high))
        return axis
