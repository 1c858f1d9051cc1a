"""Reads `dynamic_shapes`, in the forms that `torch.export` takes."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kl_core import Expr, SizeSource, Symbol, UsageError, logger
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


@dataclass(frozen=True)
class Declaration:
    """The shapes of a model's inputs, with a symbol for each size that may vary.

    `automatic` sizes were not named by the user: they vary only as far as the model lets them.

    The inputs are dense, with their axes in `orders` as `order_of` gives them. With an `arrangement` they lie as that
    says instead, which only a trace of fixed shapes can do, and no graph. The symbols in `reads` are no input's sizes,
    but values that the host has read. A `guessed` one comes from `dynamic_shapes=True`.
    """

    shapes: tuple[tuple[int | Axis, ...], ...]
    symbols: tuple[Symbol, ...]
    example: dict[str, int]
    automatic: frozenset[str]
    orders: tuple[tuple[int, ...], ...]
    arrangement: Arrangement | None = None
    reads: frozenset[str] = frozenset()
    guessed: bool = False

    def exprs(self, index: int) -> tuple[Expr, ...]:
        return tuple(
            Expr.of(dim)
            if isinstance(dim, int)
            else Expr.call("add", Expr.call("mul", dim.scale, dim.symbol), dim.offset)
            for dim in self.shapes[index]
        )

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
        """With the automatic size `name` fixed at its example, or made the same as `other`."""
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
    found, errors = [], []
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
    shapes = (", ".join(map(str, declaration.exprs(at))) for at in range(len(example.labels)))
    chosen = (f"({shape}) for {label!r}" for label, shape in zip(example.labels, shapes, strict=True))
    logger.warning("dynamic_shapes=True chose the shapes %s. To vary other axes, give Dims.", ", ".join(chosen))


def _declare(example: Example, specs: Sequence[Any], dynamic_max: int) -> Declaration:
    reader = _Reader(dynamic_max)
    shapes = [reader.shape(*entry) for entry in zip(example.labels, example.tensors, specs, strict=True)]
    symbols, orders = tuple(reader.symbols.values()), tuple(map(order_of, example.tensors))
    return Declaration(tuple(shapes), symbols, reader.example, frozenset(reader.automatic), orders)


def _spanning(module: torch.nn.Module, example: Example, specs: list[Any], more: Any, dynamic_max: int) -> list[Any]:
    """The entries from an `AdditionalInputs`, with bounds that take in each of its calls."""
    calls = [example, *(Example(module, args, kwargs) for args, kwargs in calls_of(more))]
    shapes = [{label: t.shape for label, t in zip(call.labels, call.tensors, strict=True)} for call in calls]

    def bounded(label: str, axis: int) -> Any:
        sizes = [call[label][axis] for call in shapes]
        return torch.export.Dim.DYNAMIC(min=min(1, *sizes), max=max(dynamic_max, *sizes))

    return [
        spec and [dim and bounded(label, axis) for axis, dim in enumerate(spec)]
        for label, spec in zip(example.labels, specs, strict=True)
    ]


class _Reader:
    """Reads the entries of `dynamic_shapes` one tensor at a time, and collects their symbols."""

    def __init__(self, dynamic_max: int) -> None:
        self.dynamic_max = dynamic_max
        self.symbols: dict[str, Symbol] = {}
        self.example: dict[str, int] = {}
        self.automatic: set[str] = set()

    def shape(self, label: str, tensor: torch.Tensor, spec: Any) -> tuple[int | Axis, ...]:
        if isinstance(spec, Sequence) and not isinstance(spec, str) and len(spec) == tensor.ndim:
            spec = dict(enumerate(spec))
        spec = {} if spec is None else spec
        if not isinstance(spec, Mapping) or any(
            type(a) is not int or not -tensor.ndim <= a < tensor.ndim for a in spec
        ):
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
            self.automatic.update([name] if hint == "AUTO" else [])
            return self._add(where, Axis(name), size, dim.min, dim.max, empty=dim.min == 0)
        if isinstance(dim, str):
            return self._add(where, Axis(dim), size, None, None)
        if not isinstance(dim, torch.export.Dim):
            raise UsageError(f"{where} has size {size}, and dynamic_shapes has {dim!r} for it.", FORMS)
        root, line = getattr(dim, "root", dim), getattr(dim, "fn", lambda n: n)
        derived = Axis(root.__name__, line(1) - line(0), line(0))
        # A Dim has a min of 0 by default, so that alone declares nothing.
        return self._add(where, derived, size, root.min, root.max, empty=getattr(root, "may_be_empty", False))

    def _add(self, where: str, axis: Axis, size: int, low: Any, high: Any, *, empty: bool = False) -> Axis:
        name = axis.symbol
        value, rest = divmod(size - axis.offset, axis.scale)
        bounded = high is not None and high < 2**62
        least = 0 if empty else 1
        low = max(int(low or 0), least, -((axis.offset - least) // axis.scale))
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
